// Copies columns out of rows into the arrays of a batch.
//
// A draw mostly waits for its rows. Copying a few rows while the next are on their way hides the
// copying in that wait, which copying whole columns in turn would not.
#pragma once

#include "ring/frame_log.hpp"

namespace relive {

class RowCopier {
 public:
  // A copier whose rows are also walked over fetches their headers and rewards too.
  RowCopier(const RowFormat& format, const FrameLog& frames, bool fetches_header = true)
      : format_(&format), frames_(&frames) {
    if (fetches_header) runs_.push_back({0, sizeof(Header) + sizeof(float)});
  }

  // These two add a column, or the header's flags, to what is copied. `target` is the number of the
  // array to fill.
  void add_column(size_t column, size_t target);
  void add_flags(size_t target) { add_bytes({offsetof(Header, flags), sizeof(uint32_t)}, target); }
  // Sets the arrays that one read fills. `targets` is indexed by the `target` numbers.
  void point_at(std::span<std::byte* const> targets);

  bool empty() const { return fields_.empty() && stacks_.empty(); }
  size_t bytes_per_row() const { return bytes_per_row_; }

  // Begins to fetch what `copy_group` will read.
  void prefetch_row(const std::byte* row) const {
    for (const auto [offset, bytes] : runs_) prefetch(row + offset, bytes);
  }

  // Likewise for the frames of rows that have arrived.
  void prefetch_frames(std::span<const std::byte* const> rows) const;

  // Fills each array's entries from `index` on. A null row is padding.
  void copy_group(std::span<const std::byte* const> rows, size_t index) const;

  // Fills an entry for each id, which is stored or padding.
  void copy_rows(const Ring& ring, std::span<const Id> ids) const;

  // Like `copy_rows`, for the entries in [begin, end). It also calls `visit(index, row)` on each
  // entry, with a null row for padding.
  template <class Visit>
  void copy_and_visit(Ring::RowLookup ring, const Id* ids, size_t begin, size_t end,
                      Visit visit) const {
    const std::byte* rows[kRowsInFlight];
    size_t fetched = begin;
    for (size_t index = begin; index < end; index += kGroup) {
      for (; fetched < std::min(end, index + kRowsInFlight); ++fetched) {
        const std::byte* row = ids[fetched] == kPadding ? nullptr : ring[ids[fetched]];
        rows[(fetched - begin) % kRowsInFlight] = row;
        if (row) prefetch_row(row);
      }
      const std::span group(&rows[(index - begin) % kRowsInFlight], std::min(kGroup, end - index));
      if (!stacks_.empty()) prefetch_frames(group);
      copy_group(group, index);
      for (size_t member = 0; member < group.size(); ++member) visit(index + member, group[member]);
    }
  }

 private:
  static constexpr size_t kGroup = 16, kRowsInFlight = 4 * kGroup;

  struct Field {
    size_t offset, bytes, target;
    std::byte* out = nullptr;
  };
  struct Stack {
    size_t column;
    StackShape shape;
    size_t target;
    std::byte* out = nullptr;
  };

  void add_bytes(Column column, size_t target);
  void add_run(Column column);
  void copy_stacks(const std::byte* row, size_t index) const;

  const RowFormat* format_;
  const FrameLog* frames_;
  std::vector<Field> fields_;
  std::vector<Stack> stacks_;
  // The runs of a row's bytes to prefetch, by offset.
  std::vector<Column> runs_;
  size_t bytes_per_row_ = 0;
};

}  // namespace relive
