// The dictionary with which Python's codec compresses one frame field: a few of its frames.
//
// New frames only ever go at its start. Zstandard counts back from a dictionary's end, so a frame
// that was compressed with an earlier, shorter dictionary still decodes.
#pragma once

#include <vector>

#include "memory/array.hpp"
#include "ring/stack.hpp"

namespace relive {

class Dictionary {
 public:
  static constexpr size_t kMaxFrames = 8;

  Dictionary(Allocator& allocator, size_t frame_bytes)
      : frame_bytes_(frame_bytes),
        count_(allocator, "dictionary size"),
        frames_(allocator, "dictionary", kMaxFrames * frame_bytes) {}

  size_t frames() const { return *count_; }

  // Puts a frame at the dictionary's start, unless the dictionary is full.
  void prepend(Bytes frame) {
    if (frame.size() != frame_bytes_) fail("the dictionary's size is off");
    if (*count_ == kMaxFrames) return;
    frames_.commit((*count_ + 1) * frame_bytes_);
    std::ranges::copy(frame, frames_.range(*count_ * frame_bytes_, frame_bytes_));
    compiler_barrier();
    ++*count_;
  }

  std::vector<std::byte> content() const {
    std::vector<std::byte> bytes;
    for (size_t index = *count_; index-- > 0;) {
      const std::byte* frame = frames_.range(index * frame_bytes_, frame_bytes_);
      bytes.insert(bytes.end(), frame, frame + frame_bytes_);
    }
    return bytes;
  }

 private:
  size_t frame_bytes_;
  Record<size_t> count_;
  Array<std::byte> frames_;  // oldest first
};

}  // namespace relive
