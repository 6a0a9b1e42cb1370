#include "layout.hpp"

namespace relive {

void Layout::check() const {
  if (columns.empty() || columns[0].offset != sizeof(Header) || columns[0].bytes == 0 ||
      columns[0].bytes % sizeof(float) != 0) {
    fail("the first column must be the reward");
  }
  size_t end = sizeof(Header);
  for (const auto [offset, bytes] : columns) {
    if (offset < end || offset > row_bytes || bytes > row_bytes - offset) {
      fail("a column overlaps another, or lies outside the row");
    }
    end = offset + bytes;
  }
  for (const auto& [obs, next_obs] : small_leaves) {
    if (columns.at(obs).bytes != columns.at(next_obs).bytes || channel_of(obs) ||
        channel_of(next_obs)) {
      fail("paired columns don't match");
    }
  }
  size_t step_bytes = 0;
  for (const Channel& channel : channels) {
    check_stack(channel.stack);
    const size_t frames = channel.stack.frames;
    step_bytes += 2 * frames * longest_frame(channel);
    if (step_bytes > kMaxRowBytes) fail("a step has too many frames");
    for (const size_t column : {channel.obs, channel.next_obs}) {
      if (column == 0 || channel.obs == channel.next_obs || channel_of(column) != &channel ||
          columns.at(column).bytes != frames * sizeof(Frame) ||
          columns[column].offset % alignof(Frame) != 0) {
        fail("a stack's columns don't match it");
      }
    }
  }
}

}  // namespace relive
