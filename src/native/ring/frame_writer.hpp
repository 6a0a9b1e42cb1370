// Moves the frame fields of steps into the frame log, and references to them into the rows.
#pragma once

#include "ring/frame_log.hpp"
#include "ring/steps.hpp"

namespace relive {

class FrameWriter {
 public:
  FrameWriter(const RowFormat& format, FrameLog& log);

  // Checks frames that come ready made, and commits the memory that the steps can need.
  void reserve(const Steps& steps, size_t capacity);

  // Logs the frames of one step, which will have this id. `previous` is the row of the stream's
  // last step, or null. Returns whether their `obs` is that row's `next_obs`.
  bool log(const Steps& steps, size_t row, Id id, const std::byte* previous);
  // Puts the references to the frames that were logged last into a row.
  void write_references(std::byte* row) const;
  // Lets go of the frames of a row that is being evicted.
  void release(const std::byte* row);

 private:
  size_t bound_new_bytes(const Steps& steps, size_t capacity) const;

  const RowFormat& format_;
  FrameLog& log_;
  std::vector<LogRef> logged_;  // for each field, the frames of `obs` and then of `next_obs`
  std::vector<Bytes> frames_;
  std::vector<std::byte> separated_;  // frames that were interleaved
};

}  // namespace relive
