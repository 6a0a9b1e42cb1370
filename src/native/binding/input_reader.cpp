#include "binding/input_reader.hpp"

#include "binding/locking.hpp"

namespace relive::binding {
namespace {

bool has_shape(std::span<const npy_intp> shape, const Wanted& wanted) {
  if (shape.size() != wanted.entry.size() + wanted.rows.has_value()) return false;
  auto length = shape.begin();
  if (wanted.rows && static_cast<size_t>(*length++) != *wanted.rows) return false;
  for (const npy_intp expected : wanted.entry) {
    if (*length++ != expected) return false;
  }
  return true;
}

// A scalar field may come with further axes of size 1, as a reward of shape (envs, 1) does.
bool has_shape_but_for_unit_axes(std::span<const npy_intp> shape, const Wanted& wanted) {
  const auto rows = static_cast<npy_intp>(wanted.rows.value_or(1));
  const auto others = std::ssize(shape) - std::ranges::count(shape, 1);
  return wanted.entry.empty() &&
         (rows == 1 ? others == 0 : others == 1 && std::ranges::count(shape, rows) == 1);
}

// What each item of a list has to fill.
Wanted without_first_axis(const Wanted& wanted) {
  if (wanted.rows) return {wanted.number, {}, wanted.entry, wanted.entry_elements};
  const auto length = static_cast<size_t>(wanted.entry[0]);
  return {wanted.number, {}, wanted.entry.subspan(1), wanted.entry_elements / length};
}

}  // namespace

std::optional<size_t> count_rows(nb::handle value) {
  npy_intp rows = 0;
  if (PyArrayObject* array = plain_array(value)) {
    if (PyArray_NDIM(array) > 0) rows = PyArray_DIM(array, 0);
  } else if (is_list(value)) {
    rows = PySequence_Fast_GET_SIZE(value.ptr());
  } else if (const ArrayView view(value); view && !view.shape().empty()) {
    rows = view.shape()[0];
  }
  const auto count = static_cast<size_t>(rows);
  return count > 0 && count <= kMaxCapacity ? std::optional(count) : std::nullopt;
}

[[gnu::noinline]] bool try_cast(const ArrayView& view, size_t count, Number to, std::byte* out) {
  const size_t bytes = count * size_of(view.number);
  if (bytes == 0) return true;
  std::optional<WithoutGil> released;
  if (bytes > kLongCopy) released.emplace();
  if (view.is_contiguous()) return try_cast(view.number, view.data, to, out, count);
  if (view.number == to) {
    view.copy_to(out);
    return true;
  }
  const ResultMemory dense = allocate_result(bytes);
  view.copy_to(dense.get());
  return try_cast(view.number, dense.get(), to, out, count);
}

[[gnu::flatten, gnu::noinline]] const std::byte* InputReader::read(nb::handle value,
                                                                   const Wanted& wanted) {
  kinds_ = 0;
  if (is_list(value)) return read_list(value, wanted);
  ArrayView view(value);
  if (!view) return nullptr;
  if (!has_shape(view.shape(), wanted) && !has_shape_but_for_unit_axes(view.shape(), wanted)) {
    return nullptr;
  }
  note_kind(view.number);
  if (view.number == wanted.number && !view.owner.is_valid()) {
    return static_cast<std::byte*>(std::memcpy(allocate(kScalarBytes), view.data, kScalarBytes));
  }
  if (view.number == wanted.number && view.is_contiguous()) {
    held_.push_back(std::move(view.owner));
    return view.data;
  }
  if (wanted.elements() > kMaxBatchBytes) return nullptr;
  std::byte* out = allocate(wanted.bytes());
  return try_cast(view, wanted.elements(), wanted.number, out) ? out : nullptr;
}

const std::byte* InputReader::read_integers(nb::handle value, std::optional<size_t> rows) {
  const std::byte* values = read(value, {Number::kInt64, rows});
  return kinds_ == kIntegers ? values : nullptr;
}

[[gnu::noinline]] const std::byte* InputReader::read_list(nb::handle list, const Wanted& wanted) {
  if (wanted.elements() == 0 || wanted.elements() > kMaxBatchBytes) return nullptr;
  std::byte* out = allocate(wanted.bytes());
  if (!read_item(list, wanted, out)) return nullptr;
  // NumPy converts a list that mixes floats with other numbers to floats, which may round an
  // integer. So such a list is left to Python.
  return is_integer(wanted.number) && kinds_ > kFloats ? nullptr : out;
}

bool InputReader::read_item(nb::handle item, const Wanted& wanted, std::byte* out) {
  if (!is_list(item)) {
    const ArrayView view(item);
    if (!view || !has_shape(view.shape(), wanted)) return false;
    note_kind(view.number);
    return try_cast(view, wanted.elements(), wanted.number, out);
  }
  if (!wanted.rows && wanted.entry.empty()) return false;
  const Wanted part = without_first_axis(wanted);
  const auto length = wanted.rows ? static_cast<npy_intp>(*wanted.rows) : wanted.entry[0];
  for (npy_intp index = 0; index < length; ++index, out += part.bytes()) {
    // The size is checked for each item, since reading an item may let another thread change the
    // list.
    if (PySequence_Fast_GET_SIZE(item.ptr()) != length) return false;
    if (!read_item(nb::borrow(PySequence_Fast_GET_ITEM(item.ptr(), index)), part, out))
      return false;
  }
  return true;
}

std::byte* InputReader::allocate(size_t bytes) {
  bytes += -bytes % sizeof(uint64_t);
  if (bytes > sizeof small_ - small_used_) return large_.emplace_back(allocate_result(bytes)).get();
  return small_ + std::exchange(small_used_, small_used_ + bytes);
}

void InputReader::clear() {
  held_.clear();
  large_.clear();
  small_used_ = 0;
}

}  // namespace relive::binding
