#pragma once

#include <cstdint>

namespace relive {

// The statistics that follow from nothing else. All processes add to them.
struct Counters {
  int64_t sampled, breaks, stale_updates, repairs;
};

}  // namespace relive
