// The interface of samplers: each is told of adds and evictions, and picks ids.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/random.hpp"
#include "samplers/full_sequences.hpp"

namespace relive {

class Sampler {
 public:
  explicit Sampler(const Ring& ring) : ring_(ring) {}
  virtual ~Sampler() = default;

  // Fills `ids` with stored steps, or throws NotEnoughData. The ring is not empty.
  virtual void draw(Random& random, std::span<Id> ids) = 0;
  // Like `draw`, but only among the steps that anchor a sequence with no padding.
  virtual void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full);

  // False for a step that is still stored but counts as gone, as in an episode that an archive has
  // evicted. `draw` throws if no step counts.
  virtual bool counts(Id /*id*/) const { return true; }

  // Commits the memory for so many more steps, after which `added` and `evicted` can't fail.
  virtual void reserve(size_t /*steps*/) {}
  // Takes in a new step. `error` is the step's `priority=` argument, or null if it has none. That
  // argument is treated as a TD error.
  virtual void added(Slot /*slot*/, const double* /*error*/) {}
  virtual void evicted(Slot /*slot*/) {}
  // Makes the sampler's state fit the ring again, after a process has died in any of its methods,
  // including `repair`.
  virtual void repair() {}

  // What a checkpoint must keep, beyond the priorities and the random state.
  virtual std::vector<int64_t> state() const { return {}; }
  virtual void set_state(std::span<const int64_t> /*state*/) {
    fail("this sampler keeps no state");
  }

  // Drops any draws that are planned ahead, so that a copy of a store differs from its original.
  virtual void restart() {}

  virtual size_t nbytes() const { return 0; }

 protected:
  // The fallback of `draw_anchors`, for the ids that a few rounds of rejection have left unfilled.
  virtual void draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full);
  // Fills `ids` from its start with the proposed steps that are anchors. Returns the part of `ids`
  // that is still unfilled after `max_tries` proposals.
  std::span<Id> draw_by_rejection(std::span<Id> ids, const FullSequences& full, size_t max_tries,
                                  const std::function<void(std::span<Id>)>& propose) const;
  // The probabilities of the stored steps `ids`, up to a common factor. `ids` is oldest first. A
  // probability may be 0, and if every anchor's is, the draw throws NotEnoughData.
  virtual void relative_probabilities(std::span<const Id> /*ids*/, std::span<double> out) const {
    std::fill(out.begin(), out.end(), 1);
  }

  const Ring& ring_;
};

using SamplerFactory =
    std::function<std::unique_ptr<Sampler>(Allocator&, const Ring&, const EpisodeIndex&)>;

// An open-addressed set for up to `most` numbers below 2^32 - 1.
class NumberSet {
 public:
  explicit NumberSet(size_t most) : table_(std::bit_ceil(4 * most), 0) {}

  // Returns whether the number is new.
  bool insert(size_t number) {
    const auto entry = static_cast<uint32_t>(number + 1);
    for (size_t probe = (number * 0x9e3779b97f4a7c15u) >> 24;; ++probe) {
      uint32_t& cell = table_[probe & (table_.size() - 1)];
      if (cell == entry) return false;
      if (cell == 0) {
        cell = entry;
        return true;
      }
    }
  }

 private:
  std::vector<uint32_t> table_;
};

// Fills `out` with distinct numbers below `bound`, in O(out.size()) time. Every choice and every
// order is equally likely. `out` must be no longer than `bound`.
void draw_distinct(Random& random, size_t bound, std::span<Id> out);

// The first ids of whole episodes, drawn uniformly.
std::vector<Id> draw_episodes(const EpisodeIndex& index, Random& random, size_t count,
                              bool replace);

}  // namespace relive
