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

inline constexpr const char* kChangedCopy =
    "this process has only a copy of the buffer, so a change would be lost to the process that it "
    "came from. Build the buffer with shared=True or, if this process is to own its copy, call "
    "adopt() on it first. With a vector env, record that, and not the envs inside it";

struct Processes {
  explicit Processes(Allocator& allocator)
      : table(allocator.shared_file() ? std::optional<ProcessTable>(std::in_place, allocator)
                                      : std::nullopt),
        lock(allocator, [this](uint64_t copies) {
          forked = true;
          if (table) {
            table->leave();
          } else {
            mark_as_copy(copies);
          }
        }) {}

  ProcessNumber this_process() const { return table ? table->own() : ProcessNumber{1}; }
  ThreadKey this_thread() const { return {this_process(), platform::thread_id()}; }
  // Marks a private store as the copy of another process's. It switches to a random sequence of its
  // own at its next draw. `number` tells it from the other copies.
  void mark_as_copy(uint64_t number) {
    copy_key = Random::from_seed(copy_key + number).bits() | 1;
    is_borrowed = true;
  }
  // How many other processes have had the store, or a copy. Each one's random sequence follows from
  // its number, so a checkpoint keeps the count, and workers after a resume don't repeat old draws.
  uint64_t copies() const { return table ? table->joins() - 1 : lock.copies; }
  void set_copies(uint64_t count) {
    lock.copies = count;
    if (table) table->skip_joins(count);
  }

  // The lock's fork handler changes these four, so they come before `lock`, and outlive it.
  std::optional<ProcessTable> table;  // only in a shared store
  bool forked = false;                // a private store clears this at its next use
  uint64_t copy_key = 0;              // set by `mark_as_copy`, and 0 after the next draw
  bool is_borrowed = false;           // a copy, which refuses changes until it is adopted
  Lock lock;
  // How many processes joined a shared store before this one. A fork joins anew.
  uint64_t join_number = 0;
};

}  // namespace relive
