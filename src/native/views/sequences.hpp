// Sequences: the run of steps around an anchor.
#pragma once

#include "samplers/full_sequences.hpp"

namespace relive {

// `shape.width()` ids for each anchor. Positions out of range are padding.
inline void expand_sequences(const Ring& ring, const EpisodeIndex& index,
                             const SequenceShape& shape, std::span<const Id> anchors,
                             std::vector<Id>& ids) {
  std::vector<StreamPosition> positions(anchors.size() * shape.width());
  for (const Id anchor : anchors) prefetch(ring.row(anchor));
  StreamPosition* at = positions.data();
  for (const Id anchor : anchors) {
    const Header& step = ring.header(anchor);
    const PositionRange range = sequence_range(index, shape, step);
    for (uint32_t offset = 0; offset < shape.width(); ++offset, ++at) {
      const uint32_t position = step.position - shape.burn_in + offset;
      if (range.contains(position)) *at = {step.stream, position};
    }
  }
  ids.resize(positions.size());
  index.locate(positions, ids);
}

// The rows that come before episodes' first steps.
struct OpeningRows {
  std::vector<int64_t> rows;  // among those of all the sequences
  std::vector<Id> steps;      // the first step after each
};

// Moves the steps of expanded sequences away from their anchors, to make room for the opening rows.
// Those get the padding id, and the steps that no longer fit are dropped.
inline void insert_opening_rows(const Ring& ring, const SequenceShape& shape, std::span<Id> ids,
                                OpeningRows& openings) {
  const auto begins = [rows = ring.row_lookup()](Id id) {
    return id != kPadding && header_of(rows[id]).flags & kIsFirst;
  };
  const size_t width = shape.width();
  std::vector<Id> steps(width);
  for (size_t start = 0; start < ids.size(); start += width) {
    const std::span<Id> rows = ids.subspan(start, width);
    std::ranges::copy(rows, steps.begin());
    const auto put_opening_row = [&](size_t row, Id first_step) {
      rows[row] = kPadding;
      openings.rows.push_back(static_cast<int64_t>(start + row));
      openings.steps.push_back(first_step);
    };
    for (size_t row = shape.burn_in, step = row; row < width; ++step) {
      if (begins(steps[step])) put_opening_row(row++, steps[step]);
      if (row < width) rows[row++] = steps[step];
    }
    for (size_t row = shape.burn_in, step = row; row > 0;) {
      rows[--row] = steps[--step];
      if (row > 0 && begins(steps[step])) put_opening_row(--row, steps[step]);
    }
  }
}

}  // namespace relive
