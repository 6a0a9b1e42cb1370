// Copies one column of many rows into a dense array.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "platform/cpu.hpp"

namespace relive {

// A field's bytes within a row.
struct Column {
  size_t offset, bytes;
};

// Copies a field as `kChunks` chunks of `kChunk` bytes. The last chunk ends where the field ends,
// and so may overlap the chunk before.
template <size_t kChunk, size_t kChunks>
struct ChunkCopier {
  void operator()(std::byte* to, const std::byte* from, size_t bytes) const {
    std::memcpy(to, from, kChunk * (kChunks - 1));
    std::memcpy(to + bytes - kChunk, from + bytes - kChunk, kChunk);
  }

  // How much of the field is worth prefetching. Here that is a constant, so a loop over it unrolls.
  size_t reach(size_t) const { return kChunk * kChunks; }

  // Compares in the same chunks, with no branch.
  bool differ(const std::byte* a, const std::byte* b, size_t bytes) const {
    // Two words side by side, which the compiler turns into one vector.
    constexpr size_t kWord = std::min(kChunk, sizeof(uint64_t)), kLanes = kChunk >= 16 ? 2 : 1;
    uint64_t differences[kLanes] = {};
    const auto compare = [&](size_t begin, size_t count) {
      for (size_t word = 0; word < count / kWord; ++word) {
        uint64_t x = 0, y = 0;
        std::memcpy(&x, a + begin + word * kWord, kWord);
        std::memcpy(&y, b + begin + word * kWord, kWord);
        differences[word % kLanes] |= x ^ y;
      }
    };
    compare(0, kChunk * (kChunks - 1));
    compare(bytes - kChunk, kChunk);
    return (differences[0] | differences[kLanes - 1]) != 0;
  }
};

struct MemcpyCopier {
  void operator()(std::byte* to, const std::byte* from, size_t bytes) const {
    std::memcpy(to, from, bytes);
  }
  size_t reach(size_t bytes) const { return std::min(bytes, kMaxPrefetched); }
  bool differ(const std::byte* a, const std::byte* b, size_t bytes) const {
    return std::memcmp(a, b, bytes) != 0;
  }
};

// Calls `use` with the best copy routine for this size. For a short field, a call of memcpy or even
// a loop would cost more than the copy.
template <class Use>
[[gnu::always_inline]] inline void with_copier(size_t bytes, Use use) {
  if (bytes == 1) return use(ChunkCopier<1, 1>());
  if (bytes < 4 || bytes > 128) return use(MemcpyCopier());
  if (bytes <= 8) return use(ChunkCopier<4, 2>());
  if (bytes <= 16) return use(ChunkCopier<8, 2>());
  if (bytes <= 32) return use(ChunkCopier<16, 2>());
  if (bytes <= 48) return use(ChunkCopier<16, 3>());
  if (bytes <= 64) return use(ChunkCopier<16, 4>());
  if (bytes <= 80) return use(ChunkCopier<16, 5>());
  if (bytes <= 96) return use(ChunkCopier<32, 3>());
  return use(ChunkCopier<32, 4>());
}

inline void copy_field(std::byte* to, const std::byte* from, size_t bytes) {
  with_copier(bytes, [&](auto copy) { copy(to, from, bytes); });
}

inline void gather(std::span<const std::byte* const> rows, Column column, std::byte* out) {
  constexpr size_t kAhead = 12;
  const size_t offset = column.offset, bytes = column.bytes;
  with_copier(bytes, [=]<class Copy>(Copy copy) {
    for (size_t index = 0; index < rows.size(); ++index) {
      if (const std::byte* coming = index + kAhead < rows.size() ? rows[index + kAhead] : nullptr) {
        prefetch(coming + offset);
        prefetch(coming + offset + bytes - 1);
        if constexpr (std::is_same_v<Copy, MemcpyCopier>) {
          for (size_t at = kCacheLine; at < std::min(bytes, kMaxPrefetched); at += kCacheLine)
            prefetch(coming + offset + at);
        }
      }
      copy(out + index * bytes, rows[index] + offset, bytes);
    }
  });
}

}  // namespace relive
