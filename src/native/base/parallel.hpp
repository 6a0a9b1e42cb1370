// Shares the copying of a large batch among threads.
#pragma once

#include <cstddef>
#include <functional>

namespace relive {

// A copy of fewer bytes is over before another thread could wake up.
inline constexpr size_t kMinSharedBytes = size_t{1} << 20;

// The part of `for_each_part` that uses threads.
void share_parts(size_t count, size_t item_bytes, const std::function<void(size_t, size_t)>& work);

// Calls `work(begin, end)` on parts that cover [0, count), perhaps from several threads at once. It
// returns once every call has, and rethrows the first exception that a call threw.
template <class Work>
void for_each_part(size_t count, size_t item_bytes, Work work) {
  if (count * item_bytes < kMinSharedBytes) return work(0, count);
  share_parts(count, item_bytes, work);
}

}  // namespace relive
