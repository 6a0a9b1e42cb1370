// A store's steps as logical columns, for a checkpoint. It is read in pieces, while the save gate
// holds changes back, and each piece under the store's lock.
#pragma once

#include "checkpoint/resume_state.hpp"
#include "memory/result_memory.hpp"
#include "store/store.hpp"

namespace relive {

// Steps `first` to `first + count`, counted from the oldest.
struct Range {
  size_t first, count;
};

// One pass over a frame field's frames, which numbers them in the order in which they first come.
// The item fields are numbered after the frame fields, and go as stacks of one frame.
class FrameExporter {
 public:
  struct Part {
    std::vector<int64_t> numbers;  // for each step, those of `obs` and then of `next_obs`
    std::vector<FrameRef> new_frames;
  };

  explicit FrameExporter(size_t field) : field_(field) {}
  bool has_items(const Store& store) const { return field_ >= store.layout.frame_fields.size(); }
  Part next(const Store& store, size_t steps);

 private:
  struct Numbered {
    FrameRef frame;
    int64_t number;
  };

  size_t field_;
  size_t steps_done_ = 0;
  int64_t frames_seen_ = 0;
  // A frame is shared only within a step and with the stream's step before, so this is enough.
  std::vector<std::vector<Numbered>> newest_of_stream_;
};

class Snapshot {
 public:
  explicit Snapshot(const Store& store) : store_(store) {}

  ResumeState resume_state() const;
  ResultMemory column(size_t column, Range range) const;
  std::vector<uint8_t> flags(Range range) const;
  std::vector<uint64_t> packed_priorities(Range range) const;

  // Streams are numbered from 0 in the order in which they first come, so ranges must be in order.
  std::vector<uint32_t> streams(Range range);
  // The number of a stream of the episode index, or -1 if none of its steps has come.
  int64_t number_of(uint32_t stream) const {
    return int64_t{stream < numbers_.size() ? numbers_[stream] : 0} - 1;
  }

 private:
  const Store& store_;
  std::vector<uint32_t> numbers_;  // plus one
  uint32_t streams_seen_ = 0;
};

}  // namespace relive
