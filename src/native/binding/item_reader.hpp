// Reads the values of a ragged field or a text straight from their Python objects. Like
// `InputReader`, it declines whatever it isn't sure of.
#pragma once

#include <cstring>

#include "binding/input_reader.hpp"
#include "ring/stack.hpp"

namespace relive::binding {

// Appends one value's bytes to `items`, or returns false to decline. `element` is the type of one
// entry along the varying axis, or null for text.
inline bool read_item(InputReader& input, nb::handle value, const ArrayType* element,
                      std::vector<Bytes>& items) {
  if (!element) {
    Py_ssize_t size = 0;
    const char* text =
        PyUnicode_Check(value.ptr()) ? PyUnicode_AsUTF8AndSize(value.ptr(), &size) : nullptr;
    const auto bytes = static_cast<size_t>(size);
    if (!text || bytes > kMaxItemBytes) {
      PyErr_Clear();
      return false;
    }
    std::byte* copy = input.allocate(bytes);
    std::memcpy(copy, text, bytes);
    items.emplace_back(copy, bytes);
    return true;
  }
  // The number of axes is checked here, since `InputReader` would accept shape (n, 1) for (n,).
  // That would give a ragged value's shape a second meaning.
  const ArrayView view(value);
  if (!view || view.shape().size() != element->shape.size() + 1) return false;
  const auto length = static_cast<size_t>(view.shape()[0]);
  if (length == 0 || length > kMaxItemBytes / element->bytes) return false;
  const std::byte* data = input.read(value, wanted_for(*element, length));
  if (data) items.emplace_back(data, length * element->bytes);
  return data;
}

// Reads one value into `items` or, with `rows`, a list or tuple of so many values.
inline bool read_items(InputReader& input, nb::handle value, const ArrayType* element,
                       std::optional<size_t> rows, std::vector<Bytes>& items) {
  items.clear();
  if (!rows) return read_item(input, value, element, items);
  if (!is_list(value)) return false;
  const nb::tuple values(value);  // a copy, since a cast may let another thread change a list
  return values.size() == *rows && std::all_of(values.begin(), values.end(), [&](nb::handle one) {
           return read_item(input, one, element, items);
         });
}

}  // namespace relive::binding
