#include "lock.hpp"

#include <mutex>
#include <unordered_set>

namespace relive {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<Lock*> locks;
};

Registry& registry();

void before_fork() {
  registry().mutex.lock();
  for (Lock* lock : registry().locks) lock->lock();
}

void after_fork() {
  for (Lock* lock : registry().locks) lock->unlock();
  registry().mutex.unlock();
}

void in_child() {
  for (Lock* lock : registry().locks) lock->mark_inherited();
  after_fork();
}

Registry& registry() {
  // Never destroyed: a buffer may outlive the statics at exit.
  static Registry* const instance = [] {
    pthread_atfork(before_fork, after_fork, in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

Lock::Lock(const Allocator& allocate) : mutex_(allocate, "lock") {
  pthread_mutex_init(&*mutex_, nullptr);
  const std::lock_guard guard(registry().mutex);
  registry().locks.insert(this);
}

Lock::~Lock() {
  const std::lock_guard guard(registry().mutex);
  registry().locks.erase(this);
}

}  // namespace relive
