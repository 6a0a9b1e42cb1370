// Copies of users' arrays as NumPy arrays. Each function returns None for what it isn't sure of.
#include "binding/input_reader.hpp"
#include "binding/locking.hpp"

// NumPy's other headers may only follow the one that python.hpp includes.
#include <numpy/arrayscalars.h>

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

// `dicts[index][key]`, or null unless that is a dict with the key. The size is checked each time,
// since reading a value may let another thread change the list.
nb::object value_in(const nb::list& dicts, size_t index, nb::handle key) {
  if (index >= dicts.size()) return {};
  const nb::object dict = dicts[index];
  return nb::borrow(PyDict_Check(dict.ptr()) ? PyDict_GetItem(dict.ptr(), key.ptr()) : nullptr);
}

// Stacks the values that a list of dicts has under one key, as `copy_array` would copy each. They
// must all have one Python type, dtype and shape.
nb::object stack_values(nb::list dicts, nb::handle key) {
  const nb::object first = value_in(dicts, 0, key);
  if (!first.is_valid()) return nb::none();
  const ArrayView model(first);
  if (!model || model.shape().size() >= kMaxAxes) return nb::none();
  const size_t rows = dicts.size();
  std::vector<npy_intp> shape{static_cast<npy_intp>(rows)};
  shape.insert(shape.end(), model.shape().begin(), model.shape().end());
  const Number number = model.number == Number::kBfloat16 ? Number::kFloat32 : model.number;
  nb::object stacked = new_array(shape, number);
  const auto all = static_cast<size_t>(PyArray_SIZE(plain_array(stacked)));
  const size_t elements = rows ? all / rows : 0;
  for (size_t row = 0; row < rows; ++row) {
    const nb::object value = value_in(dicts, row, key);
    if (!value.is_valid() || !value.type().is(first.type())) return nb::none();
    const ArrayView view(value);
    if (view.number != model.number || !std::ranges::equal(view.shape(), model.shape()) ||
        !try_cast(view, elements, number, data_of(stacked) + row * elements * size_of(number))) {
      return nb::none();
    }
  }
  return stacked;
}

// A shallow copy of each of a list of plain dicts, or None if any is something else.
nb::object copy_dicts(nb::list dicts) {
  const nb::object own = checked(PySequence_Tuple(dicts.ptr()));
  // Stored dicts are seldom in the cache. These passes ask for them and their values all at once,
  // where the copies would wait for each in turn.
  for (const nb::handle dict : nb::borrow<nb::tuple>(own)) {
    if (!PyDict_CheckExact(dict.ptr())) return nb::none();
  }
  for (const nb::handle dict : nb::borrow<nb::tuple>(own)) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value);) prefetch(value);
  }
  nb::list copies;
  for (const nb::handle dict : nb::borrow<nb::tuple>(own)) {
    copies.append(checked(PyDict_Copy(dict.ptr())));
  }
  return copies;
}

// Whether `dicts` is a list or tuple of `count` dicts, in each of which `key` is missing or false.
bool is_unset_in_all(nb::handle dicts, nb::handle key, Py_ssize_t count) {
  if (!PyList_CheckExact(dicts.ptr()) && !PyTuple_CheckExact(dicts.ptr())) return false;
  for (Py_ssize_t index = 0; PySequence_Fast_GET_SIZE(dicts.ptr()) == count; ++index) {
    if (index == count) return true;
    PyObject* dict = PySequence_Fast_GET_ITEM(dicts.ptr(), index);
    if (!PyDict_CheckExact(dict)) return false;
    PyObject* value = PyDict_GetItem(dict, key.ptr());
    if (value && value != Py_False && value != PyArrayScalar_False) return false;
  }
  return false;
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
  module.def("copy_dicts", copy_dicts);
  module.def("stack_values", stack_values);
  module.def("is_unset_in_all", is_unset_in_all, "dicts"_a.none(), "key"_a, "count"_a);
  module.def("neither", neither, "terminated"_a.none(), "truncated"_a.none());
  module.def("replace_rows", replace_rows, "array"_a, "keep"_a, "others"_a.none(), "path"_a);
}

}  // namespace relive::binding
