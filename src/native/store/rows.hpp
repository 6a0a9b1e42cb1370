// The stages of a write, which adding steps and restoring a checkpoint have in common.
#pragma once

#include "store/streams.hpp"

namespace relive {

// Throws unless the rewards of all `count` steps are finite.
void check_rewards(const RowFormat& format, const std::byte* rewards, size_t count);

// Throws unless the arrays fit the store and each other, and the rewards are finite.
void check_steps(const RowFormat& format, const Steps& steps);

// Checks the stream numbers, and commits all the memory that the steps can need. After it, writing
// them can't fail.
void reserve_rows(Store& store, StreamTable& table, const Steps& steps, size_t max_streams);

// The row of a stream's newest step, or null if none is stored.
inline const std::byte* newest_row(const Store& store, uint32_t stream) {
  const auto newest = store.index.newest_step(stream);
  return newest ? store.ring.row(*newest) : nullptr;
}

// Moves a step's frames and items into their logs. Call it before `make_room`, which may evict the
// stream's step before, whose frames and items the new step shares. Returns whether the logged
// leaves of `obs` equal those of that step's `next_obs`.
inline bool log_step(Store& store, const Steps& steps, size_t row, uint32_t stream) {
  if (store.format.frame_fields.empty() && !store.items) return true;
  const std::byte* previous = newest_row(store, stream);
  const bool same_frames = store.frame_writer.log(steps, row, store.ring.head(), previous);
  return (!store.items || store.items->log_step(steps, row, store.ring.head(), previous)) &&
         same_frames;
}

// A step is written at the head by `make_room`, `copy_values` and `link_step`. The caller then
// tells the sampler, and publishes the head.

inline Slot make_room(Store& store) {
  if (store.ring.size() == store.ring.capacity()) store.evict_oldest();
  return store.ring.slot(store.ring.head());
}

inline void copy_values(Store& store, const Steps& steps, size_t row, Slot slot) {
  std::byte* target = store.ring.row_in(slot);
  for (const size_t column : store.format.inline_columns) {
    const auto [offset, bytes] = store.format.columns[column];
    copy_field(target + offset, steps.columns[column] + row * bytes, bytes);
  }
}

// Writes the step's header and its references. `log_step` must have logged its frames and items.
inline void link_step(Store& store, const Steps& steps, size_t row, Slot slot, uint32_t stream) {
  store.frame_writer.write_references(store.ring.row_in(slot));
  if (store.items) store.items->write_references(store.ring.row_in(slot));
  uint32_t flags = steps.terminated[row] != std::byte{0} ? kTerminated : 0u;
  flags |= steps.truncated[row] != std::byte{0} ? kTruncated : 0u;
  if (!steps.ends) [[likely]]
    return store.index.link_head(stream, flags | (flags ? kIsLast : 0u));
  const uint32_t end = static_cast<uint32_t>(steps.ends[row]) & (kIsLast | kCut | kNoNextObs);
  store.index.link_head(stream, flags | end | (end ? kIsLast : 0u));
  if (!store.drawable.is_active()) return;
  if (static_cast<uint32_t>(steps.ends[row]) & kEndsRetired) {
    store.drawable.usage(slot) |= Drawable::kRetiredBit;
  }
  store.drawable.enter(slot);
}

}  // namespace relive
