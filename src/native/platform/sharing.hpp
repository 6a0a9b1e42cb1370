// What processes need to share a buffer: locks that the system frees when their holder dies.
#pragma once

#include <cstddef>
#include <system_error>

#include "platform/file.hpp"

namespace relive::platform {

// If false, `create_shared_file` and `initialize` throw, and nothing else here is ever called.
extern const bool kCanShare;

// Makes a nameless file in memory, and returns its descriptor. The kernel does this because Conda's
// Python lacks `os.memfd_create`.
int create_shared_file();

// A mutex that lies in shared memory.
class RobustMutex {
 public:
  enum class Result { kLocked, kLockedAfterDeath, kBusy };

  // One process must call this, before any other process has the memory.
  void initialize();
  Result try_lock();
  // Waits for a few hundredths of a second at most.
  Result try_lock_patiently();
  void unlock();

 private:
  [[maybe_unused]] alignas(16) std::byte state_[64];
};

// A lock on one byte of a file, which shows other processes that this one is alive.
class ByteLock {
 public:
  ByteLock() = default;
  ~ByteLock() { release(); }
  ByteLock(const ByteLock&) = delete;
  ByteLock& operator=(const ByteLock&) = delete;

  [[nodiscard]] std::error_code acquire(const File& file, size_t byte);
  // Gives up the lock. In the child of a fork, it leaves the parent's lock in place.
  void release();

  static bool is_free(const File& file, size_t byte);

 private:
  int descriptor_ = -1;
};

}  // namespace relive::platform
