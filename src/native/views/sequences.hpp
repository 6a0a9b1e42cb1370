// Sequences: the run of steps around an anchor.
#pragma once

#include "ring/relatives.hpp"
#include "samplers/full_sequences.hpp"
#include "views/offsets.hpp"

namespace relive {

// Lists the `shape.width()` ids of each anchor's sequence. A position outside the anchor's
// `sequence_range`, or of a step that is absent from the read, gets the padding id.
inline void expand_sequences(const Ring& ring, const EpisodeIndex& index,
                             const SequenceShape& shape, std::span<const Id> anchors,
                             std::vector<Id>& ids) {
  ids.resize(anchors.size() * shape.width());
  if (shape.cross_episodes) {
    std::vector<StreamPosition> positions(ids.size());
    for (const Id anchor : anchors) {
      if (anchor != kPadding) prefetch_header(ring.row(anchor));
    }
    for (size_t row = 0; row < anchors.size(); ++row) {
      if (anchors[row] == kPadding) continue;
      const Header& step = ring.header(anchors[row]);
      const PositionRange range = index.stream_range(step);
      for (uint32_t offset = 0; offset < shape.width(); ++offset) {
        const uint32_t position = step.position - shape.burn_in + offset;
        if (range.contains(position))
          positions[row * shape.width() + offset] = {step.stream, position};
      }
    }
    index.locate(positions, ids);
  } else {
    find_relatives(ring, index, anchors, shape.width(), false, ids,
                   [&](size_t, Reach reach, std::span<int64_t> distances) {
                     int64_t steps = -int64_t{shape.burn_in};
                     for (int64_t& distance : distances) {
                       distance =
                           -reach.before <= steps && steps <= reach.after ? steps : kNoRelative;
                       ++steps;
                     }
                   });
  }
  if (!shape.needs_next_obs || !index.absent_steps()) return;
  for (Id& id : ids) {
    if (id != kPadding && is_absent(ring.header(id).flags)) id = kPadding;
  }
}

// Inserts opening rows into expanded sequences, and lists them in `openings`. An opening row comes
// before an episode's first step, has that step's `obs` as its `next_obs`, and gets the padding id.
// Steps move away from the anchor to make room, and are dropped if they no longer
// fit.
inline void insert_opening_rows(const Ring& ring, const SequenceShape& shape, std::span<Id> ids,
                                Substitutes& openings) {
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
