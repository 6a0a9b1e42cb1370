// The least that a draw can cost: copying rows from random places, with no checks and no fields.
#include <cstdint>
#include <cstring>

extern "C" void gather(const char* rows, size_t stored, size_t stride, size_t bytes, size_t count, char* out) {
  constexpr size_t kAhead = 48;
  static uint64_t state = 1;
  const char* coming[kAhead];
  for (size_t index = 0; index < count + kAhead; ++index) {
    const char*& row = coming[index % kAhead];
    if (index >= kAhead) std::memcpy(out + (index - kAhead) * bytes, row, bytes);
    if (index >= count) continue;
    state = state * 6364136223846793005u + 1442695040888963407u;
    row = rows + ((state >> 32) * stored >> 32) * stride;
    for (size_t at = 0; at < bytes && at < 640; at += 64) __builtin_prefetch(row + at, 0, 2);
  }
}
