// Reads the common kinds of input straight from Python objects.
//
// It never raises for a value. Whatever it isn't sure of it declines, and the schema in Python
// then converts that or says what is wrong.
#pragma once

#include <optional>

#include "common.hpp"

namespace relive::binding {

// A Python int or a NumPy int64 or int32, but not a bool.
std::optional<int64_t> plain_integer(nb::handle value);
// A Python float or a NumPy float32 or float64.
std::optional<double> plain_float(nb::handle value);

// The values of one write, and whatever keeps them alive.
class Intake {
 public:
  void start(size_t leaves);
  void finish() { held_.clear(); }

  // Takes one entry of `type`, or with `rows` an array of so many. Returns its bytes, or null.
  const std::byte* take(size_t leaf, nb::handle value, const EntryType& type,
                        std::optional<size_t> rows);
  // Takes an array that Python has converted.
  const std::byte* take_converted(nb::handle value, size_t bytes);
  // Takes frames as a tuple: an array of bytes, and the start and size of each frame within it.
  std::vector<Piece> take_frames(nb::tuple frames);

 private:
  template <class T>
  T* room_for(size_t leaf, size_t count);
  template <class From>
  const std::byte* take_as_float32(size_t leaf, const From* values, size_t count);
  const std::byte* take_array(size_t leaf, PyArrayObject* array, const EntryType& type,
                              std::optional<size_t> rows);
  const std::byte* take_scalar(size_t leaf, nb::handle value, const EntryType& type);

  std::vector<nb::object> held_;
  std::vector<std::vector<uint64_t>> converted_;  // for each leaf
};

}  // namespace relive::binding
