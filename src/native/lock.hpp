// The one lock of a buffer.
//
// Whoever holds it runs kernel code only and never needs the GIL. So `fork` can wait for every
// lock in the process, and the child starts with whole buffers and free locks.
//
// In shared memory it has a second stage, for processes, which the system frees if its holder dies.
#pragma once

#include <pthread.h>

#include <mutex>

#include "region.hpp"

namespace relive {

#ifdef __linux__
inline constexpr bool kCanShare = true;
#else
inline constexpr bool kCanShare = false;
#endif

class Lock {
 public:
  // `in_child` runs in the child of a fork, before anything else can.
  Lock(Allocator& allocate, std::function<void()> in_child);
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  bool try_lock() { return threads_.try_lock() && (!processes_ || pass_processes(false)); }
  // Gives up if another process keeps the lock for long, so that the caller can look for Ctrl-C.
  bool lock_soon() { return threads_.lock(), !processes_ || pass_processes(true); }
  void unlock() {
    if (processes_) pthread_mutex_unlock(&processes_->mutex);
    threads_.unlock();
  }

  // Whether a holder has died, and nobody has finished repairing what it left.
  bool abandoned() const { return processes_ && processes_->abandoned; }
  void mark_repaired() { keep_order(), processes_->abandoned = false; }

  // Keeps this process's threads out while the memory is given back. It waits for no other process.
  [[nodiscard]] std::unique_lock<std::mutex> leave_processes() {
    std::unique_lock guard(threads_);
    processes_ = nullptr;
    return guard;
  }

 private:
  struct Processes {
    pthread_mutex_t mutex;
    bool ready, abandoned;
  };
  friend struct ForkGuard;

  // Unlocks the first stage if it fails.
  bool pass_processes(bool patient);

  std::mutex threads_;
  Processes* processes_ = nullptr;
  std::function<void()> in_child_;
};

}  // namespace relive
