#include "platform/thread.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <ctime>
#include <thread>

namespace relive::platform {

uintptr_t thread_id() { return std::bit_cast<uintptr_t>(pthread_self()); }

size_t usable_processors() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    return static_cast<size_t>(CPU_COUNT(&allowed));
  }
#endif
  return std::max(std::thread::hardware_concurrency(), 1u);
}

void sleep_for(std::chrono::microseconds time) { usleep(static_cast<useconds_t>(time.count())); }

void sleep_forever() {
  while (true) pause();
}

std::chrono::milliseconds coarse_time() {
  timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
  clock_gettime(CLOCK_MONOTONIC, &time);
#endif
  return std::chrono::milliseconds(time.tv_sec * 1000 + time.tv_nsec / 1'000'000);
}

void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

}  // namespace relive::platform
