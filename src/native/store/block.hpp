// Compares and copies the values of many steps a column at a time, ahead of their bookkeeping.
//
// Short loops take a fraction of the instructions, and their cache misses overlap. But rows are
// overwritten before they are evicted, so a store that outlives a killed writer can't use this.
#pragma once

#include "store/streams.hpp"

namespace relive {

class RowBlock {
 public:
  static constexpr size_t kMaxRows = 64;

  // Takes rows from `begin` on, as far as the ring goes before it wraps.
  RowBlock(Store& store, const StreamTable& table, const Steps& steps, size_t begin);

  const Id first_id;
  const size_t begin, end;

  // Whether the row's `obs`, as far as it isn't in the frame log, was the `next_obs` of its
  // stream's open step. That must be older than the block.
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
