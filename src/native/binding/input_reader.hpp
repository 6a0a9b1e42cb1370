// Reads users' values straight from their Python objects, with the casts that lose nothing.
//
// A bad value raises nothing here. The reader declines any value that it isn't sure of, and the
// schema in Python then converts the value or says what is wrong with it.
#pragma once

#include <optional>

#include "binding/array_view.hpp"

namespace relive::binding {

// The type and shape that a value has to have: one entry of a field or, with `rows`, so many
// entries.
struct Wanted {
  Number number;
  std::optional<size_t> rows;
  std::span<const npy_intp> entry = {};
  size_t entry_elements = 1;

  size_t elements() const { return rows.value_or(1) * entry_elements; }
  size_t bytes() const { return elements() * size_of(number); }
};

inline Wanted wanted_for(const ArrayType& type, std::optional<size_t> rows) {
  return {type.number, rows, type.shape, type.elements};
}

// The length of an array's or list's first axis, if it has from 1 to `kMaxCapacity` rows.
std::optional<size_t> count_rows(nb::handle value);

// Casts a view's elements, of which there are `count`, into `out`. See `try_cast`.
bool try_cast(const ArrayView& view, size_t count, Number to, std::byte* out);

// Reads the values of one call, and keeps their bytes alive until `clear`.
class InputReader {
 public:
  // Returns the bytes of the wanted array, or null to decline. They may be the value's own bytes.
  const std::byte* read(nb::handle value, const Wanted& wanted);
  // Like `read`, but quicker for a NumPy array or scalar that has just this type already.
  const std::byte* read(nb::handle value, const ArrayType& type, std::optional<size_t> rows) {
    const std::byte* bytes = type.bytes_in(value, rows);
    if (!bytes) return read(value, wanted_for(type, rows));
    held_.push_back(nb::borrow(value));
    return bytes;
  }
  // Like `read` for int64, but it declines bools and floats, which can't be meant as ids or
  // streams.
  const std::byte* read_integers(nb::handle value, std::optional<size_t> rows);

  std::byte* allocate(size_t bytes);
  void clear();

 private:
  const std::byte* read_list(nb::handle list, const Wanted& wanted);
  bool read_item(nb::handle item, const Wanted& wanted, std::byte* out);
  void note_kind(Number number) {
    kinds_ |= is_float(number) ? kFloats : is_integer(number) ? kIntegers : kBools;
  }

  enum Kind : unsigned { kBools = 1, kIntegers = 2, kFloats = 4 };
  unsigned kinds_ = 0;  // of the numbers in the value that was read last

  std::vector<nb::object> held_;
  std::vector<ResultMemory> large_;
  alignas(uint64_t) std::byte small_[8 << 10];
  size_t small_used_ = 0;
};

}  // namespace relive::binding
