// Holds changes back while a save reads the store, so that the checkpoint is of one moment.
#pragma once

#include "processes/processes.hpp"

namespace relive {

class SaveGate {
 public:
  SaveGate(Allocator& allocator, const Processes& processes)
      : processes_(processes), state_(allocator, "saver") {}

  // Returns false if another thread is saving. The saver itself may begin again, as when a signal
  // handler saves.
  bool try_begin_save() {
    const ThreadKey caller = processes_.this_thread();
    if (is_saving() && saver() != caller) return false;
    state_->depth = is_saving() ? state_->depth + 1 : 1;
    state_->thread = caller.thread;
    state_->process = caller.process;
    return true;
  }
  // It needs only `Lock::lock_threads`, so that a stopped process can't keep a save from ending.
  void end_save() {
    if (is_saving() && state_->process == processes_.this_process() && --state_->depth == 0) {
      state_->process = 0;
    }
  }
  // For a saver that no longer exists.
  void cancel_save_of(ProcessNumber process) {
    if (state_->process == process) state_->process = 0;
  }
  bool is_saving() const { return state_->process != 0; }

  // Throws if the caller would be waiting for itself.
  bool must_wait() const {
    if (!is_saving()) return false;
    if (saver() == processes_.this_thread()) {
      fail<std::runtime_error>("the buffer can't be changed by the thread that is saving it");
    }
    return true;
  }

 private:
  struct State {
    std::atomic<ProcessNumber> process;
    uintptr_t thread;
    size_t depth;
  };

  ThreadKey saver() const { return {state_->process, state_->thread}; }

  const Processes& processes_;
  Record<State> state_;
};

}  // namespace relive
