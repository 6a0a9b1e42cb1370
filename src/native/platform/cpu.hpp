// What the kernel asks of the processor and the compiler, beyond standard C++.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#if defined(_M_X64) && !defined(__GNUC__) && !defined(__clang__)
#include <immintrin.h>
#define RELIVE_AVX2  // MSVC takes any instruction anywhere
#define RELIVE_CARRYLESS
#elif defined(__x86_64__)
#include <immintrin.h>
#define RELIVE_AVX2 [[gnu::target("avx2")]]         // marks a function that needs `has_avx2()`
#define RELIVE_CARRYLESS [[gnu::target("pclmul")]]  // likewise: every AVX2 processor has PCLMUL
#endif

namespace relive {

inline constexpr size_t kCacheLine = 64;
// Past this many bytes in a row, the processor prefetches by itself.
inline constexpr size_t kMaxPrefetched = 8 * kCacheLine;

// Prefetches into the second-level cache. That cache can wait for several times as many lines at
// once as the first level, which halves the time of a draw.
inline void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or GCC may take a function that only prefetches for one that does nothing
#elif defined(_M_X64)
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1);
#endif
}

inline void prefetch(const std::byte* first, size_t bytes) {
  const std::byte* const end = first + bytes;
  for (first -= reinterpret_cast<uintptr_t>(first) % kCacheLine; first < end; first += kCacheLine) {
    prefetch(first);
  }
}

// Prefetches at a distance, which may lie past the end of the array.
inline void prefetch_past(const void* address, size_t distance) {
  prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + distance));
}

// Keeps the compiler from moving writes across this point. If the process is killed, no write after
// the barrier has been made without all the writes before it.
inline void compiler_barrier() { std::atomic_signal_fence(std::memory_order_seq_cst); }

#if defined(RELIVE_AVX2) && defined(_WIN32)
bool has_avx2();
#elif defined(RELIVE_AVX2)
inline bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#endif

}  // namespace relive
