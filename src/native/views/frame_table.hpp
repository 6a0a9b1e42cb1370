// The distinct frames of one frame field that a read touches, for Python to decode.
#pragma once

#include <unordered_map>

#include "ring/row_format.hpp"

namespace relive {

class FrameTable {
 public:
  // The frame's number in the table. A frame that is new to the table gets the next number.
  int64_t number(LogRef frame) {
    const int64_t key = int64_t{frame.block} << 32 | frame.offset;
    const auto [entry, is_new] = numbers_.try_emplace(key, std::ssize(frames_));
    if (is_new) frames_.push_back(frame);
    return entry->second;
  }

  const std::vector<LogRef>& frames() const { return frames_; }

 private:
  std::unordered_map<int64_t, int64_t> numbers_;
  std::vector<LogRef> frames_;
};

}  // namespace relive
