// Adding steps.
#pragma once

#include "store/rows.hpp"

namespace relive {

struct NewSteps : Steps {
  // The `priority=` of each step, or one for all, or none.
  std::vector<double> priorities;
  // For each step, whether its `obs` differs from the `next_obs` of its stream's step before. It is
  // null unless the caller keeps the observations itself, and so has to compare them.
  const std::byte* breaks = nullptr;
  // Whether the steps come from another store, so that their `ends` alone end episodes.
  bool are_copies = false;
};

// Adds the steps to the streams in `table`. Returns the first of the new ids, which are
// consecutive.
Id append(Store& store, StreamTable& table, const NewSteps& steps);

}  // namespace relive
