// Time offsets: the steps at fixed distances from each row's, clamped to its episode.
#pragma once

#include "ring/relatives.hpp"

namespace relive {

// Entries of an array of observations that come from a step's other side: its `next_obs` where the
// array has `obs`, or the reverse.
struct Substitutes {
  std::vector<int64_t> rows;  // each one's index among the entries
  std::vector<Id> steps;

  void clear() {
    rows.clear();
    steps.clear();
  }
};

// What a list of offsets moves along. An episode of T steps has T + 1 observations.
enum class Timeline {
  kFromFirstStep,  // the steps, from a window's first
  kFromLastStep,   // the steps, from a window's last
  kFromObs,        // the observations, from that with which a window begins
  kFromNextObs,    // the observations, from that to which a window leads
};

struct Offsets {
  Timeline timeline;
  std::vector<int64_t> values;

  bool starts_at_last() const {
    return timeline == Timeline::kFromLastStep || timeline == Timeline::kFromNextObs;
  }
};

// Lists the step of each offset from each of `origins`, and whether the offset was clamped.
inline void follow_offsets(const Ring& ring, const EpisodeIndex& index, const Offsets& offsets,
                           std::span<const Id> origins, bool needs_next_obs, std::vector<Id>& ids,
                           std::vector<uint8_t>& is_pad, Substitutes& substitutes) {
  ids.resize(origins.size() * offsets.values.size());
  is_pad.assign(ids.size(), true);
  const bool from_obs = offsets.timeline == Timeline::kFromObs;
  const bool from_next_obs = offsets.timeline == Timeline::kFromNextObs;
  const std::span<const int64_t> values = offsets.values;
  const int64_t lowest = std::ranges::min(values), highest = std::ranges::max(values);
  const auto choose = [&](size_t row, Reach reach, std::span<int64_t> distances) {
    const size_t first = row * values.size();
    const int64_t least = -reach.before - from_next_obs;
    const int64_t most =
        reach.after + (from_obs && reach.has_final_obs) - (from_next_obs && !reach.has_final_obs);
    if (-reach.before <= lowest && highest <= std::min(most, reach.after)) {  // as in most rows
      std::ranges::copy(values, distances.begin());
      std::fill_n(&is_pad[first], values.size(), false);
      return;
    }
    for (size_t column = 0; column < values.size(); ++column) {
      const int64_t offset = std::clamp(values[column], least, most);
      distances[column] = std::clamp(offset, -reach.before, reach.after);
      is_pad[first + column] = offset != values[column];
      if (distances[column] != offset) {
        substitutes.rows.push_back(static_cast<int64_t>(first + column));
      }
    }
  };
  find_relatives(ring, index, origins, values.size(), needs_next_obs, ids, choose);
  for (const int64_t row : substitutes.rows)
    substitutes.steps.push_back(ids[static_cast<size_t>(row)]);
}

}  // namespace relive
