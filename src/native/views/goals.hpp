// Hindsight goals: which step's outcome becomes the goal of each row.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

enum class GoalStrategy { kFuture, kFinal, kEpisode, kRandom };

struct GoalRule {
  GoalStrategy strategy;
  double ratio;
};

// Draws, for each window, the step whose outcome becomes its goal. A window that keeps its own goal
// gets padding. So does one whose `last` step has no `next_obs`, since its reward can't be computed
// again. No goal is taken from such a step either.
void draw_goals(const StoredSteps& stored, const GoalRule& rule, Random& random,
                std::span<const Id> first, std::span<const Id> last, std::vector<Id>& goals);

}  // namespace relive
