// The shape of a sequence, and which steps a sampler may draw under `pad=False`.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

struct SequenceShape {
  uint32_t burn_in;  // steps before the anchor
  uint32_t length;   // steps from the anchor on
  bool cross_episodes;
  bool pad;

  size_t width() const { return size_t{burn_in} + length; }
};

// The positions that a sequence around this step may use.
inline PositionRange sequence_range(const EpisodeIndex& index, const SequenceShape& shape,
                                    const Header& step) {
  return shape.cross_episodes ? index.stream_range(step) : index.episode_range(step);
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

  PositionRange anchors_in_episode(const Header& step) const {
    const PositionRange range = sequence_range(index_, shape_, step);
    const PositionRange episode = index_.episode_range(step);
    // Offsets from the start of the range, which can't wrap.
    const int64_t first = std::max(shape_.burn_in, episode.first - range.first);
    const int64_t end =
        std::min<int64_t>(int64_t{range.length()} + 1 - shape_.length, episode.end - range.first);
    return {range.first + static_cast<uint32_t>(first),
            range.first + static_cast<uint32_t>(std::max(first, end))};
  }

  [[noreturn]] void fail_none_found(const char* what) const {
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
