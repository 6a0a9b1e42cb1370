#include "members.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <system_error>

#ifndef __linux__  // where no store is shared, and this file only has to compile
#define F_OFD_GETLK F_GETLK
#define F_OFD_SETLK F_SETLK
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

namespace relive {
namespace {

constexpr int64_t kMillisecondsBetweenRollCalls = 250;

struct flock byte_of(size_t member) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(member);
  lock.l_len = 1;
  return lock;
}

[[noreturn]] void fail_to_join(int error) {
  throw std::system_error(error, std::generic_category(), "can't join the shared buffer");
}

}  // namespace

Members::Members(Allocator& allocate)
    : state_(allocate, "members"), file_(allocate.shared_file()->descriptor()) {}

uint64_t Members::join() {
  leave();
  presence_ = open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDWR | O_CLOEXEC);
  if (presence_ < 0) fail_to_join(errno);
  const bool* free = std::find(state_->listed + 1, std::end(state_->listed), false);
  if (free == std::end(state_->listed)) fail_to_join(EUSERS);
  const auto member = static_cast<Member>(free - state_->listed);
  struct flock lock = byte_of(member);
  if (fcntl(presence_, F_OFD_SETLK, &lock) != 0) fail_to_join(errno);
  state_->highest = std::max(state_->highest, member);
  keep_order();
  state_->listed[own_ = member] = true;
  return state_->arrivals++;
}

void Members::leave() {
  if (presence_ >= 0) close(presence_);
  presence_ = -1;
  own_ = 0;
}

bool Members::roll_call_is_due() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (std::abs(now - state_->last_roll_call) < kMillisecondsBetweenRollCalls) return false;
  state_->last_roll_call = now;
  return true;
}

std::vector<Member> Members::gone() const {
  std::vector<Member> found;
  for (size_t member = 1; member <= state_->highest; ++member) {
    if (!state_->listed[member] || member == own_) continue;
    struct flock lock = byte_of(member);
    if (fcntl(file_, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) {
      found.push_back(static_cast<Member>(member));
    }
  }
  return found;
}

}  // namespace relive
