// Moves the frame fields of steps into the frame log, and references to them into the rows.
#pragma once

#include "ring/frame_log.hpp"
#include "ring/steps.hpp"

namespace relive {

class FrameWriter {
 public:
  FrameWriter(const RowFormat& format, FrameLog& log);

  // Checks any frames that come separately, and commits all the memory that the steps can need.
  void reserve(const Steps& steps, size_t capacity);

  // Logs the frames of the step in `row`, which will get this id. `previous` is the stored row of
  // the stream's step before, or null. Returns whether the frames of the new `obs` equal those of
  // the `next_obs` in `previous`.
  bool log(const Steps& steps, size_t row, Id id, const std::byte* previous);
  // Writes into a row the references that the last call of `log` made.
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
