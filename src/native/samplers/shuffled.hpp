// Draws in passes. A pass gives each step that was stored when it began once, unless the step is
// evicted first.
#pragma once

#include <numeric>

#include "samplers/sampler.hpp"

namespace relive {

// A pass is a Fisher-Yates shuffle, done as it is drawn, with random numbers of its own. So four
// integers describe it, and a checkpoint need not hold the order.
class Shuffled final : public Sampler {
 public:
  Shuffled(Allocator& allocator, const StoredSteps& steps)
      : Sampler(steps),
        pass_(allocator, "pass"),
        changing_(allocator, "pass in change"),
        order_(allocator, "order", steps.ring.capacity()) {}

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override {
    if (!drawable_.allows_all(needs_next_obs)) {
      draw_suitable(random, ids, [&](Id id) { return drawable_.allows(id, needs_next_obs); });
      return;
    }
    do {
      ids = draw_from_pass(random, ids, [](Id) { return true; });
    } while (!ids.empty());
  }

  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    if (!draw_suitable(random, ids, [&](Id id) { return is_drawable_anchor(id, full); })) {
      full.fail_none_found();
    }
  }

  std::vector<int64_t> state() const override {
    return {pass_->first_id, pass_->size, pass_->seed, pass_->taken};
  }

  void set_state(std::span<const int64_t> state) override {
    if (state.size() != 4 || state[0] < 0 || state[0] > ring_.head() || state[3] < 0 ||
        state[3] > state[1] || state[1] > ring_.head() - state[0]) {
      fail("the state of the pass is out of range");
    }
    // Going back within the same pass, as after a failed read, costs nothing.
    if (state[0] == pass_->first_id && state[1] == pass_->size && state[2] == pass_->seed &&
        state[3] <= pass_->shuffled) {
      pass_->taken = state[3];
      return;
    }
    // A saved pass is given up if it has more steps than this ring can hold.
    const bool fits = static_cast<size_t>(state[1]) <= ring_.capacity();
    begin_pass(state[0], fits ? state[1] : 0, state[2]);
    std::vector<Id> discarded(1024);
    for (int64_t left = fits ? state[3] : 0; left > 0;) {
      left -= static_cast<int64_t>(
          take(std::span(discarded).first(static_cast<size_t>(std::min<int64_t>(left, 1024)))));
    }
  }

  // If a process died while changing the pass, the pass may have lost a step, so it is given up.
  void repair() override {
    if (*changing_) *pass_ = {};
    set_changing(false);
  }

  void restart() override { *pass_ = {}; }

  size_t nbytes() const override { return static_cast<size_t>(pass_->size) * sizeof(uint32_t); }

 private:
  struct Pass {
    Id first_id;
    int64_t size, seed, taken;
    int64_t shuffled;  // how many entries of `order_` are settled: at least `taken`
    Random::State random;
  };

  // Fills `ids`, or returns false if no step is suitable.
  template <class Suitable>
  bool draw_suitable(Random& random, std::span<Id> ids, Suitable suitable) {
    ids = draw_from_pass(random, ids, suitable);
    if (ids.empty()) return true;
    const std::span<Id> whole_pass = ids;
    ids = draw_from_pass(random, ids, suitable);
    // If `ids` still isn't full, that call went through a whole new pass and found every suitable
    // step. Further whole passes can shuffle those, and need not search for them.
    const auto found = whole_pass.first(whole_pass.size() - ids.size());
    if (found.empty()) return false;
    for (; ids.size() >= found.size(); ids = ids.subspan(found.size())) {
      std::ranges::copy(found, ids.begin());
      random.shuffle(ids.first(found.size()));
    }
    if (!ids.empty()) draw_from_pass(random, ids, suitable);
    return true;
  }

  // Takes suitable steps from the current pass or, if that is over, from a new pass. Returns the
  // part of `ids` that the pass couldn't fill.
  template <class Suitable>
  std::span<Id> draw_from_pass(Random& random, std::span<Id> ids, Suitable suitable) {
    if (pass_->taken == pass_->size) {
      // The retired steps at either end, such as stale ones, needn't be gone through.
      const Id first = drawable_.id_at_rank(0, false);
      const Id last = drawable_.id_at_rank(drawable_.count(false) - 1, false);
      begin_pass(first, last + 1 - first, static_cast<int64_t>(random.bits()));
    }
    while (!ids.empty() && pass_->taken < pass_->size) {
      const auto taken = ids.first(take(ids));
      const auto end = std::remove_if(taken.begin(), taken.end(),
                                      [&](Id id) { return !ring_.holds(id) || !suitable(id); });
      ids = ids.subspan(static_cast<size_t>(end - taken.begin()));
    }
    return ids;
  }

  void begin_pass(Id first_id, int64_t size, int64_t seed) {
    const auto count = static_cast<size_t>(size);
    order_.commit(count);
    set_changing(true);
    std::iota(order_.range(0, count), order_.range(0, count) + count, 0u);
    *pass_ = {first_id, size, seed, 0, 0, Random::from_seed(static_cast<uint64_t>(seed)).state()};
    set_changing(false);
  }

  void set_changing(bool is_changing) {
    compiler_barrier();
    *changing_ = is_changing;
    compiler_barrier();
  }

  // Fills as much of `ids` as the pass has left, and returns how much that is.
  size_t take(std::span<Id> ids) {
    const auto size = static_cast<size_t>(pass_->size), taken = static_cast<size_t>(pass_->taken);
    const size_t count = std::min(ids.size(), size - taken);
    const auto shuffled = static_cast<size_t>(pass_->shuffled);
    const size_t more = std::max(taken + count, shuffled) - shuffled;
    Random random(pass_->random);
    // Choose every swap's partner before swapping, so that the cache misses overlap. `ids` holds
    // the partners meanwhile.
    for (size_t index = 0; index < more; ++index) {
      const size_t partner = shuffled + index + random.below(size - shuffled - index);
      prefetch(&order_[partner]);
      ids[index] = static_cast<Id>(partner);
    }
    set_changing(true);
    for (size_t index = 0; index < more; ++index) {
      std::swap(order_[shuffled + index], order_[static_cast<size_t>(ids[index])]);
    }
    for (size_t index = 0; index < count; ++index) {
      ids[index] = pass_->first_id + order_[taken + index];
    }
    pass_->random = random.state();
    pass_->shuffled += static_cast<int64_t>(more);
    pass_->taken += static_cast<int64_t>(count);
    set_changing(false);
    return count;
  }

  Record<Pass> pass_;
  Record<bool> changing_;
  Array<uint32_t> order_;
};

}  // namespace relive
