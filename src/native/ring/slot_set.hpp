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

  size_t size() const { return words_[0].count; }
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
    uint64_t bits = words_[before + 1].bits;
    for (; rank > 0; --rank) bits &= bits - 1;
    return static_cast<Slot>(before * 64) + static_cast<Slot>(std::countr_zero(bits));
  }

 private:
  // Word 0 holds the total, and word i > 0 is the Fenwick node for slots from 64 (i - 1).
  struct Word {
    uint64_t bits;
    uint32_t count;
  };

  void toggle(Slot slot, uint32_t change) {
    size_t node = 1 + slot / 64;
    words_[node].bits ^= uint64_t{1} << (slot % 64);
    for (; node < words_.size(); node += node & -node) words_[node].count += change;
    words_[0].count += change;
  }

  FixedArray<Word> words_;
};

}  // namespace relive
