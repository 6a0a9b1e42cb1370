// Sizes past which input is refused. They also keep every product of two sizes within 64 bits.
#pragma once

#include <cstddef>

namespace relive {

inline constexpr size_t kMaxCapacity = (size_t{1} << 31) - 1;
inline constexpr size_t kMaxRowBytes = size_t{1} << 30;
inline constexpr size_t kMaxBatchBytes = size_t{1} << 34;
inline constexpr size_t kMaxStreams = size_t{1} << 20;  // for each writer
inline constexpr size_t kMaxSequence = size_t{1} << 28;
inline constexpr size_t kMaxDepth = 32;

}  // namespace relive
