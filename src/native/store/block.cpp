#include "store/block.hpp"

namespace relive {
namespace {

constexpr size_t kRowsAhead = 2 * RowBlock::kMaxRows;

size_t end_of_block(const Ring& ring, const Steps& steps, size_t begin) {
  const size_t before_wrap = ring.capacity() - ring.slot(ring.head());
  return std::min(steps.count, begin + std::min(RowBlock::kMaxRows, before_wrap));
}

}  // namespace

RowBlock::RowBlock(Store& store, const StreamTable& table, const NewSteps& steps, size_t first_row)
    : begin(first_row), end(end_of_block(store.ring, steps, begin)) {
  find_links(store, table, steps);
  if (store.format.check_continuity) compare(store.format, steps);
  copy(store, steps);
  set_aside_special_steps(store, steps);
}

void RowBlock::find_links(const Store& store, const StreamTable& table, const Steps& steps) {
  const size_t count = steps.streams.size() == 1 ? 1 : end - begin;
  const int64_t* numbers = &entry_for(steps.streams, begin);
  uint32_t streams[kMaxRows];
  for (size_t index = 0; index < count; ++index) {
    streams[index] = table[static_cast<size_t>(numbers[index])];
  }
  store.index.find_links({streams, count}, {links_, end - begin});
}

// If all the rows are of one stream, each but the first is compared with the row before it, which
// isn't stored yet.
[[gnu::noinline]] void RowBlock::compare(const RowFormat& format, const Steps& steps) {
  const size_t count = end - begin, with_stored = steps.streams.size() == 1 ? 1 : count;
  for (const auto& [obs, next_obs] : format.inline_observations) {
    const size_t offset = format.columns[next_obs].offset, bytes = format.columns[next_obs].bytes;
    const std::byte* const values = steps.columns[obs] + begin * bytes;
    const std::byte* const outcomes = steps.columns[next_obs] + begin * bytes;
    with_copier(bytes, [&](auto copier) {
      for (size_t index = 0; index < count; ++index) {
        const std::byte* expected = index < with_stored ? links_[index].row_before + offset
                                                        : outcomes + (index - 1) * bytes;
        differs_[index] |= copier.differ(expected, values + index * bytes, bytes);
      }
    });
  }
}

[[gnu::noinline]] void RowBlock::copy(Store& store, const Steps& steps) const {
  const size_t row_bytes = store.ring.row_bytes(), count = end - begin;
  std::byte* const first_row = store.ring.row(store.ring.head());
  for (const size_t number : store.format.inline_columns) {
    const size_t offset = store.format.columns[number].offset;
    const size_t bytes = store.format.columns[number].bytes;
    const std::byte* from = steps.columns[number] + begin * bytes;
    std::byte* to = first_row + offset;
    with_copier(bytes, [&](auto copy) {
      for (size_t index = 0; index < count; ++index, from += bytes, to += row_bytes) {
        // Spread among the copies, the prefetches keep the memory busy all the time.
        for (size_t at = 0; at < copy.reach(bytes); at += kCacheLine) {
          prefetch_past(from, kRowsAhead * bytes + at);
          prefetch_past(to, kRowsAhead * row_bytes + at);
        }
        copy(to, from, bytes);
      }
    });
  }
}

void RowBlock::set_aside_special_steps(const Store& store, const NewSteps& steps) {
  const bool are_all_special = store.prioritized || store.drawable.is_active() || store.items ||
                               !store.format.frame_fields.empty();
  for (size_t row = begin; row < end; ++row) {
    std::byte marks = steps.terminated[row] | steps.truncated[row];
    if (steps.ends) marks |= steps.ends[row];
    if (steps.breaks) marks |= steps.breaks[row];
    if (are_all_special || marks != std::byte{0} || !continues(row)) links_[row - begin].stream = 0;
  }
}

}  // namespace relive
