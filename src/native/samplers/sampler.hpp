// The interface of samplers: each picks ids from among the stored steps.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/random.hpp"
#include "ring/drawable.hpp"
#include "samplers/full_sequences.hpp"

namespace relive {

// The parts of a store that a sampler looks at.
struct StoredSteps {
  const Ring& ring;
  const EpisodeIndex& index;
  const Drawable& drawable;
};

class Sampler {
 public:
  explicit Sampler(const StoredSteps& steps)
      : ring_(steps.ring), index_(steps.index), drawable_(steps.drawable) {}
  virtual ~Sampler() = default;

  // Fills `ids` with steps that are drawable, or throws NotEnoughData. The store has some such
  // step.
  virtual void draw(Random& random, std::span<Id> ids, bool needs_next_obs) = 0;
  // Like `draw`, but only among the steps that anchor a sequence with no padding.
  virtual void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full);
  // How many of a batch's ids one draw may fill while uses are counted. Of any more, some could be
  // left out and drawn again, so a sampler whose rows belong together names their number.
  virtual size_t ids_at_once(size_t batch_size) const { return batch_size; }

  // Commits the memory for so many more steps.
  virtual void reserve(size_t /*steps*/) {}
  // Commits the memory that absent steps need. It is called before the first of them comes.
  virtual void expect_absent_steps() {}
  // Is told that a stored step's flags or usage have changed, which may have changed its status.
  virtual void changed(Slot /*slot*/, Status /*before*/) {}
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
  // Fills `ids` from its start with those proposed steps that are `suitable`. Returns the part of
  // `ids` that is still unfilled after `max_tries` proposals.
  template <class Propose, class Suitable>
  std::span<Id> draw_by_rejection(std::span<Id> ids, size_t max_tries, Propose propose,
                                  Suitable suitable) const {
    for (size_t tries = 0; !ids.empty() && tries < max_tries;) {
      tries += ids.size();
      propose(ids);
      ids = {std::remove_if(ids.begin(), ids.end(), std::not_fn(suitable)), ids.end()};
    }
    return ids;
  }
  // Draws among `steps`, which are oldest first, by `relative_probabilities`. Returns false if none
  // of them has a chance.
  bool draw_among(Random& random, std::span<Id> ids, std::span<const Id> steps,
                  bool needs_next_obs) const;
  bool is_drawable_anchor(Id id, const FullSequences& full) const {
    return drawable_.allows(id, full.shape().needs_next_obs) && full.at(id);
  }
  // All the steps that `draw` might give, oldest first.
  virtual std::vector<Id> candidates(bool needs_next_obs) { return drawable_.ids(needs_next_obs); }
  // The probabilities of the drawable steps `ids`, up to a common factor. `ids` is oldest first.
  virtual void relative_probabilities(std::span<const Id> /*ids*/, bool /*needs_next_obs*/,
                                      std::span<double> out) const {
    std::fill(out.begin(), out.end(), 1);
  }

  const Ring& ring_;
  const EpisodeIndex& index_;
  const Drawable& drawable_;

 private:
  std::span<Id> draw_anchors_by_rejection(Random& random, std::span<Id> ids,
                                          const FullSequences& full, size_t max_tries);
};

using SamplerFactory = std::function<std::unique_ptr<Sampler>(Allocator&, const StoredSteps&)>;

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

// The first ids of episodes, drawn uniformly among those that can be drawn and have a step to read.
std::vector<Id> draw_episodes(const StoredSteps& steps, Random& random, size_t count, bool replace,
                              bool needs_next_obs);
// The same, among the episodes that begin at `starts`.
std::vector<Id> draw_episodes_among(std::span<const Id> starts, Random& random, size_t count,
                                    bool replace);

}  // namespace relive
