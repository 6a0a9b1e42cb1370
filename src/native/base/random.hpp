// Blackman and Vigna's xoshiro256++: small enough to checkpoint, and the same on every platform.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "base/errors.hpp"
#include "platform/uint128.hpp"

namespace relive {

class Random {
 public:
  using State = std::array<uint64_t, 4>;

  explicit Random(const State& state) : state_(state) {
    if (state == State{}) fail("the random state must not be all zeros");
  }

  // Spreads one number over the state, by SplitMix64.
  static Random from_seed(uint64_t seed) {
    State state;
    for (uint64_t& word : state) {
      word = seed += 0x9e3779b97f4a7c15u;
      word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9u;
      word = (word ^ word >> 27) * 0x94d049bb133111ebu;
      word ^= word >> 31;
    }
    return Random(state);
  }

  const State& state() const { return state_; }

  uint64_t bits() {
    auto& [a, b, c, d] = state_;
    const uint64_t result = std::rotl(a + d, 23) + a;
    const uint64_t shifted = b << 17;
    c ^= a;
    d ^= b;
    b ^= c;
    a ^= d;
    c ^= shifted;
    d = std::rotl(d, 45);
    return result;
  }

  // Uniform in [0, 1).
  double fraction() { return static_cast<double>(static_cast<int64_t>(bits() >> 11)) * 0x1p-53; }

  // Exactly uniform in [0, bound), by Lemire's multiply-and-reject. `bound` is positive.
  uint64_t below(uint64_t bound) {
    while (true) {
      const Uint128 product = full_product(bits(), bound);
      const uint64_t low = low_half(product);
      if (low >= bound || low >= -bound % bound) return high_half(product);
    }
  }

  template <class T>
  void shuffle(std::span<T> values) {
    for (size_t left = values.size(); left > 1; --left) {
      std::swap(values[left - 1], values[below(left)]);
    }
  }

 private:
  State state_;
};

}  // namespace relive
