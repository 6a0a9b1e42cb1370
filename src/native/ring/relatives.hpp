// Finds steps by their distance from other steps of the same episode, in O(1) each.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

// What is stored around a step, in its episode.
struct Reach {
  int64_t before, after;
  bool has_final_obs;  // whether the last of those steps has a real `next_obs`
};

// An absent step that is asked for by its id still reaches itself.
inline Reach reach_of(const EpisodeIndex& index, const Header& step, bool needs_next_obs) {
  const PositionRange all = index.episode_range(step);
  const PositionRange range = index.present_range(step, needs_next_obs && !is_absent(step.flags));
  return {step.position - range.first, range.end - 1 - step.position,
          range.end != all.end || !index.lacks_final_obs(step)};
}

inline constexpr int64_t kNoRelative = INT64_MIN;

// Fills `ids` with `width` steps for each anchor. `choose(row, reach, distances)` says which steps
// an anchor is to have: each within the reach, or kNoRelative for padding. It isn't called for an
// anchor that is padding itself, whose entries all are.
template <class Choose>
void find_relatives(const Ring& ring, const EpisodeIndex& index, std::span<const Id> anchors,
                    size_t width, bool needs_next_obs, std::span<Id> ids, Choose choose) {
  constexpr size_t kAhead = 16;
  const auto anchor_ahead = [&](size_t row) {
    return row < anchors.size() ? anchors[row] : kPadding;
  };
  std::vector<StreamPosition> positions;  // of the steps in episodes that have no stride
  std::vector<size_t> unfound_rows;
  for (size_t row = 0; row < anchors.size(); ++row) {
    if (const Id id = anchor_ahead(row + 2 * kAhead); id != kPadding) prefetch_header(ring.row(id));
    if (const Id id = anchor_ahead(row + kAhead); id != kPadding) {
      index.prefetch_episode(ring.header(id));
    }
    const Id anchor = anchors[row];
    const std::span<Id> entries = ids.subspan(row * width, width);
    if (anchor == kPadding) {
      std::ranges::fill(entries, kPadding);
      continue;
    }
    const Header& step = ring.header(anchor);
    choose(row, reach_of(index, step, needs_next_obs), entries);
    if (const int64_t stride = index.stride(step)) {
      for (Id& entry : entries) entry = entry == kNoRelative ? kPadding : anchor + entry * stride;
      continue;
    }
    unfound_rows.push_back(row);
    for (const int64_t steps : entries) {
      const uint32_t stream = steps == kNoRelative ? 0 : step.stream;
      positions.push_back({stream, step.position + static_cast<uint32_t>(steps)});
    }
  }
  if (positions.size() == ids.size()) return index.locate(positions, ids);
  std::vector<Id> found(positions.size());
  index.locate(positions, found);
  for (size_t entry = 0; entry < unfound_rows.size(); ++entry) {
    std::copy_n(&found[entry * width], width, &ids[unfound_rows[entry] * width]);
  }
}

}  // namespace relive
