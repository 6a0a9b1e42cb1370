// Sequences: the run of steps around an anchor.
#pragma once

#include "samplers/full_sequences.hpp"

namespace relive {

// Lists the `shape.width()` ids of each anchor's sequence. A position outside the anchor's
// `sequence_range` gets the padding id.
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

// The opening rows of a batch. An opening row comes before an episode's first step, and holds the
// episode's first observation.
struct OpeningRows {
  std::vector<int64_t> rows;  // each one's index among the rows of all the sequences
  std::vector<Id> steps;      // the step that follows each one
};

// Inserts opening rows into expanded sequences, and lists them in `openings`. An opening row gets
// the padding id. Steps move away from the anchor to make room, and are dropped if they no longer
// fit.
inline void insert_opening_rows(const Ring& ring, const SequenceShape& shape, std::span<Id> ids,
                                OpeningRows& openings) {
  const auto begins_episode = [rows = ring.row_lookup()](Id id) {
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
      if (begins_episode(steps[step])) put_opening_row(row++, steps[step]);
      if (row < width) rows[row++] = steps[step];
    }
    for (size_t row = shape.burn_in, step = row; row > 0;) {
      rows[--row] = steps[--step];
      if (row > 0 && begins_episode(steps[step])) put_opening_row(--row, steps[step]);
    }
  }
}

}  // namespace relive
