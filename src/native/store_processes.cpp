// The part of the store that deals with processes: their coming, their going and their deaths.
#include "store.hpp"

namespace relive {

void Store::attend_fully() {
  if (closed_) fail("the buffer is closed");
  if (!members_) {
    // The files would be shared with the parent, and the lock and the index not.
    if (allocate_.uses_files()) {
      fail("a buffer with scratch_dir can't be used after a fork, unless it has shared=True");
    }
    resume();  // the thread that was saving doesn't exist here
    forked_ = false;
    return;
  }
  if (lock_.abandoned()) repair();
  if (!members_->own()) join();
  if (members_->roll_call_is_due()) call_the_roll();
}

void Store::join() {
  call_the_roll();
  arrival_ = members_->join();
  if (arrival_ > 0) {
    draws_.random = Random::from_seed(draws_.random.bits() ^ Random::from_seed(arrival_).bits());
  }
}

// It waits for a living saver, whose checkpoint must be of one moment.
void Store::call_the_roll() {
  const std::vector<Member> gone = members_ ? members_->gone() : std::vector<Member>();
  if (std::ranges::binary_search(gone, saver_->member)) *saver_ = {};
  if (gone.empty() || saver_->member) return;
  index_.release_streams_of(gone);
  keep_order();
  for (const Member member : gone) members_->strike_off(member);
}

// The rows from the tail to the head are whole, whenever the lock's holder died. All the rest
// follows from them.
void Store::repair() {
  ring_.begin_lap_if_due();
  undo_->repair();
  index_.repair();
  frames_.repair(ring_, layout_);
  sampler_->repair();
  ++counts_->repairs;
  lock_.mark_repaired();
}

void Store::close() {
  const auto guard = lock_.leave_processes();
  closed_ = true;
  if (members_) members_->leave();
  allocate_.release();
}

}  // namespace relive
