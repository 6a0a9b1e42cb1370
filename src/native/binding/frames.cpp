// What Python's codec needs of the kernel: reusable memory, and stacks made from frames.
#include <nanobind/stl/vector.h>

#include "binding/arrays.hpp"
#include "binding/locking.hpp"

namespace relive::binding {
namespace {

nb::object empty_bytes(size_t count) {
  if (count > kMaxBatchBytes) fail("too many bytes");
  return wrap_bytes(allocate_result(count), count);
}

// Builds stacks from numbered frames. `number_array` has `depth` numbers for each stack. A padding
// number gives a frame of zeros.
nb::object join(nb::handle frames, size_t frame_count, nb::handle number_array, size_t outer,
                size_t depth, size_t inner) {
  const StackShape stack{outer, depth, inner};
  check_stack(stack);
  const size_t frame_bytes = stack.frame_bytes();
  const auto numbers = read_integers(number_array);
  if (std::max(numbers.size(), frame_count) > kMaxBatchBytes / frame_bytes) fail("too many frames");
  const std::byte* data = bytes_of(frames, frame_count * frame_bytes);
  const std::vector<std::byte> zeros(frame_bytes);
  std::vector<Bytes> pieces;
  for (const int64_t number : numbers) {
    const auto index = static_cast<size_t>(number);
    if (number != kPadding && index >= frame_count) fail("frame ", number, " is out of range");
    pieces.push_back(number == kPadding ? Bytes(zeros)
                                        : Bytes(data + index * frame_bytes, frame_bytes));
  }
  const size_t count = numbers.size() / depth;
  nb::object values = empty_bytes(count * stack.bytes());
  auto* out = data_of(values);
  {
    std::optional<WithoutGil> released;
    if (count * stack.bytes() > kLongCopy) released.emplace();
    for (size_t index = 0; index < count; ++index) {
      join_frames(stack, &pieces[index * depth], out + index * stack.bytes());
    }
  }
  return values;
}

}  // namespace

void bind_frames(nb::module_& module) {
  module.def("empty_bytes", empty_bytes);
  module.def("join_frames", join);
}

}  // namespace relive::binding
