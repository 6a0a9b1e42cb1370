// A tree over one value for each slot, whose nodes have eight children: one cache line.
// A parent is always recomputed from its children, so rounding errors can't build up.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "ring/ring.hpp"

namespace relive {

inline constexpr size_t kFanOut = 8;

struct Sum {
  using Value = double;
  static double of(const double* v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
  }
};

struct Largest {
  using Value = uint64_t;
  static uint64_t of(const uint64_t* v) {
    using std::max;
    return max(max(max(v[0], v[1]), max(v[2], v[3])), max(max(v[4], v[5]), max(v[6], v[7])));
  }
};

template <class Combine>
class WideTree {
 public:
  using Value = typename Combine::Value;

  // Nothing may be read before the first `reserve`.
  WideTree(Allocator& allocator, const char* name, size_t capacity) {
    std::vector<size_t> widths{round_to_groups(capacity)};
    do widths.push_back(round_to_groups(widths.back() / kFanOut));
    while (widths[widths.size() - 2] > kFanOut);
    for (; !widths.empty(); widths.pop_back()) levels_.emplace_back(allocator, name, widths.back());
  }

  // Level 0 is the root and level `depth()` the leaves.
  size_t depth() const { return levels_.size() - 1; }
  Value root() const { return levels_.front()[0]; }
  Value& leaf(Slot slot) const { return levels_.back()[slot]; }

  // A level's nodes, in groups that each have one parent. Past the leaves there are none.
  struct Level {
    Value* nodes;
    size_t groups;

    Value* group(size_t parent) const {
      if (parent >= groups) fail<std::out_of_range>("node ", parent, " is outside the tree");
      return nodes + parent * kFanOut;
    }
    void prefetch_group(size_t parent) const {
      if (parent < groups) prefetch(nodes + parent * kFanOut);
    }
  };
  Level at_level(size_t number) const {
    if (number > depth()) return {};
    const Array<Value>& level = levels_[number];
    return {level.range(0, level.size()), level.size() / kFanOut};
  }

  // Commits the first `slots` leaves, and the nodes above them.
  void reserve(size_t slots) {
    if (slots <= reserved_) return;
    size_t nodes = slots;
    for (size_t level = levels_.size(); level-- > 0; nodes /= kFanOut) {
      nodes = round_to_groups(nodes);
      levels_[level].commit(nodes);
    }
    reserved_ = round_to_groups(slots);
  }
  static size_t nbytes(size_t slots) { return (slots + slots / (kFanOut - 1)) * sizeof(Value); }

  // Sets a leaf and recomputes its ancestors, up to the first that doesn't change.
  void set(Slot slot, Value value) {
    size_t index = slot;
    for (const Array<Value>* level = &levels_.back(); (*level)[index] != value; --level) {
      (*level)[index] = value;
      if (level == levels_.data()) break;
      index /= kFanOut;
      value = Combine::of(level->range(index * kFanOut, kFanOut));
    }
  }

  // Sets many leaves, and then goes up a level at a time, so that the cache misses overlap.
  void set_all(std::span<const Slot> slots, std::span<const Value> values) {
    std::vector<Slot> changed(slots.begin(), slots.end()), differs(slots.size());
    for (size_t entry = 0; entry < slots.size(); ++entry) leaf(slots[entry]) = values[entry];
    size_t count = changed.size();
    if (count == 0) return;
    Slot first = slots[0], last = slots[0];
    for (const Slot slot : slots) {
      first = std::min(first, slot);
      last = std::max(last, slot);
    }
    for (size_t level = depth(); level-- > 0;) {
      Value* const parents = at_level(level).nodes;
      const Level below = at_level(level + 1);
      first /= Slot{kFanOut};
      last /= Slot{kFanOut};
      if (last - first < count) {  // near the root, most entries share their parents
        for (Slot index = first; index <= last; ++index) {
          parents[index] = Combine::of(below.group(index));
        }
        continue;
      }
      for (size_t entry = 0; entry < count; ++entry) {
        const Slot index = changed[entry] /= Slot{kFanOut};
        const Value value = Combine::of(below.group(index));
        differs[entry] = std::bit_cast<uint64_t>(parents[index]) != std::bit_cast<uint64_t>(value);
        parents[index] = value;
      }
      // Keep only the nodes that changed. This is a separate loop, because a write whose address
      // depends on a cache miss holds up the loads after it.
      size_t kept = 0;
      for (size_t entry = 0; entry < count; ++entry) {
        changed[kept] = changed[entry];
        kept += differs[entry];
      }
      count = kept;
    }
  }

  // Sets the first `slots` leaves to `value_of(slot)`, and computes all that lies above them.
  template <class ValueOf>
  void rebuild(size_t slots, ValueOf value_of) {
    for (Slot slot = 0; slot < slots; ++slot) leaf(slot) = value_of(slot);
    for (size_t level = depth(); level-- > 0;) {
      slots = round_to_groups(slots) / kFanOut;
      for (size_t index = 0; index < slots; ++index)
        node(level, index) = Combine::of(at_level(level + 1).group(index));
    }
  }

  void prefetch_leaf(Slot slot) const {
    prefetch(&leaf(slot));
    prefetch(&node(depth() - 1, slot / kFanOut));
  }

 private:
  static size_t round_to_groups(size_t nodes) { return (nodes + kFanOut - 1) / kFanOut * kFanOut; }

  Value& node(size_t level, size_t index) const { return levels_[level][index]; }

  // Each level is an array of its own, so that each can be committed as the ring fills.
  std::vector<Array<Value>> levels_;
  size_t reserved_ = 0;
};

}  // namespace relive
