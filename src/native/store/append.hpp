// Adding steps.
#pragma once

#include "store/rows.hpp"

namespace relive {

struct NewSteps : Steps {
  // The `priority=` of each step, or one for all, or none.
  std::vector<double> priorities;
  // From a caller that keeps the observations itself, and so has compared them: for each step,
  // whether its `obs` differs from the `next_obs` of its stream's step before.
  const std::byte* breaks = nullptr;
};

// Returns the first of the new ids, which are consecutive.
Id append(Store& store, StreamTable& table, const NewSteps& steps);

}  // namespace relive
