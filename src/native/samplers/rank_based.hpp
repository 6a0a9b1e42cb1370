// Draws in proportion to rank^-alpha, stratified. Ranks are exact at every size: the largest
// priority comes first, and among equals the newest step.
#pragma once

#include "samplers/priority_sampler.hpp"
#include "samplers/sorted_keys.hpp"

namespace relive {

// Sums of r^-alpha over the first ranks, and their inverse. The first `kTabulated` terms are exact.
// Each later term is taken as the integral of x^-alpha around r, which has a relative error of
// alpha (alpha + 1) / (24 r^2).
class PowerLaw {
 public:
  explicit PowerLaw(double alpha);

  // Here ranks count from 0.
  double mass(size_t rank) const { return std::pow(static_cast<double>(rank + 1), -alpha_); }
  double total(size_t count) const;
  size_t rank_at(double point, size_t count) const;

 private:
  static constexpr size_t kTabulated = 4096;
  static constexpr double kEdge = kTabulated + 0.5;

  double alpha_, tail_scale_;
  std::vector<double> sums_;
};

class RankBased final : public PrioritySampler {
 public:
  RankBased(Allocator& allocator, const Ring& ring, const PriorityRule& rule)
      : PrioritySampler(allocator, ring, rule),
        law_(rule.alpha),
        keys_(allocator, ring.capacity()),
        changes_(allocator, "rank changes") {}

  void draw(Random& random, std::span<Id> ids) override;
  void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) override;
  void probabilities(std::span<const Id> ids, std::span<double> out) const override;
  double least_probability() const override {
    return law_.mass(ring_.size() - 1) / law_.total(ring_.size());
  }

  void reserve(size_t steps) override;
  void insert(Slot slot, PackedPriority priority) override;
  void evicted(Slot slot) override;
  void repair() override;
  size_t nbytes() const override { return PrioritySampler::nbytes() + keys_.nbytes(); }

 private:
  using Key = SortedKeys::Key;

  // Both halves are complemented, so the smallest key is the largest priority's newest step.
  static Key key(PackedPriority priority, Id id) {
    return from_halves(~std::bit_cast<uint64_t>(unpack(priority)), ~static_cast<uint64_t>(id));
  }

  PowerLaw law_;
  SortedKeys keys_;
  Record<uint64_t> changes_;  // counts the changes to the ranks, by any process
  // The last draw's ids and ranks, kept because `probabilities` is asked for them next. They are
  // valid while `*changes_` equals `drawn_at_`.
  std::vector<std::pair<Id, size_t>> drawn_;
  uint64_t drawn_at_ = 0;
};

}  // namespace relive
