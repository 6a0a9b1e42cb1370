// Keeps the steps that a save has yet to read as they were when it began.
//
// The save reads from the oldest step on. An eviction waits until the save has read its step. An
// update leaves the old value in a journal, and waits only if the journal is full.
#pragma once

#include "processes/processes.hpp"
#include "store/journal.hpp"

namespace relive {

// The most that a call will do to the stored steps.
struct Change {
  size_t added = 0;                 // how many steps it adds
  Id drops_before = 0;              // it evicts the steps before this id
  size_t rows = 0, priorities = 0;  // how many of each it rewrites
};

class SaveGate {
 public:
  SaveGate(Allocator& allocator, const Processes& processes, const Ring& ring)
      : old_rows(allocator, "old rows", ring.row_bytes(),
                 std::max<size_t>(kRowJournalBytes / (ring.row_bytes() + kEntryOverhead), 1)),
        old_priorities(allocator, "old priorities", sizeof(uint64_t), kPriorityJournalEntries),
        processes_(processes),
        ring_(ring),
        state_(allocator, "saver") {}

  bool is_saving() const { return state_->process != 0; }
  // False if another thread is saving. The saver itself may begin again, as a signal handler does.
  bool may_begin() const { return !is_saving() || saver() == processes_.this_thread(); }
  // Begins a save. A save that `pauses` holds back every change. A save that begins within another
  // save must pause.
  void begin(bool pauses) {
    if (!is_saving()) {
      state_->thread = processes_.this_thread().thread;
      state_->saves = state_->pauses = 0;
      state_->next = ring_.tail();
      state_->end = ring_.head();
      old_rows.reset(SIZE_MAX);
      old_priorities.reset(SIZE_MAX);
    }
    ++state_->saves;
    state_->pauses += pauses;
    state_->process = processes_.this_process();
  }
  // Ends a save. The caller needs only `Lock::lock_threads`, so a stopped process that holds the
  // lock can't keep a save from ending.
  void end(bool paused) {
    if (!is_saving() || state_->process != processes_.this_process()) return;
    state_->pauses -= paused;
    if (--state_->saves == 0) state_->process = 0;
  }
  // Cancels the save of this process, if it has one, because the saving thread no longer exists.
  void cancel_save_of(ProcessNumber process) {
    if (state_->process == process) state_->process = 0;
  }

  void release_before(Id id) { state_->next = id; }
  // Whether a change of this step must go to a journal first.
  bool guards(Id id) const { return id >= state_->next && id < state_->end; }
  bool guards_any() const { return is_saving() && state_->next < state_->end; }

  // Whether a change has to wait for the save. It throws if the caller would be waiting for itself.
  bool must_wait(const Change& change) const {
    if (!is_saving() || admits(change)) [[likely]]
      return false;
    if (saver() == processes_.this_thread()) {
      fail<std::runtime_error>("the buffer can't be changed by the thread that is saving it");
    }
    return true;
  }

  Journal old_rows, old_priorities;

 private:
  static constexpr size_t kRowJournalBytes = size_t{16} << 20;
  static constexpr size_t kEntryOverhead = 96;  // bytes for each entry of the Snapshot's map
  static constexpr size_t kPriorityJournalEntries = size_t{1} << 16;

  struct State {
    std::atomic<ProcessNumber> process;
    uintptr_t thread;
    std::atomic<size_t> saves, pauses;
    Id next, end;  // the steps that are yet to be read
  };

  ThreadKey saver() const { return {state_->process, state_->thread}; }
  bool admits(const Change& change) const {
    if (state_->pauses > 0) return false;
    const Id overwrites_before =
        ring_.head() + static_cast<Id>(change.added) - static_cast<Id>(ring_.capacity());
    return !guards_any() ||
           (std::max(overwrites_before, change.drops_before) <= state_->next &&
            change.rows <= old_rows.room() && change.priorities <= old_priorities.room());
  }

  const Processes& processes_;
  const Ring& ring_;
  Record<State> state_;
};

}  // namespace relive
