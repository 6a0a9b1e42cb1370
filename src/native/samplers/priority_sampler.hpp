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
  PrioritySampler(Allocator& allocator, const StoredSteps& steps, const PriorityRule& rule)
      : Sampler(steps),
        rule_(rule),
        priorities_(allocator, "priorities", ring_.capacity()),
        given_before_(allocator, "given priorities"),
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

  // The bits of p, with the sign bit set if p is explicit: given by the user, or the 1 of a step
  // that had nothing to inherit. As integers they order like p, with all explicit priorities above
  // the inherited ones. So the root of a tree of maxima is the largest explicit priority.
  using PackedPriority = uint64_t;
  PackedPriority packed(Slot slot) const { return priorities_.leaf(slot); }
  static double unpack(PackedPriority packed) { return std::bit_cast<double>(packed & ~kExplicit); }
  static bool is_explicit(PackedPriority packed) { return packed & kExplicit; }
  PackedPriority pack_error(double error) const {
    return std::bit_cast<PackedPriority>(from_error(error)) | kExplicit;
  }

  // Takes in a new step. `error` is the step's `priority=` argument, or null if it has none. After
  // `reserve`, neither this nor `evicted` can fail.
  //
  // A new step inherits the largest explicit priority. It gets an explicit 1 instead if that is 0,
  // or if the user has given no stored step a priority. Were all those steps but the first to
  // inherit their 1, a single small error on the first would starve every later step.
  void added(Slot slot, const double* error) {
    if (error) note_given(ring_.head());
    const PackedPriority largest = priorities_.root();
    const bool inherits = largest > kExplicit && *given_before_ > ring_.tail();
    insert(slot, error ? pack_error(*error) : inherits ? largest & ~kExplicit : kFirstPriority);
  }
  // One past the newest step to which the user has given a priority.
  Id given_before() const { return *given_before_; }
  void set_given_before(Id id) { *given_before_ = id; }
  void note_given(Id id) { *given_before_ = std::max(*given_before_, id + 1); }

  // Takes in the step that is about to be published.
  virtual void insert(Slot slot, PackedPriority priority) = 0;
  // Changes the priorities of stored steps. With duplicates the last wins.
  virtual void update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) = 0;

  // P(i) of a stored step in such a draw, and the least positive one in the buffer.
  virtual void probabilities(std::span<const Id> ids, bool needs_next_obs,
                             std::span<double> out) const = 0;
  virtual double least_probability(bool needs_next_obs) const = 0;

  // weight = (P(i) / P_min)^-beta
  void weigh(std::span<const double> probabilities, bool needs_next_obs, double beta,
             std::span<float> out) const {
    const double least = rule_.normalize_by_buffer
                             ? least_probability(needs_next_obs)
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
  virtual void evicted(Slot slot, Status) { priorities_.set(slot, 0); }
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
  void relative_probabilities(std::span<const Id> ids, bool needs_next_obs,
                              std::span<double> out) const override {
    probabilities(ids, needs_next_obs, out);
  }

  const PriorityRule rule_;
  WideTree<Largest> priorities_;

 private:
  static constexpr PackedPriority kExplicit = PackedPriority{1} << 63;
  static constexpr PackedPriority kFirstPriority = std::bit_cast<PackedPriority>(1.0) | kExplicit;

  double from_error(double error) const {
    return std::max(std::abs(error) + rule_.eps, rule_.floor);
  }

  Record<Id> given_before_;
  const double largest_allowed_;
};

}  // namespace relive
