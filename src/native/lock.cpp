#include "lock.hpp"

#include <cerrno>
#include <chrono>
#include <system_error>
#include <unordered_set>

namespace relive {

// Holds every lock of the process across a fork.
struct ForkGuard {
  std::mutex mutex;
  std::unordered_set<Lock*> locks;

  // Never destroyed: a buffer may outlive the statics at exit.
  static ForkGuard& get() {
    static ForkGuard* const instance = [] {
      pthread_atfork(before, after, in_child);
      return new ForkGuard;
    }();
    return *instance;
  }
  static void before() {
    get().mutex.lock();
    for (Lock* lock : get().locks) lock->threads_.lock();
  }
  static void after() {
    for (Lock* lock : get().locks) lock->threads_.unlock();
    get().mutex.unlock();
  }
  static void in_child() {
    for (Lock* lock : get().locks) lock->in_child_();
    after();
  }
};

#ifdef __linux__
namespace {

using namespace std::chrono_literals;

void make_robust(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int error = pthread_mutex_init(&mutex, &attributes);
  if (error) throw std::system_error(error, std::generic_category(), "can't make a shared lock");
}

// Most holds are over sooner than a sleeper could be woken, so it first keeps trying.
int wait_for(pthread_mutex_t& mutex) {
  for (const auto end = std::chrono::steady_clock::now() + 40us;
       std::chrono::steady_clock::now() < end;) {
    if (const int result = pthread_mutex_trylock(&mutex); result != EBUSY) return result;
  }
  const std::chrono::nanoseconds end = (std::chrono::system_clock::now() + 50ms).time_since_epoch();
  const timespec deadline{end / 1s, (end % 1s).count()};
  return pthread_mutex_timedlock(&mutex, &deadline);
}

}  // namespace

bool Lock::pass_processes(bool patient) {
  pthread_mutex_t& mutex = processes_->mutex;
  const int result = patient ? wait_for(mutex) : pthread_mutex_trylock(&mutex);
  if (result == EOWNERDEAD) {
    processes_->abandoned = true;
    pthread_mutex_consistent(&mutex);
  } else if (result != 0) {
    threads_.unlock();
    return false;
  }
  return true;
}
#else
static void make_robust(pthread_mutex_t&) { fail("shared memory needs Linux"); }
bool Lock::pass_processes(bool) { return true; }
#endif

Lock::Lock(Allocator& allocate, std::function<void()> in_child) : in_child_(std::move(in_child)) {
  if (allocate.shared_file()) {
    processes_ = &*Record<Processes>(allocate, "lock");
    // The creator gets here before any other process has the file.
    if (!processes_->ready) make_robust(processes_->mutex), processes_->ready = true;
  }
  const std::lock_guard guard(ForkGuard::get().mutex);
  ForkGuard::get().locks.insert(this);
}

Lock::~Lock() {
  const std::lock_guard guard(ForkGuard::get().mutex);
  ForkGuard::get().locks.erase(this);
}

}  // namespace relive
