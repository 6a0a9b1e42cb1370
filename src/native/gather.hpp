// Copies one column of many rows into a dense array.
#pragma once

#include <cstring>
#include <span>

#include "ring.hpp"

namespace relive {
namespace detail {

// Copies kPiece bytes or more, in pieces of that size, of which the last may overlap.
template <size_t kPiece>
inline void copy_in_pieces(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t done = 0; done + kPiece < bytes; done += kPiece) {
    std::memcpy(to + done, from + done, kPiece);
  }
  std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
}

// Calls `use` with the best copy routine for this size. For a short field, a call of memcpy would
// cost more than the copy.
template <class Use>
inline void with_copier(size_t bytes, Use use) {
  if (bytes > 128 || bytes == 0) {
    use([](auto to, auto from, size_t count) { std::memcpy(to, from, count); });
  } else if (bytes >= 16) {
    use([](auto... arguments) { copy_in_pieces<16>(arguments...); });
  } else if (bytes >= 4) {
    use([](auto... arguments) { copy_in_pieces<4>(arguments...); });
  } else {
    use([](auto... arguments) { copy_in_pieces<1>(arguments...); });
  }
}

}  // namespace detail

inline void copy_field(std::byte* to, const std::byte* from, size_t bytes) {
  detail::with_copier(bytes, [&](auto copy) { copy(to, from, bytes); });
}

// A null row is padding, and gives zeros.
inline void gather(std::span<const std::byte* const> rows, Column column, std::byte* out) {
  detail::with_copier(column.bytes, [=](auto copy) mutable {
    for (size_t index = 0; index < rows.size(); ++index) {
      const std::byte* row = rows[index];
      // Wide rows overflow the first cache, so what was fetched for them has moved on to the next.
      if (column.bytes > 128 && index + 8 < rows.size() && rows[index + 8]) {
        for (size_t at = 0; at < std::min<size_t>(column.bytes, 512); at += kCacheLine)
          prefetch(rows[index + 8] + column.offset + at);
      }
      if (row) {
        copy(out, row + column.offset, column.bytes);
      } else {
        std::memset(out, 0, column.bytes);
      }
      out += column.bytes;
    }
  });
}

}  // namespace relive
