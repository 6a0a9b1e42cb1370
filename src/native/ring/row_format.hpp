// Where a step's fields lie. Python decides that, and the constructor makes sure that it is safe.
#pragma once

#include <optional>
#include <vector>

#include "ring/ring.hpp"
#include "ring/stack.hpp"

namespace relive {

// Where a frame lies in the frame log, or an item in the item log.
struct LogRef {
  uint32_t block, offset, bytes;

  bool operator==(const LogRef&) const = default;
};

// A large leaf of the observation, whose values lie in the frame log. Its two columns each hold a
// LogRef for every frame of the stack.
struct FrameField {
  size_t obs, next_obs;
  StackShape stack;
};

// A field of varying size, whose values lie in the item log. Each of its columns holds a LogRef. A
// leaf of the observation has two columns. Any other field has one, so `obs == next_obs`.
struct ItemField {
  size_t obs, next_obs;
  size_t unit;  // each value's size is a multiple of this many bytes
};

struct RowFormat {
  using ColumnPair = std::pair<size_t, size_t>;

  RowFormat(size_t row_bytes, std::vector<Column> columns,
            std::vector<ColumnPair> inline_observations, std::vector<FrameField> frame_fields,
            bool compressed, bool check_continuity, std::vector<ItemField> item_fields);

  size_t row_bytes;
  // Column 0 is the reward: float32, right after the header.
  std::vector<Column> columns;
  // The (obs, next_obs) columns of the leaves that lie in the row itself.
  std::vector<ColumnPair> inline_observations;
  std::vector<FrameField> frame_fields;
  // Whether frames are compressed: Python hands them over compressed, and gets them back
  // compressed.
  bool compressed;
  // Whether an add ends the episode if its `obs` isn't the stream's last `next_obs`.
  bool check_continuity;
  std::vector<ItemField> item_fields;
  // The columns whose values lie in the row itself.
  std::vector<size_t> inline_columns;

  Column column_at(size_t column) const {
    if (column >= columns.size()) fail<std::out_of_range>("there is no column ", column);
    return columns[column];
  }
  size_t reward_width() const { return columns[0].bytes / sizeof(float); }

  // The item field or frame field that a column belongs to, or null if it is of another kind.
  const ItemField* item_field_of(size_t column) const {
    for (const ItemField& field : item_fields) {
      if (field.obs == column || field.next_obs == column) return &field;
    }
    return nullptr;
  }
  const FrameField* frame_field_of(size_t column) const {
    for (const FrameField& field : frame_fields) {
      if (field.obs == column || field.next_obs == column) return &field;
    }
    return nullptr;
  }

  bool is_inline(size_t column) const { return !frame_field_of(column) && !item_field_of(column); }
  // For a column of `obs` or of `next_obs`, the same leaf's column of the other.
  std::optional<size_t> other_side(size_t column) const;

  // The size of one step's value as a user gives it. For a frame field, that is the whole stack.
  size_t value_bytes(size_t column) const {
    const FrameField* field = frame_field_of(column);
    return field ? field->stack.bytes() : column_at(column).bytes;
  }

  // The most bytes that a stored frame can have. Data that doesn't compress grows a little, and
  // this is Zstandard's bound on how much.
  size_t max_frame_bytes(const FrameField& field) const {
    const size_t bytes = field.stack.frame_bytes();
    return compressed ? bytes + bytes / 256 + 64 : bytes;
  }

  // The references that a row holds in a column of frames or items.
  std::span<const LogRef> refs_in(const std::byte* row, size_t column) const {
    return {reinterpret_cast<const LogRef*>(row + columns[column].offset),
            columns[column].bytes / sizeof(LogRef)};
  }

 private:
  void check() const;
};

}  // namespace relive
