// Numbers the frames and items of steps in the order in which they first come, as a file has them.
#pragma once

#include "ring/row_format.hpp"

namespace relive {

// What some steps bring to one field. Items go as stacks of one frame.
struct LogRun {
  std::vector<int64_t> numbers;  // for each step, those of `obs` and then of `next_obs`
  std::vector<LogRef> new_entries;
  std::vector<int64_t> ends;  // of each new entry, in bytes from the start of the very first
};

class LogExporter {
 public:
  // For each frame field, and then each item field.
  using Runs = std::vector<LogRun>;
  struct Totals {
    int64_t entries = 0, bytes = 0;
  };

  // Takes in the next step, and returns the bytes that it brings. `runs` may be null.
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
    // An entry is shared only within a step and with the stream's step before, so this is enough.
    std::vector<std::vector<Numbered>> newest_of_stream;

    size_t add(const RowFormat& format, const std::byte* row, RowFormat::ColumnPair columns,
               LogRun* run);
  };

  std::vector<Log> logs_;
};

}  // namespace relive
