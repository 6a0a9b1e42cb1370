// An unsigned integer of 128 bits, which can be compared and split. MSVC has none of its own.
#pragma once

#include <compare>
#include <cstdint>

namespace relive {

#ifdef _WIN32  // not only for MSVC, so that every compiler on Windows builds the same code

struct Uint128 {
  uint64_t high, low;

  auto operator<=>(const Uint128&) const = default;
};

inline Uint128 from_halves(uint64_t high, uint64_t low) { return {high, low}; }
inline uint64_t high_half(Uint128 value) { return value.high; }
inline uint64_t low_half(Uint128 value) { return value.low; }

inline Uint128 full_product(uint64_t a, uint64_t b) {
  const uint64_t a_low = a & UINT32_MAX, a_high = a >> 32, b_low = b & UINT32_MAX, b_high = b >> 32;
  const uint64_t first = a_high * b_low + (a_low * b_low >> 32);
  const uint64_t second = a_low * b_high + (first & UINT32_MAX);
  return {a_high * b_high + (first >> 32) + (second >> 32), a * b};
}

#else

__extension__ using Uint128 = unsigned __int128;

inline Uint128 from_halves(uint64_t high, uint64_t low) { return Uint128{high} << 64 | low; }
inline uint64_t high_half(Uint128 value) { return static_cast<uint64_t>(value >> 64); }
inline uint64_t low_half(Uint128 value) { return static_cast<uint64_t>(value); }
inline Uint128 full_product(uint64_t a, uint64_t b) { return Uint128{a} * b; }

#endif

}  // namespace relive
