// Who uses a store: the lock that they share, and which process and thread the caller is.
#pragma once

#include <optional>

#include "base/random.hpp"
#include "platform/thread.hpp"
#include "processes/lock.hpp"
#include "processes/process_table.hpp"

namespace relive {

// Unique among all the threads of all the processes that use a store. All zeros is nobody.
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
          table ? table->leave() : mark_as_copy(forks);
        }) {}

  ProcessNumber this_process() const { return table ? table->own() : ProcessNumber{1}; }
  ThreadKey this_thread() const { return {this_process(), platform::thread_id()}; }
  // `number` tells this process's copy of a private store from the other copies.
  void mark_as_copy(uint64_t number) { copy_key = Random::from_seed(copy_key + number).bits() | 1; }

  // A fork changes these three through the lock, so they must outlive it.
  std::optional<ProcessTable> table;  // of a shared store
  bool forked = false;                // and the store hasn't been used since
  uint64_t copy_key = 0;              // of a copy that is yet to draw
  Lock lock;
  // How many processes joined a shared store before this one. A fork joins anew.
  uint64_t join_number = 0;
};

}  // namespace relive
