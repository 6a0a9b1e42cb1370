// This process's random numbers, and the count of the steps that it has drawn.
#pragma once

#include "base/random.hpp"
#include "processes/processes.hpp"
#include "store/counters.hpp"

namespace relive {

class DrawState {
 public:
  // A read works on a copy of the position, so that a read that fails has used up nothing.
  struct Position {
    Random random;
    int64_t steps = 0;
  };

  DrawState(Allocator& allocator, const Random::State& seed, const Processes& processes,
            Counters& counters)
      : processes_(processes),
        counters_(counters),
        last_drawer_(allocator, "last drawer"),
        position_{Random(seed)} {}

  const Position& position() const { return position_; }
  // Records a read that has succeeded. Given an earlier position, it takes back the reads since.
  void move_to(const Position& position) {
    counters_.sampled += position.steps - position_.steps;
    position_ = position;
    claim();
  }
  void set_random(const Random& random) { position_.random = random; }
  // Goes on with another random sequence, which is different for each key.
  void branch(uint64_t key) {
    set_random(Random::from_seed(position_.random.bits() ^ Random::from_seed(key).bits()));
    branch_key_ = key;
  }
  // The key of the last `branch`, or 0.
  uint64_t branch_key() const { return branch_key_; }

  // Records this thread as the last to draw. Returns a number that stays the same for as long as no
  // other thread draws.
  uint64_t claim() {
    const ThreadKey thread = processes_.this_thread();
    if (last_drawer_->thread != thread) *last_drawer_ = {thread, last_drawer_->changes + 1};
    return last_drawer_->changes;
  }

 private:
  struct LastDrawer {
    ThreadKey thread;
    uint64_t changes;
  };

  const Processes& processes_;
  Counters& counters_;
  Record<LastDrawer> last_drawer_;
  Position position_;
  uint64_t branch_key_ = 0;
};

}  // namespace relive
