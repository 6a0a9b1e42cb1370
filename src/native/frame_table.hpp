// The distinct frames of one channel that a read touches, for Python to decode or to save.
#pragma once

#include <unordered_map>

#include "layout.hpp"

namespace relive {

class FrameTable {
 public:
  // No two stored frames have the same key.
  static int64_t key(Frame frame) { return int64_t{frame.block} << 32 | frame.offset; }

  // Frames are numbered in the order in which they first come.
  int64_t number(Frame frame) {
    const auto [entry, is_new] = numbers_.try_emplace(key(frame), std::ssize(frames_));
    if (is_new) frames_.push_back(frame);
    return entry->second;
  }

  const std::vector<Frame>& frames() const { return frames_; }

 private:
  std::unordered_map<int64_t, int64_t> numbers_;
  std::vector<Frame> frames_;
};

}  // namespace relive
