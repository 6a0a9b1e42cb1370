#include "binding/array_view.hpp"

#include <numpy/arrayscalars.h>

#include <string_view>

#include "binding/torch.hpp"

namespace relive::binding {
namespace {

Number number_of_tensor(const dlpack::Tensor& tensor) {
  if (tensor.lanes != 1 || tensor.bits % 8 != 0) return Number::kOther;
  if (tensor.code == dlpack::kBfloat) return tensor.bits == 16 ? Number::kBfloat16 : Number::kOther;
  constexpr std::string_view kKindByCode = "iuf---b";
  return number_of(tensor.code < kKindByCode.size() ? kKindByCode[tensor.code] : '-',
                   tensor.bits / 8u);
}

// `format` is as in Python's struct module.
Number number_of_format(std::string_view format, size_t bytes) {
  if (format.starts_with('@') || format.starts_with('=')) format.remove_prefix(1);
  const auto among = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format) != letters.npos;
  };
  return number_of(among("efd")     ? 'f'
                   : among("bhilq") ? 'i'
                   : among("BHILQ") ? 'u'
                   : among("?")     ? 'b'
                                    : '-',
                   bytes);
}

}  // namespace

ArrayView::ArrayView(nb::handle value) {
  PyObject* object = value.ptr();
  if (PyArray_CheckExact(object)) {
    view_ndarray(reinterpret_cast<PyArrayObject*>(object));
  } else if (view_scalar(object)) {
    data = scalar_;
  } else if (is_tensor(value)) {
    view_tensor(value);
  } else if (PyObject_CheckBuffer(object) && !PyBytes_Check(object) && !PyArray_Check(object) &&
             !PyArray_IsScalar(object, Generic)) {
    view_buffer(value);
  }
}

bool ArrayView::view_scalar(PyObject* value) {
  const auto take = [this]<class T>(char kind, T scalar) {
    std::memcpy(scalar_, &scalar, sizeof scalar);
    number = number_of(kind, sizeof scalar);
    return true;
  };
  const PyTypeObject* type = Py_TYPE(value);
  if (type == &PyBool_Type) return take('b', value == Py_True);
  if (type == &PyFloat_Type) return take('f', PyFloat_AS_DOUBLE(value));
  if (type == &PyLong_Type) {
    int overflow;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && take('i', integer);
  }
  if (type == &PyBoolArrType_Type) return take('b', PyArrayScalar_VAL(value, Bool));
  if (type == &PyFloatArrType_Type) return take('f', PyArrayScalar_VAL(value, Float));
  if (type == &PyDoubleArrType_Type) return take('f', PyArrayScalar_VAL(value, Double));
  if (type == &PyLongArrType_Type) return take('i', PyArrayScalar_VAL(value, Long));
  if (type == &PyIntArrType_Type) return take('i', PyArrayScalar_VAL(value, Int));
  if (type == &PyLongLongArrType_Type) return take('i', PyArrayScalar_VAL(value, LongLong));
  if (type == &PyShortArrType_Type) return take('i', PyArrayScalar_VAL(value, Short));
  if (type == &PyByteArrType_Type) return take('i', PyArrayScalar_VAL(value, Byte));
  if (type == &PyUByteArrType_Type) return take('u', PyArrayScalar_VAL(value, UByte));
  if (type == &PyUShortArrType_Type) return take('u', PyArrayScalar_VAL(value, UShort));
  if (type == &PyUIntArrType_Type) return take('u', PyArrayScalar_VAL(value, UInt));
  if (type == &PyULongArrType_Type) return take('u', PyArrayScalar_VAL(value, ULong));
  if (type == &PyULongLongArrType_Type) return take('u', PyArrayScalar_VAL(value, ULongLong));
  if (type == &PyHalfArrType_Type) return take('f', PyArrayScalar_VAL(value, Half));
  return false;
}

void ArrayView::view_ndarray(PyArrayObject* array) {
  number = number_in(PyArray_DESCR(array));
  if (!set_axes(PyArray_NDIM(array), PyArray_SHAPE(array), PyArray_STRIDES(array), 1)) return;
  data = static_cast<const std::byte*>(PyArray_DATA(array));
  owner = nb::borrow(reinterpret_cast<PyObject*>(array));
}

[[gnu::noinline]] void ArrayView::view_tensor(nb::handle value) {
  dlpack::Tensor tensor;
  owner = describe_tensor(value, tensor);
  if (!owner.is_valid()) return;
  number = number_of_tensor(tensor);
  if (!set_axes(tensor.axes, tensor.shape, tensor.strides, size_of(number))) return;
  data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
}

[[gnu::noinline]] void ArrayView::view_buffer(nb::handle value) {
  owner = nb::steal(PyMemoryView_FromObject(value.ptr()));
  if (!owner.is_valid()) return forget_error();
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  if (buffer.suboffsets) return;
  number = number_of_format(buffer.format, static_cast<size_t>(buffer.itemsize));
  if (!set_axes(buffer.ndim, buffer.shape, buffer.strides, 1)) return;
  data = static_cast<const std::byte*>(buffer.buf);
}

template <class Size>
bool ArrayView::set_axes(int count, const Size* shape, const Size* strides, size_t stride_unit) {
  if (static_cast<size_t>(count) > kMaxAxes) {
    number = Number::kOther;
    return false;
  }
  axes_ = static_cast<size_t>(count);
  size_t dense = size_of(number);
  for (size_t axis = axes_; axis-- > 0; dense *= static_cast<size_t>(shape[axis])) {
    shape_[axis] = static_cast<npy_intp>(shape[axis]);
    strides_[axis] =
        static_cast<npy_intp>(strides ? static_cast<size_t>(strides[axis]) * stride_unit : dense);
  }
  return true;
}

bool ArrayView::is_contiguous() const {
  size_t dense = size_of(number);
  for (size_t axis = axes_; axis-- > 0; dense *= static_cast<size_t>(shape_[axis])) {
    if (shape_[axis] != 1 && static_cast<size_t>(strides_[axis]) != dense) return false;
  }
  return true;
}

void ArrayView::copy_to(std::byte* out) const {
  if (axes_ > 0) {
    copy_from(0, data, out);
  } else {
    std::memcpy(out, data, size_of(number));
  }
}

// Copies the part of the array that begins at `from` and spans `axis` and the later axes. Returns
// the end of what it wrote.
std::byte* ArrayView::copy_from(size_t axis, const std::byte* from, std::byte* out) const {
  const npy_intp length = shape_[axis], stride = strides_[axis];
  size_t run = size_of(number);  // the bytes that lie together, in each entry of this axis
  size_t inner = axes_ - 1;
  for (; inner > axis && static_cast<size_t>(strides_[inner]) == run; --inner) {
    run *= static_cast<size_t>(shape_[inner]);
  }
  if (inner > axis) {
    for (npy_intp at = 0; at < length; ++at) out = copy_from(axis + 1, from + at * stride, out);
    return out;
  }
  with_copier(run, [&](auto copy) {
    for (npy_intp at = 0; at < length; ++at, out += run) copy(out, from + at * stride, run);
  });
  return out;
}

}  // namespace relive::binding
