// Fills a new store from a checkpoint. Unlike an add, it is told where episodes begin and end, and
// no rate limit applies.
#pragma once

#include "checkpoint/resume_state.hpp"
#include "store/rows.hpp"

namespace relive {

struct SavedSteps : Steps {
  const std::byte* is_first = nullptr;
  std::vector<int64_t> usage;  // a Drawable::Usage for each step, or none
  std::vector<PrioritySampler::PackedPriority> priorities;  // for each step, or none
};

class Restorer {
 public:
  // The store must never have held a step. The first step restored gets this id and slot.
  Restorer(Store& store, Id first_id, Slot first_slot) : store_(store) {
    store.ring.start_at(first_id, first_slot);
  }

  void append(SavedSteps& steps);
  // The episode index's number for each of the checkpoint's streams so far.
  const StreamTable& streams() const { return table_; }
  // Hands the `kept` streams over, as the table of the buffer's own writer. It releases all the
  // other streams, whose open episodes then count as cut.
  StreamTable take_streams(std::span<const KeptStream> kept);
  // Restores the counters, the sampler's state and the random state. If `sampler_state` is empty or
  // `random` is all zeros, the store keeps its own.
  void restore_state(const ResumeState& state);

 private:
  Store& store_;
  StreamTable table_;  // by the checkpoint's numbers
};

}  // namespace relive
