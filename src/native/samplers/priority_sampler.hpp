// The base of samplers that keep a priority p for each step.
#pragma once

#include <cmath>

#include "samplers/sampler.hpp"
#include "samplers/wide_tree.hpp"

namespace relive {

struct PriorityRule {
  double alpha, eps, floor;
  bool normalize_by_buffer;
};

class PrioritySampler : public Sampler {
 public:
  PrioritySampler(Allocator& allocator, const Ring& ring, const PriorityRule& rule)
      : Sampler(ring),
        rule_(rule),
        priorities_(allocator, "priorities", ring.capacity()),
        // Keeps the sum of p^alpha over any buffer finite.
        largest_allowed_(std::pow(1e290, 1 / std::max(rule.alpha, 1.0))) {
    if (!(rule.alpha >= 0 && rule.eps >= 0 && rule.floor >= 0 &&
          from_error(0) <= largest_allowed_)) {
      fail("alpha, eps or floor is out of range");
    }
    priorities_.reserve(1);
  }

  // Throws unless every error gives a usable priority.
  void check(std::span<const double> errors, const char* name) const {
    for (size_t entry = 0; entry < errors.size(); ++entry) {
      if (!(std::abs(errors[entry]) <= largest_allowed_)) {
        fail<InvalidValue>(name, ": expected finite values up to ", largest_allowed_, ", got ",
                           errors[entry], " at position ", entry);
      }
    }
  }

  // The bits of p, with the sign bit set if p is explicit: given by the user, and not inherited. As
  // integers they order like p, with all explicit priorities above the rest. So the root of a tree
  // of maxima is the largest explicit priority, if there is one, which a new step inherits.
  using PackedPriority = uint64_t;
  PackedPriority packed(Slot slot) const { return priorities_.leaf(slot); }
  static double unpack(PackedPriority packed) { return std::bit_cast<double>(packed & ~kExplicit); }
  static bool is_explicit(PackedPriority packed) { return packed & kExplicit; }
  PackedPriority pack_error(double error) const {
    return std::bit_cast<PackedPriority>(from_error(error)) | kExplicit;
  }
  // Checks a priority from a checkpoint and, if it is explicit, raises it to this sampler's floor.
  PackedPriority repack(PackedPriority saved) const {
    const double priority = unpack(saved);
    check({&priority, 1}, "priority");
    if (!(saved & kExplicit)) return saved;
    return std::bit_cast<PackedPriority>(std::max(priority, rule_.floor)) | kExplicit;
  }

  void added(Slot slot, const double* error) final {
    const PackedPriority largest = priorities_.root();
    const PackedPriority inherited =
        largest & kExplicit ? largest & ~kExplicit : std::bit_cast<PackedPriority>(1.0);
    insert(slot, error ? pack_error(*error) : inherited);
  }
  // Takes in the step that is about to be published.
  virtual void insert(Slot slot, PackedPriority priority) = 0;
  // Changes the priorities of stored steps. With duplicates the last wins.
  virtual void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) = 0;

  // P(i) of a stored step, and the least positive one in the buffer.
  virtual void probabilities(std::span<const Id> ids, std::span<double> out) const = 0;
  virtual double least_probability() const = 0;

  // weight = (P(i) / P_min)^-beta
  void weigh(std::span<const double> probabilities, double beta, std::span<float> out) const {
    const double least = rule_.normalize_by_buffer
                             ? least_probability()
                             : *std::min_element(probabilities.begin(), probabilities.end());
    for (size_t row = 0; row < out.size(); ++row) {
      // The weight is float32 anyway, and `pow` is much faster on floats. So doubles are used only
      // for a ratio that is too small for a float.
      const double ratio = least / probabilities[row];
      out[row] = ratio > 1e-30 ? std::pow(static_cast<float>(ratio), static_cast<float>(beta))
                               : static_cast<float>(std::pow(ratio, beta));
    }
  }

  void reserve(size_t steps) override { priorities_.reserve(ring_.slots_used(steps)); }
  void evicted(Slot slot) override { priorities_.set(slot, 0); }
  // Rebuilds the tree from the stored steps' priorities, which are always intact. It covers one
  // slot more than the ring has used, since an unfinished add may have written there.
  void repair() override {
    reserve(1);
    priorities_.rebuild(ring_.slots_used(1), [&](Slot slot) {
      return ring_.holds(ring_.id_in(slot)) ? packed(slot) : 0;
    });
  }
  size_t nbytes() const override { return priorities_.nbytes(ring_.slots_used()); }

 protected:
  void relative_probabilities(std::span<const Id> ids, std::span<double> out) const override {
    probabilities(ids, out);
  }

  const PriorityRule rule_;
  WideTree<Largest> priorities_;

 private:
  static constexpr PackedPriority kExplicit = PackedPriority{1} << 63;

  double from_error(double error) const {
    return std::max(std::abs(error) + rule_.eps, rule_.floor);
  }

  const double largest_allowed_;
};

}  // namespace relive
