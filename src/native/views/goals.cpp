#include "views/goals.hpp"

namespace relive {
namespace {

// Any step with a real outcome that isn't retired. `fallback` is one with an outcome, for a store
// in which nearly all are terminations that have none.
Id draw_any_outcome(const StoredSteps& stored, Random& random, Id fallback) {
  const size_t count = stored.drawable.count(true);
  for (int tries = 0; count > 0 && tries < 1000; ++tries) {
    const Id id = stored.drawable.id_at_rank(random.below(count), true);
    if (!(stored.ring.header(id).flags & kNoNextObs)) return id;
  }
  return fallback;
}

}  // namespace

void draw_goals(const StoredSteps& stored, const GoalRule& rule, Random& random,
                std::span<const Id> first, std::span<const Id> last, std::vector<Id>& goals) {
  const Ring& ring = stored.ring;
  const EpisodeIndex& index = stored.index;
  goals.assign(first.size(), kPadding);
  std::vector<StreamPosition> positions;  // of the goals in episodes that have no stride
  for (const Id id : first) {
    if (id != kPadding) index.prefetch_episode(ring.header(id));
  }
  const bool anywhere = rule.strategy == GoalStrategy::kRandom;
  for (size_t row = 0; row < first.size(); ++row) {
    if (first[row] == kPadding || ring.header(last[row]).flags & kNoNextObs) continue;
    const Id id = anywhere ? draw_any_outcome(stored, random, first[row]) : first[row];
    const Header& step = ring.header(id);
    PositionRange range{step.position, step.position + 1};
    if (!anywhere) {
      range = index.episode_range(step);
      range.end -= index.lacks_final_obs(step);
    }
    if (rule.strategy == GoalStrategy::kFuture) range.first = step.position;
    if (rule.strategy == GoalStrategy::kFinal) range.first = range.end - 1;
    // A goal is drawn for every row, since a branch on the ratio couldn't be predicted. A product
    // with 0 turns an unwanted goal into padding.
    const uint32_t position = range.first + static_cast<uint32_t>(random.below(range.length()));
    const bool is_wanted = random.fraction() < rule.ratio;
    if (const int64_t stride = index.stride(step); stride || anywhere) {
      const int64_t steps = static_cast<int32_t>(position - step.position);
      goals[row] = (id + steps * stride + 1) * is_wanted - 1;
      continue;
    }
    positions.resize(first.size());
    positions[row] = {step.stream * is_wanted, position};
    index.prefetch_bucket(positions[row]);
  }
  std::vector<Id> found(positions.size());
  index.locate(positions, found);
  for (size_t row = 0; row < found.size(); ++row) goals[row] = std::max(goals[row], found[row]);
}

}  // namespace relive
