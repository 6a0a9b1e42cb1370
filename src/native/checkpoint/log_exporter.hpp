// Numbers the frames and items of steps as a checkpoint does: in the order of first appearance.
#pragma once

#include "ring/row_format.hpp"

namespace relive {

// What a run of steps adds to one field's log in the checkpoint. An entry is a frame or an item. An
// item is treated as a stack of one frame.
struct LogRun {
  std::vector<int64_t> numbers;  // of each step's entries: `obs` first, and then `next_obs`
  std::vector<LogRef> new_entries;
  std::vector<int64_t> ends;  // of each new entry, in bytes from the start of the field's log
};

class LogExporter {
 public:
  // One run for each frame field, and then one for each item field.
  using Runs = std::vector<LogRun>;
  struct Totals {
    int64_t entries = 0, bytes = 0;
  };

  // Numbers the entries of the next step, and appends them to `runs` unless that is null. Returns
  // how many bytes the step adds to the checkpoint's logs.
  size_t add(const RowFormat& format, const std::byte* row, Runs* runs);
  std::vector<Totals> totals(const RowFormat& format) const;

  static size_t log_count(const RowFormat& format) {
    return format.frame_fields.size() + format.item_fields.size();
  }

 private:
  struct Numbered {
    LogRef entry;
    int64_t number;
  };
  struct Log {
    Totals totals;
    // For each stream, the entries of its newest `next_obs`. No others need remembering, since an
    // entry is shared only within a step and with the stream's step before.
    std::vector<std::vector<Numbered>> newest_of_stream;

    size_t add(const RowFormat& format, const std::byte* row, RowFormat::ColumnPair columns,
               LogRun* run);
  };

  std::vector<Log> logs_;
};

}  // namespace relive
