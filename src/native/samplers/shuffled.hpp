// Passes: each step that was stored when a pass began comes once in it, unless evicted first.
#pragma once

#include <numeric>

#include "samplers/sampler.hpp"

namespace relive {

// A pass is a Fisher-Yates shuffle, done as it is drawn, with random numbers of its own. So four
// integers describe it, and a checkpoint need not hold the order.
class Shuffled final : public Sampler {
 public:
  Shuffled(Allocator& allocator, const Ring& ring)
      : Sampler(ring),
        pass_(allocator, "pass"),
        changing_(allocator, "pass in change"),
        order_(allocator, "order", ring.capacity()) {}

  void draw(Random& random, std::span<Id> ids) override {
    draw_where(random, ids, [](Id) { return true; });
  }

  void draw_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    Id newest = ring_.head() - 1;
    while (ring_.holds(newest) && !full.at(newest)) --newest;
    if (!ring_.holds(newest)) full.fail_none_found("a");
    draw_where(random, ids, [&](Id id) { return full.at(id); });
  }

  std::vector<int64_t> state() const override {
    return {pass_->first_id, pass_->size, pass_->seed, pass_->taken};
  }

  void set_state(std::span<const int64_t> state) override {
    if (state.size() != 4 || state[0] < 0 || state[0] > ring_.head() || state[3] < 0 ||
        state[3] > state[1] || state[1] > ring_.head() - state[0]) {
      fail("the state of the pass is out of range");
    }
    // A pass over more steps than a smaller ring holds is given up.
    const bool fits = static_cast<size_t>(state[1]) <= ring_.capacity();
    begin_pass(state[0], fits ? state[1] : 0, state[2]);
    std::vector<Id> discarded(1024);
    for (int64_t left = fits ? state[3] : 0; left > 0;) {
      left -= static_cast<int64_t>(
          take(std::span(discarded).first(static_cast<size_t>(std::min<int64_t>(left, 1024)))));
    }
  }

  // A pass that a process has died in may have lost a step, so it is given up.
  void repair() override {
    if (*changing_) *pass_ = {};
    set_changing(false);
  }

  size_t nbytes() const override { return static_cast<size_t>(pass_->size) * sizeof(uint32_t); }

 private:
  struct Pass {
    Id first_id;
    int64_t size, seed, taken;
    Random::State random;
  };

  // Some stored step must be suitable.
  template <class Suitable>
  void draw_where(Random& random, std::span<Id> ids, Suitable suitable) {
    while (!ids.empty()) {
      if (pass_->taken == pass_->size) {
        begin_pass(ring_.tail(), static_cast<int64_t>(ring_.size()),
                   static_cast<int64_t>(random.bits()));
      }
      const auto taken = ids.first(take(ids));
      const auto end = std::remove_if(taken.begin(), taken.end(),
                                      [&](Id id) { return !ring_.holds(id) || !suitable(id); });
      ids = ids.subspan(static_cast<size_t>(end - taken.begin()));
    }
  }

  void begin_pass(Id first_id, int64_t size, int64_t seed) {
    const auto count = static_cast<size_t>(size);
    order_.commit(count);
    set_changing(true);
    std::iota(order_.range(0, count), order_.range(0, count) + count, 0u);
    *pass_ = {first_id, size, seed, 0, Random::from_seed(static_cast<uint64_t>(seed)).state()};
    set_changing(false);
  }

  void set_changing(bool begins) { compiler_barrier(), *changing_ = begins, compiler_barrier(); }

  // Fills as much of `ids` as the pass has left, and returns how much that is.
  size_t take(std::span<Id> ids) {
    const auto size = static_cast<size_t>(pass_->size), taken = static_cast<size_t>(pass_->taken);
    const size_t count = std::min(ids.size(), size - taken);
    Random random(pass_->random);
    // The places are chosen first, so that their cache misses overlap.
    for (size_t index = 0; index < count; ++index) {
      const size_t place = taken + index + random.below(size - taken - index);
      prefetch(&order_[place]);
      ids[index] = static_cast<Id>(place);
    }
    set_changing(true);
    for (size_t index = 0; index < count; ++index) {
      uint32_t& chosen = order_[static_cast<size_t>(ids[index])];
      ids[index] = pass_->first_id + std::exchange(chosen, order_[taken + index]);
    }
    pass_->random = random.state();
    pass_->taken += static_cast<int64_t>(count);
    set_changing(false);
    return count;
  }

  Record<Pass> pass_;
  Record<bool> changing_;
  Array<uint32_t> order_;
};

}  // namespace relive
