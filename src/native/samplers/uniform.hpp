// Draws every stored step with the same probability.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

class Uniform final : public Sampler {
 public:
  using Sampler::Sampler;

  void draw(Random& random, std::span<Id> ids) override {
    const size_t size = ring_.size();
    const Id tail = ring_.tail();
    for (Id& id : ids) id = tail + static_cast<Id>(random.below(size));
  }
};

// Draws uniformly, and no step twice in one batch.
class UniformWithoutReplacement final : public Sampler {
 public:
  using Sampler::Sampler;

  void draw(Random& random, std::span<Id> ids) override {
    if (ids.size() > ring_.size()) {
      fail<NotEnoughData>("can't draw ", ids.size(), " distinct steps: the buffer holds ",
                          ring_.size());
    }
    draw_distinct(random, ring_.size(), ids);
    for (Id& id : ids) id += ring_.tail();
  }

  // Draws ever larger sets of steps, until one set has enough anchors.
  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    for (size_t count = 2 * ids.size();; count *= 4) {
      std::vector<Id> drawn(std::min(count, ring_.size()));
      draw(random, drawn);
      std::erase_if(drawn, [&](Id id) { return !full.at(id); });
      if (drawn.size() >= ids.size()) {
        std::copy_n(drawn.begin(), ids.size(), ids.begin());
        return;
      }
      if (count >= ring_.size()) full.fail_none_found("enough distinct steps with a");
    }
  }
};

}  // namespace relive
