#include "samplers/selected.hpp"

#include <unordered_map>

namespace relive {

Selected::Selected(const StoredSteps& steps, std::vector<Id> ids, const Random::State& seed)
    : Sampler(steps), state(seed, 0), ids_(std::move(ids)) {
  if (std::ranges::adjacent_find(ids_, std::greater_equal()) != ids_.end()) {
    fail("a selection's ids must ascend");
  }
  if (!ids_.empty() && (ids_.front() < 0 || ids_.back() >= ring_.head())) {
    fail("id ", ids_.front() < 0 ? ids_.front() : ids_.back(), " was never issued: the next id is ",
         ring_.head());
  }
}

std::span<const Id> Selected::stored() const {
  const bool has_all = ids_.empty() || ids_.front() >= ring_.tail();
  return {has_all ? ids_.begin() : std::ranges::lower_bound(ids_, ring_.tail()), ids_.end()};
}

const std::vector<Id>& Selected::listed(bool needs_next_obs) {
  const auto steps = stored();
  const std::tuple now(drawable_.changes(), steps.size(), needs_next_obs);
  if (listed_for_ == now) return listed_;
  listed_for_.reset();
  listed_.assign(steps.begin(), steps.end());
  std::erase_if(listed_, [&](Id id) { return !drawable_.allows(id, needs_next_obs); });
  listed_for_ = now;
  return listed_;
}

size_t Selected::count(bool needs_next_obs) {
  return drawable_.allows_all(needs_next_obs) ? stored().size() : listed(needs_next_obs).size();
}

void Selected::draw(Random& random, std::span<Id> ids, bool needs_next_obs) {
  // The places come first, so that the reads of a large set overlap.
  const auto draw_from = [&](std::span<const Id> steps, std::span<Id> part) {
    if (steps.empty()) fail_empty();
    for (Id& place : part) {
      place = static_cast<Id>(random.below(steps.size()));
      prefetch(&steps[static_cast<size_t>(place)]);
    }
    for (Id& entry : part) entry = steps[static_cast<size_t>(entry)];
  };
  if (drawable_.allows_all(needs_next_obs)) return draw_from(stored(), ids);
  ids = draw_by_rejection(
      ids, 2 * ids.size() + 32, [&](std::span<Id> part) { draw_from(stored(), part); },
      [&](Id id) { return drawable_.allows(id, needs_next_obs); });
  if (!ids.empty()) draw_from(listed(needs_next_obs), ids);
}

void Selected::fail_empty() const {
  const auto steps = stored();
  const auto is_retired = [&](Id id) { return !drawable_.allows(id, false); };
  const auto retired = static_cast<size_t>(std::ranges::count_if(steps, is_retired));
  if (ids_.empty()) fail<NotEnoughData>("the selection is empty: it was made of no ids");
  fail<NotEnoughData>("the selection is empty: of its ", ids_.size(), " steps, ",
                      ids_.size() - steps.size(), " are evicted, ", retired, " are retired and ",
                      steps.size() - retired, " have no next_obs");
}

std::vector<Id> Selected::episodes(bool needs_next_obs) {
  if (!episodes_) {
    std::vector<std::pair<Id, uint32_t>> found;
    std::unordered_map<uint32_t, size_t> place_of;  // by the episode's number
    for (const Id id : stored()) {
      const Header& step = ring_.header(id);
      if (step.flags & kIsFirst) {
        place_of[step.episode] = found.size();
        found.emplace_back(id, 0);
      }
      if (const auto place = place_of.find(step.episode); place != place_of.end()) {
        ++found[place->second].second;
      }
    }
    episodes_ = std::move(found);
  }
  std::vector<Id> starts;
  for (const auto& [start, length] : *episodes_) {
    if (!ring_.holds(start)) continue;
    const Header& step = ring_.header(start);
    if (index_.is_listed(step) && index_.episode_range(step).length() == length &&
        index_.present_range(step, needs_next_obs).length() > 0) {
      starts.push_back(start);
    }
  }
  if (starts.empty()) {
    fail<NotEnoughData>("the selection holds no whole episode that is free of retired steps");
  }
  return starts;
}

Random Selected::random_for(uint64_t branch_key) const {
  Random random(state.first);
  if (branch_key == state.second) return random;
  return Random::from_seed(random.bits() ^ Random::from_seed(branch_key).bits());
}

}  // namespace relive
