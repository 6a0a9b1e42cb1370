// Copies of users' arrays as NumPy arrays. Each function returns None for what it isn't sure of.
#include "binding/input_reader.hpp"
#include "binding/locking.hpp"

namespace relive::binding {
namespace {

nb::object new_array(std::span<const npy_intp> shape, Number number) {
  // In the order of `Number`.
  constexpr int kTypes[] = {NPY_BOOL,   NPY_UINT8, NPY_UINT16, NPY_UINT32, NPY_UINT64,
                            NPY_INT8,   NPY_INT16, NPY_INT32,  NPY_INT64,  NPY_HALF,
                            NPY_NOTYPE, NPY_FLOAT, NPY_DOUBLE};
  const int type = kTypes[static_cast<size_t>(number)];
  return checked(PyArray_SimpleNew(static_cast<int>(shape.size()), shape.data(), type));
}

nb::object copy_as(const ArrayView& view, Number number) {
  nb::object copy = new_array(view.shape(), number);
  const auto count = static_cast<size_t>(PyArray_SIZE(plain_array(copy)));
  return try_cast(view, count, number, data_of(copy)) ? copy : nb::none();
}

// Copies an array in its own dtype. NumPy has no bfloat16, so that becomes float32.
nb::object copy_array(nb::handle value) {
  const ArrayView view(value);
  if (!view || !view.owner.is_valid()) return nb::none();
  return copy_as(view, view.number == Number::kBfloat16 ? Number::kFloat32 : view.number);
}

nb::object copy_ids(nb::handle value) {
  const ArrayView view(value);
  return is_integer(view.number) ? copy_as(view, Number::kInt64) : nb::none();
}

nb::object copy_floats(nb::handle value) {
  const ArrayView view(value);
  if (!view) return nb::none();
  return copy_as(view, view.number == Number::kFloat32 ? Number::kFloat32 : Number::kFloat64);
}

// Whether each env's episode goes on: neither of its flags is set.
nb::object neither(nb::handle terminated, nb::handle truncated) {
  const auto rows = count_rows(terminated);
  if (!rows) return nb::none();
  InputReader input;
  const std::byte* first = input.read(terminated, {Number::kBool, rows});
  const std::byte* second = input.read(truncated, {Number::kBool, rows});
  if (!first || !second) return nb::none();
  nb::object result = new_vector(*rows, NPY_BOOL);
  std::transform(first, first + *rows, second, data_of(result),
                 [](std::byte a, std::byte b) { return std::byte{(a | b) == std::byte{0}}; });
  return result;
}

// A copy of `array` in which each row that `keep` leaves out is `others[row][path[0]][path[1]]...`.
nb::object replace_rows(nb::handle array, nb::handle keep, nb::handle others, nb::tuple path) {
  const ArrayView view(array);
  if (!plain_array(array) || !view || view.shape().empty() || view.shape()[0] == 0)
    return nb::none();
  const auto rows = static_cast<size_t>(view.shape()[0]);
  const auto elements = static_cast<size_t>(PyArray_SIZE(plain_array(array))) / rows;
  const Wanted row_type{view.number, {}, view.shape().subspan(1), elements};
  InputReader input;
  const std::byte* kept = input.read(keep, {Number::kBool, rows});
  if (!kept) return nb::none();
  nb::object copy = copy_as(view, view.number);
  for (size_t row = 0; row < rows; ++row) {
    if (kept[row] != std::byte{0}) continue;
    nb::object value = others[nb::int_(row)];
    for (const nb::handle key : path) value = nb::object(value[key]);
    const std::byte* bytes = input.read(value, row_type);
    if (!bytes) return nb::none();
    std::memcpy(data_of(copy) + row * row_type.bytes(), bytes, row_type.bytes());
  }
  return copy;
}

// Applies `function` to each leaf of a nest of dicts and tuples. Returns None unless every leaf is
// a writable, contiguous ndarray of numbers that isn't empty.
nb::object map_arrays(nb::handle function, nb::handle nest, size_t depth) {
  if (PyArrayObject* array = plain_array(nest)) {
    if (!PyArray_ISWRITEABLE(array) || !PyArray_ISNUMBER(array) || PyArray_SIZE(array) == 0)
      return nb::none();
    return checked(call_unless_exiting(function, nest).release().ptr());
  }
  if (depth > kMaxDepth + 1) return nb::none();
  if (PyDict_CheckExact(nest.ptr())) {
    nb::object mapped = checked(PyDict_Copy(nest.ptr()));
    PyObject *key, *child;
    for (Py_ssize_t at = 0; PyDict_Next(mapped.ptr(), &at, &key, &child);) {
      const nb::object value = map_arrays(function, child, depth + 1);
      if (value.is_none()) return value;
      if (PyDict_SetItem(mapped.ptr(), key, value.ptr())) throw nb::python_error();
    }
    return mapped;
  }
  if (!PyTuple_CheckExact(nest.ptr())) return nb::none();
  nb::list mapped;
  for (const nb::handle child : nest) {
    const nb::object value = map_arrays(function, child, depth + 1);
    if (value.is_none()) return value;
    mapped.append(value);
  }
  return nb::tuple(mapped);
}

}  // namespace

void bind_copies(nb::module_& module) {
  using namespace nb::literals;
  module.def("copy_array", copy_array, "value"_a.none());
  module.def("copy_ids", copy_ids, "value"_a.none());
  module.def("copy_floats", copy_floats, "value"_a.none());
  module.def("map_arrays",
             [](nb::handle function, nb::handle nest) { return map_arrays(function, nest, 0); });
  module.def("neither", neither, "terminated"_a.none(), "truncated"_a.none());
  module.def("replace_rows", replace_rows, "array"_a, "keep"_a, "others"_a.none(), "path"_a);
}

}  // namespace relive::binding
