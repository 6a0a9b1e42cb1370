// Who uses a store: the lock that they share, and which process and thread the caller is.
#pragma once

#include <optional>

#include "base/random.hpp"
#include "platform/thread.hpp"
#include "processes/lock.hpp"
#include "processes/process_table.hpp"

namespace relive {

// Names one thread among all the threads of all the processes that use a store. All zeros is
// nobody.
struct ThreadKey {
  ProcessNumber process;
  uintptr_t thread;

  bool operator==(const ThreadKey&) const = default;
};

struct Processes {
  explicit Processes(Allocator& allocator)
      : table(allocator.shared_file() ? std::optional<ProcessTable>(std::in_place, allocator)
                                      : std::nullopt),
        lock(allocator, [this](uint64_t forks) {
          forked = true;
          if (table) {
            table->leave();
          } else {
            mark_as_copy(forks);
          }
        }) {}

  ProcessNumber this_process() const { return table ? table->own() : ProcessNumber{1}; }
  ThreadKey this_thread() const { return {this_process(), platform::thread_id()}; }
  // Makes this copy of a private store switch to a random sequence of its own at its next draw.
  // `number` tells it from the other copies.
  void mark_as_copy(uint64_t number) { copy_key = Random::from_seed(copy_key + number).bits() | 1; }

  // The lock's fork handler changes these three, so they come before `lock`, and outlive it.
  std::optional<ProcessTable> table;  // only in a shared store
  bool forked = false;                // a private store clears this at its next use
  uint64_t copy_key = 0;              // set by `mark_as_copy`, and 0 after the next draw
  Lock lock;
  // How many processes joined a shared store before this one. A fork joins anew.
  uint64_t join_number = 0;
};

}  // namespace relive
