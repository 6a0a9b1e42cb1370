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
  RankBased(Allocator& allocator, const StoredSteps& steps, const PriorityRule& rule)
      : PrioritySampler(allocator, steps, rule),
        law_(rule.alpha),
        transitions_(allocator, ring_.capacity()),
        with_absent_(allocator, ring_.capacity()),
        has_absent_(allocator, "has absent ranks"),
        changes_(allocator, "rank changes") {}

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override;
  void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) override;
  void probabilities(std::span<const Id> ids, bool needs_next_obs,
                     std::span<double> out) const override;
  double least_probability(bool needs_next_obs) const override {
    const size_t count = drawable_.count(needs_next_obs);
    return law_.mass(count - 1) / law_.total(count);
  }

  void reserve(size_t steps) override;
  void expect_absent_steps() override;
  void insert(Slot slot, PackedPriority priority) override;
  void changed(Slot slot, Status before) override;
  void evicted(Slot slot, Status status) override;
  void repair() override;
  size_t nbytes() const override {
    return PrioritySampler::nbytes() + transitions_.nbytes() +
           (*has_absent_ ? with_absent_.nbytes() : 0);
  }

 private:
  using Key = SortedKeys::Key;

  // Both halves are complemented, so the smallest key is the largest priority's newest step.
  static Key key(PackedPriority priority, Id id) {
    return from_halves(~std::bit_cast<uint64_t>(unpack(priority)), ~static_cast<uint64_t>(id));
  }

  const SortedKeys& keys_for(bool needs_next_obs) const {
    return *has_absent_ && !needs_next_obs ? with_absent_ : transitions_;
  }
  void insert_key(Key key, Status status);
  void erase_key(Key key, Status status);

  PowerLaw law_;
  // The keys of the steps that can be drawn with `next_obs`, and of those that can without it.
  SortedKeys transitions_, with_absent_;
  Record<bool> has_absent_;   // whether `with_absent_` is kept
  Record<uint64_t> changes_;  // counts the changes to the ranks, by any process
  // The last draw's ids and ranks, kept because `probabilities` is asked for them next. They are
  // valid while `*changes_` equals `drawn_at_`.
  std::vector<std::pair<Id, size_t>> drawn_;
  uint64_t drawn_at_ = 0;
  bool drawn_with_next_obs_ = false;
};

}  // namespace relive
