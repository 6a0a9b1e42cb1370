// Values of varying size. Rows refer to them, and share those that are equal.
//
// Items lie end to end in a chain of small pages. An item may span many pages, so no size of item
// wastes room. A page counts the references to it. When the last is evicted, the page is reused or
// given back to the system.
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
  // Commits, in this process, the pages that other processes have filled.
  void catch_up() { commit(state_->created); }

  // Stores a new item of the step `id`, and returns the first reference to it.
  LogRef append(Bytes bytes, Id id);
  // Adds or drops one reference to an item.
  void hold(LogRef item);
  void release(LogRef item);
  // Counts the references again, from the stored rows.
  void repair(const Ring& ring, const RowFormat& format);

  bool equals(LogRef item, Bytes bytes) const;
  // How many steps before `id` the item's first page was begun.
  Id age(LogRef item, Id id) const { return item.bytes ? id - pages_[item.block].begun_at : 0; }
  // Whether the item begins in the page that is being filled.
  bool is_open(LogRef item) const { return item.block == state_->open; }
  // Copies the items end to end. Returns the copy and its size in bytes.
  std::pair<ResultMemory, size_t> copy_out(std::span<const LogRef> items) const;
  size_t nbytes() const;

 private:
  struct Page {
    uint64_t references;
    Id begun_at;
    uint32_t next;  // the next page of the log or, for a free page, of its free list
  };
  struct FreeList {
    uint32_t first, count;
  };
  struct State {
    uint32_t created;    // pages, which are numbered from 1
    uint32_t open;       // the page being filled, which holds a reference to itself
    uint32_t used;       // the bytes written to the open page
    FreeList spare;      // free pages that still have their memory
    FreeList discarded;  // free pages whose memory was given back
  };

  // Calls `visit(page, bytes)` for each page that an item lies in, with the item's bytes there.
  template <class Visit>
  void for_each_piece(LogRef item, Visit visit) const {
    for (auto [page, offset, left] = item; left > 0; offset = 0) {
      const auto bytes = std::min<uint32_t>(left, kPageBytes - offset);
      // Read the link first, since `visit` may free the page.
      const uint32_t next = bytes < left ? pages_[page].next : 0;
      visit(page, std::span(data_[page - size_t{1}] + offset, bytes));
      page = next;
      left -= bytes;
    }
  }
  void commit(size_t pages) {
    pages_.commit(pages + 1);
    data_.commit(pages);
  }
  void open_page(Id id);
  void release_page(uint32_t page);
  void push(FreeList& list, uint32_t page);
  uint32_t pop(FreeList& list);

  Record<State> state_;
  PagedArray<Page> pages_;
  BlockArray data_;
};

}  // namespace relive
