#include "samplers/sorted_keys.hpp"

#include <numeric>

namespace relive {
namespace {

using Key = SortedKeys::Key;

// Without a branch, since none could be predicted.
size_t count_below(const Key* keys, size_t count, Key key) {
  size_t first = 0;
  for (; count > 1; count -= count / 2) first += (keys[first + count / 2 - 1] < key) * (count / 2);
  return first + (count > 0 && keys[first] < key);
}

}  // namespace

SortedKeys::SortedKeys(Allocator& allocator, size_t capacity)
    : length_(allocator, "rank directory"),
      chunks_(allocator, "rank chunks", max_chunks(capacity)),
      lower_bounds_(allocator, "rank bounds", max_chunks(capacity)),
      numbers_(allocator, "rank numbers", max_chunks(capacity)),
      counts_(allocator, "rank counts", max_chunks(capacity)) {}

void SortedKeys::clear() {
  *length_ = 0;
  chunks_.clear();
}

void SortedKeys::reserve(size_t keys) {
  const size_t chunks = max_chunks(keys);
  chunks_.reserve(chunks - std::min(chunks, chunks_.live()));
  lower_bounds_.commit(chunks);
  numbers_.commit(chunks);
  counts_.commit(chunks);
  if (*length_ == 0) insert_chunk(0), counts_[0] = 0;
}

size_t SortedKeys::find_chunk(Key key) const {
  size_t place;
  find_chunks({&key, 1}, {&place, 1});
  return place;
}

// All the searches halve together, so that their cache misses overlap. The first bound is 0.
void SortedKeys::find_chunks(std::span<const Key> keys, std::span<size_t> places) const {
  const Key* bounds = lower_bounds_.range(0, *length_);
  std::fill(places.begin(), places.end(), 0);
  for (size_t count = *length_; count > 1; count -= count / 2) {
    for (size_t index = 0; index < keys.size(); ++index) {
      places[index] += (bounds[places[index] + count / 2] <= keys[index]) * (count / 2);
    }
  }
}

void SortedKeys::prefetch_chunk(size_t place) const {
  if (place >= *length_) return;
  const Key* keys = keys_in(place);
  for (size_t index = 0; index <= counts_[place]; index += kCacheLine / sizeof(Key))
    prefetch(keys + index);
}

// A place that was found earlier may have moved by a few splits and merges since.
size_t SortedKeys::adjust_place(size_t place, Key key) const {
  place = std::min(place, *length_ - 1);
  for (int tries = 0; tries < 8; ++tries) {
    if (lower_bounds_[place] > key) {
      --place;
    } else if (place + 1 < *length_ && lower_bounds_[place + 1] <= key) {
      ++place;
    } else {
      return place;
    }
  }
  return find_chunk(key);
}

void SortedKeys::replace_all(std::span<const Key> old_keys, std::span<const Key> new_keys) {
  constexpr size_t kAhead = 4;
  std::vector<size_t> places(old_keys.size());
  const auto apply = [&](std::span<const Key> keys, auto change) {
    find_chunks(keys, places);
    for (size_t index = 0; index < keys.size(); ++index) {
      if (index + kAhead < keys.size()) prefetch_chunk(places[index + kAhead]);
      (this->*change)(adjust_place(places[index], keys[index]), keys[index]);
    }
  };
  apply(old_keys, &SortedKeys::erase_in);
  apply(new_keys, &SortedKeys::insert_in);
}

void SortedKeys::insert_in(size_t place, Key key) {
  if (counts_[place] == kChunkSize) {
    insert_chunk(place + 1);
    std::copy_n(keys_in(place) + kChunkSize / 2, kChunkSize / 2, keys_in(place + 1));
    counts_[place] = counts_[place + 1] = kChunkSize / 2;
    lower_bounds_[place + 1] = keys_in(place + 1)[0];
    place += lower_bounds_[place + 1] <= key;
  }
  Key* keys = keys_in(place);
  const size_t count = counts_[place]++;
  Key* at = keys + count_below(keys, count, key);
  std::copy_backward(at, keys + count, keys + count + 1);
  *at = key;
}

void SortedKeys::erase_in(size_t place, Key key) {
  Key* keys = keys_in(place);
  Key* end = keys + counts_[place];
  Key* at = keys + count_below(keys, counts_[place], key);
  if (at == end || *at != key) fail<std::out_of_range>("a step is missing from the ranks");
  std::copy(at + 1, end, at);
  --counts_[place];
  const auto is_sparse = [&](size_t first) {
    return first + 1 < *length_ && counts_[first] + counts_[first + 1] <= kChunkSize / 2;
  };
  if (is_sparse(place)) merge_with_next(place);
  if (place > 0 && is_sparse(place - 1)) merge_with_next(place - 1);
}

void SortedKeys::insert_chunk(size_t place) {
  const size_t moved = (*length_)++ - place;
  const auto shift = [&](auto& array) {
    auto* first = array.range(place, moved + 1);
    std::copy_backward(first, first + moved, first + moved + 1);
  };
  shift(lower_bounds_), shift(numbers_), shift(counts_);
  numbers_[place] = chunks_.allocate();
}

void SortedKeys::merge_with_next(size_t place) {
  std::copy_n(keys_in(place + 1), counts_[place + 1], keys_in(place) + counts_[place]);
  counts_[place] += counts_[place + 1];
  chunks_.free(numbers_[place + 1]);
  const size_t moved = --*length_ - (place + 1);
  const auto shift = [&](auto& array) {
    auto* first = array.range(place + 1, moved + 1);
    std::copy(first + 1, first + 1 + moved, first);
  };
  shift(lower_bounds_), shift(numbers_), shift(counts_);
}

void SortedKeys::select(std::span<const size_t> ascending_ranks, std::span<Key> out) const {
  constexpr size_t kStride = 16;  // chunks that are passed over by one vectorised sum
  const size_t length = *length_;
  const uint32_t* counts = counts_.range(0, length);
  std::vector<const Key*> found(out.size());
  size_t place = 0, before = 0;
  for (size_t index = 0; index < out.size(); ++index) {
    const size_t rank = ascending_ranks[index];
    for (; place + kStride <= length; place += kStride) {
      const uint32_t sum = std::accumulate(counts + place, counts + place + kStride, 0u);
      if (before + sum > rank) break;
      before += sum;
    }
    while (place < length && before + counts[place] <= rank) before += counts[place++];
    if (place == length || rank < before) fail<std::out_of_range>("a rank is out of range");
    prefetch(found[index] = keys_in(place) + (rank - before));
  }
  std::transform(found.begin(), found.end(), out.begin(), [](const Key* key) { return *key; });
}

void SortedKeys::ranks_of(std::span<const Key> keys, std::span<size_t> out) const {
  const uint32_t* counts = counts_.range(0, *length_);
  std::vector<uint32_t> before(*length_);
  std::exclusive_scan(counts, counts + *length_, before.begin(), 0u);
  find_chunks(keys, out);
  for (size_t index = 0; index < keys.size(); ++index) {
    const size_t place = out[index];
    out[index] = before[place] + count_below(keys_in(place), counts[place], keys[index]);
  }
}

}  // namespace relive
