// The types of number that arrays hold, and the casts between them that lose nothing.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace relive {

enum class Number : uint8_t {
  kBool,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kOther,
};

constexpr bool is_integer(Number type) { return type >= Number::kUint8 && type <= Number::kInt64; }
constexpr bool is_float(Number type) { return type >= Number::kFloat16 && type < Number::kOther; }

constexpr size_t size_of(Number type) {
  constexpr uint8_t kSizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 0};
  return kSizes[static_cast<size_t>(type)];
}

// The type that has this size and kind, or `kOther`. `kind` is NumPy's letter: b, u, i or f.
constexpr Number number_of(char kind, size_t bytes) {
  if (bytes != 1 && bytes != 2 && bytes != 4 && bytes != 8) return Number::kOther;
  const auto wider_than = [&](Number byte_type) {
    return static_cast<Number>(static_cast<int>(byte_type) + std::countr_zero(bytes));
  };
  if (kind == 'u') return wider_than(Number::kUint8);
  if (kind == 'i') return wider_than(Number::kInt8);
  if (kind == 'b' && bytes == 1) return Number::kBool;
  if (kind != 'f' || bytes == 1) return Number::kOther;
  return bytes == 2 ? Number::kFloat16 : bytes == 4 ? Number::kFloat32 : Number::kFloat64;
}

// Casts `count` values, which need no alignment, and returns whether all are sure to have survived.
// A float may be rounded to another float type if it doesn't overflow. Every other cast must be
// exact.
//
// False doesn't prove a loss, since three rare casts are always declined: to a 16-bit float, of a
// 16-bit NaN, and of an integer past the range in which the float type holds every integer.
bool try_cast(Number from, const std::byte* values, Number to, std::byte* out, size_t count);

}  // namespace relive
