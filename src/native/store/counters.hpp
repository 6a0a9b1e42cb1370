#pragma once

#include <cstdint>

namespace relive {

// The statistics that can't be derived from the stored steps. All processes add to them.
struct Counters {
  int64_t sampled, breaks, stale_updates, repairs;
};

}  // namespace relive
