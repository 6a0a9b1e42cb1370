#include "store/block.hpp"

namespace relive {
namespace {

size_t end_of_block(const Ring& ring, const Steps& steps, size_t begin) {
  const size_t before_wrap = ring.capacity() - ring.slot(ring.head());
  return std::min(steps.count, begin + std::min(RowBlock::kMaxRows, before_wrap));
}

}  // namespace

RowBlock::RowBlock(Store& store, const StreamTable& table, const Steps& steps, size_t first_row)
    : first_id(store.ring.head()), begin(first_row), end(end_of_block(store.ring, steps, begin)) {
  compare(store, table, steps);
  copy(store, steps);
}

void RowBlock::compare(const Store& store, const StreamTable& table, const Steps& steps) {
  const Ring::RowLookup rows = store.ring.row_lookup();
  const size_t count = steps.streams.size() == 1 ? 1 : end - begin;
  const std::byte* previous[kMaxRows];
  for (size_t index = 0; index < count; ++index) {
    const uint32_t stream = table[static_cast<size_t>(entry_for(steps.streams, begin + index))];
    // With no open step, any row will do: nobody asks for the result.
    previous[index] = rows[stream ? store.index.open_step(stream).value_or(first_id) : first_id];
    prefetch(previous[index]);
    if (stream) store.index.prefetch_link(stream);
  }
  if (!store.format.check_continuity) return;
  for (const auto& [obs, next_obs] : store.format.inline_observations) {
    const Column column = store.format.columns[next_obs];
    const std::byte* values = steps.columns[obs] + begin * column.bytes;
    with_copier(column.bytes, [&](auto copier) {
      for (size_t index = 0; index < count; ++index, values += column.bytes) {
        differs_[index] |= copier.differ(previous[index] + column.offset, values, column.bytes);
      }
    });
  }
}

void RowBlock::copy(Store& store, const Steps& steps) const {
  const size_t row_bytes = store.ring.row_bytes(), count = end - begin;
  std::byte* const first_row = store.ring.row(first_id);
  for (const size_t number : store.format.inline_columns) {
    const Column column = store.format.columns[number];
    const std::byte* const values = steps.columns[number] + begin * column.bytes;
    with_copier(column.bytes, [=](auto copy) {
      for (size_t index = 0; index < count; ++index) {
        copy(first_row + index * row_bytes + column.offset, values + index * column.bytes,
             column.bytes);
      }
    });
  }
}

}  // namespace relive
