// Holds changes back while a save reads the store, so that the checkpoint is of one moment.
#pragma once

#include "processes/processes.hpp"

namespace relive {

class SaveGate {
 public:
  SaveGate(Allocator& allocator, const Processes& processes)
      : processes_(processes), saver_(allocator, "saver") {}

  void begin_save() { *saver_ = processes_.this_thread(); }
  // Ends the save of this process, if there is one.
  void end_save() { end_save_of(processes_.this_process()); }
  void end_save_of(ProcessNumber process) {
    if (saver_->process == process) *saver_ = {};
  }
  bool is_saving() const { return saver_->process != 0; }

  // Throws if the caller would be waiting for itself.
  bool must_wait() const {
    if (is_saving() && *saver_ == processes_.this_thread()) {
      fail<std::runtime_error>("the buffer can't be changed by the thread that is saving it");
    }
    return is_saving();
  }

 private:
  const Processes& processes_;
  Record<ThreadKey> saver_;
};

}  // namespace relive
