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

// A field of varying size, whose values lie in the item log. Each of its columns holds a LogRef.
// A leaf of the observation has two, and for any other field both numbers are the same.
struct ItemField {
  size_t obs, next_obs;
  size_t unit;  // the bytes of which each value has a whole number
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
  // Whether Python hands frames over compressed, and wants them back so.
  bool compressed;
  bool check_continuity;
  std::vector<ItemField> item_fields;
  // The columns whose values lie in the row itself.
  std::vector<size_t> inline_columns;

  Column column_at(size_t column) const {
    if (column >= columns.size()) fail<std::out_of_range>("there is no column ", column);
    return columns[column];
  }
  size_t reward_width() const { return columns[0].bytes / sizeof(float); }

  // These two are null for a column of another kind.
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
  // For a column of `next_obs`, the same leaf's column of `obs`.
  std::optional<size_t> obs_before(size_t column) const;

  size_t value_bytes(size_t column) const {
    const FrameField* field = frame_field_of(column);
    return field ? field->stack.bytes() : column_at(column).bytes;
  }

  // Data that doesn't compress grows a little. Zstandard promises no more than this.
  size_t max_frame_bytes(const FrameField& field) const {
    const size_t bytes = field.stack.frame_bytes();
    return compressed ? bytes + bytes / 256 + 64 : bytes;
  }

  std::span<const LogRef> refs_in(const std::byte* row, size_t column) const {
    return {reinterpret_cast<const LogRef*>(row + columns[column].offset),
            columns[column].bytes / sizeof(LogRef)};
  }

 private:
  void check() const;
};

}  // namespace relive
