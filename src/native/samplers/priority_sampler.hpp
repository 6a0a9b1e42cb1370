// The base of samplers that keep a priority p for each step.
#pragma once

#include <cmath>

#include "sampler.hpp"
#include "wide_tree.hpp"

namespace relive {

struct PriorityRule {
  double alpha, eps, floor;
  bool normalize_by_buffer;
};

class PrioritySampler : public Sampler {
 public:
  PrioritySampler(const Allocator& allocate, const Ring& ring, const PriorityRule& rule)
      : Sampler(ring),
        rule_(rule),
        // Keeps the sum of p^alpha over any buffer finite.
        largest_allowed_(std::pow(1e290, 1 / std::max(rule.alpha, 1.0))),
        entries_(allocate, "priorities", ring.capacity()) {
    if (!(rule.alpha >= 0 && rule.eps >= 0 && rule.floor >= 0 &&
          from_error(0) <= largest_allowed_)) {
      fail("alpha, eps or floor is out of range");
    }
  }

  // Throws unless every error gives a usable priority.
  void check(std::span<const double> errors, const char* name) const {
    for (size_t entry = 0; entry < errors.size(); ++entry) {
      if (!(std::abs(errors[entry]) <= largest_allowed_)) {
        fail<Refused>(name, ": expected finite values up to ", largest_allowed_, ", got ",
                      errors[entry], " at position ", entry);
      }
    }
  }

  double priority(Slot slot) const {
    return std::bit_cast<double>(entries_.leaf(slot) & ~kExplicit);
  }

  // Sets the priorities of stored steps from checked errors. With duplicates the last wins.
  virtual void update(std::span<const Slot> slots, std::span<const double> errors) = 0;

  // P(i) of a stored step, and the least positive one in the buffer.
  virtual void probabilities(std::span<const Id> ids, std::span<double> out) const = 0;
  virtual double least_probability() const = 0;

  // weight = (P(i) / P_min)^-beta
  void weigh(std::span<const double> probabilities, double beta, std::span<float> out) const {
    const double least = rule_.normalize_by_buffer
                             ? least_probability()
                             : *std::min_element(probabilities.begin(), probabilities.end());
    for (size_t row = 0; row < out.size(); ++row) {
      // The weight is float32 anyway, and its power is much the faster, where the ratio fits.
      const double ratio = least / probabilities[row];
      out[row] = ratio > 1e-30 ? std::pow(static_cast<float>(ratio), static_cast<float>(beta))
                               : static_cast<float>(std::pow(ratio, beta));
    }
  }

  void reserve(size_t steps) override { entries_.reserve(ring_.slots_used(steps)); }
  void evicted(Slot slot) override { entries_.set(slot, 0); }
  size_t nbytes() const override { return entries_.nbytes(ring_.slots_used()); }

 protected:
  void relative_chances(std::span<const Id> ids, std::span<double> out) const override {
    probabilities(ids, out);
  }

  // Stores and returns the priority of a new step.
  double assign(Slot slot, const double* error) {
    const uint64_t largest = entries_.root();
    const uint64_t inherited =
        largest & kExplicit ? largest & ~kExplicit : std::bit_cast<uint64_t>(1.0);
    entries_.set(slot, error ? explicit_entry(*error) : inherited);
    return priority(slot);
  }

  void assign_all(std::span<const Slot> slots, std::span<const double> errors) {
    std::vector<uint64_t> entries(slots.size());
    for (size_t entry = 0; entry < slots.size(); ++entry) {
      entries[entry] = explicit_entry(errors[entry]);
    }
    entries_.set_all(slots, entries);
  }

  void prefetch_priority(Slot slot) const { entries_.prefetch_leaf(slot); }

  double from_error(double error) const {
    return std::max(std::abs(error) + rule_.eps, rule_.floor);
  }

  const PriorityRule rule_;

 private:
  // An entry is the bits of p, with the sign bit set if p was given and not inherited. As integers
  // they order like p, the explicit ones above the rest, so the root is what a new step inherits.
  static constexpr uint64_t kExplicit = uint64_t{1} << 63;

  uint64_t explicit_entry(double error) const {
    return std::bit_cast<uint64_t>(from_error(error)) | kExplicit;
  }

  const double largest_allowed_;
  WideTree<Largest> entries_;
};

}  // namespace relive
