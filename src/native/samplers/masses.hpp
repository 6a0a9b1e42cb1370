// The masses of some of the stored steps: their sum and, if that is wanted, their least.
#pragma once

#include <cmath>
#include <optional>

#include "samplers/wide_tree.hpp"

namespace relive {

class Masses {
 public:
  // Nothing may be read before the first `reserve`.
  Masses(Allocator& allocator, size_t capacity, bool keeps_least)
      : sums(allocator, "masses", capacity) {
    if (keeps_least) least_.emplace(allocator, "least masses", capacity);
  }

  void reserve(size_t slots) {
    sums.reserve(slots);
    if (least_) least_->reserve(slots);
  }
  void set(Slot slot, double mass) {
    sums.set(slot, mass);
    if (least_) least_->set(slot, inverted(mass));
  }
  void set_all(std::span<const Slot> slots, std::span<const double> masses) {
    sums.set_all(slots, masses);
    if (!least_) return;
    for (size_t entry = 0; entry < slots.size(); ++entry) {
      least_->set(slots[entry], inverted(masses[entry]));
    }
  }
  template <class MassIn>
  void rebuild(size_t slots, MassIn mass_in) {
    sums.rebuild(slots, mass_in);
    if (least_) least_->rebuild(slots, [&](Slot slot) { return inverted(sums.leaf(slot)); });
  }

  // The least positive mass, or infinity.
  double least() const {
    return sums.root() > 0 ? std::bit_cast<double>(~least_.value().root()) : HUGE_VAL;
  }
  size_t nbytes(size_t slots) const { return sums.nbytes(slots) * (least_ ? 2 : 1); }

  WideTree<Sum> sums;

 private:
  static uint64_t inverted(double mass) { return mass > 0 ? ~std::bit_cast<uint64_t>(mass) : 0; }

  // Each leaf is the complement of a positive mass's bits, so the largest stands for the least.
  std::optional<WideTree<Largest>> least_;
};

}  // namespace relive
