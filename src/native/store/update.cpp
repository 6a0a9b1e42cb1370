#include "store/update.hpp"

#include "store/rows.hpp"

namespace relive {
namespace {

void require_issued(const Ring& ring, std::span<const Id> ids) {
  for (const Id id : ids) {
    if (id < kPadding || id >= ring.head()) {
      fail("id ", id, " was never issued: the next id is ", ring.head());
    }
  }
}

// The entries of an update whose steps are stored. It counts those that have been evicted.
std::vector<size_t> entries_to_apply(Store& store, std::span<const Id> ids) {
  std::vector<size_t> entries(ids.size());
  const Id tail = store.ring.tail();
  size_t kept = 0;
  int64_t stale = 0;
  for (size_t entry = 0; entry < ids.size(); ++entry) {
    entries[kept] = entry;
    kept += ids[entry] >= tail;
    stale += ids[entry] < tail && ids[entry] != kPadding;
  }
  store.counters->stale_updates += stale;
  entries.resize(kept);
  return entries;
}

}  // namespace

size_t update_columns(Store& store, std::span<const Id> ids, std::span<const ColumnValues> values) {
  require_issued(store.ring, ids);
  for (const auto [column, data] : values) {
    if (store.layout.frame_field_of(column)) fail("frames can't be rewritten");
    if (column == 0) check_rewards(store.layout, data, ids.size());
  }
  const std::vector<size_t> entries = entries_to_apply(store, ids);
  for (const size_t entry : entries) {
    if (store.undo_log) store.undo_log->begin(ids[entry]);
    for (const auto [column, data] : values) {
      const auto [offset, bytes] = store.layout.column_at(column);
      copy_field(store.ring.row(ids[entry]) + offset, data + entry * bytes, bytes);
    }
    if (store.undo_log) store.undo_log->finish();
  }
  return entries.size();
}

size_t update_priorities(Store& store, std::span<const Id> ids, std::span<const double> errors) {
  if (ids.size() != errors.size()) fail("ids and errors differ in length");
  PrioritySampler& sampler = store.require_priorities();
  require_issued(store.ring, ids);
  sampler.check(errors, "errors");
  const std::vector<size_t> entries = entries_to_apply(store, ids);
  std::vector<Slot> slots(entries.size());
  std::vector<PrioritySampler::PackedPriority> updated(entries.size());
  for (size_t kept = 0; kept < entries.size(); ++kept) {
    slots[kept] = store.ring.slot(ids[entries[kept]]);
    updated[kept] = sampler.pack_error(errors[entries[kept]]);
  }
  sampler.update(slots, updated);
  return entries.size();
}

size_t drop_before(Store& store, Id id) {
  const Ring& ring = store.ring;
  if (id < 0 || id > ring.head()) {
    fail("can't drop before id ", id, ": expected 0 to ", ring.head(), ", the next id");
  }
  const size_t before = ring.size();
  while (ring.tail() < id) store.evict_oldest();
  return before - ring.size();
}

size_t clear(Store& store) {
  store.index.end_all_episodes();
  return drop_before(store, store.ring.head());
}

}  // namespace relive
