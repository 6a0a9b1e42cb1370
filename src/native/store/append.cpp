#include "store/append.hpp"

#include "store/block.hpp"

namespace relive {
namespace {

constexpr size_t kMinBlockRows = 4;

// Whether a step's `obs` is the `next_obs` of the stored row `previous`. It compares only the
// leaves that lie in the row, since the logs compare the others.
bool continues_from(const RowFormat& format, const std::byte* previous, const NewSteps& steps,
                    size_t row) {
  for (const auto& [obs, next_obs] : format.inline_observations) {
    const auto [offset, bytes] = format.columns[next_obs];
    if (std::memcmp(previous + offset, steps.columns[obs] + row * bytes, bytes) != 0) return false;
  }
  return true;
}

// Writes one step and publishes it. `block` is the RowBlock that has already compared and copied
// the step's values, or null.
void write_step(Store& store, StreamTable& table, const NewSteps& steps, size_t row,
                const RowBlock* block) {
  const RowFormat& format = store.format;
  const uint32_t stream = find_or_open_stream(store, table, entry_for(steps.streams, row));
  const bool same_frames = log_step(store, steps, row, stream);
  if (const auto previous = store.index.open_step(stream);
      previous && format.check_continuity && !steps.are_copies) {
    const bool same_values = block && block->has_compared(row, *previous)
                                 ? block->continues(row)
                                 : continues_from(format, store.ring.row(*previous), steps, row);
    if (!same_frames || !same_values || (steps.breaks && steps.breaks[row] != std::byte{0})) {
      store.index.end_episode(stream);
      ++store.counters->breaks;
    }
  }
  const Slot slot = make_room(store);
  if (!block) {
    store.ring.prefetch_slot(slot + kMinBlockRows);
    copy_values(store, steps, row, slot);
  }
  link_step(store, steps, row, slot, stream);
  if (const auto& priorities = steps.priorities; store.prioritized) {
    store.prioritized->added(slot, priorities.empty() ? nullptr : &entry_for(priorities, row));
  }
  store.ring.publish_head();
}

// Everything has been checked and reserved, so this can't fail.
[[gnu::flatten]] void write_steps(Store& store, StreamTable& table, const NewSteps& steps) {
  size_t row = 0;
  while (!store.processes.table && row + kMinBlockRows <= steps.count) {
    const RowBlock block(store, table, steps, row);
    while ((row = block.add_plain_steps(store.index, row)) < block.end) {
      write_step(store, table, steps, row++, &block);
    }
  }
  for (; row < steps.count; ++row) write_step(store, table, steps, row, nullptr);
}

void check_room(const Store& store, size_t count) {
  const Ring& ring = store.ring;
  if (ring.size() + count <= ring.capacity()) return;
  if (store.when_full == WhenFull::kWait) {
    if (count > ring.capacity()) {
      fail<InvalidValue>("an add of ", count, " steps would wait for ever for room among ",
                         ring.capacity(), ", under when_full=\"wait\"");
    }
    const Id end = ring.head() + static_cast<Id>(count) - static_cast<Id>(ring.capacity());
    for (Id id = ring.tail(); id < end; ++id) {
      if (store.drawable.allows(id, false)) {
        fail<BufferFull>("the buffer is full, and an add would evict id ", id,
                         ", which isn't retired");
      }
    }
    return;
  }
  fail<BufferFull>("the buffer holds ", ring.size(), " of ", ring.capacity(), " steps, so adding ",
                   count,
                   " would evict the oldest, and it has when_full=\"raise\". Read or load "
                   "it with a larger capacity=, or with when_full=\"evict\"");
}

}  // namespace

Id append(Store& store, StreamTable& table, const NewSteps& steps) {
  const auto& priorities = steps.priorities;
  if (priorities.size() > 1 && priorities.size() != steps.count) {
    fail("the arrays of a write differ in length");
  }
  check_steps(store.format, steps);
  if (!priorities.empty()) store.require_priorities().check(priorities, "priority");
  if (store.when_full != WhenFull::kEvict) check_room(store, steps.count);
  if (store.limiter) store.limiter->check_add();
  reserve_rows(store, table, steps, kMaxStreams);
  const Id first = store.ring.head();
  write_steps(store, table, steps);
  if (store.items) store.items->log.trim();
  return first;
}

}  // namespace relive
