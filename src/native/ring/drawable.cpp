#include "ring/drawable.hpp"

#include <numeric>

namespace relive {

Drawable::Drawable(Allocator& allocator, const Ring& ring, EpisodeIndex& index, uint32_t max_uses)
    : ring_(ring),
      index_(index),
      max_uses_(max_uses),
      state_(allocator, "drawable"),
      usage_(allocator, "usage", ring.capacity()),
      retired_in_episode_(allocator, "retired in episodes", ring.capacity() + 1),
      excluded_{{allocator, "retired", ring.capacity()},
                {allocator, "no transitions", ring.capacity()}} {
  if (max_uses >= kRetiredBit) fail("max_uses is out of range");
}

void Drawable::activate() {
  if (is_active()) return;
  for (SlotSet& set : excluded_) set.commit();
  commit(0);
  compiler_barrier();
  state_->active = true;
}

void Drawable::commit(size_t steps) {
  usage_.commit(ring_.slots_used(steps));
  retired_in_episode_.commit(ring_.slots_used(steps) + 1);
}

// The steps lie in the slots from the tail's on, around the ring.
void Drawable::find_by_rank(std::span<Id> ranks, bool needs_next_obs) const {
  if (allows_all(needs_next_obs)) {
    for (Id& rank : ranks) rank += ring_.tail();
    return;
  }
  const SlotSet& excluded = excluded_[needs_next_obs];
  const auto skipped = static_cast<Id>(excluded.others_below(ring_.slot(ring_.tail())));
  const auto total = static_cast<Id>(ring_.capacity() - excluded.size());
  for (Id& rank : ranks) rank += skipped - (rank + skipped >= total ? total : 0);
  excluded.select_others(ranks);
  for (Id& slot : ranks) slot = ring_.id_in(static_cast<Slot>(slot));
}

Id Drawable::id_at_rank(size_t rank, bool needs_next_obs) const {
  auto entry = static_cast<Id>(rank);
  find_by_rank({&entry, 1}, needs_next_obs);
  return entry;
}

std::vector<Id> Drawable::ids(bool needs_next_obs) const {
  std::vector<Id> found(count(needs_next_obs));
  if (allows_all(needs_next_obs) || 32 * found.size() < ring_.size()) {
    std::iota(found.begin(), found.end(), 0);
    find_by_rank(found, needs_next_obs);
    return found;
  }
  Id id = ring_.tail();
  for (size_t kept = 0; kept < found.size(); ++id) {
    found[kept] = id;
    kept += allows(id, needs_next_obs);
  }
  return found;
}

Status Drawable::enter(Slot slot) {
  const Header& step = ring_.header_in(slot);
  const bool is_retired = usage_[slot] >= (max_uses_ ? max_uses_ : kRetiredBit);
  if (!is_retired && !is_absent(step.flags)) return Status::kTransition;
  ++state_->changes;
  excluded_[true].insert(slot);
  if (!is_retired) return Status::kAbsent;
  excluded_[false].insert(slot);
  if (retired_in_episode_[step.episode]++ == 0) index_.set_spoiled(step, true);
  return Status::kRetired;
}

Status Drawable::leave(Slot slot) {
  const Status before = status(slot);
  if (before == Status::kTransition) return before;
  ++state_->changes;
  excluded_[true].erase(slot);
  if (before == Status::kAbsent) return before;
  const Header& step = ring_.header_in(slot);
  excluded_[false].erase(slot);
  if (--retired_in_episode_[step.episode] == 0) index_.set_spoiled(step, false);
  return before;
}

void Drawable::repair() {
  if (!is_active()) return;
  commit(1);
  ++state_->changes;
  for (SlotSet& set : excluded_) set.clear();
  const size_t slots = ring_.slots_used(1);
  std::fill_n(retired_in_episode_.range(0, slots + 1), slots + 1, 0);
  for (Slot slot = 0; slot < slots; ++slot) {
    if (ring_.holds(ring_.id_in(slot))) {
      enter(slot);
    } else {
      usage_[slot] = 0;
    }
  }
}

size_t Drawable::nbytes() const {
  return is_active() ? ring_.slots_used() * sizeof(Usage) + 2 * excluded_[0].nbytes() : 0;
}

}  // namespace relive
