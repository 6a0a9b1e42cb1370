// Threads, forks and time.
#pragma once

#include <chrono>
#include <cstdint>

namespace relive::platform {

// Unique among the living threads of one process.
uintptr_t thread_id();

// How many processors this thread may run on.
size_t usable_processors();

void sleep_for(std::chrono::microseconds time);
[[noreturn]] void sleep_forever();

// A monotonic clock that all processes share. It is cheap, and good to about 16 ms.
std::chrono::milliseconds coarse_time();

// Registers functions to be called around every later fork of this process.
void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace relive::platform
