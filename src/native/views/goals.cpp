#include "views/goals.hpp"

namespace relive {

std::vector<StreamPosition> draw_goals(const Ring& ring, const EpisodeIndex& index,
                                       const Sampler& sampler, const GoalRule& rule, Random& random,
                                       std::span<const Id> steps) {
  std::vector<StreamPosition> positions(steps.size());
  for (const Id id : steps) index.prefetch_episode(ring.header(id));
  const auto any_step = [&] {
    while (true) {
      const Id id = ring.tail() + static_cast<Id>(random.below(ring.size()));
      if (sampler.counts(id) || index.whole_count() == 0) return id;
    }
  };
  for (size_t row = 0; row < steps.size(); ++row) {
    const bool anywhere = rule.strategy == GoalStrategy::kRandom;
    const Header& step = ring.header(anywhere ? any_step() : steps[row]);
    PositionRange range =
        anywhere ? PositionRange{step.position, step.position + 1} : index.episode_range(step);
    if (rule.strategy == GoalStrategy::kFuture) range.first = step.position;
    if (rule.strategy == GoalStrategy::kFinal) range.first = range.end - 1;
    // A goal is drawn for every row, since a branch on the ratio couldn't be predicted. Multiplying
    // the stream by 0 turns an unwanted goal into padding.
    const uint32_t position = range.first + static_cast<uint32_t>(random.below(range.length()));
    positions[row] = {step.stream * (random.fraction() < rule.ratio), position};
    index.prefetch_bucket(positions[row]);
  }
  return positions;
}

}  // namespace relive
