// Records of one type that come and go, named by number. Number 0 means "none".
#pragma once

#include "memory/array.hpp"

namespace relive {

template <class T, template <class> class Container = Array>
class Pool {
 public:
  Pool(Allocator& allocator, const char* name, size_t limit)
      : entries_(allocator, name, limit + 1) {
    entries_.commit(1);
  }

  T& operator[](uint32_t number) const { return entries_[number].value; }

  // After this, `count` calls of `allocate` can't fail, as long as the pool stays within its limit.
  void reserve(size_t count) {
    const size_t spare = free_list().created - free_list().live;
    if (count > spare) entries_.commit(1 + free_list().live + count);
  }

  // Commits, in this process, the records that other processes have allocated.
  void catch_up() { entries_.commit(size_t{1} + free_list().created); }

  // Returns the number of a zeroed record.
  uint32_t allocate() {
    FreeList& list = free_list();
    const uint32_t number = list.first_free ? list.first_free : list.created + 1;
    Entry& entry = entries_[number];
    if (list.first_free) {
      list.first_free = entry.next_free;
    } else {
      ++list.created;
    }
    ++list.live;
    entry.value = T{};
    entry.next_free = kLive;
    return number;
  }

  void free(uint32_t number) {
    entries_[number].next_free = free_list().first_free;
    free_list().first_free = number;
    --free_list().live;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (uint32_t number = 1; number <= free_list().created; ++number) {
      if (entries_[number].next_free == kLive) visit(number);
    }
  }

  // Frees every record but those for which `keep(number)` is true. It builds the free list from
  // nothing, since a killed process may have left it half changed. No record's value is touched.
  template <class Keep>
  void rebuild(Keep keep) {
    free_list().live = free_list().created;
    free_list().first_free = 0;
    for (uint32_t number = free_list().created; number > 0; --number) {
      if (keep(number)) {
        entries_[number].next_free = kLive;
      } else {
        free(number);
      }
    }
  }
  void clear() {
    rebuild([](uint32_t) { return false; });
  }

  size_t live() const { return free_list().live; }
  size_t created() const { return free_list().created; }
  size_t room() const { return entries_.size() - 1 - free_list().live; }
  size_t nbytes() const { return (size_t{1} + free_list().created) * sizeof(Entry); }

 private:
  static constexpr uint32_t kLive = UINT32_MAX;  // the `next_free` of a record in use

  struct FreeList {
    uint32_t created, live, first_free;
  };
  struct Entry {
    union {
      T value;
      FreeList free_list;  // in entry 0 only
    };
    uint32_t next_free;
  };

  FreeList& free_list() const { return entries_[0].free_list; }

  Container<Entry> entries_;
};

}  // namespace relive
