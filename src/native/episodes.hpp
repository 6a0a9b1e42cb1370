// Views of whole episodes, and of the hindsight goals within them.
#pragma once

#include "episode_index.hpp"
#include "random.hpp"

namespace relive {

// The first ids of whole episodes, drawn uniformly.
std::vector<Id> draw_episodes(const EpisodeIndex& index, Random& random, size_t count,
                              bool replace);

struct EpisodeSteps {
  std::vector<Id> ids;  // one episode after another
  std::vector<int64_t> lengths;
};

// The stored steps of the episode that each of `members` belongs to.
EpisodeSteps list_episode_steps(const Ring& ring, const EpisodeIndex& index,
                                std::span<const Id> members);

struct EpisodeTable {
  std::vector<Id> first_ids;
  std::vector<int64_t> lengths;
  std::vector<double> returns;  // `reward_width` for each episode
};

// The whole episodes, oldest first. It reads every stored reward, since `update` may change any.
EpisodeTable tabulate_episodes(const Ring& ring, const EpisodeIndex& index, size_t reward_width);

enum class GoalStrategy { kFuture, kFinal, kEpisode, kRandom };

struct GoalRule {
  GoalStrategy strategy;
  double ratio;
};

// For each step, the place of the step whose outcome becomes its goal, or padding if it keeps its
// own.
std::vector<Place> draw_goals(const Ring& ring, const EpisodeIndex& index, const GoalRule& rule,
                              Random& random, std::span<const Id> steps);

}  // namespace relive
