// Changes to the steps that are stored. The save gate must have admitted them.
#pragma once

#include "store/store.hpp"

namespace relive {

// New values for one column, end to end or, for an item field, one by one.
struct ColumnValues {
  size_t column;
  const std::byte* data;
  std::vector<Bytes> items;
};

// New flags. Each array is empty, or has an entry for each id.
struct FlagValues {
  std::vector<std::byte> terminated, truncated;
};

// Throws unless each id is padding, or has been given to a step.
void require_issued(const Ring& ring, std::span<const Id> ids);

// These two skip evicted and padding ids, and return how many entries they applied.
size_t update_steps(Store& store, std::span<const Id> ids, std::span<const ColumnValues> values,
                    const FlagValues& flags);
size_t update_priorities(Store& store, std::span<const Id> ids, std::span<const double> errors);

// These two return how many steps they evicted.
size_t drop_before(Store& store, Id id);
size_t clear(Store& store);

}  // namespace relive
