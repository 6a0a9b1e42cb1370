// How a large value splits into frames, and goes back together.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace relive {

// A frame's bytes, as they are or compressed.
using Bytes = std::span<const std::byte>;

// How far back an equal frame is looked for. It bounds the comparisons in a very deep stack.
inline constexpr size_t kMaxCandidates = 16;

inline bool same_bytes(Bytes a, Bytes b) {
  return a.size() == b.size() &&
         (a.data() == b.data() || !std::memcmp(a.data(), b.data(), a.size()));
}

// A value's bytes are an array of shape (outer, frames, inner), and frame k is [:, k, :].
struct StackShape {
  size_t outer, frames, inner;

  size_t frame_bytes() const { return outer * inner; }
  size_t bytes() const { return frames * frame_bytes(); }
};

// Throws if a size is zero or absurd.
void check_stack(const StackShape& stack);

// Finds the frames of `value`. If they are interleaved, it separates them into `spare`, which has
// room for the whole value.
void split_frames(const StackShape& stack, const std::byte* value, std::byte* spare, Bytes* frames);

// Puts frames back together as a value. Each frame has `stack.frame_bytes()` bytes.
void join_frames(const StackShape& stack, const Bytes* frames, std::byte* value);

}  // namespace relive
