// Compares and copies the values of many steps a column at a time, ahead of their bookkeeping.
//
// A short loop over one column takes a fraction of the instructions, and its cache misses overlap.
// But old rows are overwritten before they are evicted. A shared store must survive a killed
// writer, and so can't use this.
#pragma once

#include "store/streams.hpp"

namespace relive {

class RowBlock {
 public:
  static constexpr size_t kMaxRows = 64;

  // Compares and copies up to `kMaxRows` rows from `begin` on. It stops where the ring wraps.
  RowBlock(Store& store, const StreamTable& table, const Steps& steps, size_t begin);

  const Id first_id;
  const size_t begin, end;

  // Whether the row's `obs` equals the `next_obs` of its stream's open step, in the leaves that lie
  // in the row. The answer holds only if that open step is older than the block.
  bool continues(size_t row) const { return !differs_[row - begin]; }

  // Begins to fetch the values that lie a block further on, while this row is linked.
  static void prefetch_next(const RowFormat& format, const Steps& steps, size_t row) {
    if (row + kMaxRows >= steps.count) return;
    for (const size_t column : format.inline_columns) {
      const size_t bytes = format.columns[column].bytes;
      const std::byte* values = steps.columns[column] + (row + kMaxRows) * bytes;
      prefetch(values);
      if (bytes > kCacheLine) prefetch(values + kCacheLine);
    }
  }

 private:
  void compare(const Store& store, const StreamTable& table, const Steps& steps);
  void copy(Store& store, const Steps& steps) const;

  bool differs_[kMaxRows] = {};
};

}  // namespace relive
