// Values of varying size. Rows refer to them, and share those that are equal.
//
// Items lie end to end in a chain of small pages, and one may span many. So no size wastes room. A
// page counts the references to it, and when the last is evicted it is reused or given back.
#pragma once

#include "memory/block_array.hpp"
#include "memory/result_memory.hpp"
#include "ring/row_format.hpp"

namespace relive {

class ItemLog {
 public:
  static constexpr size_t kPageBytes = size_t{16} << 10;

  explicit ItemLog(Allocator& allocator);

  // Makes room for items of so many bytes, after which `append` can't fail.
  void reserve(size_t bytes);
  // Gives free pages back to the system, but for a few that the next writes will want.
  void trim();
  // Commits here the pages that other processes have filled.
  void catch_up() { commit(state_->created); }

  // A new item, with one reference. `id` is its step's.
  LogRef append(Bytes bytes, Id id);
  void hold(LogRef item);
  void release(LogRef item);
  // Counts the references again, from the stored rows.
  void repair(const Ring& ring, const RowFormat& format);

  bool equals(LogRef item, Bytes bytes) const;
  // The steps since an item's first page was begun.
  Id age(LogRef item, Id id) const { return item.bytes ? id - pages_[item.block].begun_at : 0; }
  bool is_open(LogRef item) const { return item.block == state_->open; }
  // The items end to end, and how many bytes that is.
  std::pair<ResultMemory, size_t> copy_out(std::span<const LogRef> items) const;
  size_t nbytes() const;

 private:
  struct Page {
    uint64_t references;
    Id begun_at;
    uint32_t next;  // in the log or, if it is free, in its list
  };
  struct FreeList {
    uint32_t first, count;
  };
  struct State {
    uint32_t created;  // pages, which are numbered from 1
    uint32_t open;     // the page being filled, which holds a reference to itself
    uint32_t used;     // its bytes
    FreeList spare;    // pages that have memory
    FreeList discarded;
  };

  // Calls `visit(page, bytes)` on each part of an item.
  template <class Visit>
  void for_each_piece(LogRef item, Visit visit) const {
    for (auto [page, offset, left] = item; left > 0; offset = 0) {
      const auto bytes = std::min<uint32_t>(left, kPageBytes - offset);
      const uint32_t next = bytes < left ? pages_[page].next : 0;  // before the page may be freed
      visit(page, std::span(data_[page - size_t{1}] + offset, bytes));
      page = next, left -= bytes;
    }
  }
  void commit(size_t pages) { pages_.commit(pages + 1), data_.commit(pages); }
  void open_page(Id id);
  void release_page(uint32_t page);
  void push(FreeList& list, uint32_t page);
  uint32_t pop(FreeList& list);

  Record<State> state_;
  PagedArray<Page> pages_;
  BlockArray data_;
};

}  // namespace relive
