// Writes many steps a stage at a time: it compares them all, copies them all, and links them.
//
// A short loop over one column takes a fraction of the instructions, and its cache misses overlap.
// But old rows are overwritten before they are evicted. A shared store must survive a killed
// writer, and so can't use this.
#pragma once

#include "store/append.hpp"

namespace relive {

class RowBlock {
 public:
  static constexpr size_t kMaxRows = 16;

  // Compares and copies up to `kMaxRows` rows from `begin` on. It stops where the ring wraps.
  RowBlock(Store& store, const StreamTable& table, const NewSteps& steps, size_t begin);

  const size_t begin, end;

  // Whether `continues` holds for a row whose stream has this open step.
  bool has_compared(size_t row, Id open_step) const {
    return links_[row - begin].before == open_step;
  }
  // Whether the row's `obs` equals the `next_obs` of its stream's open step, in the leaves that lie
  // in the row.
  bool continues(size_t row) const { return !differs_[row - begin]; }

  // Adds the rows from `row` on, for as long as they need nothing but a link to their open steps.
  // Returns the first row that needs more, or `end`.
  size_t add_plain_steps(EpisodeIndex& index, size_t row) const {
    return row + index.lengthen_episodes(std::span(links_).subspan(row - begin, end - row));
  }

 private:
  void find_links(const Store& store, const StreamTable& table, const Steps& steps);
  void compare(const RowFormat& format, const Steps& steps);
  void copy(Store& store, const Steps& steps) const;
  void set_aside_special_steps(const Store& store, const NewSteps& steps);

  EpisodeIndex::Link links_[kMaxRows];  // that of a step which needs more has stream 0
  bool differs_[kMaxRows] = {};
};

}  // namespace relive
