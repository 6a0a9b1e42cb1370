#include "store/usage.hpp"

#include "store/update.hpp"

namespace relive {

size_t retire(Store& store, std::span<const Id> ids) {
  require_issued(store.ring, ids);
  const size_t before = store.drawable.count(false);
  for (const Id id : ids) {
    if (!store.ring.holds(id)) continue;
    store.drawable.activate();  // this can fail only before the first change
    store.change_status(
        id, [&] { store.drawable.usage(store.ring.slot(id)) |= Drawable::kRetiredBit; });
  }
  return before - store.drawable.count(false);
}

void give_back_uses(Store& store, std::span<const Id> ids) {
  for (const Id id : ids) {
    if (!store.ring.holds(id) || store.drawable.uses(id) == 0) continue;
    store.change_status(id, [&] { --store.drawable.usage(store.ring.slot(id)); });
  }
}

Uses::Uses(Store& store) : store_(store) {
  if (are_counted() && store.processes.is_borrowed) {
    fail<ChangedCopy>("under max_uses a draw changes the buffer, and ", kChangedCopy);
  }
}

int64_t Uses::take(Id id) {
  ids_.push_back(id);
  Drawable::Usage& usage = store_.drawable.usage(store_.ring.slot(id));
  if (usage + 1 < store_.drawable.max_uses()) return ++usage;
  store_.change_status(id, [&] { ++usage; });
  return usage;
}

void Uses::keep() {
  if (ids_.empty()) return;
  store_.use_log.record(ids_);
  ids_.clear();
}

}  // namespace relive
