#include "processes/lock.hpp"

#include <unordered_set>

#include "platform/thread.hpp"

namespace relive {

// Holds every lock of the process across a fork.
struct ForkGuard {
  std::mutex mutex;
  std::unordered_set<Lock*> locks;

  // Never destroyed: a buffer may outlive the statics at exit.
  static ForkGuard& get() {
    static ForkGuard* const instance = [] {
      platform::on_fork(before, after, in_child);
      return new ForkGuard;
    }();
    return *instance;
  }
  static void before() {
    get().mutex.lock();
    for (Lock* lock : get().locks) {
      lock->threads_.lock();
      ++lock->copies;
    }
  }
  static void after() {
    for (Lock* lock : get().locks) lock->threads_.unlock();
    get().mutex.unlock();
  }
  static void in_child() {
    for (Lock* lock : get().locks) lock->after_fork_(lock->copies);
    after();
  }
};

bool Lock::finish_locking(platform::RobustMutex::Result second_stage) {
  using enum platform::RobustMutex::Result;
  if (second_stage == kLockedAfterDeath) shared_->needs_repair = true;
  if (second_stage == kBusy) threads_.unlock();
  return second_stage != kBusy;
}

Lock::Lock(Allocator& allocator, std::function<void(uint64_t)> after_fork)
    : after_fork_(std::move(after_fork)) {
  if (allocator.shared_file()) {
    shared_ = &*Record<SharedStage>(allocator, "lock");
    // The creator gets here before any other process has the file.
    if (!shared_->initialized) {
      shared_->mutex.initialize();
      shared_->initialized = true;
    }
  }
  const std::lock_guard guard(ForkGuard::get().mutex);
  ForkGuard::get().locks.insert(this);
}

Lock::~Lock() {
  const std::lock_guard guard(ForkGuard::get().mutex);
  ForkGuard::get().locks.erase(this);
}

}  // namespace relive
