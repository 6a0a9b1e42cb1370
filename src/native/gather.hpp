// Copies one column of many rows into a dense array.
#pragma once

#include <cstring>
#include <span>

#include "ring.hpp"

namespace relive {

// Copies in so many pieces of a fixed size, of which the last may overlap the one before.
template <size_t kPiece, size_t kPieces>
struct PieceCopier {
  void operator()(std::byte* to, const std::byte* from, size_t bytes) const {
    std::memcpy(to, from, kPiece * (kPieces - 1));
    std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
  }
};

struct CallCopier {
  void operator()(std::byte* to, const std::byte* from, size_t bytes) const {
    std::memcpy(to, from, bytes);
  }
};

// Calls `use` with the best copy routine for this size. For a short field, a call of memcpy or even
// a loop would cost more than the copy.
template <class Use>
[[gnu::always_inline]] inline void with_copier(size_t bytes, Use use) {
  if (bytes == 1) return use(PieceCopier<1, 1>());
  if (bytes < 4 || bytes > 128) return use(CallCopier());
  if (bytes <= 8) return use(PieceCopier<4, 2>());
  if (bytes <= 16) return use(PieceCopier<8, 2>());
  if (bytes <= 32) return use(PieceCopier<16, 2>());
  if (bytes <= 48) return use(PieceCopier<16, 3>());
  if (bytes <= 64) return use(PieceCopier<16, 4>());
  if (bytes <= 80) return use(PieceCopier<16, 5>());
  if (bytes <= 96) return use(PieceCopier<32, 3>());
  return use(PieceCopier<32, 4>());
}

inline void copy_field(std::byte* to, const std::byte* from, size_t bytes) {
  with_copier(bytes, [&](auto copy) { copy(to, from, bytes); });
}

// A null row is padding, and gives zeros.
inline void gather(std::span<const std::byte* const> rows, Column column, std::byte* out) {
  const size_t offset = column.offset, bytes = column.bytes;
  with_copier(bytes, [=]<class Copy>(Copy copy) {
    for (size_t index = 0; index < rows.size(); ++index) {
      // A batch overflows the first cache, so what was fetched for it has moved on to the next.
      if (const std::byte* coming = index + 12 < rows.size() ? rows[index + 12] : nullptr) {
        prefetch(coming + offset), prefetch(coming + offset + bytes - 1);
        if constexpr (std::is_same_v<Copy, CallCopier>) {
          for (size_t at = kCacheLine; at < std::min<size_t>(bytes, 512); at += kCacheLine)
            prefetch(coming + offset + at);
        }
      }
      if (const std::byte* row = rows[index]) {
        copy(out + index * bytes, row + offset, bytes);
      } else {
        std::memset(out + index * bytes, 0, bytes);
      }
    }
  });
}

}  // namespace relive
