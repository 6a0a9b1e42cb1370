#include "samplers/sampler.hpp"

#include <numeric>

namespace relive {

// Rejection is exact, and quick unless full sequences are rare.
void Sampler::draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  const auto missing = draw_by_rejection(ids, full, 8 * ids.size() + 32,
                                         [&](std::span<Id> part) { draw(random, part); });
  if (!missing.empty()) draw_rare_anchors(random, missing, full);
  random.shuffle(ids);
}

// Goes on rejecting until that has cost as much as a scan of the ring. Then it scans for all the
// anchors and draws among them, or finds that there are none.
void Sampler::draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  ids = draw_by_rejection(ids, full, ring_.size() / 16,
                          [&](std::span<Id> part) { draw(random, part); });
  if (ids.empty()) return;
  std::vector<Id> anchors;
  for (Id id = ring_.tail(); id < ring_.head(); ++id) {
    if (full.at(id)) anchors.push_back(id);
  }
  std::vector<double> totals(anchors.size());
  relative_probabilities(anchors, totals);
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  if (anchors.empty() || totals.back() <= 0) full.fail_none_found();
  for (Id& id : ids) {
    const double point = totals.back() * (1 - random.fraction());
    const auto found = std::lower_bound(totals.begin(), totals.end(), point);
    id = anchors[static_cast<size_t>(found - totals.begin())];
  }
}

std::span<Id> Sampler::draw_by_rejection(std::span<Id> ids, const FullSequences& full,
                                         size_t max_tries,
                                         const std::function<void(std::span<Id>)>& propose) const {
  for (size_t tries = 0; !ids.empty() && tries < max_tries;) {
    tries += ids.size();
    propose(ids);
    for (const Id id : ids) prefetch(ring_.row(id));
    ids = {std::remove_if(ids.begin(), ids.end(), [&](Id id) { return !full.at(id); }), ids.end()};
  }
  return ids;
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

std::vector<Id> draw_episodes(const EpisodeIndex& index, Random& random, size_t count,
                              bool replace) {
  check_id_count(count);
  const size_t whole = index.whole_count();
  if (whole == 0) fail<NotEnoughData>("no episode has ended and is stored whole yet");
  if (!replace && count > whole) {
    fail<NotEnoughData>("can't draw ", count, " distinct episodes: the buffer holds ", whole,
                        " whole ones");
  }
  std::vector<Id> chosen(count);
  if (replace) {
    for (Id& rank : chosen) rank = static_cast<Id>(random.below(whole));
  } else {
    draw_distinct(random, whole, chosen);
  }
  for (Id& entry : chosen) entry = index.whole_start(static_cast<size_t>(entry));
  return chosen;
}

}  // namespace relive
