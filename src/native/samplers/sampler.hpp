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
  // The same, given that each step anchors a sequence with no padding.
  virtual void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full);

  // False for a step that is still stored, but counts as gone. `draw` throws if all do.
  virtual bool counts(Id /*id*/) const { return true; }

  // Commits the memory for so many more steps, after which the next two can't fail.
  virtual void reserve(size_t /*steps*/) {}
  // `error` is the step's own `priority=`, which is given as a TD error is, or null.
  virtual void added(Slot /*slot*/, const double* /*error*/) {}
  virtual void evicted(Slot /*slot*/) {}
  // Makes its state fit the ring again, after a process has died in any method, this one included.
  virtual void repair() {}

  // What a checkpoint must keep, beyond the priorities and the random state.
  virtual std::vector<int64_t> state() const { return {}; }
  virtual void set_state(std::span<const int64_t> /*state*/) {
    fail("this sampler keeps no state");
  }

  // Drops what it has planned to draw, in a copy that is to differ from its original.
  virtual void restart() {}

  virtual size_t nbytes() const { return 0; }

 protected:
  // For `draw_anchors`, once a few tries for each step have not been enough.
  virtual void draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full);
  // Fills the front of `ids` with those proposals that are anchors, and returns the rest.
  std::span<Id> draw_by_rejection(std::span<Id> ids, const FullSequences& full, size_t max_tries,
                                  const std::function<void(std::span<Id>)>& propose) const;
  // The probabilities of stored steps, listed oldest first, up to a common factor. Some may be 0.
  // If all the anchors' are, the draw raises NotEnoughData.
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
      if (cell == 0) return cell = entry, true;
    }
  }

 private:
  std::vector<uint32_t> table_;
};

// Distinct numbers below `bound`, every ordering of every choice alike, in O(out.size()) time.
// `out` is no longer than `bound`.
void draw_distinct(Random& random, size_t bound, std::span<Id> out);

// The first ids of whole episodes, drawn uniformly.
std::vector<Id> draw_episodes(const EpisodeIndex& index, Random& random, size_t count,
                              bool replace);

}  // namespace relive
