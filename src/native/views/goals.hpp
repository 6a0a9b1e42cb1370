// Hindsight goals: which step's outcome becomes the goal of each row.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

enum class GoalStrategy { kFuture, kFinal, kEpisode, kRandom };

struct GoalRule {
  GoalStrategy strategy;
  double ratio;
};

// Draws, for each step, the position of the step whose outcome becomes its goal. A step that keeps
// its own goal gets padding.
std::vector<StreamPosition> draw_goals(const Ring& ring, const EpisodeIndex& index,
                                       const Sampler& sampler, const GoalRule& rule, Random& random,
                                       std::span<const Id> steps);

}  // namespace relive
