// Reads the common kinds of input straight from Python objects.
//
// It never raises for a value. Whatever it isn't sure of it declines, and the schema in Python
// then converts that or says what is wrong.
#pragma once

#include <optional>

#include "binding/arrays.hpp"

namespace relive::binding {

// A Python int or a NumPy int64 or int32, but not a bool.
std::optional<int64_t> plain_integer(nb::handle value);
// A Python float or a NumPy float32 or float64.
std::optional<double> plain_float(nb::handle value);

// The values of one write, and whatever keeps them alive.
class InputReader {
 public:
  void start(size_t leaves);
  void finish() { held_.clear(); }

  // Reads one entry of `type`, or with `rows` an array of so many. Returns its bytes, or null.
  const std::byte* read(size_t leaf, nb::handle value, const ArrayType& type,
                        std::optional<size_t> rows);

 private:
  template <class T>
  T* scratch_for(size_t leaf, size_t count);
  template <class From>
  const std::byte* read_as_float32(size_t leaf, const From* values, size_t count);
  const std::byte* read_array(size_t leaf, PyArrayObject* array, const ArrayType& type,
                              std::optional<size_t> rows);
  const std::byte* read_scalar(size_t leaf, nb::handle value, const ArrayType& type);

  std::vector<nb::object> held_;
  std::vector<std::vector<uint64_t>> converted_;  // for each leaf
};

}  // namespace relive::binding
