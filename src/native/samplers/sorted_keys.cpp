#include "samplers/sorted_keys.hpp"

#include <numeric>

namespace relive {
namespace {

using Key = SortedKeys::Key;

// How many of the sorted keys are below `key`. This binary search and the next have no branches,
// since the processor couldn't predict them.
size_t count_below(const Key* keys, size_t count, Key key) {
  size_t first = 0;
  for (; count > 1; count -= count / 2) first += (keys[first + count / 2 - 1] < key) * (count / 2);
  return first + (count > 0 && keys[first] < key);
}

// The index of the last bound that isn't above the key. The first bound is never above it.
size_t find_bound(const Key* bounds, size_t count, Key key) {
  size_t first = 0;
  for (; count > 1; count -= count / 2) first += (bounds[first + count / 2] <= key) * (count / 2);
  return first;
}

// These two open or close a gap at `index` in each of the lists. Every list has `length` entries,
// and `open_gap` needs room for one more.
template <class... T>
void open_gap(size_t index, size_t length, T*... lists) {
  (std::copy_backward(lists + index, lists + length, lists + length + 1), ...);
}

template <class... T>
void close_gap(size_t index, size_t length, T*... lists) {
  (std::copy(lists + index + 1, lists + length, lists + index), ...);
}

}  // namespace

SortedKeys::SortedKeys(Allocator& allocator, size_t capacity)
    : chunks_(allocator, "rank chunks", max_chunks(capacity)),
      pages_(allocator, "rank pages", max_pages(capacity)),
      length_(allocator, "rank directory"),
      bounds_(allocator, "rank bounds", max_pages(capacity)),
      numbers_(allocator, "rank numbers", max_pages(capacity)),
      counts_(allocator, "rank counts", max_pages(capacity)) {}

void SortedKeys::clear() {
  *length_ = 0;
  chunks_.clear();
  pages_.clear();
}

void SortedKeys::reserve(size_t keys) {
  const size_t chunks = max_chunks(keys), pages = max_pages(keys);
  chunks_.reserve(chunks - std::min(chunks, chunks_.live()));
  pages_.reserve(pages - std::min(pages, pages_.live()));
  bounds_.commit(pages);
  numbers_.commit(pages);
  counts_.commit(pages);
  if (*length_ > 0) return;
  *length_ = 1;
  bounds_[0] = {};
  counts_[0] = 0;
  numbers_[0] = pages_.allocate();
  page_at(0).length = 1;
  page_at(0).numbers[0] = chunks_.allocate();
}

SortedKeys::Location SortedKeys::find(Key key) const {
  const size_t index = find_bound(bounds_.range(0, *length_), *length_, key);
  const Page& page = page_at(index);
  return {index, find_bound(page.bounds, page.length, key)};
}

// `find` for many keys. The binary searches within the pages take each step together, so that their
// cache misses overlap.
void SortedKeys::find_all(std::span<const Key> keys, std::span<Location> locations) const {
  std::vector<const Page*> pages(keys.size());
  for (size_t index = 0; index < keys.size(); ++index) {
    locations[index] = {find_bound(bounds_.range(0, *length_), *length_, keys[index]), 0};
    pages[index] = &page_at(locations[index].page);
  }
  for (size_t step = kPageSize / 2; step > 0; step /= 2) {
    for (size_t index = 0; index < keys.size(); ++index) {
      const size_t tried = locations[index].chunk + step;
      const bool fits =
          (tried < pages[index]->length) & (pages[index]->bounds[tried] <= keys[index]);
      locations[index].chunk += fits * step;
    }
  }
}

// Whether `at` is still the chunk for this key. Splits and merges may have moved the chunk since it
// was found.
bool SortedKeys::is_home_of(Location at, Key key) const {
  if (at.page >= *length_) return false;
  const Page& page = page_at(at.page);
  if (at.chunk >= page.length || key < page.bounds[at.chunk]) return false;
  if (at.chunk + 1 < page.length) return key < page.bounds[at.chunk + 1];
  return at.page + 1 == *length_ || key < bounds_[at.page + 1];
}

void SortedKeys::prefetch_chunk(Location at) const {
  if (at.page >= *length_ || at.chunk >= page_at(at.page).length) return;
  const Page& page = page_at(at.page);
  const Key* keys = keys_in(page, at.chunk);
  for (size_t index = 0; index <= page.counts[at.chunk]; index += kCacheLine / sizeof(Key)) {
    prefetch(keys + index);
  }
}

void SortedKeys::replace_all(std::span<const Key> old_keys, std::span<const Key> new_keys) {
  constexpr size_t kAhead = 4;
  std::vector<Location> locations(old_keys.size());
  const auto apply = [&](std::span<const Key> keys, auto change) {
    find_all(keys, locations);
    for (size_t index = 0; index < keys.size(); ++index) {
      if (index + kAhead < keys.size()) prefetch_chunk(locations[index + kAhead]);
      const Key key = keys[index];
      (this->*change)(is_home_of(locations[index], key) ? locations[index] : find(key), key);
    }
  };
  apply(old_keys, &SortedKeys::erase_at);
  apply(new_keys, &SortedKeys::insert_at);
}

void SortedKeys::insert_at(Location at, Key key) {
  Page& page = page_at(at.page);
  if (page.counts[at.chunk] == kChunkSize) {
    if (page.length == kPageSize) {
      split_page(at.page);
    } else {
      split_chunk(page, at.chunk);
    }
    return insert(key);
  }
  Key* keys = keys_in(page, at.chunk);
  const size_t count = page.counts[at.chunk]++, index = count_below(keys, count, key);
  open_gap(index, count, keys);
  keys[index] = key;
  ++counts_[at.page];
}

void SortedKeys::erase_at(Location at, Key key) {
  Page& page = page_at(at.page);
  Key* keys = keys_in(page, at.chunk);
  const size_t count = page.counts[at.chunk], index = count_below(keys, count, key);
  if (index == count || keys[index] != key)
    fail<std::out_of_range>("a step is missing from the ranks");
  close_gap(index, count, keys);
  --page.counts[at.chunk];
  --counts_[at.page];
  const size_t length = page.length;
  merge_chunks_if_sparse(page, at.chunk);
  if (at.chunk > 0) merge_chunks_if_sparse(page, at.chunk - 1);
  if (page.length == length) return;
  merge_pages_if_sparse(at.page);
  if (at.page > 0) merge_pages_if_sparse(at.page - 1);
}

void SortedKeys::split_chunk(Page& page, size_t chunk) {
  constexpr uint32_t kHalf = kChunkSize / 2;
  open_gap(chunk + 1, page.length++, page.bounds, page.numbers, page.counts);
  page.numbers[chunk + 1] = chunks_.allocate();
  std::copy_n(keys_in(page, chunk) + kHalf, kHalf, keys_in(page, chunk + 1));
  page.counts[chunk] = page.counts[chunk + 1] = kHalf;
  page.bounds[chunk + 1] = keys_in(page, chunk + 1)[0];
}

void SortedKeys::split_page(size_t index) {
  constexpr uint32_t kHalf = kPageSize / 2;
  const size_t length = (*length_)++;
  open_gap(index + 1, length, bounds_.range(0, length + 1), numbers_.range(0, length + 1),
           counts_.range(0, length + 1));
  numbers_[index + 1] = pages_.allocate();
  Page &first = page_at(index), &second = page_at(index + 1);
  std::copy_n(first.bounds + kHalf, kHalf, second.bounds);
  std::copy_n(first.numbers + kHalf, kHalf, second.numbers);
  std::copy_n(first.counts + kHalf, kHalf, second.counts);
  first.length = second.length = kHalf;
  bounds_[index + 1] = second.bounds[0];
  counts_[index + 1] = std::accumulate(second.counts, second.counts + kHalf, 0u);
  counts_[index] -= counts_[index + 1];
}

void SortedKeys::merge_chunks_if_sparse(Page& page, size_t first) {
  uint32_t* counts = page.counts + first;
  if (first + 1 >= page.length || counts[0] + counts[1] > kChunkSize / 2) return;
  std::copy_n(keys_in(page, first + 1), counts[1], keys_in(page, first) + counts[0]);
  counts[0] += counts[1];
  chunks_.free(page.numbers[first + 1]);
  close_gap(first + 1, page.length--, page.bounds, page.numbers, page.counts);
}

void SortedKeys::merge_pages_if_sparse(size_t first) {
  const size_t length = *length_;
  if (first + 1 >= length) return;
  Page &page = page_at(first), &next = page_at(first + 1);
  if (page.length + next.length > kPageSize / 2) return;
  const size_t seam = page.length;
  std::copy_n(next.bounds, next.length, page.bounds + seam);
  std::copy_n(next.numbers, next.length, page.numbers + seam);
  std::copy_n(next.counts, next.length, page.counts + seam);
  page.length += next.length;
  counts_[first] += counts_[first + 1];
  pages_.free(numbers_[first + 1]);
  close_gap(first + 1, (*length_)--, bounds_.range(0, length), numbers_.range(0, length),
            counts_.range(0, length));
  merge_chunks_if_sparse(page, seam - 1);
}

void SortedKeys::select(std::span<const size_t> ascending_ranks, std::span<Key> out) const {
  std::vector<const Key*> found(out.size());
  size_t index = 0, before_page = 0;  // the page, and the keys before it
  size_t chunk = 0, before_chunk = 0;
  for (size_t row = 0; row < out.size(); ++row) {
    const size_t rank = ascending_ranks[row];
    while (index < *length_ && before_page + counts_[index] <= rank) {
      before_page += counts_[index++];
      before_chunk = before_page;
      chunk = 0;
    }
    if (index == *length_ || rank < before_chunk) fail<std::out_of_range>("a rank is out of range");
    const Page& page = page_at(index);
    while (chunk + 1 < page.length && before_chunk + page.counts[chunk] <= rank) {
      before_chunk += page.counts[chunk++];
    }
    found[row] = keys_in(page, chunk) + (rank - before_chunk);
    prefetch(found[row]);
  }
  std::transform(found.begin(), found.end(), out.begin(), [](const Key* key) { return *key; });
}

void SortedKeys::ranks_of(std::span<const Key> keys, std::span<size_t> out) const {
  const uint32_t* counts = counts_.range(0, *length_);
  std::vector<uint32_t> before(*length_);
  std::exclusive_scan(counts, counts + *length_, before.begin(), 0u);
  std::vector<Location> locations(keys.size());
  find_all(keys, locations);
  for (size_t row = 0; row < keys.size(); ++row) {
    const auto [index, chunk] = locations[row];
    const Page& page = page_at(index);
    out[row] = std::accumulate(page.counts, page.counts + chunk, before[index]) +
               count_below(keys_in(page, chunk), page.counts[chunk], keys[row]);
  }
}

}  // namespace relive
