// Finds the numbers in a user's array, of whichever library, without linking against any.
#pragma once

#include <array>

#include "base/numbers.hpp"
#include "binding/arrays.hpp"

namespace relive::binding {

inline constexpr size_t kScalarBytes = 8;

class ArrayView {
 public:
  // Takes a Python or NumPy scalar, an ndarray, a torch tensor on the CPU, or anything with the
  // buffer protocol, such as a JAX array on the CPU. Any other value gives a view that is false. So
  // does a subclass, which may mean something else by its bytes, as a masked array does.
  explicit ArrayView(nb::handle value);
  ArrayView(const ArrayView&) = delete;

  explicit operator bool() const { return number != Number::kOther; }
  std::span<const npy_intp> shape() const { return {shape_.data(), axes_}; }
  bool is_contiguous() const;
  // Copies the elements in C order.
  void copy_to(std::byte* out) const;

  Number number = Number::kOther;
  const std::byte* data = nullptr;
  nb::object owner;  // keeps `data` alive. A scalar has none, and its value lies in the view

 private:
  bool view_scalar(PyObject* value);
  void view_ndarray(PyArrayObject* array);
  void view_tensor(nb::handle tensor);
  void view_buffer(nb::handle value);
  template <class Size>
  bool set_axes(int count, const Size* shape, const Size* strides, size_t stride_unit);
  std::byte* copy_from(size_t axis, const std::byte* from, std::byte* out) const;

  size_t axes_ = 0;
  std::array<npy_intp, kMaxAxes> shape_, strides_;  // the strides are in bytes
  std::byte scalar_[kScalarBytes] = {};
};

}  // namespace relive::binding
