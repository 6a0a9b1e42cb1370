#include "store/update.hpp"

#include <unordered_set>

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

// For each entry, whether it makes its step a termination. The result is empty if no flags are
// given. If an id comes more than once, its last entry decides.
std::vector<bool> plan_terminations(const Store& store, std::span<const Id> ids,
                                    std::span<const std::byte> terminated) {
  if (!terminated.empty() && terminated.size() != ids.size())
    fail("ids and flags differ in length");
  std::vector<bool> terminates(terminated.size());
  std::unordered_set<Id> seen;
  for (size_t entry = terminated.size(); entry-- > 0;) {
    const Id id = ids[entry];
    if (!store.ring.holds(id) || !seen.insert(id).second) continue;
    terminates[entry] = terminated[entry] != std::byte{0};
    if (terminates[entry] && !store.index.can_end_at(id)) {
      fail("terminated: id ", id, " is in the middle of its episode. Only an episode's last step ",
           "or a stream's newest can become a termination");
    }
    if (!terminates[entry] && store.ring.header(id).flags & kTerminated) {
      fail("terminated: id ", id, " is a termination, which can't be taken back");
    }
  }
  return terminates;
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

void check_terminations(const Store& store, std::span<const Id> ids,
                        std::span<const std::byte> terminated) {
  plan_terminations(store, ids, terminated);
}

size_t update_steps(Store& store, std::span<const Id> ids, std::span<const ColumnValues> values,
                    std::span<const std::byte> terminated) {
  require_issued(store.ring, ids);
  const std::vector<bool> terminates = plan_terminations(store, ids, terminated);
  for (const auto [column, data] : values) {
    if (!store.format.is_inline(column)) fail("items and frames can't be rewritten");
    if (column == 0) check_rewards(store.format, data, ids.size());
  }
  store.rewrites.reserve();
  keep_for_save(store, store.save_gate.old_rows, ids,
                [&](Slot slot) { return store.ring.row_in(slot); });
  const std::vector<size_t> entries = entries_to_apply(store, ids);
  for (const size_t entry : entries) {
    store.rewrites.note(ids[entry]);
    if (store.undo_log) store.undo_log->begin(ids[entry]);
    for (const auto [column, data] : values) {
      const auto [offset, bytes] = store.format.column_at(column);
      copy_field(store.ring.row(ids[entry]) + offset, data + entry * bytes, bytes);
    }
    if (!terminates.empty() && terminates[entry]) store.index.terminate_at(ids[entry]);
    if (store.undo_log) store.undo_log->finish();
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
