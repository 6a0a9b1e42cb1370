// For systems that can't free a lock in shared memory when its holder dies.
#include <stdexcept>

#include "platform/sharing.hpp"

namespace relive::platform {

const bool kCanShare = false;

int create_shared_file() { throw std::invalid_argument("shared memory needs Linux"); }
void RobustMutex::initialize() { throw std::invalid_argument("shared memory needs Linux"); }
RobustMutex::Result RobustMutex::try_lock() { return Result::kBusy; }
RobustMutex::Result RobustMutex::try_lock_patiently() { return Result::kBusy; }
void RobustMutex::unlock() {}
std::error_code ByteLock::acquire(const File&, size_t) {
  return make_error_code(std::errc::not_supported);
}
void ByteLock::release() { descriptor_ = -1; }
bool ByteLock::is_free(const File&, size_t) { return false; }

}  // namespace relive::platform
