// Views of whole episodes.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

struct EpisodeSteps {
  std::vector<Id> ids;  // one episode after another
  std::vector<int64_t> lengths;
};

// The stored steps of the episode that each of `ids` belongs to, as far as the read has them. It
// throws if they come to more than `max_steps` in all.
EpisodeSteps list_episode_steps(const Ring& ring, const EpisodeIndex& index,
                                std::span<const Id> ids, bool needs_next_obs, size_t max_steps);

struct EpisodeEnds {
  std::vector<Id> whole;      // the last steps of whole episodes
  std::vector<Id> unsettled;  // steps that may yet become such, since none before `end` follows
};

// Looks at those of the steps `earlier`, and of the steps from `from` to `end`, that are stored.
EpisodeEnds find_episode_ends(const Ring& ring, const EpisodeIndex& index,
                              std::span<const Id> earlier, Id from, Id end);

struct EpisodeTable {
  std::vector<Id> first_ids;
  std::vector<int64_t> lengths;
  std::vector<double> returns;  // `reward_width` for each episode
};

// The whole episodes, oldest first. It reads every stored reward, since `update` may change any.
EpisodeTable tabulate_episodes(const Ring& ring, const EpisodeIndex& index, size_t reward_width);

}  // namespace relive
