#include "ring/stack.hpp"

#include <cstring>
#include <type_traits>

#include "base/errors.hpp"
#include "base/limits.hpp"

namespace relive {
namespace {

template <size_t kValue>
using Constant = std::integral_constant<size_t, kValue>;

// Calls `work(frames, inner)`. Channels-last stacks move a few bytes at a time, which is quick only
// if the compiler knows how many.
template <class Work>
void with_sizes(const StackShape& stack, Work work) {
  switch (stack.inner) {
    case 1:
      return work(stack.frames, Constant<1>{});
    case 3:
      return work(stack.frames, Constant<3>{});
    case 4:
      return work(stack.frames, Constant<4>{});
    default:
      return work(stack.frames, stack.inner);
  }
}

// The commonest channels-last stack is four grey frames. `split_four` and `join_four` handle it in
// a form that the compiler vectorises.
bool is_four_grey_frames(const StackShape& stack) { return stack.frames == 4 && stack.inner == 1; }

void split_four(size_t count, const std::byte* __restrict value, std::byte* __restrict frames) {
  for (size_t index = 0; index < count; ++index) {
    for (size_t frame = 0; frame < 4; ++frame)
      frames[frame * count + index] = value[4 * index + frame];
  }
}

void join_four(size_t count, const Bytes* frames, std::byte* __restrict value) {
  const std::byte* const from[] = {frames[0].data(), frames[1].data(), frames[2].data(),
                                   frames[3].data()};
  for (size_t index = 0; index < count; ++index) {
    for (size_t frame = 0; frame < 4; ++frame) value[4 * index + frame] = from[frame][index];
  }
}

}  // namespace

void check_stack(const StackShape& stack) {
  const auto [outer, frames, inner] = stack;
  if (!outer || !frames || !inner || inner > kMaxRowBytes / outer ||
      frames > kMaxRowBytes / (outer * inner)) {
    fail("a stack's size is out of range");
  }
}

void split_frames(const StackShape& stack, const std::byte* value, std::byte* spare,
                  Bytes* frames) {
  const size_t outer = stack.outer;
  for (size_t frame = 0; frame < stack.frames; ++frame) {
    frames[frame] = {(outer == 1 ? value : spare) + frame * stack.frame_bytes(),
                     stack.frame_bytes()};
  }
  if (outer == 1) return;
  if (is_four_grey_frames(stack)) return split_four(outer, value, spare);
  with_sizes(stack, [=](size_t count, auto inner) {
    for (size_t frame = 0; frame < count; ++frame) {
      for (size_t index = 0; index < outer; ++index) {
        std::memcpy(spare + (frame * outer + index) * inner,
                    value + (index * count + frame) * inner, inner);
      }
    }
  });
}

void join_frames(const StackShape& stack, const Bytes* frames, std::byte* value) {
  if (is_four_grey_frames(stack)) return join_four(stack.outer, frames, value);
  with_sizes(stack, [=, outer = stack.outer](size_t count, auto inner) {
    for (size_t frame = 0; frame < count; ++frame) {
      const std::byte* from = frames[frame].data();
      for (size_t index = 0; index < outer; ++index) {
        std::memcpy(value + (index * count + frame) * inner, from + index * inner, inner);
      }
    }
  });
}

}  // namespace relive
