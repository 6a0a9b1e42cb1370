// Every stored step alike.
#pragma once

#include <vector>

#include "sampler.hpp"

namespace relive {

// Distinct numbers below `bound`, every ordering of every choice alike, in O(count) time.
// This is Floyd's algorithm over an open-addressed set. `out` is no longer than `bound`.
inline void draw_distinct(Random& random, size_t bound, std::span<Id> out) {
  std::vector<uint32_t> taken(std::bit_ceil(4 * out.size()), 0);
  const auto claim = [&](size_t number) {
    const auto entry = static_cast<uint32_t>(number + 1);
    for (size_t probe = (number * 0x9e3779b97f4a7c15u) >> 24;; ++probe) {
      uint32_t& place = taken[probe & (taken.size() - 1)];
      if (place == entry) return false;
      if (place == 0) return place = entry, true;
    }
  };
  size_t largest = bound - out.size();
  for (Id& chosen : out) {
    size_t number = random.below(largest + 1);
    if (!claim(number)) claim(number = largest);
    chosen = static_cast<Id>(number);
    ++largest;
  }
  random.shuffle(out);
}

class Uniform final : public Sampler {
 public:
  Uniform(const Ring& ring, bool replace) : Sampler(ring), replace_(replace) {}

  void draw(Random& random, std::span<Id> ids) override {
    const size_t size = ring_.size();
    const Id tail = ring_.tail();
    if (replace_) {
      for (Id& id : ids) id = tail + static_cast<Id>(random.below(size));
      return;
    }
    if (ids.size() > size) {
      fail<NotEnoughData>("can't draw ", ids.size(), " distinct steps: the buffer holds ", size);
    }
    draw_distinct(random, size, ids);
    for (Id& id : ids) id += tail;
  }

 private:
  bool replace_;
};

}  // namespace relive
