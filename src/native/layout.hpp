// Where a step's fields lie. Python decides that, and `check` makes sure that it is safe.
#pragma once

#include <vector>

#include "ring.hpp"
#include "stack.hpp"

namespace relive {

// Where a frame lies in the frame log.
struct Frame {
  uint32_t block, offset, bytes;

  bool operator==(const Frame&) const = default;
};

// A large leaf of the observation. Its two columns each hold a Frame for every frame of the stack.
struct Channel {
  size_t obs, next_obs;
  Stack stack;
};

struct Layout {
  size_t row_bytes;
  // Column 0 is the reward: float32, right after the header.
  std::vector<Column> columns;
  // The (obs, next_obs) columns of the leaves that lie in the row itself.
  std::vector<std::pair<size_t, size_t>> small_leaves;
  std::vector<Channel> channels;
  // Whether Python hands frames over compressed, and wants them back so.
  bool compressed;
  bool check_continuity;

  void check() const;

  size_t reward_width() const { return columns[0].bytes / sizeof(float); }

  // Null for a column whose value lies in the row.
  const Channel* channel_of(size_t column) const {
    for (const Channel& channel : channels) {
      if (channel.obs == column || channel.next_obs == column) return &channel;
    }
    return nullptr;
  }

  size_t value_bytes(size_t column) const {
    const Channel* channel = channel_of(column);
    return channel ? channel->stack.bytes() : columns.at(column).bytes;
  }

  // Data that doesn't compress grows a little. Zstandard promises no more than this.
  size_t longest_frame(const Channel& channel) const {
    const size_t bytes = channel.stack.frame_bytes();
    return compressed ? bytes + bytes / 256 + 64 : bytes;
  }

  std::span<const Frame> frames_in(const std::byte* row, size_t column) const {
    return {reinterpret_cast<const Frame*>(row + columns[column].offset),
            columns[column].bytes / sizeof(Frame)};
  }
};

}  // namespace relive
