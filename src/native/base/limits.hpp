// Sizes past which input is refused. They also keep every product of two sizes within 64 bits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/errors.hpp"
#include "platform/cpu.hpp"

namespace relive {

inline constexpr size_t kMaxCapacity = (size_t{1} << 31) - 1;
inline constexpr size_t kMaxRowBytes = size_t{1} << 30;
inline constexpr size_t kMaxItemBytes = size_t{1} << 28;  // one step's value of a ragged field
inline constexpr size_t kMaxBatchBytes = size_t{1} << 34;
inline constexpr size_t kMaxStreams = size_t{1} << 20;  // for each writer
inline constexpr size_t kMaxSequence = size_t{1} << 28;
inline constexpr size_t kMaxDepth = 32;

// Throws if a list of ids is longer than `max_count`, or too long for a batch. Reading a step costs
// at least a cache line, so each id counts as one.
inline void check_id_count(size_t count, size_t max_count = SIZE_MAX) {
  if (count > std::min(max_count, kMaxBatchBytes / kCacheLine)) {
    fail("a batch of ", count, " steps or more is past the limit of ", kMaxBatchBytes >> 30,
         " GiB");
  }
}

}  // namespace relive
