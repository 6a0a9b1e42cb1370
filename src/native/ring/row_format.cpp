#include "ring/row_format.hpp"

namespace relive {

RowFormat::RowFormat(size_t bytes, std::vector<Column> all_columns,
                     std::vector<ColumnPair> observations, std::vector<FrameField> framed,
                     bool is_compressed, bool checks_continuity, std::vector<ItemField> items)
    : row_bytes(bytes),
      columns(std::move(all_columns)),
      inline_observations(std::move(observations)),
      frame_fields(std::move(framed)),
      compressed(is_compressed),
      check_continuity(checks_continuity),
      item_fields(std::move(items)) {
  check();
  for (size_t column = 0; column < columns.size(); ++column) {
    if (is_inline(column)) inline_columns.push_back(column);
  }
}

std::optional<size_t> RowFormat::other_side(size_t column) const {
  for (const auto& [obs, next_obs] : inline_observations) {
    if (obs == column || next_obs == column) return obs + next_obs - column;
  }
  if (const FrameField* frames = frame_field_of(column)) {
    return frames->obs + frames->next_obs - column;
  }
  const ItemField* items = item_field_of(column);
  if (!items || items->obs == items->next_obs) return std::nullopt;
  return items->obs + items->next_obs - column;
}

void RowFormat::check() const {
  if (columns.empty() || columns[0].offset != sizeof(Header) || columns[0].bytes == 0 ||
      columns[0].bytes % sizeof(float) != 0) {
    fail("the first column must be the reward");
  }
  size_t end = sizeof(Header);
  for (const auto [offset, size] : columns) {
    if (offset < end || offset > row_bytes || size > row_bytes - offset) {
      fail("a column overlaps another, or lies outside the row");
    }
    end = offset + size;
  }
  for (const auto& [obs, next_obs] : inline_observations) {
    if (column_at(obs).bytes != column_at(next_obs).bytes || !is_inline(obs) ||
        !is_inline(next_obs)) {
      fail("paired columns don't match");
    }
  }
  for (const ItemField& field : item_fields) {
    for (const size_t column : {field.obs, field.next_obs}) {
      if (column == 0 || field.unit == 0 || item_field_of(column) != &field ||
          frame_field_of(column) || column_at(column).bytes != sizeof(LogRef) ||
          columns[column].offset % alignof(LogRef) != 0) {
        fail("a ragged field's columns don't match it");
      }
    }
  }
  size_t step_bytes = 0;
  for (const FrameField& field : frame_fields) {
    check_stack(field.stack);
    const size_t frames = field.stack.frames;
    step_bytes += 2 * frames * max_frame_bytes(field);
    if (step_bytes > kMaxRowBytes) fail("a step has too many frames");
    for (const size_t column : {field.obs, field.next_obs}) {
      if (column == 0 || field.obs == field.next_obs || frame_field_of(column) != &field ||
          column_at(column).bytes != frames * sizeof(LogRef) ||
          columns[column].offset % alignof(LogRef) != 0) {
        fail("a stack's columns don't match it");
      }
    }
  }
}

}  // namespace relive
