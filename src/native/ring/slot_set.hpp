// A set of slots that finds its k-th member in O(log n): a bitmap under a Fenwick tree of counts.
// Members are ranked by slot, and not by when they came, so a set that a repair has rebuilt gives
// the same draws.
#pragma once

#include <bit>

#include "ring/ring.hpp"

namespace relive {

class SlotSet {
 public:
  SlotSet(Allocator& allocator, const char* name, size_t capacity)
      : words_(allocator, name, 1 + (capacity + 63) / 64) {}

  // Nothing else may be called before this.
  void commit() { words_.commit(words_.size()); }

  size_t size() const { return words_[0].count; }
  bool contains(Slot slot) const { return words_[1 + slot / 64].bits >> (slot % 64) & 1; }
  size_t nbytes() const { return words_.nbytes(); }

  // `slot` must be absent for `insert` and present for `erase`.
  void insert(Slot slot) { toggle(slot, 1); }
  void erase(Slot slot) { toggle(slot, UINT32_MAX); }
  void clear() { std::fill_n(words_.range(0, words_.size()), words_.size(), Word{}); }

  // The member with `rank` smaller ones. `rank` is below `size()`.
  Slot select(size_t rank) const {
    size_t before = 0;
    for (size_t step = std::bit_floor(words_.size()); step > 0; step /= 2) {
      if (before + step < words_.size() && words_[before + step].count <= rank) {
        before += step;
        rank -= words_[before].count;
      }
    }
    return static_cast<Slot>(before * 64 + find_bit(words_[before + 1].bits, rank));
  }

  // How many slots below this one are not members.
  size_t others_below(Slot slot) const {
    const uint64_t lower = (uint64_t{1} << (slot % 64)) - 1;
    auto members = static_cast<size_t>(std::popcount(words_[1 + slot / 64].bits & lower));
    for (size_t node = slot / 64; node > 0; node &= node - 1) members += words_[node].count;
    return slot - members;
  }

  // Replaces each rank by the slot that is not a member, and has so many such slots below it. A
  // group of searches goes down together, since each step of one search waits for the step before.
  void select_others(std::span<int64_t> ranks) const {
    const Word* const words = words_.range(0, words_.size());
    for (size_t first = 0; first < ranks.size(); first += kSearchesAtOnce) {
      const auto group = ranks.subspan(first, std::min(kSearchesAtOnce, ranks.size() - first));
      size_t before[kSearchesAtOnce] = {};
      for (size_t step = std::bit_floor(words_.size() - 1); step > 0; step /= 2) {
        for (size_t search = 0; search < group.size(); ++search) {
          const size_t node = std::min(before[search] + step, words_.size() - 1);
          const auto others = static_cast<int64_t>(64 * step - words[node].count);
          const bool passes = (node == before[search] + step) & (others <= group[search]);
          before[search] += passes * step;
          group[search] -= passes * others;
        }
      }
      for (size_t search = 0; search < group.size(); ++search) {
        const uint64_t others = ~words_[before[search] + 1].bits;
        group[search] = static_cast<int64_t>(before[search] * 64 +
                                             find_bit(others, static_cast<size_t>(group[search])));
      }
    }
  }

 private:
  // Word 0 holds the total, and word i > 0 is the Fenwick node for slots from 64 (i - 1).
  struct Word {
    uint64_t bits;
    uint32_t count;
  };

  static constexpr size_t kSearchesAtOnce = 32;

  // The place of the set bit that has `rank` set bits below it.
  static size_t find_bit(uint64_t bits, size_t rank) {
    for (; rank > 0; --rank) bits &= bits - 1;
    return static_cast<size_t>(std::countr_zero(bits));
  }

  void toggle(Slot slot, uint32_t change) {
    size_t node = 1 + slot / 64;
    words_[node].bits ^= uint64_t{1} << (slot % 64);
    for (; node < words_.size(); node += node & -node) words_[node].count += change;
    words_[0].count += change;
  }

  Array<Word> words_;
};

}  // namespace relive
