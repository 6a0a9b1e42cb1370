// NumPy arrays in and out.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/numbers.hpp"
#include "binding/python.hpp"
#include "memory/result_memory.hpp"
#include "ring/ring.hpp"

namespace relive::binding {

inline constexpr size_t kMaxAxes = 32;  // NumPy 1.26's limit

// A dtype's type of number. It is `kOther` unless the dtype is one of NumPy's own real types, in
// this machine's byte order.
inline Number number_in(PyArray_Descr* dtype) {
  const bool is_plain = PyTypeNum_ISNUMBER(dtype->type_num) && dtype->type_num != NPY_LONGDOUBLE &&
                        PyArray_ISNBO(dtype->byteorder);
  return is_plain ? number_of(dtype->kind, static_cast<size_t>(PyDataType_ELSIZE(dtype)))
                  : Number::kOther;
}

// The dtype and shape of one entry of an array.
struct ArrayType {
  ArrayType(nb::handle dtype, std::vector<npy_intp> entry_shape);

  PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }
  // The bytes of a plain array or a scalar that has this very dtype, and holds one entry or, with
  // `rows`, so many. For any other value it is null.
  const std::byte* bytes_in(nb::handle value, std::optional<size_t> rows) const;

  nb::object dtype;
  std::vector<npy_intp> shape;
  Number number;
  size_t elements = 1;
  size_t bytes;
};

// `value` if it is a C-contiguous ndarray in this machine's byte order, else null.
inline PyArrayObject* plain_array(nb::handle value) {
  if (!PyArray_CheckExact(value.ptr())) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  return PyArray_ISCARRAY_RO(array) ? array : nullptr;
}

// The data of an array that the kernel has made itself, and that therefore needs no checks.
template <class T = std::byte>
T* data_of(nb::handle array) {
  return static_cast<T*>(PyArray_DATA(plain_array(array)));
}

// The data of a plain array, which must have exactly so many bytes.
const std::byte* bytes_of(nb::handle value, size_t bytes);

// These two copy a plain array, so that another thread can't change values that have been checked.
std::vector<int64_t> read_integers(nb::handle value);
std::vector<double> read_floats(nb::handle value);

// An array of shape (*leading, *type.shape) that takes over `memory`.
nb::object wrap_array(ResultMemory memory, std::span<const npy_intp> leading,
                      const ArrayType& type);

nb::object wrap_bytes(ResultMemory memory, size_t count);
nb::object new_vector(size_t count, int type_number);
nb::object id_range(Id first, size_t count);

template <class T>
nb::object to_array(const std::vector<T>& values, int type_number) {
  nb::object array = new_vector(values.size(), type_number);
  std::copy(values.begin(), values.end(), data_of<T>(array));
  return array;
}

}  // namespace relive::binding
