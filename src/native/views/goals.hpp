// Hindsight goals: which step's outcome becomes the goal of each row.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

enum class GoalStrategy { kFuture, kFinal, kEpisode, kRandom };

struct GoalRule {
  GoalStrategy strategy;
  double ratio;
};

// For each step, the position of the step whose outcome becomes its goal, or padding if it keeps
// its own.
std::vector<StreamPosition> draw_goals(const Ring& ring, const EpisodeIndex& index,
                                       const Sampler& sampler, const GoalRule& rule, Random& random,
                                       std::span<const Id> steps);

}  // namespace relive
