// Takes the oldest drawable steps, in order.
#pragma once

#include <numeric>

#include "samplers/uniform.hpp"

namespace relive {

class Oldest final : public DistinctSampler {
 public:
  using DistinctSampler::DistinctSampler;

  void draw(Random&, std::span<Id> ids, bool needs_next_obs) override {
    require_enough(ids.size(), needs_next_obs);
    const Id first = drawable_.id_at_rank(0, needs_next_obs);
    // In a queue the steps follow each other, and needn't be searched for one by one.
    const bool in_a_row =
        drawable_.id_at_rank(ids.size() - 1, needs_next_obs) == first + std::ssize(ids) - 1;
    std::iota(ids.begin(), ids.end(), in_a_row ? first : 0);
    if (!in_a_row) drawable_.find_by_rank(ids, needs_next_obs);
  }
};

}  // namespace relive
