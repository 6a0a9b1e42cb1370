// The input of a write.
#pragma once

#include <vector>

#include "ring/layout.hpp"

namespace relive {

// Each array has `count` entries, end to end.
struct Steps {
  size_t count = 0;
  std::vector<const std::byte*> columns;
  // A frame field's column may come as separate frames instead, and then its entry above is null.
  std::vector<std::vector<Bytes>> frames;
  const std::byte* terminated = nullptr;
  const std::byte* truncated = nullptr;
  // In the writer's own numbers. A single entry serves all the steps.
  std::vector<int64_t> streams;
};

// For an array that has an entry for each row, or one for all.
template <class T>
const T& entry_for(const std::vector<T>& values, size_t row) {
  return values[values.size() == 1 ? 0 : row];
}

}  // namespace relive
