#include "views/episodes.hpp"

namespace relive {

EpisodeSteps list_episode_steps(const Ring& ring, const EpisodeIndex& index,
                                std::span<const Id> ids, bool needs_next_obs, size_t max_steps) {
  EpisodeSteps steps;
  size_t total = 0;
  for (const Id id : ids) {
    const uint32_t length = index.present_range(ring.header(id), needs_next_obs).length();
    steps.lengths.push_back(length);
    total += length;
    check_id_count(total, max_steps);
  }
  std::vector<StreamPosition> positions;
  positions.reserve(total);
  for (const Id id : ids) {
    const Header& step = ring.header(id);
    const PositionRange range = index.present_range(step, needs_next_obs);
    for (uint32_t position = range.first; position != range.end; ++position) {
      positions.push_back({step.stream, position});
    }
  }
  steps.ids.resize(total);
  index.locate(positions, steps.ids);
  return steps;
}

EpisodeEnds find_episode_ends(const Ring& ring, const EpisodeIndex& index,
                              std::span<const Id> earlier, Id from, Id end) {
  EpisodeEnds ends;
  const auto look_at = [&](Id id) {
    const Header& step = ring.header(id);
    if ((step.flags & (kIsLast | kCut)) == kIsLast) {
      if (index.is_whole(step)) ends.whole.push_back(id);
    } else if (!step.to_next || id + step.to_next >= end) {
      ends.unsettled.push_back(id);
    }
  };
  for (const Id id : earlier) {
    if (ring.holds(id)) look_at(id);
  }
  for (Id id = std::max(from, ring.tail()); id < std::min(end, ring.head()); ++id) look_at(id);
  return ends;
}

EpisodeTable tabulate_episodes(const Ring& ring, const EpisodeIndex& index, size_t reward_width) {
  EpisodeTable table;
  table.returns.resize(index.whole_count() * reward_width);
  std::vector<size_t> row_of;  // by the index's episode number
  for (Id id = ring.tail(); id < ring.head(); ++id) {
    const Header& step = ring.header(id);
    if (!index.is_whole(step)) continue;
    if (step.flags & kIsFirst) {
      row_of.resize(std::max<size_t>(row_of.size(), step.episode + 1));
      row_of[step.episode] = table.first_ids.size();
      table.first_ids.push_back(id);
      table.lengths.push_back(index.episode_range(step).length());
    }
    for (size_t part = 0; part < reward_width; ++part) {
      table.returns.at(row_of.at(step.episode) * reward_width + part) += step.reward()[part];
    }
  }
  return table;
}

}  // namespace relive
