// Draws whole episodes uniformly, and then the same number of steps from each. Both draws are with
// replacement.
#pragma once

#include <unordered_map>

#include "samplers/sampler.hpp"

namespace relive {

class PerEpisode final : public Sampler {
 public:
  PerEpisode(const StoredSteps& stored, size_t steps) : Sampler(stored), steps_(steps) {
    if (steps == 0) fail("steps must be positive");
  }

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override {
    const auto present = [&](const Header& start) {
      return index_.present_range(start, needs_next_obs);
    };
    if (!draw_within(random, ids, needs_next_obs, present)) {
      fail<NotEnoughData>("no whole episode has ", steps_, " uses left");
    }
  }

  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    const auto anchors = [&](const Header& start) { return full.anchors_in_episode(start); };
    if (!draw_within(random, ids, full.shape().needs_next_obs, anchors)) {
      full.fail_none_found("a whole episode with a");
    }
  }

  size_t ids_at_once(size_t batch_size) const override {
    return batch_size % steps_ == 0 ? steps_ : batch_size;  // the draw refuses the second
  }

 private:
  // Draws episodes, and then steps from each episode's `range_of(first header)`. An episode with
  // too few is passed over. Returns false if all are.
  template <class RangeOf>
  bool draw_within(Random& random, std::span<Id> ids, bool needs_next_obs, RangeOf range_of) {
    if (ids.size() % steps_ != 0) {
      fail("batch_size must be a multiple of PerEpisode's steps, ", steps_, ", got ", ids.size());
    }
    const auto suitable = [&](Id start) {
      const Header& header = ring_.header(start);
      return can_fill_a_group(header.stream, range_of(header));
    };
    std::vector<Id> starts = draw_episodes({ring_, index_, drawable_}, random, ids.size() / steps_,
                                           true, needs_next_obs);
    // Redraws unsuitable episodes until that has cost as much as listing the suitable ones.
    size_t budget = index_.listed_count();
    std::vector<Id> listed;
    for (Id& start : starts) {
      for (; !suitable(start) && budget > 0; --budget) {
        start = index_.listed_start(random.below(index_.listed_count()));
      }
      if (suitable(start)) continue;
      if (listed.empty()) {
        for (size_t rank = 0; rank < index_.listed_count(); ++rank) {
          if (const Id id = index_.listed_start(rank); suitable(id)) listed.push_back(id);
        }
        if (listed.empty()) return false;
      }
      start = listed[random.below(listed.size())];
    }

    std::vector<StreamPosition> positions;
    positions.reserve(ids.size());
    for (const Id start : starts) {
      const Header& header = ring_.header(start);
      const PositionRange range = range_of(header);
      std::unordered_map<uint32_t, uint32_t> taken;  // by position, while uses are counted
      for (size_t step = 0; step < steps_;) {
        const StreamPosition at{header.stream,
                                range.first + static_cast<uint32_t>(random.below(range.length()))};
        if (drawable_.max_uses() && taken[at.position]++ >= uses_left(at)) continue;
        positions.push_back(at);
        ++step;
      }
    }
    index_.locate(positions, ids);
    return true;
  }

  uint32_t uses_left(StreamPosition at) const {
    return drawable_.max_uses() - drawable_.uses(ring_.id_in(index_.slot_at(at)));
  }

  // Each step of a listed episode has a use left, so only a short range needs counting.
  bool can_fill_a_group(uint32_t stream, PositionRange range) const {
    if (!drawable_.max_uses() || range.length() >= steps_) return range.length() > 0;
    size_t left = 0;
    for (uint32_t at = range.first; at != range.end; ++at) left += uses_left({stream, at});
    return left >= steps_;
  }

  size_t steps_;
};

}  // namespace relive
