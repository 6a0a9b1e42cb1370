#include "binding/input_reader.hpp"

#include <numpy/arrayscalars.h>

#include <limits>

#include "binding/locking.hpp"

namespace relive::binding {
namespace {

bool has_shape(PyArrayObject* array, const ArrayType& type, std::optional<size_t> rows) {
  const npy_intp* shape = PyArray_SHAPE(array);
  if (static_cast<size_t>(PyArray_NDIM(array)) != type.shape.size() + rows.has_value()) {
    return false;
  }
  if (rows && static_cast<size_t>(*shape++) != *rows) return false;
  for (const npy_intp length : type.shape) {
    if (*shape++ != length) return false;
  }
  return true;
}

template <class T>
const std::byte* as_bytes(const T* values) {
  return reinterpret_cast<const std::byte*>(values);
}

}  // namespace

std::optional<int64_t> plain_integer(nb::handle value) {
  PyObject* object = value.ptr();
  if (PyLong_CheckExact(object)) {
    int overflow;
    const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow ? std::nullopt : std::optional(number);
  }
  if (Py_IS_TYPE(object, &PyLongArrType_Type)) return PyArrayScalar_VAL(object, Long);
  if (Py_IS_TYPE(object, &PyIntArrType_Type)) return PyArrayScalar_VAL(object, Int);
  return std::nullopt;
}

std::optional<double> plain_float(nb::handle value) {
  PyObject* object = value.ptr();
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (Py_IS_TYPE(object, &PyDoubleArrType_Type)) return PyArrayScalar_VAL(object, Double);
  if (Py_IS_TYPE(object, &PyFloatArrType_Type)) return PyArrayScalar_VAL(object, Float);
  return std::nullopt;
}

void InputReader::start(size_t leaves) {
  held_.clear();
  converted_.resize(leaves);
}

const std::byte* InputReader::read(size_t leaf, nb::handle value, const ArrayType& type,
                                   std::optional<size_t> rows) {
  if (PyArrayObject* array = plain_array(value)) return read_array(leaf, array, type, rows);
  return !rows && type.shape.empty() ? read_scalar(leaf, value, type) : nullptr;
}

template <class T>
T* InputReader::scratch_for(size_t leaf, size_t count) {
  std::vector<uint64_t>& words = converted_[leaf];
  words.resize(count * sizeof(T) / sizeof(uint64_t) + 1);
  return reinterpret_cast<T*>(words.data());
}

// Floats may be rounded, short of overflow. Integers must be small enough to stay exact.
template <class From>
const std::byte* InputReader::read_as_float32(size_t leaf, const From* values, size_t count) {
  constexpr double kLargest =
      std::is_integral_v<From> ? 0x1p24 : double{std::numeric_limits<float>::max()};
  float* out = scratch_for<float>(leaf, count);
  for (size_t index = 0; index < count; ++index) {
    if (!(std::abs(static_cast<double>(values[index])) <= kLargest)) return nullptr;
    out[index] = static_cast<float>(values[index]);
  }
  return as_bytes(out);
}

const std::byte* InputReader::read_array(size_t leaf, PyArrayObject* array, const ArrayType& type,
                                         std::optional<size_t> rows) {
  if (!has_shape(array, type, rows)) return nullptr;
  const void* data = PyArray_DATA(array);
  const int given = PyArray_TYPE(array);
  if (given == type.descr()->type_num) {
    held_.push_back(nb::borrow(reinterpret_cast<PyObject*>(array)));
    return static_cast<const std::byte*>(data);
  }
  // Environments give rewards in all of these types.
  const size_t count = type.elements * rows.value_or(1);
  if (type.descr()->type_num != NPY_FLOAT || count * sizeof(float) > kLongCopy) return nullptr;
  if (given == NPY_DOUBLE) return read_as_float32(leaf, static_cast<const double*>(data), count);
  if (given == NPY_INT32) return read_as_float32(leaf, static_cast<const int32_t*>(data), count);
  if (given == NPY_INT64) return read_as_float32(leaf, static_cast<const int64_t*>(data), count);
  return nullptr;
}

const std::byte* InputReader::read_scalar(size_t leaf, nb::handle value, const ArrayType& type) {
  static constexpr bool kBools[] = {false, true};
  PyObject* object = value.ptr();
  const int wanted = type.descr()->type_num;
  if (wanted == NPY_BOOL && PyBool_Check(object)) return as_bytes(&kBools[object == Py_True]);
  if (Py_IS_TYPE(object, type.descr()->typeobj)) {
    auto* out = scratch_for<std::byte>(leaf, type.bytes);
    PyArray_ScalarAsCtype(object, out);
    return out;
  }
  if (const auto number = plain_float(value)) {
    if (wanted == NPY_FLOAT) return read_as_float32(leaf, &*number, 1);
    if (wanted == NPY_DOUBLE) return as_bytes(&(*scratch_for<double>(leaf, 1) = *number));
  } else if (const auto integer = plain_integer(value)) {
    if (wanted == NPY_FLOAT) return read_as_float32(leaf, &*integer, 1);
    if (wanted == NPY_INT64) return as_bytes(&(*scratch_for<int64_t>(leaf, 1) = *integer));
    if (wanted == NPY_BOOL && (*integer == 0 || *integer == 1)) return as_bytes(&kBools[*integer]);
  }
  return nullptr;
}

}  // namespace relive::binding
