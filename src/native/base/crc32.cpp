#include "base/crc32.hpp"

#include <array>
#include <cstring>

#include "platform/cpu.hpp"

namespace relive {
namespace {

// Polynomials are reflected: the highest bit is x^0.
constexpr uint32_t kPolynomial = 0xEDB88320;

constexpr uint32_t times_x(uint32_t value, size_t power) {
  for (; power > 0; --power) value = value >> 1 ^ (value & 1) * kPolynomial;
  return value;
}

// `kTables[n][byte]` is the remainder of `byte` followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) table[byte] = remainder = times_x(remainder, 8);
  }
  return tables;
}();

uint32_t by_tables(std::span<const std::byte> bytes, uint32_t remainder) {
  for (uint64_t word; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    word ^= remainder;
    remainder = 0;
    for (size_t byte = 0; byte < 8; ++byte) remainder ^= kTables[7 - byte][word >> 8 * byte & 255];
  }
  for (const std::byte byte : bytes) {
    remainder = remainder >> 8 ^ kTables[0][(remainder ^ static_cast<uint32_t>(byte)) & 255];
  }
  return remainder;
}

#ifdef RELIVE_CARRYLESS
constexpr size_t kLanes = 4, kStride = kLanes * sizeof(__m128i);

// Folds the input down to one stride by carry-less multiplication, and leaves that stride and the
// odd bytes to the tables. Each half of a lane is multiplied by the power of x that moves it one
// stride on, and added to the bytes there, which doesn't change the remainder.
RELIVE_CARRYLESS uint32_t by_folding(std::span<const std::byte> bytes, uint32_t remainder) {
  constexpr int64_t kForLow = int64_t{times_x(1u << 31, 8 * kStride + 32)} << 1;
  constexpr int64_t kForHigh = int64_t{times_x(1u << 31, 8 * kStride - 32)} << 1;
  const __m128i powers = _mm_set_epi64x(kForHigh, kForLow);
  __m128i lanes[kLanes];
  std::memcpy(lanes, bytes.data(), kStride);
  lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(static_cast<int>(remainder)));
  while ((bytes = bytes.subspan(kStride)).size() >= kStride) {
    const auto* next = reinterpret_cast<const __m128i*>(bytes.data());
    for (__m128i& lane : lanes) {
      lane = _mm_xor_si128(_mm_xor_si128(_mm_clmulepi64_si128(lane, powers, 0x00),
                                         _mm_clmulepi64_si128(lane, powers, 0x11)),
                           _mm_loadu_si128(next++));
    }
  }
  std::byte folded[kStride];
  std::memcpy(folded, lanes, kStride);
  return by_tables(bytes, by_tables(folded, 0));
}
#endif

}  // namespace

uint32_t crc32(std::span<const std::byte> bytes, uint32_t so_far) {
#ifdef RELIVE_CARRYLESS
  if (bytes.size() >= kStride && has_avx2()) return ~by_folding(bytes, ~so_far);
#endif
  return ~by_tables(bytes, ~so_far);
}

}  // namespace relive
