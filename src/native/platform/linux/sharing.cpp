#include "platform/sharing.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <string>

#include "platform/posix/error.hpp"

namespace relive::platform {

const bool kCanShare = true;

// Makes the system call by its number, since glibc has no `memfd_create` before 2.27.
int create_shared_file() {
  constexpr unsigned kCloseOnExec = 1;
  const auto descriptor = static_cast<int>(syscall(SYS_memfd_create, "relive", kCloseOnExec));
  if (descriptor < 0) throw std::system_error(error_code(), "can't make shared memory");
  return descriptor;
}

namespace {

using namespace std::chrono_literals;
using Result = RobustMutex::Result;

pthread_mutex_t* native(RobustMutex* mutex) {
  static_assert(sizeof(pthread_mutex_t) <= sizeof(RobustMutex));
  return reinterpret_cast<pthread_mutex_t*>(mutex);
}

Result outcome(RobustMutex* mutex, int error) {
  if (error != EOWNERDEAD) return error == 0 ? Result::kLocked : Result::kBusy;
  pthread_mutex_consistent(native(mutex));
  return Result::kLockedAfterDeath;
}

struct flock lock_on(size_t byte) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(byte);
  lock.l_len = 1;
  return lock;
}

}  // namespace

void RobustMutex::initialize() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  if (const int error = pthread_mutex_init(native(this), &attributes)) {
    throw std::system_error(error_code(error), "can't make a shared lock");
  }
}

Result RobustMutex::try_lock() { return outcome(this, pthread_mutex_trylock(native(this))); }

// Most holds are over sooner than a sleeper could be woken, so it spins first.
Result RobustMutex::try_lock_patiently() {
  for (const auto end = std::chrono::steady_clock::now() + 40us;
       std::chrono::steady_clock::now() < end;) {
    if (const Result result = try_lock(); result != Result::kBusy) return result;
  }
  const std::chrono::nanoseconds end = (std::chrono::system_clock::now() + 50ms).time_since_epoch();
  const timespec deadline{end / 1s, (end % 1s).count()};
  return outcome(this, pthread_mutex_timedlock(native(this), &deadline));
}

void RobustMutex::unlock() { pthread_mutex_unlock(native(this)); }

// The file is opened anew, since an OFD lock belongs to one opening of a file, and duplicates of a
// descriptor share their opening.
std::error_code ByteLock::acquire(const File& file, size_t byte) {
  release();
  const std::string path = "/proc/self/fd/" + std::to_string(file.descriptor());
  descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct flock lock = lock_on(byte);
  const bool locked = descriptor_ >= 0 && fcntl(descriptor_, F_OFD_SETLK, &lock) == 0;
  return locked ? std::error_code() : error_code();
}

void ByteLock::release() {
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = -1;
}

bool ByteLock::is_free(const File& file, size_t byte) {
  struct flock lock = lock_on(byte);
  return fcntl(file.descriptor(), F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

}  // namespace relive::platform
