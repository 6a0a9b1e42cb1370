// The ring of rows: one first-in, first-out queue for the steps of all streams.
#pragma once

#include "base/limits.hpp"
#include "memory/array.hpp"
#include "memory/gather.hpp"

namespace relive {

using Id = int64_t;
using Slot = uint32_t;

inline constexpr Id kPadding = -1;
inline constexpr Id kMaxId = Id{1} << 62;

enum Flag : uint32_t {
  // These two stop windows, wherever they are. Only kIsLast ends an episode.
  kTerminated = 1,
  kTruncated = 2,
  kIsFirst = 4,        // of its episode
  kIsLast = 8,         // of its episode, whatever ended that
  kCut = 16,           // only with kIsLast: the episode stopped before its end
  kNoNextObs = 32,     // only with kIsLast: the row's `next_obs` is a mere copy of its `obs`
  kBeforeAbsent = 64,  // the episode's next step `is_absent`
};
// Not a flag of a row. In `Steps::ends`, it says that the user has retired the step.
inline constexpr uint32_t kEndsRetired = 128;
inline constexpr uint32_t kStops = kTerminated | kTruncated;

// Whether a step is no transition, and so is absent from any draw that returns `next_obs`.
inline bool is_absent(uint32_t flags) { return (flags & (kNoNextObs | kTerminated)) == kNoNextObs; }

// The start of every row. The reward follows it, and then the other columns.
struct Header {
  uint32_t flags;
  uint32_t to_next;     // ids from here to the episode's next step, or 0 if there is none
  uint32_t stream;      // the stream's number in the episode index
  uint32_t episode;     // the episode's number there
  uint32_t position;    // in the stream, modulo 2^32
  Slot next_in_bucket;  // the next older step in the same bucket of the episode index

  const float* reward() const { return reinterpret_cast<const float*>(this + 1); }
};

inline const Header& header_of(const std::byte* row) {
  return *reinterpret_cast<const Header*>(row);
}

// Begins to fetch a row's header and reward, which may lie across two cache lines.
inline void prefetch_header(const std::byte* row) {
  prefetch(row);
  prefetch(row + sizeof(Header) + sizeof(float) - 1);
}

class Ring {
 public:
  Ring(Allocator& allocator, size_t capacity, size_t row_bytes)
      : capacity_(checked_capacity(capacity, row_bytes)),
        row_bytes_(row_bytes),
        state_(allocator, "ring"),
        rows_(allocator, "rows", capacity * row_bytes) {}

  size_t capacity() const { return capacity_; }
  size_t row_bytes() const { return row_bytes_; }
  Id head() const { return state_->head; }  // the next id to issue
  Id tail() const { return state_->tail; }  // the oldest stored id
  size_t size() const { return static_cast<size_t>(head() - tail()); }
  bool holds(Id id) const { return id >= tail() && id < head(); }

  void require_stored(std::span<const Id> ids, bool allows_padding = false) const {
    for (const Id id : ids) {
      if (holds(id) || (allows_padding && id == kPadding)) continue;
      if (size() == 0) fail<NotStored>("id ", id, " is not stored: the buffer is empty");
      fail<NotStored>("id ", id, " is not stored: the buffer holds ids ", tail(), " to ",
                      head() - 1);
    }
  }

  // The slot of a stored id or of the head, found without a division.
  Slot slot(Id id) const {
    const Id offset = id - state_->lap_start;
    return static_cast<Slot>(offset + (offset < 0 ? static_cast<Id>(capacity_) : 0));
  }
  // The stored step in this slot.
  Id id_in(Slot slot) const {
    const Id id = state_->lap_start + slot;
    return id - (id >= head() ? static_cast<Id>(capacity_) : 0);
  }

  // The array holds whole rows, so it is enough to check where one begins.
  std::byte* row_in(Slot slot) const { return &rows_[slot * row_bytes_]; }
  std::byte* row(Id id) const { return row_in(slot(id)); }
  Header& header_in(Slot slot) const { return *reinterpret_cast<Header*>(row_in(slot)); }
  Header& header(Id id) const { return header_in(slot(id)); }

  // Finds rows by id, as `row` does, for a loop that doesn't change the ring. A local copy stays in
  // registers, whereas the ring's members would be loaded again after every write of bytes.
  struct RowLookup {
    std::byte* data;
    size_t capacity, row_bytes;
    Id lap_start;

    std::byte* operator[](Id id) const {
      const Id offset = id - lap_start;
      const size_t slot = static_cast<size_t>(offset) + (offset < 0 ? capacity : 0);
      if (slot >= capacity) fail<std::out_of_range>("id ", Id{id}, " is outside the ring");
      return data + slot * row_bytes;
    }
  };
  RowLookup row_lookup() const { return {row_in(0), capacity_, row_bytes_, state_->lap_start}; }

  // Prefetches a row that will soon be written. Past the last slot it does nothing.
  void prefetch_slot(size_t slot) const {
    if (slot >= capacity_) return;
    const std::byte* row = row_in(static_cast<Slot>(slot));
    for (size_t at = 0; at < std::min(row_bytes_, kMaxPrefetched); at += kCacheLine) {
      prefetch(row + at);
    }
  }

  // How many slots will have been written, at some time, after `count` more steps.
  size_t slots_used(size_t count = 0) const {
    return state_->wrapped ? capacity_ : std::min(capacity_, slot(head()) + count);
  }
  void reserve(size_t count) { rows_.commit(slots_used(count) * row_bytes_); }
  size_t nbytes() const { return slots_used() * row_bytes_; }

  // Makes a ring that has never held a step start at the id and slot of a checkpoint's oldest step.
  void start_at(Id id, Slot slot) {
    if (head() != 0 || id < 0 || id > kMaxId || slot >= capacity_) fail("can't start at id ", id);
    *state_ = {.head = id, .tail = id, .lap_start = id - slot, .wrapped = false};
  }

  // The write order is: evict, write, publish.
  void evict_oldest() {
    ++state_->tail;
    compiler_barrier();
  }
  void publish_head() {
    compiler_barrier();
    ++state_->head;
    begin_lap_if_due();
  }
  // Publishes so many steps at once, up to the last slot, and evicts those that they replace.
  void advance(Id count) {
    state_->head += count;
    state_->tail = std::max(tail(), head() - static_cast<Id>(capacity_));
    begin_lap_if_due();
  }
  // Wraps around once the head has passed the last slot. A repair calls this too, since a process
  // may die between advancing the head and wrapping.
  void begin_lap_if_due() {
    if (head() - state_->lap_start != static_cast<Id>(capacity_)) return;
    compiler_barrier();
    state_->wrapped = true;
    compiler_barrier();
    state_->lap_start = head();
  }

 private:
  struct State {
    Id head, tail;
    Id lap_start;  // the id that slot 0 takes in the head's lap
    bool wrapped;
  };

  static size_t checked_capacity(size_t capacity, size_t row_bytes) {
    if (capacity < 1 || capacity > kMaxCapacity) fail("capacity ", capacity, " is out of range");
    if (row_bytes < sizeof(Header) || row_bytes > kMaxRowBytes || row_bytes % 8 != 0) {
      fail("a row can't have ", row_bytes, " bytes");
    }
    return capacity;
  }

  size_t capacity_, row_bytes_;
  Record<State> state_;
  Array<std::byte> rows_;
};

}  // namespace relive
