// A sorted set of keys that knows each one's rank: short sorted chunks under one flat directory.
#pragma once

#include <span>
#include <vector>

#include "memory/pool.hpp"

namespace relive {

class SortedKeys {
 public:
  using Key = Uint128;

  SortedKeys(Allocator& allocator, size_t capacity);

  void clear();
  // Commits the memory for so many keys. It must come before the methods below, which can't fail.
  void reserve(size_t keys);
  void insert(Key key) { insert_in(find_chunk(key), key); }
  void erase(Key key) { erase_in(find_chunk(key), key); }
  // Erases each of `old_keys` and inserts its partner in `new_keys`. The old ones are distinct.
  void replace_all(std::span<const Key> old_keys, std::span<const Key> new_keys);

  // Ranks count from 0, at the smallest key. Each call goes over the directory once.
  void select(std::span<const size_t> ascending_ranks, std::span<Key> out) const;
  void ranks_of(std::span<const Key> keys, std::span<size_t> out) const;

  size_t nbytes() const {
    return chunks_.nbytes() + *length_ * (sizeof(Key) + 2 * sizeof(uint32_t));
  }

 private:
  static constexpr uint32_t kChunkSize = 64;
  struct Chunk {
    Key keys[kChunkSize];
  };

  // Any two neighbours hold more than half a chunk between them.
  static size_t max_chunks(size_t keys) { return keys / (kChunkSize / 4) + 3; }

  Key* keys_in(size_t place) const { return chunks_[numbers_[place]].keys; }
  size_t find_chunk(Key key) const;
  void find_chunks(std::span<const Key> keys, std::span<size_t> places) const;
  void prefetch_chunk(size_t place) const;
  size_t adjust_place(size_t place, Key key) const;
  void insert_in(size_t place, Key key);
  void erase_in(size_t place, Key key);
  void insert_chunk(size_t place);
  void merge_with_next(size_t place);

  Record<size_t> length_;  // of the directory
  Pool<Chunk> chunks_;
  // The directory. A chunk's `place` is its index here. It holds the keys from its lower bound up
  // to the next chunk's.
  Array<Key> lower_bounds_;
  Array<uint32_t> numbers_, counts_;
};

}  // namespace relive
