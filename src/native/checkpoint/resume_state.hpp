// What a checkpoint holds beside the steps.
#pragma once

#include <optional>
#include <vector>

#include "base/random.hpp"
#include "ring/ring.hpp"

namespace relive {

struct ResumeState {
  Id first_id = 0;
  Slot first_slot = 0;
  size_t steps = 0;
  // `episodes` counts the episodes that have begun, and so includes those that are open.
  int64_t sampled = 0, breaks = 0, episodes = 0, stale_updates = 0;
  int64_t completed = 0;
  uint64_t copies = 0;
  // As in PrioritySampler. Without it, every explicit priority counts as given by the user.
  std::optional<Id> given_before;
  Random::State random{};
  std::vector<int64_t> sampler_state;
};

// A stream of the buffer's own writer, which goes on after the load.
struct KeptStream {
  size_t number, number_in_checkpoint;
  bool mid_episode;
};

}  // namespace relive
