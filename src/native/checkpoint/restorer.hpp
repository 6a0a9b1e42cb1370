// Fills a new store from a checkpoint. Unlike an add, it is told where episodes begin and end, and
// no rate limit applies.
#pragma once

#include "checkpoint/resume_state.hpp"
#include "store/rows.hpp"

namespace relive {

struct SavedSteps : Steps {
  const std::byte* is_first = nullptr;
  const std::byte* is_last = nullptr;
  const std::byte* is_cut = nullptr;
  std::vector<PrioritySampler::PackedPriority> priorities;  // for each step, or none
};

class Restorer {
 public:
  // The store must never have held a step. Its oldest will have this id and slot.
  Restorer(Store& store, Id first_id, Slot first_slot) : store_(store) {
    store.ring.start_at(first_id, first_slot);
  }

  void append(SavedSteps& steps);
  // The episode index's number for each of the checkpoint's streams so far.
  const StreamTable& streams() const { return table_; }
  // Returns the table of the streams that are kept, and cuts the others' episodes short.
  StreamTable take_streams(std::span<const KeptStream> kept);
  // An empty `sampler_state` and a `random` of zeros leave the store's own in place.
  void restore_state(const ResumeState& state);

 private:
  Store& store_;
  StreamTable table_;  // by the checkpoint's numbers
};

}  // namespace relive
