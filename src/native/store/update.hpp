// Changes to the steps that are stored. The save gate must have admitted them.
#pragma once

#include "store/store.hpp"

namespace relive {

// New values for one column, end to end.
struct ColumnValues {
  size_t column;
  const std::byte* data;
};

// Throws unless `update_steps` would take these flags, of which there are none or one for each id.
void check_terminations(const Store& store, std::span<const Id> ids,
                        std::span<const std::byte> terminated);

// These two skip evicted and padding ids, and return how many entries they applied.
size_t update_steps(Store& store, std::span<const Id> ids, std::span<const ColumnValues> values,
                    std::span<const std::byte> terminated);
size_t update_priorities(Store& store, std::span<const Id> ids, std::span<const double> errors);

// These two return how many steps they evicted.
size_t drop_before(Store& store, Id id);
size_t clear(Store& store);

}  // namespace relive
