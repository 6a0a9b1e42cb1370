// Which of the stored steps can be drawn, and how often each has been.
//
// A store in which no step is retired, counted or absent never activates this, and then it takes
// no memory and allows everything.
#pragma once

#include "ring/episode_index.hpp"

namespace relive {

enum class Status {
  kTransition,  // any draw may take it
  kAbsent,      // only draws that return no `next_obs`
  kRetired,     // by the user, or because its uses are up
};

class Drawable {
 public:
  // A step's record: how often it has been drawn, and this bit if the user has retired it.
  using Usage = uint32_t;
  static constexpr Usage kRetiredBit = Usage{1} << 31;

  // With `max_uses` 0, draws aren't counted.
  Drawable(Allocator& allocator, const Ring& ring, EpisodeIndex& index, uint32_t max_uses);

  bool is_active() const { return state_->active; }
  // Commits the memory for the stored steps. It must come before the first `enter`.
  void activate();
  // Commits the memory for so many more steps.
  void reserve(size_t steps) {
    if (is_active()) commit(steps);
  }

  Status status(Slot slot) const {
    if (!is_active() || !excluded_[true].contains(slot)) return Status::kTransition;
    return excluded_[false].contains(slot) ? Status::kRetired : Status::kAbsent;
  }
  bool allows(Id id, bool needs_next_obs) const {
    return !is_active() || !excluded_[needs_next_obs].contains(ring_.slot(id));
  }
  size_t count(bool needs_next_obs) const {
    return ring_.size() - (is_active() ? excluded_[needs_next_obs].size() : 0);
  }
  bool allows_all(bool needs_next_obs) const { return count(needs_next_obs) == ring_.size(); }
  // Replaces each rank, which is below `count`, by the id of the step that has so many older ones.
  void find_by_rank(std::span<Id> ranks, bool needs_next_obs) const;
  Id id_at_rank(size_t rank, bool needs_next_obs) const;
  // All that can be drawn, oldest first.
  std::vector<Id> ids(bool needs_next_obs) const;
  // Goes up whenever a status changes.
  uint64_t changes() const { return state_->changes; }

  uint32_t max_uses() const { return max_uses_; }
  Usage& usage(Slot slot) const { return usage_[slot]; }
  uint32_t uses(Id id) const { return is_active() ? usage_[ring_.slot(id)] & ~kRetiredBit : 0; }
  // Whether the user has retired the step, as opposed to its uses being up.
  bool was_retired(Id id) const { return is_active() && usage_[ring_.slot(id)] & kRetiredBit; }

  // A step's status follows from its usage and its flags. `leave` before either changes, or before
  // the step is unlinked, and `enter` after. Both return the status.
  Status enter(Slot slot);
  Status leave(Slot slot);

  // Builds all the rest again from the stored steps' usage and flags, after the episode index.
  void repair();
  size_t nbytes() const;

 private:
  struct State {
    bool active;
    uint64_t changes;
  };

  void commit(size_t steps);

  const Ring& ring_;
  EpisodeIndex& index_;
  const uint32_t max_uses_;
  Record<State> state_;
  Array<Usage> usage_;                  // by slot, and 0 in an empty slot
  Array<uint32_t> retired_in_episode_;  // by the episode's number
  SlotSet excluded_[2];                 // from draws without `next_obs`, and from those with it
};

}  // namespace relive
