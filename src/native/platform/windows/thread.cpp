#include "platform/thread.hpp"

#include <bit>

#include "platform/cpu.hpp"
#include "platform/windows/system.hpp"

namespace relive {

#ifdef RELIVE_AVX2
bool has_avx2() {
  constexpr DWORD kAvx2 = 40;  // PF_AVX2_INSTRUCTIONS_AVAILABLE, which older headers lack
  static const bool is_present = IsProcessorFeaturePresent(kAvx2);
  return is_present;
}
#endif

namespace platform {

uintptr_t thread_id() { return GetCurrentThreadId(); }

size_t usable_processors() {
  DWORD_PTR allowed = 0, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  // There is no mask where threads are in several groups of 64 processors.
  return allowed ? static_cast<size_t>(std::popcount(allowed)) : 64;
}

// `Sleep` would take a tick of 16 ms at least.
void sleep_for(std::chrono::microseconds time) {
  constexpr DWORD kHighResolution = 2;
  const HANDLE timer = CreateWaitableTimerExW(nullptr, nullptr, kHighResolution, TIMER_ALL_ACCESS);
  if (!timer) return Sleep(1);
  LARGE_INTEGER due;
  due.QuadPart = -10 * time.count();  // from now, in tenths of a microsecond
  if (SetWaitableTimer(timer, &due, 0, nullptr, nullptr, FALSE))
    WaitForSingleObject(timer, INFINITE);
  CloseHandle(timer);
}

void sleep_forever() {
  while (true) Sleep(INFINITE);
}

std::chrono::milliseconds coarse_time() { return std::chrono::milliseconds(GetTickCount64()); }

void on_fork(void (*)(), void (*)(), void (*)()) {}

}  // namespace platform
}  // namespace relive
