// Checksums and writes of a checkpoint's arrays.
//
// Beside a busy thread, each return to Python waits milliseconds for the GIL. So one call serves
// all the arrays of a run of steps.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/crc32.hpp"
#include "binding/arrays.hpp"
#include "binding/locking.hpp"
#include "platform/file.hpp"

namespace relive::binding {
namespace {

Bytes contents(nb::handle value) {
  PyArrayObject* array = plain_array(value);
  if (!array) fail("expected a contiguous array");
  return {static_cast<const std::byte*>(PyArray_DATA(array)),
          static_cast<size_t>(PyArray_NBYTES(array))};
}

uint32_t checksum(nb::handle array, uint32_t so_far) {
  const Bytes bytes = contents(array);
  std::optional<WithoutGil> released;
  if (bytes.size() > kLongCopy) released.emplace();
  return crc32(bytes, so_far);
}

// Writes each piece to the file, if there is one, and returns their checksums. A piece is an array,
// its offset in the file, and the checksum of the bytes before it.
std::vector<uint32_t> write_pieces(
    std::optional<int> descriptor,
    const std::vector<std::tuple<nb::object, size_t, uint32_t>>& pieces) {
  std::vector<Bytes> data;
  for (const auto& piece : pieces) data.push_back(contents(std::get<0>(piece)));
  std::vector<uint32_t> checksums;
  const WithoutGil released;
  for (const auto& [array, offset, so_far] : pieces) {
    const Bytes bytes = data[checksums.size()];
    checksums.push_back(crc32(bytes, so_far));
    if (const auto error =
            descriptor ? platform::write_at(*descriptor, offset, bytes) : std::error_code()) {
      throw std::system_error(error, "can't write the checkpoint");
    }
  }
  return checksums;
}

}  // namespace

void bind_file_pieces(nb::module_& module) {
  using namespace nb::literals;
  module.def("crc32", checksum, "array"_a, "so_far"_a = 0);
  module.def("write_pieces", write_pieces, "descriptor"_a.none(), "pieces"_a);
}

}  // namespace relive::binding
