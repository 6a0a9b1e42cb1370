// Records of one type that come and go, named by number. Number 0 means "none".
#pragma once

#include "region.hpp"

namespace relive {

template <class T>
class Pool {
 public:
  Pool(Allocator& allocate, const char* name, size_t limit) : entries_(allocate, name, limit + 1) {
    entries_.back(1);
  }

  T& operator[](uint32_t number) const { return entries_[number].value; }

  // After this, `count` calls of `take` can't fail, as long as the pool stays within its limit.
  void reserve(size_t count) {
    const size_t spare = ledger().created - ledger().live;
    if (count > spare) entries_.back(1 + ledger().live + count);
  }

  // Returns the number of a zeroed record.
  uint32_t take() {
    Ledger& book = ledger();
    const uint32_t number = book.first_free ? book.first_free : book.created + 1;
    Entry& entry = entries_[number];
    if (book.first_free) {
      book.first_free = entry.next_free;
    } else {
      ++book.created;
    }
    ++book.live;
    entry.value = T{};
    entry.next_free = kLive;
    return number;
  }

  void give_back(uint32_t number) {
    entries_[number].next_free = ledger().first_free;
    ledger().first_free = number;
    --ledger().live;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (uint32_t number = 1; number <= ledger().created; ++number) {
      if (entries_[number].next_free == kLive) visit(number);
    }
  }

  // Rewrites the ledger, which a killed process may have torn. No record's value is touched.
  template <class Keep>
  void rebuild(Keep keep) {
    ledger().live = ledger().created;
    ledger().first_free = 0;
    for (uint32_t number = ledger().created; number > 0; --number) {
      keep(number) ? void(entries_[number].next_free = kLive) : give_back(number);
    }
  }
  void clear() {
    rebuild([](uint32_t) { return false; });
  }

  size_t live() const { return ledger().live; }
  size_t created() const { return ledger().created; }
  size_t room() const { return entries_.size() - 1 - ledger().live; }
  size_t nbytes() const { return (size_t{1} + ledger().created) * sizeof(Entry); }

 private:
  static constexpr uint32_t kLive = UINT32_MAX;

  struct Ledger {
    uint32_t created, live, first_free;
  };
  struct Entry {
    union {
      T value;
      Ledger ledger;  // in entry 0 only
    };
    uint32_t next_free;
  };

  Ledger& ledger() const { return entries_[0].ledger; }

  Array<Entry> entries_;
};

}  // namespace relive
