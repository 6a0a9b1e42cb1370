#include "store/update.hpp"

#include <unordered_set>

#include "store/rows.hpp"

namespace relive {
namespace {

// The positions in `ids` of the steps that are still stored. The evicted steps are counted in
// `stale_updates`.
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

// For each entry, whether its flags count. If an id comes more than once, only its last entry's
// do: an earlier entry could end an episode for good. The result is empty if no flags are given.
std::vector<bool> find_deciding_entries(std::span<const Id> ids, const FlagValues& flags) {
  for (const auto* given : {&flags.terminated, &flags.truncated}) {
    if (!given->empty() && given->size() != ids.size()) fail("ids and flags differ in length");
  }
  std::vector<bool> decides(std::max(flags.terminated.size(), flags.truncated.size()));
  std::unordered_set<Id> seen;
  for (size_t entry = decides.size(); entry-- > 0;) decides[entry] = seen.insert(ids[entry]).second;
  return decides;
}

void apply_flags(Store& store, Id id, const FlagValues& given, size_t entry) {
  uint32_t flags = store.ring.header(id).flags & kStops;
  bool sets = false;
  for (const auto& [values, flag] :
       {std::pair(&given.terminated, kTerminated), std::pair(&given.truncated, kTruncated)}) {
    if (values->empty()) continue;
    const bool is_set = (*values)[entry] != std::byte{0};
    flags = is_set ? flags | flag : flags & ~flag;
    sets |= is_set;
  }
  store.change_status(id, [&] { store.index.set_flags(id, flags, sets); });
}

// Throws unless the values can be written, and commits the memory that their items need.
void check_and_reserve(Store& store, size_t count, std::span<const ColumnValues> values) {
  size_t item_bytes = 0;
  for (const auto& [column, data, items] : values) {
    if (store.format.other_side(column)) fail("observations can't be rewritten");
    if (column == 0) check_rewards(store.format, data, count);
    if (const ItemField* field = store.format.item_field_of(column)) {
      item_bytes += ItemWriter::checked_bytes(items, count, field->unit);
    }
  }
  if (item_bytes) store.items->log.reserve(item_bytes);
  store.rewrites.reserve();
}

// Journals the old values that a save still needs. `value_in(slot)` points to a slot's value.
template <class ValueIn>
void keep_for_save(Store& store, Journal& journal, std::span<const Id> ids, ValueIn value_in) {
  if (!store.save_gate.guards_any()) return;
  journal.reserve(ids.size());
  for (const Id id : ids) {
    if (store.save_gate.guards(id)) journal.append(id, value_in(store.ring.slot(id)));
  }
}

}  // namespace

void require_issued(const Ring& ring, std::span<const Id> ids) {
  for (const Id id : ids) {
    if (id < kPadding || id >= ring.head()) {
      fail("id ", id, " was never issued: the next id is ", ring.head());
    }
  }
}

size_t update_steps(Store& store, std::span<const Id> ids, std::span<const ColumnValues> values,
                    const FlagValues& flags) {
  require_issued(store.ring, ids);
  const std::vector<bool> decides = find_deciding_entries(ids, flags);
  check_and_reserve(store, ids.size(), values);
  keep_for_save(store, store.save_gate.old_rows, ids,
                [&](Slot slot) { return store.ring.row_in(slot); });
  const std::vector<size_t> entries = entries_to_apply(store, ids);
  for (const size_t entry : entries) {
    const Id id = ids[entry];
    store.rewrites.note(id);
    if (store.undo_log) store.undo_log->begin(id);
    for (const auto& [column, data, items] : values) {
      if (items.empty()) {
        const auto [offset, bytes] = store.format.column_at(column);
        copy_field(store.ring.row(id) + offset, data + entry * bytes, bytes);
      } else {
        store.rewrites.note_new_item(id);
        store.items->replace(store.ring.row(id), column, items[entry], store.ring.head());
      }
    }
    if (!decides.empty() && decides[entry]) apply_flags(store, id, flags, entry);
    if (store.undo_log) store.undo_log->finish();
  }
  if (store.items) {
    store.items->release_replaced();
    store.items->log.trim();
  }
  return entries.size();
}

size_t update_priorities(Store& store, std::span<const Id> ids, std::span<const double> errors) {
  if (ids.size() != errors.size()) fail("ids and errors differ in length");
  PrioritySampler& sampler = store.require_priorities();
  require_issued(store.ring, ids);
  sampler.check(errors, "errors");
  PrioritySampler::PackedPriority old;
  keep_for_save(store, store.save_gate.old_priorities, ids, [&](Slot slot) {
    old = sampler.packed(slot);
    return &old;
  });
  const std::vector<size_t> entries = entries_to_apply(store, ids);
  std::vector<Slot> slots(entries.size());
  std::vector<PrioritySampler::PackedPriority> updated(entries.size());
  for (size_t kept = 0; kept < entries.size(); ++kept) {
    slots[kept] = store.ring.slot(ids[entries[kept]]);
    updated[kept] = sampler.pack_error(errors[entries[kept]]);
  }
  if (!ids.empty()) sampler.note_given(std::ranges::max(ids));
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
  if (store.items) store.items->log.trim();
  return before - ring.size();
}

size_t clear(Store& store) {
  store.index.cut_all_episodes();
  return drop_before(store, store.ring.head());
}

}  // namespace relive
