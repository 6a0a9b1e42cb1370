// The processes that use a shared store.
//
// Member m holds a lock on byte m of the shared file, which the system lifts however the process
// ends. Unlike a process id, that can't be reused by a stranger, and it works across containers.
#pragma once

#include <vector>

#include "region.hpp"

namespace relive {

using Member = uint16_t;  // 0 is nobody

class Members {
 public:
  explicit Members(Allocator& allocate);
  ~Members() { leave(); }

  // 0 until `join`, and again after `leave`.
  Member own() const { return own_; }
  // Returns how many have joined before.
  uint64_t join();
  // The others will find this member gone. After a fork, it only lets go of the parent's lock.
  void leave();

  // True a few times a second, in whichever process asks first.
  bool roll_call_is_due();
  // They stay listed until they are struck off.
  std::vector<Member> gone() const;
  void strike_off(Member member) { state_->listed[member] = false; }

 private:
  struct State {
    uint64_t arrivals;
    int64_t last_roll_call;
    Member highest;
    bool listed[size_t{UINT16_MAX} + 1];
  };

  Record<State> state_;
  int file_;
  int presence_ = -1;  // the same file, opened anew, since a lock belongs to one opening
  Member own_ = 0;
};

}  // namespace relive
