#include "samplers/sampler.hpp"

#include <numeric>

namespace relive {

// Rejection is exact, and quick unless full sequences are rare.
void Sampler::draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  const auto missing = draw_anchors_by_rejection(random, ids, full, 8 * ids.size() + 32);
  if (!missing.empty()) draw_rare_anchors(random, missing, full);
  random.shuffle(ids);
}

// Goes on rejecting until that has cost as much as a scan of the ring. Then it scans for all the
// anchors and draws among them, or finds that there are none.
void Sampler::draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  ids = draw_anchors_by_rejection(random, ids, full, ring_.size() / 16);
  if (ids.empty()) return;
  std::vector<Id> anchors = candidates(full.shape().needs_next_obs);
  std::erase_if(anchors, [&](Id id) { return !full.at(id); });
  if (!draw_among(random, ids, anchors, full.shape().needs_next_obs)) full.fail_none_found();
}

std::span<Id> Sampler::draw_anchors_by_rejection(Random& random, std::span<Id> ids,
                                                 const FullSequences& full, size_t max_tries) {
  const auto propose = [&](std::span<Id> part) {
    draw(random, part, full.shape().needs_next_obs);
    for (const Id id : part) prefetch_header(ring_.row(id));
  };
  return draw_by_rejection(ids, max_tries, propose, [&](Id id) { return full.at(id); });
}

bool Sampler::draw_among(Random& random, std::span<Id> ids, std::span<const Id> steps,
                         bool needs_next_obs) const {
  std::vector<double> totals(steps.size());
  relative_probabilities(steps, needs_next_obs, totals);
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  if (steps.empty() || totals.back() <= 0) return false;
  for (Id& id : ids) {
    const double point = totals.back() * (1 - random.fraction());
    const auto found = std::lower_bound(totals.begin(), totals.end(), point);
    id = steps[static_cast<size_t>(found - totals.begin())];
  }
  return true;
}

// Floyd's algorithm.
void draw_distinct(Random& random, size_t bound, std::span<Id> out) {
  NumberSet taken(out.size());
  size_t largest = bound - out.size();
  for (Id& chosen : out) {
    size_t number = random.below(largest + 1);
    if (!taken.insert(number)) {
      number = largest;
      taken.insert(number);
    }
    chosen = static_cast<Id>(number);
    ++largest;
  }
  random.shuffle(out);
}

namespace {

std::vector<Id> draw_episode_ranks(Random& random, size_t episodes, size_t count, bool replace) {
  check_id_count(count);
  if (!replace && count > episodes) {
    fail<NotEnoughData>("can't draw ", count, " distinct episodes: the buffer holds ", episodes,
                        " whole ones that can be drawn");
  }
  std::vector<Id> ranks(count);
  if (replace) {
    for (Id& rank : ranks) rank = static_cast<Id>(random.below(episodes));
  } else {
    draw_distinct(random, episodes, ranks);
  }
  return ranks;
}

}  // namespace

std::vector<Id> draw_episodes_among(std::span<const Id> starts, Random& random, size_t count,
                                    bool replace) {
  std::vector<Id> chosen = draw_episode_ranks(random, starts.size(), count, replace);
  for (Id& entry : chosen) entry = starts[static_cast<size_t>(entry)];
  return chosen;
}

std::vector<Id> draw_episodes(const StoredSteps& steps, Random& random, size_t count, bool replace,
                              bool needs_next_obs) {
  const EpisodeIndex& index = steps.index;
  const size_t episodes = index.drawable_episodes(needs_next_obs);
  if (index.whole_count() == 0) fail<NotEnoughData>("no episode has ended and is stored whole yet");
  if (episodes == 0) {
    fail<NotEnoughData>("every whole episode ",
                        index.listed_count() == 0
                            ? "holds a retired step"
                            : "holds a retired step, or is one row with no next_obs");
  }
  if (episodes == index.listed_count()) {
    std::vector<Id> chosen = draw_episode_ranks(random, episodes, count, replace);
    for (Id& entry : chosen) entry = index.listed_start(static_cast<size_t>(entry));
    return chosen;
  }
  std::vector<Id> starts;
  for (size_t rank = 0; rank < index.listed_count(); ++rank) {
    const Id start = index.listed_start(rank);
    if (!is_absent(steps.ring.header(start).flags)) starts.push_back(start);
  }
  return draw_episodes_among(starts, random, count, replace);
}

}  // namespace relive
