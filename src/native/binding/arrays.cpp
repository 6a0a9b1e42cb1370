#include "binding/arrays.hpp"

#include <numeric>

// NumPy's other headers may only follow the one that python.hpp includes.
#include <numpy/arrayscalars.h>

namespace relive::binding {
namespace {

template <class From, class To>
std::vector<To> copy_elements(PyArrayObject* array) {
  const auto* data = static_cast<const From*>(PyArray_DATA(array));
  return std::vector<To>(data, data + PyArray_SIZE(array));
}

}  // namespace

ArrayType::ArrayType(nb::handle dtype_object, std::vector<npy_intp> entry_shape)
    : dtype(nb::borrow(dtype_object)), shape(std::move(entry_shape)) {
  if (!PyArray_DescrCheck(dtype.ptr()) || !PyTypeNum_ISNUMBER(descr()->type_num)) {
    fail("expected a numeric dtype");
  }
  number = number_in(descr());
  if (shape.size() + 2 > kMaxAxes) fail("too many axes");
  for (const npy_intp length : shape) {
    if (static_cast<size_t>(length) > kMaxRowBytes) fail("an axis is out of range");
    elements *= static_cast<size_t>(length);
    if (elements > kMaxRowBytes) fail("a field is too large");
  }
  bytes = elements * static_cast<size_t>(PyDataType_ELSIZE(descr()));
}

const std::byte* ArrayType::bytes_in(nb::handle value, std::optional<size_t> rows) const {
  if (PyArrayObject* array = plain_array(value)) {
    const npy_intp* length = PyArray_SHAPE(array);
    if (PyArray_DESCR(array) != descr() ||
        PyArray_NDIM(array) != std::ssize(shape) + rows.has_value() ||
        (rows && static_cast<size_t>(*length++) != *rows)) {
      return nullptr;
    }
    for (const npy_intp expected : shape) {
      if (*length++ != expected) return nullptr;
    }
    return static_cast<const std::byte*>(PyArray_DATA(array));
  }
  if (rows || !shape.empty() || number == Number::kOther) return nullptr;
  static constexpr std::byte kBools[] = {std::byte{0}, std::byte{1}};
  if (number == Number::kBool && PyBool_Check(value.ptr())) return &kBools[value.is(Py_True)];
  if (Py_TYPE(value.ptr()) != descr()->typeobj) return nullptr;
  // Every scalar of up to 8 bytes keeps its value in the same place.
  return reinterpret_cast<const std::byte*>(&PyArrayScalar_VAL(value.ptr(), Double));
}

const std::byte* bytes_of(nb::handle value, size_t bytes) {
  PyArrayObject* array = plain_array(value);
  if (!array || static_cast<size_t>(PyArray_NBYTES(array)) != bytes) {
    fail("expected a contiguous array of ", bytes, " bytes");
  }
  return static_cast<const std::byte*>(PyArray_DATA(array));
}

std::vector<int64_t> read_integers(nb::handle value) {
  PyArrayObject* array = plain_array(value);
  if (!array || !PyArray_ISSIGNED(array) || PyArray_ITEMSIZE(array) != sizeof(int64_t)) {
    fail("expected a contiguous int64 array");
  }
  return copy_elements<int64_t, int64_t>(array);
}

std::vector<double> read_floats(nb::handle value) {
  PyArrayObject* array = plain_array(value);
  if (array && PyArray_TYPE(array) == NPY_FLOAT) return copy_elements<float, double>(array);
  if (array && PyArray_TYPE(array) == NPY_DOUBLE) return copy_elements<double, double>(array);
  fail("expected a contiguous float32 or float64 array");
}

nb::object wrap_array(ResultMemory memory, std::span<const npy_intp> leading,
                      const ArrayType& type) {
  npy_intp shape[kMaxAxes];
  npy_intp* end = std::copy(leading.begin(), leading.end(), shape);
  end = std::copy(type.shape.begin(), type.shape.end(), end);

  nb::object owner = checked(PyCapsule_New(memory.get(), nullptr, [](PyObject* capsule) {
    ResultDeleter{}(static_cast<std::byte*>(PyCapsule_GetPointer(capsule, nullptr)));
  }));
  std::byte* data = memory.release();
  type.dtype.inc_ref();  // stolen by the call below
  nb::object array =
      checked(PyArray_NewFromDescr(&PyArray_Type, type.descr(), static_cast<int>(end - shape),
                                   shape, nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr())) {
    throw nb::python_error();
  }
  return array;
}

nb::object wrap_bytes(ResultMemory memory, size_t count) {
  const npy_intp shape[] = {static_cast<npy_intp>(count)};
  const nb::object dtype = checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
  return wrap_array(std::move(memory), shape, ArrayType(dtype, {}));
}

nb::object new_vector(size_t count, int type_number) {
  const auto length = static_cast<npy_intp>(count);
  return checked(PyArray_SimpleNew(1, &length, type_number));
}

nb::object id_range(Id first, size_t count) {
  nb::object array = new_vector(count, NPY_INT64);
  auto* ids = data_of<Id>(array);
  std::iota(ids, ids + count, first);
  return array;
}

}  // namespace relive::binding
