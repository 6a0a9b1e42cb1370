// Sequences: the run of steps around an anchor.
#pragma once

#include "episode_index.hpp"

namespace relive {

struct SequenceShape {
  uint32_t burn_in;  // steps before the anchor
  uint32_t length;   // steps from the anchor on
  bool cross_episodes;
  bool pad;

  size_t width() const { return size_t{burn_in} + length; }
};

// The positions that a sequence around this step may use.
inline Span reach(const EpisodeIndex& index, const SequenceShape& shape, const Header& step) {
  return shape.cross_episodes ? index.stream_span(step) : index.episode_span(step);
}

// `shape.width()` ids for each anchor. Positions out of reach are padding.
inline void expand_sequences(const Ring& ring, const EpisodeIndex& index,
                             const SequenceShape& shape, std::span<const Id> anchors,
                             std::vector<Id>& ids) {
  std::vector<Place> places(anchors.size() * shape.width());
  for (const Id anchor : anchors) prefetch(ring.row(anchor));
  Place* place = places.data();
  for (const Id anchor : anchors) {
    const Header& step = ring.header(anchor);
    const Span span = reach(index, shape, step);
    for (uint32_t offset = 0; offset < shape.width(); ++offset, ++place) {
      const uint32_t position = step.position - shape.burn_in + offset;
      if (span.contains(position)) *place = {step.stream, position};
    }
  }
  ids.resize(places.size());
  index.locate(places, ids);
}

// Tells which steps anchor a sequence that needs no padding.
class FullSequences {
 public:
  FullSequences(const Ring& ring, const EpisodeIndex& index, const SequenceShape& shape)
      : ring_(ring), index_(index), shape_(shape) {}

  bool at(Id id) const {
    const Header& step = ring_.header(id);
    return anchors_in_episode(step).contains(step.position);
  }

  Span anchors_in_episode(const Header& step) const {
    const Span span = reach(index_, shape_, step);
    const Span episode = index_.episode_span(step);
    // Offsets from the start of the reach, which can't wrap.
    const int64_t first = std::max(shape_.burn_in, episode.first - span.first);
    const int64_t end =
        std::min<int64_t>(int64_t{span.length()} + 1 - shape_.length, episode.end - span.first);
    return {span.first + static_cast<uint32_t>(first),
            span.first + static_cast<uint32_t>(std::max(first, end))};
  }

  [[noreturn]] void fail_for_want_of(const char* what) const {
    fail<NotEnoughData>("pad=False needs ", what, " full window of ", shape_.width(),
                        " steps in one ", shape_.cross_episodes ? "stream" : "episode",
                        ", and the sampler finds none yet");
  }

 private:
  const Ring& ring_;
  const EpisodeIndex& index_;
  SequenceShape shape_;
};

}  // namespace relive
