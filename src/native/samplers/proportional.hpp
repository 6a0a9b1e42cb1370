// Draws in proportion to mass = p^alpha, one from each of `batch size` equal slices of the total.
#pragma once

#include "samplers/anchor_masses.hpp"
#include "samplers/masses.hpp"
#include "samplers/priority_sampler.hpp"

namespace relive {

class Proportional final : public PrioritySampler {
 public:
  Proportional(Allocator& allocator, const StoredSteps& steps, const PriorityRule& rule);

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override;
  void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) override;
  void probabilities(std::span<const Id> ids, bool needs_next_obs,
                     std::span<double> out) const override;
  double least_probability(bool needs_next_obs) const override;

  void reserve(size_t steps) override;
  void expect_absent_steps() override;
  void insert(Slot slot, PackedPriority priority) override;
  void changed(Slot slot, Status before) override;
  void evicted(Slot slot, Status status) override;
  void repair() override;
  size_t nbytes() const override;

 private:
  void draw_from(const WideTree<Sum>& masses, double absent_mass, Random& random,
                 std::span<Id> ids) const;
  void draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override;
  double mass_of(double priority) const;
  // The mass of the absent steps, as far as such a draw has them.
  double absent_mass(bool needs_next_obs) const {
    return *has_absent_ && !needs_next_obs ? of_absent_.sums.root() : 0;
  }
  void set_mass(Slot slot, double mass);

  struct {
    PackedPriority priority;
    double mass;
  } last_inserted_{0, 0};
  // A step has its mass in the tree of its status. A retired step has none.
  Masses of_transitions_, of_absent_;
  Record<bool> has_absent_;  // whether `of_absent_` is kept
  AnchorMasses anchor_masses_;
};

}  // namespace relive
