// The processes that use a shared store.
//
// Process number n holds a lock on byte n of the shared file, which the system lifts however the
// process ends. Unlike a process id, that lock can't pass to an unrelated process, and it works
// across containers.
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

  // This process's number. It is 0 until `join`, and again after `leave`.
  ProcessNumber own() const { return own_; }
  // Gives this process a number. Returns how many joins there have been before.
  uint64_t join();
  uint64_t joins() const { return state_->joins; }
  void skip_joins(uint64_t count) { state_->joins += count; }
  // Gives up this process's number, so that the others take it for dead. In the child of a fork, it
  // leaves the parent's number alive.
  void leave();

  // Whether to look for dead processes now. It is true a few times a second, in whichever process
  // asks first.
  bool is_time_to_reap();
  // The listed processes that have died, in ascending order. Each stays listed until `remove`.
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
