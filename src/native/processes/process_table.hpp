// The processes that use a shared store.
//
// Process number n holds a lock on byte n of the shared file, which the system lifts however the
// process ends. Unlike a process id, that can't be reused by a stranger, and it works across
// containers.
#pragma once

#include <vector>

#include "memory/array.hpp"
#include "platform/sharing.hpp"

namespace relive {

using ProcessNumber = uint16_t;  // 0 is nobody

class ProcessTable {
 public:
  explicit ProcessTable(Allocator& allocator)
      : state_(allocator, "processes"), file_(*allocator.shared_file()) {}

  // 0 until `join`, and again after `leave`.
  ProcessNumber own() const { return own_; }
  // Returns how many have joined before.
  uint64_t join();
  // The others will take this process for dead. After a fork, the parent stays alive to them.
  void leave();

  // True a few times a second, in whichever process asks first.
  bool is_time_to_reap();
  // In ascending order. They stay listed until they are removed.
  std::vector<ProcessNumber> find_dead() const;
  void remove(ProcessNumber process) { state_->listed[process] = false; }

 private:
  struct State {
    uint64_t joins;
    int64_t last_reaped;  // in milliseconds
    ProcessNumber highest;
    bool listed[size_t{UINT16_MAX} + 1];
  };

  Record<State> state_;
  const platform::File& file_;
  platform::ByteLock alive_;
  ProcessNumber own_ = 0;
};

}  // namespace relive
