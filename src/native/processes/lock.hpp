// The one lock of a buffer.
//
// Whoever holds it runs kernel code only and never needs the GIL. So `fork` can wait for every lock
// in the process, and the child starts with consistent buffers and free locks.
//
// The first stage is a mutex for this process's threads. A shared buffer has a second stage, for
// processes, which the system frees if its holder dies.
#pragma once

#include <functional>
#include <mutex>

#include "memory/array.hpp"
#include "platform/sharing.hpp"

namespace relive {

class Lock {
 public:
  // `after_fork` runs in the child of a fork, before anything else can. It is given `copies`.
  Lock(Allocator& allocator, std::function<void(uint64_t)> after_fork);
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  bool try_lock() {
    return threads_.try_lock() && (!shared_ || finish_locking(shared_->mutex.try_lock()));
  }
  // Gives up if another process keeps the lock for long, so that the caller can look for Ctrl-C.
  bool try_lock_patiently() {
    threads_.lock();
    return !shared_ || finish_locking(shared_->mutex.try_lock_patiently());
  }
  void unlock() {
    if (shared_) shared_->mutex.unlock();
    threads_.unlock();
  }

  // Whether a holder has died, and nobody has finished repairing what it left.
  bool needs_repair() const { return shared_ && shared_->needs_repair; }
  void mark_repaired() {
    compiler_barrier();
    shared_->needs_repair = false;
  }

  // Keeps this process's threads out, and waits for no other process.
  [[nodiscard]] std::unique_lock<std::mutex> lock_threads() { return std::unique_lock(threads_); }
  // Forgets the second stage. Call it under `lock_threads`, before the memory is unmapped.
  void detach_from_shared_memory() { shared_ = nullptr; }

  // How many copies of the store have been made: each fork counts, and the owner may count others.
  uint64_t copies = 0;

 private:
  struct SharedStage {
    platform::RobustMutex mutex;
    bool initialized, needs_repair;
  };
  friend struct ForkGuard;

  // Acts on the outcome of trying the second stage, and returns whether the lock is held. If the
  // second stage was busy, it unlocks the first.
  bool finish_locking(platform::RobustMutex::Result second_stage);

  std::mutex threads_;
  SharedStage* shared_ = nullptr;
  std::function<void(uint64_t)> after_fork_;
};

}  // namespace relive
