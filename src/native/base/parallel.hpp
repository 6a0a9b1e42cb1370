// Shares the copying of a large batch among threads.
#pragma once

#include <cstddef>
#include <functional>

namespace relive {

// Less than this is copied before another thread could wake up.
inline constexpr size_t kMinSharedBytes = size_t{1} << 20;

void share_parts(size_t count, size_t item_bytes, const std::function<void(size_t, size_t)>& work);

// Calls `work(begin, end)` on parts that cover [0, count), perhaps from several threads at once.
// All have returned when this does, and an exception of one is thrown here.
template <class Work>
void for_each_part(size_t count, size_t item_bytes, Work work) {
  if (count * item_bytes < kMinSharedBytes) return work(0, count);
  share_parts(count, item_bytes, work);
}

}  // namespace relive
