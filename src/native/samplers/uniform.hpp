// Draws every drawable step with the same probability.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

class Uniform final : public Sampler {
 public:
  using Sampler::Sampler;

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override {
    const size_t size = ring_.size(), drawable = drawable_.count(needs_next_obs);
    const auto any_stored = [&random, size, tail = ring_.tail()](std::span<Id> part) {
      Random local = random;  // which stays in registers, since no id can be a part of it
      for (Id& id : part) id = tail + static_cast<Id>(local.below(size));
      random = local;
    };
    if (drawable == size) return any_stored(ids);
    if (2 * drawable >= size) {
      draw_by_rejection(ids, SIZE_MAX, any_stored,
                        [&](Id id) { return drawable_.allows(id, needs_next_obs); });
      return;
    }
    for (Id& rank : ids) rank = static_cast<Id>(random.below(drawable));
    drawable_.find_by_rank(ids, needs_next_obs);
  }
};

// The base of samplers that take no step twice in one batch.
class DistinctSampler : public Sampler {
 public:
  using Sampler::Sampler;

  // Draws ever larger sets of steps, until one set has enough anchors.
  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) final {
    const size_t drawable = drawable_.count(full.shape().needs_next_obs);
    for (size_t count = 2 * ids.size();; count *= 4) {
      std::vector<Id> drawn(std::min(count, drawable));
      draw(random, drawn, full.shape().needs_next_obs);
      std::erase_if(drawn, [&](Id id) { return !full.at(id); });
      if (drawn.size() >= ids.size()) {
        std::copy_n(drawn.begin(), ids.size(), ids.begin());
        return;
      }
      if (count >= drawable) full.fail_none_found("enough distinct steps with a");
    }
  }

 protected:
  // Returns how many steps can be drawn, or throws if they are too few.
  size_t require_enough(size_t count, bool needs_next_obs) const {
    const size_t drawable = drawable_.count(needs_next_obs);
    if (count > drawable) {
      fail<NotEnoughData>("can't draw ", count, " distinct steps: the buffer holds ", drawable,
                          drawable < ring_.size() ? " that can be drawn" : "");
    }
    return drawable;
  }
};

class UniformWithoutReplacement final : public DistinctSampler {
 public:
  using DistinctSampler::DistinctSampler;

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override {
    draw_distinct(random, require_enough(ids.size(), needs_next_obs), ids);
    drawable_.find_by_rank(ids, needs_next_obs);
  }
};

}  // namespace relive
