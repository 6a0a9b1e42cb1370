// The shape of a sequence, and which steps a sampler may draw under `pad=False`.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

struct SequenceShape {
  uint32_t burn_in;  // steps before the anchor
  uint32_t length;   // steps from the anchor on
  bool cross_episodes;
  bool pad;

  bool operator==(const SequenceShape&) const = default;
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

  const SequenceShape& shape() const { return shape_; }
  bool at(const Header& step) const { return anchors_in_episode(step).contains(step.position); }
  bool at(Id id) const { return at(ring_.header(id)); }

  // The newest stored anchor. It throws if there is none.
  Id newest() const {
    for (Id id = ring_.head() - 1; ring_.holds(id); --id) {
      if (at(id)) return id;
    }
    fail_none_found();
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

  // `what` completes the message: "a whole episode with a", for one.
  [[noreturn]] void fail_none_found(const char* what = "a") const {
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
