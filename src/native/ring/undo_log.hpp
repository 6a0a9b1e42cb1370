// A copy of the row that is being rewritten, so that a kill can't leave half of an update.
#pragma once

#include <cstring>

#include "ring/ring.hpp"

namespace relive {

class UndoLog {
 public:
  UndoLog(Allocator& allocator, const Ring& ring)
      : ring_(ring), pending_(allocator, "undo"), copy_(allocator, "undo row", ring.row_bytes()) {}

  void begin(Id id) {
    std::memcpy(&copy_[0], ring_.row(id), copy_.size());
    mark(id + 1);
  }
  void finish() { mark(0); }
  // Puts the old row back, if a process died between `begin` and `finish`.
  void repair() {
    if (*pending_) std::memcpy(ring_.row(*pending_ - 1), &copy_[0], copy_.size());
    finish();
  }

 private:
  void mark(Id value) {
    compiler_barrier();
    *pending_ = value;
    compiler_barrier();
  }

  const Ring& ring_;
  Record<Id> pending_;  // the row's id plus one, or 0
  FixedArray<std::byte> copy_;
};

}  // namespace relive
