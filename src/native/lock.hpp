// The one lock of a buffer.
//
// Whoever holds it runs kernel code only and never needs the GIL. So `fork` can wait for every
// lock in the process, and the child starts with whole buffers and free locks.
#pragma once

#include <pthread.h>

#include "region.hpp"

namespace relive {

class Lock {
 public:
  explicit Lock(const Allocator& allocate);
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  bool try_lock() { return pthread_mutex_trylock(&*mutex_) == 0; }
  void lock() { pthread_mutex_lock(&*mutex_); }
  void unlock() { pthread_mutex_unlock(&*mutex_); }

  // Whether this process got the lock by a fork.
  bool inherited() const { return inherited_; }
  void mark_inherited() { inherited_ = true; }

 private:
  Record<pthread_mutex_t> mutex_;
  bool inherited_ = false;
};

}  // namespace relive
