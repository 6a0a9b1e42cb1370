// Draws whole episodes uniformly, and then the same number of steps from each. Both draws are with
// replacement.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

class PerEpisode final : public Sampler {
 public:
  PerEpisode(const Ring& ring, const EpisodeIndex& index, size_t steps)
      : Sampler(ring), index_(index), steps_(steps) {
    if (steps == 0) fail("steps must be positive");
  }

  void draw(Random& random, std::span<Id> ids) override {
    draw_within(
        random, ids, [](Id) { return true; },
        [&](const Header& start) { return index_.episode_range(start); });
  }

  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    const auto anchors = [&](const Header& start) { return full.anchors_in_episode(start); };
    const auto has_anchors = [&](Id start) { return anchors(ring_.header(start)).length() > 0; };
    if (!draw_within(random, ids, has_anchors, anchors)) {
      full.fail_none_found("a whole episode with a");
    }
  }

 private:
  // Draws episodes for which `suitable(first id)` is true, and then steps from each episode's
  // `range_of(first header)`. Returns false if no episode is suitable.
  template <class Suitable, class RangeOf>
  bool draw_within(Random& random, std::span<Id> ids, Suitable suitable, RangeOf range_of) {
    if (ids.size() % steps_ != 0) {
      fail("batch_size must be a multiple of PerEpisode's steps, ", steps_, ", got ", ids.size());
    }
    std::vector<Id> starts = draw_episodes(index_, random, ids.size() / steps_, true);
    // Redraws unsuitable episodes until that has cost as much as listing the suitable ones.
    size_t budget = index_.whole_count();
    std::vector<Id> listed;
    for (Id& start : starts) {
      for (; !suitable(start) && budget > 0; --budget) {
        start = index_.whole_start(random.below(index_.whole_count()));
      }
      if (suitable(start)) continue;
      if (listed.empty()) {
        for (size_t rank = 0; rank < index_.whole_count(); ++rank) {
          if (const Id id = index_.whole_start(rank); suitable(id)) listed.push_back(id);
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
      for (size_t step = 0; step < steps_; ++step) {
        positions.push_back(
            {header.stream, range.first + static_cast<uint32_t>(random.below(range.length()))});
      }
    }
    index_.locate(positions, ids);
    return true;
  }

  const EpisodeIndex& index_;
  size_t steps_;
};

}  // namespace relive
