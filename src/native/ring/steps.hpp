// The input of a write.
#pragma once

#include <vector>

#include "ring/row_format.hpp"

namespace relive {

// The steps of one write, by column. Each array has `count` entries, end to end.
struct Steps {
  size_t count = 0;
  std::vector<const std::byte*> columns;
  // A frame field's column may come as separate frames instead. Its entry in `columns` is then
  // null.
  std::vector<std::vector<Bytes>> frames;
  // An item field's column has each step's bytes here, and its entry in `columns` isn't read.
  std::vector<std::vector<Bytes>> items;
  const std::byte* terminated = nullptr;
  const std::byte* truncated = nullptr;
  // For each step, its kIsLast, kCut, kNoNextObs and kEndsRetired. If this is null, a flag ends the
  // episode.
  const std::byte* ends = nullptr;
  // Each step's stream, as the writer numbers them. A single entry serves all the steps.
  std::vector<int64_t> streams;
};

// Finds the frames of one step's value in a frame field's column. `spare` is as in `split_frames`.
inline void find_frames(const Steps& steps, size_t column, size_t row, const StackShape& stack,
                        std::byte* spare, Bytes* frames) {
  if (const std::byte* values = steps.columns[column]) {
    split_frames(stack, values + row * stack.bytes(), spare, frames);
  } else {
    std::copy_n(&steps.frames[column][row * stack.frames], stack.frames, frames);
  }
}

// A row's entry in an array that has either an entry for each row, or a single entry for all.
template <class T>
const T& entry_for(const std::vector<T>& values, size_t row) {
  return values[values.size() == 1 ? 0 : row];
}

}  // namespace relive
