// A sorted set of keys that knows each one's rank.
//
// The keys lie in short sorted chunks. A page lists up to 128 chunks, and one flat directory lists
// the pages. Each chunk and page holds the keys from its lower bound up to the next one's.
#pragma once

#include <span>
#include <vector>

#include "memory/pool.hpp"
#include "platform/uint128.hpp"

namespace relive {

class SortedKeys {
 public:
  using Key = Uint128;

  SortedKeys(Allocator& allocator, size_t capacity);

  void clear();
  // Commits the memory for so many keys. Call it before the methods below, which then can't fail.
  void reserve(size_t keys);
  void insert(Key key) { insert_at(find(key), key); }
  void erase(Key key) { erase_at(find(key), key); }
  // Erases all of `old_keys`, which must be distinct, and inserts as many `new_keys`.
  void replace_all(std::span<const Key> old_keys, std::span<const Key> new_keys);

  // The key at each rank, and the rank of each key. Ranks count from 0, at the smallest key. Each
  // call goes over the directory once.
  void select(std::span<const size_t> ascending_ranks, std::span<Key> out) const;
  void ranks_of(std::span<const Key> keys, std::span<size_t> out) const;

  size_t nbytes() const { return chunks_.nbytes() + pages_.nbytes(); }

 private:
  static constexpr uint32_t kChunkSize = 64, kPageSize = 128;
  struct Chunk {
    Key keys[kChunkSize];
  };
  // For each of `length` chunks: its lower bound, its number in `chunks_`, and its count of keys.
  struct Page {
    Key bounds[kPageSize];
    uint32_t numbers[kPageSize], counts[kPageSize];
    uint32_t length;
  };
  // A chunk, by its page's index in the directory and its own in that page.
  struct Location {
    size_t page, chunk;
  };

  // The most chunks and pages that so many keys can need. Any two neighbouring chunks of a page
  // hold more than half a chunk between them, and likewise for pages.
  static size_t max_chunks(size_t keys) { return keys / (kChunkSize / 4 - 1) + 8; }
  static size_t max_pages(size_t keys) { return max_chunks(keys) / (kPageSize / 4) + 3; }

  Page& page_at(size_t page) const { return pages_[numbers_[page]]; }
  Key* keys_in(const Page& page, size_t chunk) const { return chunks_[page.numbers[chunk]].keys; }
  Location find(Key key) const;
  void find_all(std::span<const Key> keys, std::span<Location> locations) const;
  bool is_home_of(Location at, Key key) const;
  void prefetch_chunk(Location at) const;
  void insert_at(Location at, Key key);
  void erase_at(Location at, Key key);
  void split_chunk(Page& page, size_t chunk);
  void split_page(size_t index);
  void merge_chunks_if_sparse(Page& page, size_t first);
  void merge_pages_if_sparse(size_t first);

  Pool<Chunk> chunks_;
  Pool<Page> pages_;
  Record<size_t> length_;  // of the directory, which is the three arrays below
  Array<Key> bounds_;
  Array<uint32_t> numbers_, counts_;
};

}  // namespace relive
