// Draws in proportion to mass = p^alpha, one from each of `batch size` equal slices of the total.
#pragma once

#include "samplers/anchor_masses.hpp"
#include "samplers/priority_sampler.hpp"

namespace relive {

class Proportional final : public PrioritySampler {
 public:
  Proportional(Allocator& allocator, const Ring& ring, const EpisodeIndex& index,
               const PriorityRule& rule);

  void draw(Random& random, std::span<Id> ids) override;
  void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) override;
  void probabilities(std::span<const Id> ids, std::span<double> out) const override;
  double least_probability() const override;

  void reserve(size_t steps) override;
  void insert(Slot slot, PackedPriority priority) override;
  void evicted(Slot slot) override;
  void repair() override;
  size_t nbytes() const override;

 private:
  void draw_from(const WideTree<Sum>& masses, Random& random, std::span<Id> ids) const;
  void draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override;
  double mass_of(double priority) const;
  void update_least(Slot slot, double mass);
  static uint64_t inverted(double mass) { return mass > 0 ? ~std::bit_cast<uint64_t>(mass) : 0; }

  struct {
    PackedPriority priority;
    double mass;
  } last_inserted_{0, 0};
  WideTree<Sum> masses_;
  AnchorMasses anchor_masses_;
  // Only if weights are normalized by the buffer. Each leaf is the complement of a positive mass's
  // bits, so the largest leaf stands for the least mass.
  std::optional<WideTree<Largest>> least_;
};

}  // namespace relive
