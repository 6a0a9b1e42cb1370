#include "ring/item_log.hpp"

#include <cstring>
#include <utility>

#include "base/parallel.hpp"

namespace relive {
namespace {

constexpr size_t kMaxPages = size_t{1} << 28;
constexpr size_t kMinSparePages = 4;

}  // namespace

ItemLog::ItemLog(Allocator& allocator)
    : state_(allocator, "item log"),
      pages_(allocator, "item pages", kMaxPages + 1),
      data_(allocator, "items", kPageBytes, kMaxPages, true) {}

void ItemLog::reserve(size_t bytes) {
  State& state = *state_;
  const size_t room = state.open ? kPageBytes - state.used : 0;
  const size_t wanted = (std::max(bytes, room) - room + kPageBytes - 1) / kPageBytes;
  while (state.spare.count < wanted && state.discarded.count > 0) {
    data_.reclaim(state.discarded.first - size_t{1});
    push(state.spare, pop(state.discarded));
  }
  if (state.spare.count >= wanted) return;
  const size_t before = state.created, after = before + wanted - state.spare.count;
  if (after > kMaxPages) fail<InvalidValue>("a buffer's ragged fields can hold at most 4 TiB");
  commit(after);
  compiler_barrier();
  state.created = static_cast<uint32_t>(after);
  // Push the new pages backwards, so that they are filled in the order of their addresses.
  for (size_t page = after; page > before; --page) push(state.spare, static_cast<uint32_t>(page));
}

void ItemLog::trim() {
  State& state = *state_;
  const size_t live = state.created - state.spare.count - state.discarded.count;
  while (state.spare.count > std::max(kMinSparePages, live / 32)) {
    data_.discard(state.spare.first - size_t{1});
    push(state.discarded, pop(state.spare));
  }
}

LogRef ItemLog::append(Bytes bytes, Id id) {
  if (bytes.empty()) return {};
  State& state = *state_;
  if (!state.open || state.used == kPageBytes) open_page(id);
  const LogRef item{state.open, state.used, static_cast<uint32_t>(bytes.size())};
  while (true) {
    const size_t piece = std::min(bytes.size(), kPageBytes - state.used);
    std::memcpy(data_[state.open - size_t{1}] + state.used, bytes.data(), piece);
    ++pages_[state.open].references;
    state.used += static_cast<uint32_t>(piece);
    bytes = bytes.subspan(piece);
    if (bytes.empty()) return item;
    open_page(id);
  }
}

void ItemLog::open_page(Id id) {
  State& state = *state_;
  const uint32_t full = std::exchange(state.open, pop(state.spare));
  pages_[state.open] = {1, id, 0};
  state.used = 0;
  if (!full) return;
  pages_[full].next = state.open;
  release_page(full);
}

void ItemLog::hold(LogRef item) {
  for_each_piece(item, [&](uint32_t page, Bytes) { ++pages_[page].references; });
}

void ItemLog::release(LogRef item) {
  for_each_piece(item, [&](uint32_t page, Bytes) { release_page(page); });
}

void ItemLog::release_page(uint32_t page) {
  if (--pages_[page].references == 0) push(state_->spare, page);
}

void ItemLog::push(FreeList& list, uint32_t page) {
  pages_[page].next = std::exchange(list.first, page);
  ++list.count;
}

uint32_t ItemLog::pop(FreeList& list) {
  if (list.count == 0) fail<std::out_of_range>("the item log has no free page");
  --list.count;
  return std::exchange(list.first, pages_[list.first].next);
}

// The links between a stored item's pages can be trusted: they were written before the item's row
// was published, and don't change while it is stored.
void ItemLog::repair(const Ring& ring, const RowFormat& format) {
  State& state = *state_;
  state.open = 0;
  state.spare = state.discarded = {};
  for (uint32_t page = 1; page <= state.created; ++page) pages_[page].references = 0;
  for (Id id = ring.tail(); id < ring.head(); ++id) {
    for (const auto [obs, next_obs, unit] : format.item_fields) {
      hold(format.refs_in(ring.row(id), obs)[0]);
      if (next_obs != obs) hold(format.refs_in(ring.row(id), next_obs)[0]);
    }
  }
  for (uint32_t page = state.created; page > 0; --page) {
    if (pages_[page].references > 0) continue;
    data_.discard(page - size_t{1});
    push(state.discarded, page);
  }
}

bool ItemLog::equals(LogRef item, Bytes bytes) const {
  bool equal = item.bytes == bytes.size();
  if (!equal) return false;
  for_each_piece(item, [&](uint32_t, Bytes piece) {
    equal = equal && same_bytes(piece, bytes.first(piece.size()));
    bytes = bytes.subspan(piece.size());
  });
  return equal;
}

std::pair<ResultMemory, size_t> ItemLog::copy_out(std::span<const LogRef> items) const {
  std::vector<size_t> starts(items.size());
  size_t total = 0;
  for (size_t row = 0; row < items.size(); ++row) {
    starts[row] = total;
    total += items[row].bytes;
  }
  ResultMemory data = allocate_result(total);
  if (total == 0) return {std::move(data), 0};
  const auto begin_fetch = [&](LogRef item) {
    if (!item.bytes) return;
    prefetch(&pages_[item.block]);
    prefetch(data_[item.block - size_t{1}] + item.offset,
             std::min<size_t>({item.bytes, kPageBytes - item.offset, kMaxPrefetched}));
  };
  constexpr size_t kAhead = 2;
  for_each_part(items.size(), total / items.size() + 1, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; ++row) {
      if (row + kAhead < end) begin_fetch(items[row + kAhead]);
      std::byte* out = data.get() + starts[row];
      for_each_piece(items[row], [&](uint32_t, Bytes piece) {
        std::memcpy(out, piece.data(), piece.size());
        out += piece.size();
      });
    }
  });
  return {std::move(data), total};
}

size_t ItemLog::nbytes() const {
  return state_->created * sizeof(Page) + (state_->created - state_->discarded.count) * kPageBytes;
}

}  // namespace relive
