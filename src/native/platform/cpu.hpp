// What the kernel asks of the processor and the compiler, beyond standard C++.
#pragma once

#include <atomic>
#include <cstddef>

#ifdef __x86_64__
#include <immintrin.h>
#define RELIVE_AVX2 [[gnu::target("avx2")]]  // marks a function that needs `has_avx2()`
#endif

namespace relive {

inline constexpr size_t kCacheLine = 64;

__extension__ using Uint128 = unsigned __int128;

inline void prefetch(const void* address) { __builtin_prefetch(address); }

// Keeps the compiler from moving writes across, so that a killed process has made them in order.
inline void compiler_barrier() { std::atomic_signal_fence(std::memory_order_seq_cst); }

#ifdef RELIVE_AVX2
inline bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#endif

}  // namespace relive
