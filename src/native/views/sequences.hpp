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

}  // namespace relive
