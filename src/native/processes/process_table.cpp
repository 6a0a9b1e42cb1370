#include "processes/process_table.hpp"

#include "platform/thread.hpp"

namespace relive {

uint64_t ProcessTable::join() {
  leave();
  const bool* unused = std::find(state_->listed + 1, std::end(state_->listed), false);
  const auto process = static_cast<ProcessNumber>(unused - state_->listed);
  const std::error_code error = unused == std::end(state_->listed)
                                    ? make_error_code(std::errc::too_many_files_open_in_system)
                                    : alive_.acquire(file_, process);
  if (error) throw std::system_error(error, "can't join the shared buffer");
  state_->highest = std::max(state_->highest, process);
  compiler_barrier();
  own_ = process;
  state_->listed[process] = true;
  return state_->joins++;
}

void ProcessTable::leave() {
  alive_.release();
  own_ = 0;
}

bool ProcessTable::is_time_to_reap() {
  constexpr int64_t kIntervalMs = 250;
  const int64_t now = platform::coarse_time().count();
  if (std::abs(now - state_->last_reaped) < kIntervalMs) return false;
  state_->last_reaped = now;
  return true;
}

std::vector<ProcessNumber> ProcessTable::find_dead() const {
  std::vector<ProcessNumber> dead;
  for (size_t process = 1; process <= state_->highest; ++process) {
    if (state_->listed[process] && process != own_ && platform::ByteLock::is_free(file_, process)) {
      dead.push_back(static_cast<ProcessNumber>(process));
    }
  }
  return dead;
}

}  // namespace relive
