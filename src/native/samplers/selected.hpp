// Draws uniformly among a fixed set of steps. It belongs to no store's state, and has random
// numbers of its own, so that any number of these can lie over one store.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

class Selected final : public Sampler {
 public:
  // `ids` are ascending, and may have been evicted.
  Selected(const StoredSteps& steps, std::vector<Id> ids, const Random::State& seed);

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override;
  // Those of its steps that are still stored, and drawable.
  std::vector<Id> candidates(bool needs_next_obs) override { return listed(needs_next_obs); }
  size_t count(bool needs_next_obs);
  // The first ids of the episodes that can be drawn and lie within the set. It throws if none do.
  std::vector<Id> episodes(bool needs_next_obs);

  // The random numbers for a draw from a store whose own have this `DrawState::branch_key`. So the
  // copy in each process draws differently.
  Random random_for(uint64_t branch_key) const;
  void set_random(const Random& random, uint64_t branch_key) {
    state = {random.state(), branch_key};
  }

  std::pair<Random::State, uint64_t> state;

 private:
  std::span<const Id> stored() const;
  const std::vector<Id>& listed(bool needs_next_obs);
  [[noreturn]] void fail_empty() const;

  const std::vector<Id> ids_;
  // The last result of `listed`, and the state of the store for which it holds.
  std::vector<Id> listed_;
  std::optional<std::tuple<uint64_t, size_t, bool>> listed_for_;
  // The first id and the length of each episode whose steps so far all lie within the set.
  std::optional<std::vector<std::pair<Id, uint32_t>>> episodes_;
};

}  // namespace relive
