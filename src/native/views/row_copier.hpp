// Copies columns out of rows into the arrays of a batch, a row at a time.
//
// A draw mostly waits for its rows. Copying one row while the next are on their way hides the
// copying in that wait, which copying a column at a time would not.
#pragma once

#include "ring/frame_log.hpp"

namespace relive {

// A row's fetch begins so many rows before its turn.
inline constexpr size_t kRowsAhead = 16;

class RowCopier {
 public:
  RowCopier(const Layout& layout, const FrameLog& frames) : layout_(&layout), frames_(&frames) {}

  // Each adds a column, whose array has the number `target`.
  void add_column(size_t column, size_t target);
  void add_flags(size_t target) { add_bytes({offsetof(Header, flags), sizeof(uint32_t)}, target); }
  // Takes the arrays of one read, by their numbers.
  void point_at(std::span<std::byte* const> targets);

  bool empty() const { return fields_.empty() && stacks_.empty(); }
  size_t bytes_per_row() const { return bytes_per_row_; }

  // Begins to fetch the row's header, and what `copy` will read.
  void prefetch_row(const std::byte* row) const {
    for (const auto [offset, bytes] : runs_) {
      const std::byte* line = row + offset;
      const std::byte* const end = line + bytes;
      for (line -= reinterpret_cast<uintptr_t>(line) % kCacheLine; line < end; line += kCacheLine) {
        prefetch(line);
      }
    }
  }

  // Fills entry `index` of each array.
  void copy(const std::byte* row, size_t index) const {
    for (const Field& field : fields_) {
      copy_field(field.out + index * field.bytes, row + field.offset, field.bytes);
    }
    if (!stacks_.empty()) copy_stacks(row, index);
  }
  void copy_padding(size_t index) const;

  // Fills an entry for each id, which is stored or padding.
  void copy_rows(const Ring& ring, std::span<const Id> ids) const;

 private:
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

  const Layout* layout_;
  const FrameLog* frames_;
  std::vector<Field> fields_;
  std::vector<Stack> stacks_;
  std::vector<Column> runs_{{0, sizeof(Header) + sizeof(float)}};  // to prefetch, in order
  size_t bytes_per_row_ = 0;
};

}  // namespace relive
