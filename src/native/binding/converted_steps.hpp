// Reads the arrays of a write that Python has checked and converted.
#pragma once

#include "binding/arrays.hpp"
#include "ring/steps.hpp"

namespace relive::binding {

// Finds each frame's or item's bytes. `frames` is a tuple of three arrays: all the bytes, and each
// entry's start and size within them.
inline std::vector<Bytes> read_frames(nb::tuple frames) {
  const size_t total = nb::len(nb::object(frames[0]));
  const std::byte* data = bytes_of(frames[0], total);
  const auto starts = read_integers(frames[1]), sizes = read_integers(frames[2]);
  std::vector<Bytes> found(starts.size());
  for (size_t index = 0; index < found.size(); ++index) {
    const auto start = static_cast<size_t>(starts[index]);
    const auto size = static_cast<size_t>(sizes.at(index));
    if (start > total || size > total - start) fail("a frame lies outside its array");
    found[index] = {data + start, size};
  }
  return found;
}

// Points `steps` at the arrays of a write, and returns the total size of their values. `arrays` has
// an entry for each column, and then `terminated` and `truncated`. A frame field's entry may be a
// tuple for `read_frames`, and an item field's always is.
inline size_t read_converted_steps(const RowFormat& format, size_t count, nb::tuple arrays,
                                   nb::handle streams, Steps& steps) {
  const size_t columns = format.columns.size();
  if (arrays.size() != columns + 2) fail("expected ", columns + 2, " arrays");
  if (count > SIZE_MAX / (2 * kMaxRowBytes)) fail("too many steps");
  steps.count = count;
  steps.columns.assign(columns, nullptr);
  steps.frames.resize(columns);
  steps.items.resize(format.item_fields.empty() ? 0 : columns);
  size_t total = 0;
  for (size_t column = 0; column < columns; ++column) {
    const nb::handle value = arrays[column];
    const size_t bytes = count * format.value_bytes(column);
    if (format.item_field_of(column)) {
      if (!nb::isinstance<nb::tuple>(value)) fail("expected a ragged field's items");
      steps.items[column] = read_frames(nb::borrow<nb::tuple>(value));
      for (const Bytes item : steps.items[column]) total += item.size();
    } else if (nb::isinstance<nb::tuple>(value) && format.frame_field_of(column)) {
      steps.frames[column] = read_frames(nb::borrow<nb::tuple>(value));
    } else {
      steps.columns[column] = bytes_of(value, bytes);
    }
    total += bytes;
  }
  steps.terminated = bytes_of(arrays[columns], count);
  steps.truncated = bytes_of(arrays[columns + 1], count);
  steps.streams = read_integers(streams);
  return total;
}

}  // namespace relive::binding
