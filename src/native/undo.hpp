// A copy of the row that is being rewritten, so that a kill can't leave half of an update.
#pragma once

#include <cstring>

#include "ring.hpp"

namespace relive {

class Undo {
 public:
  Undo(Allocator& allocate, const Ring& ring)
      : ring_(ring), pending_(allocate, "undo"), copy_(allocate, "undo row", ring.row_bytes()) {}

  void begin(Id id) {
    std::memcpy(&copy_[0], ring_.row(id), copy_.size());
    mark(id + 1);
  }
  void finish() { mark(0); }
  void repair() {
    if (*pending_) std::memcpy(ring_.row(*pending_ - 1), &copy_[0], copy_.size());
    finish();
  }

 private:
  void mark(Id value) { keep_order(), *pending_ = value, keep_order(); }

  const Ring& ring_;
  Record<Id> pending_;  // the row's id plus one, or 0
  FixedArray<std::byte> copy_;
};

}  // namespace relive
