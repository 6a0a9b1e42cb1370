#include "base/numbers.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>
#include <utility>

namespace relive {
namespace {

struct Bool {
  uint8_t byte;
};
struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

// In the order of `Number`.
using Types = std::tuple<Bool, uint8_t, uint16_t, uint32_t, uint64_t, int8_t, int16_t, int32_t,
                         int64_t, Float16, Bfloat16, float, double>;
constexpr size_t kTypes = std::tuple_size_v<Types>;
static_assert(kTypes == static_cast<size_t>(Number::kOther));

template <class T>
constexpr bool kIsNarrowFloat = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;

// The same value, in a type that C++ can compute with.
template <class T>
T widen(T value) {
  return value;
}
uint8_t widen(Bool value) { return value.byte != 0; }
float widen(Bfloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }
float widen(Float16 value) {
  const uint32_t exponent = value.bits >> 10 & 31u, fraction = value.bits & 1023u;
  const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
  const float size = exponent ? std::bit_cast<float>(wide_exponent << 23 | fraction << 13)
                              : static_cast<float>(fraction) * 0x1p-24f;
  return value.bits >> 15 ? -size : size;
}

// Casts one value, and returns whether it survived. There are no branches, so that the compiler can
// vectorise a loop of casts.
template <class From, class To>
bool cast_one(From value, To& out) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_same_v<To, Bool>) {
    out.byte = value != 0;
    return (value == 0) | (value == 1);
  } else if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
    out = static_cast<To>(value);
    return std::in_range<To>(value);
  } else if constexpr (std::is_integral_v<From>) {
    constexpr int64_t kLargest = int64_t{1} << Limits::digits;
    out = static_cast<To>(value);
    return std::cmp_less_equal(value, kLargest) & std::cmp_greater_equal(value, -kLargest);
  } else if constexpr (std::is_integral_v<To>) {
    constexpr From kEnd = 2 * static_cast<From>(Limits::max() / 2 + 1);
    const bool in_range = (value >= static_cast<From>(Limits::min())) & (value < kEnd);
    out = static_cast<To>(in_range ? value : 0);
    return in_range & (static_cast<From>(out) == value);
  } else {
    out = static_cast<To>(value);
    return (std::abs(out) != Limits::infinity()) | (static_cast<From>(out) == value);
  }
}

template <class From, class To>
bool cast_all(const std::byte* values, std::byte* out, size_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(out, values, count * sizeof(To));
    return true;
  } else if constexpr (kIsNarrowFloat<To>) {
    return false;
  } else {
    unsigned lost = 0;
    for (size_t index = 0; index < count; ++index) {
      From given;
      To result;
      std::memcpy(&given, values + index * sizeof given, sizeof given);
      const auto value = widen(given);
      lost |= !cast_one(value, result);
      // Libraries differ in how they widen a NaN.
      if constexpr (kIsNarrowFloat<From>) lost |= value != value;
      std::memcpy(out + index * sizeof result, &result, sizeof result);
    }
    return !lost;
  }
}

// `cast_all` for every pair of types, at index `from * kTypes + to`.
constexpr auto kCasts = []<size_t... pair>(std::index_sequence<pair...>) {
  return std::array{&cast_all<std::tuple_element_t<pair / kTypes, Types>,
                              std::tuple_element_t<pair % kTypes, Types>>...};
}(std::make_index_sequence<kTypes * kTypes>());

}  // namespace

bool try_cast(Number from, const std::byte* values, Number to, std::byte* out, size_t count) {
  if (from == Number::kOther || to == Number::kOther) return false;
  return kCasts[static_cast<size_t>(from) * kTypes + static_cast<size_t>(to)](values, out, count);
}

}  // namespace relive
