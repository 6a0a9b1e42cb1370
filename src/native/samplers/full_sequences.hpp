// The shape of a sequence, and which steps a sampler may draw under `pad=False`.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

struct SequenceShape {
  uint32_t burn_in;  // rows before the anchor
  uint32_t length;   // rows from the anchor on
  bool cross_episodes;
  bool pad;
  // Whether each episode's first step has an opening row before its own row. If such a step is the
  // anchor, its opening row takes the anchor's place, at index `burn_in`.
  bool opening_rows;
  bool needs_next_obs = false;  // whether absent steps are padding

  bool operator==(const SequenceShape&) const = default;
  size_t width() const { return size_t{burn_in} + length; }
};

// The positions that a sequence around this step may use. Across episodes, some may be absent.
inline PositionRange sequence_range(const EpisodeIndex& index, const SequenceShape& shape,
                                    const Header& step) {
  return shape.cross_episodes ? index.stream_range(step)
                              : index.present_range(step, shape.needs_next_obs);
}

// Tells which steps anchor a sequence that needs no padding.
class FullSequences {
 public:
  FullSequences(const Ring& ring, const EpisodeIndex& index, const SequenceShape& shape)
      : ring_(ring), index_(index), shape_(shape) {}

  const SequenceShape& shape() const { return shape_; }
  // Whether the sequence around this step needs no padding.
  bool at(const Header& step) const { return anchors_in_episode(step).contains(step.position); }
  bool at(Id id) const { return at(ring_.header(id)); }

  // Throws unless every one of the steps is an anchor.
  void require(std::span<const Id> ids) const {
    for (const Id id : ids) {
      if (id == kPadding || !at(id))
        fail<NotEnoughData>("pad=False, but the sequence around id ", id, " needs padding");
    }
  }

  // The newest stored anchor. It throws if there is none.
  Id newest() const {
    for (Id id = ring_.head() - 1; ring_.holds(id); --id) {
      if (at(id)) return id;
    }
    fail_none_found();
  }

  // The positions of the anchors in this step's episode.
  PositionRange anchors_in_episode(const Header& step) const {
    const PositionRange range = unbroken_range(step);
    const PositionRange episode = index_.present_range(step, shape_.needs_next_obs);
    // Offsets from the start of the range, which can't wrap.
    int64_t first = episode.first - range.first, end = episode.end - range.first;
    if (first < shape_.burn_in) first = std::max(first, too_early(step));
    if (range.end - episode.end < shape_.length) {
      end = std::min(end, range.length() - too_late(step));
    }
    return {range.first + static_cast<uint32_t>(first),
            range.first + static_cast<uint32_t>(std::max(first, end))};
  }

  // How many steps at the start of this step's `unbroken_range` have too few rows before them.
  int64_t too_early(const Header& step) const {
    if (!shape_.opening_rows) return shape_.burn_in;
    const PositionRange range = unbroken_range(step);
    int64_t steps = 0;
    for (int64_t missing = shape_.burn_in; missing > 0 && steps < range.length();) {
      const auto [length, opening] = episode_at(step, range.first + static_cast<uint32_t>(steps));
      const int64_t within = std::max<int64_t>(1, missing - opening);
      if (within < length) return steps + within;
      steps += length, missing -= length + opening;
    }
    return steps;
  }

  // How many steps at the end of this step's `unbroken_range` have too few rows from them on.
  int64_t too_late(const Header& step) const {
    if (!shape_.opening_rows) return shape_.length - 1;
    const PositionRange range = unbroken_range(step);
    int64_t steps = 0;
    for (int64_t missing = shape_.length; steps < range.length();) {
      const auto [length, opening] = episode_at(step, range.end - 1 - static_cast<uint32_t>(steps));
      if (missing <= length + opening) return steps + std::min(missing, length) - 1;
      steps += length, missing -= length + opening;
    }
    return steps;
  }

  // Throws NotEnoughData. `what` goes before "full window", as in "a whole episode with a".
  [[noreturn]] void fail_none_found(const char* what = "a") const {
    fail<NotEnoughData>("pad=False needs ", what, " full window of ", shape_.width(),
                        " steps in one ", shape_.cross_episodes ? "stream" : "episode",
                        ", and the sampler finds none yet");
  }

 private:
  // The part of `sequence_range` that no absent step parts from this step's episode. It looks no
  // further than a sequence can reach.
  PositionRange unbroken_range(const Header& step) const {
    PositionRange range = sequence_range(index_, shape_, step);
    if (!shape_.cross_episodes || !shape_.needs_next_obs || !index_.absent_steps()) return range;
    const auto header_at = [&](uint32_t position) {
      return &ring_.header_in(index_.slot_at({step.stream, position}));
    };
    const PositionRange own = index_.episode_range(step);
    for (uint32_t at = own.first; at != range.first && own.first - at <= shape_.burn_in;) {
      const Header& last = *header_at(at - 1);
      if (is_absent(last.flags)) {
        range.first = at;
        break;
      }
      at = index_.episode_range(last).first;
    }
    for (const Header* within = &step;;) {
      const uint32_t end = index_.episode_range(*within).end;
      if (index_.present_range(*within, true).end != end) return {range.first, end - 1};
      if (end == range.end || end - own.end >= shape_.length) return range;
      within = header_at(end);
    }
  }

  // For the episode at a position of this step's stream: how many steps it has stored, and how many
  // opening rows (1, or 0 if its first step is evicted).
  std::pair<int64_t, int64_t> episode_at(const Header& step, uint32_t position) const {
    const Header& there = index_.episode_range(step).contains(position)
                              ? step
                              : ring_.header_in(index_.slot_at({step.stream, position}));
    return {index_.present_range(there, shape_.needs_next_obs).length(), index_.has_start(there)};
  }

  const Ring& ring_;
  const EpisodeIndex& index_;
  SequenceShape shape_;
};

}  // namespace relive
