#include "store/append.hpp"

namespace relive {
namespace {

// Whether a step's `obs` is the `next_obs` of the row before, as far as it isn't in the frame log.
bool continues_from(const Layout& layout, const std::byte* previous, const NewSteps& steps,
                    size_t row) {
  for (const auto& [obs, next_obs] : layout.inline_observations) {
    const auto [offset, bytes] = layout.columns[next_obs];
    if (std::memcmp(previous + offset, steps.columns[obs] + row * bytes, bytes) != 0) return false;
  }
  return !steps.breaks || steps.breaks[row] == std::byte{0};
}

}  // namespace

Id append(Store& store, StreamTable& table, const NewSteps& steps) {
  const auto& priorities = steps.priorities;
  if (priorities.size() > 1 && priorities.size() != steps.count) {
    fail("the arrays of a write differ in length");
  }
  check_steps(store.layout, steps);
  if (!priorities.empty()) store.require_priorities().check(priorities, "priority");
  if (store.limiter) store.limiter->check_add();
  reserve_rows(store, table, steps, kMaxStreams);

  // Nothing below can fail.
  const Id first = store.ring.head();
  for (size_t row = 0; row < steps.count; ++row) {
    const uint32_t stream = find_or_open_stream(store, table, entry_for(steps.streams, row));
    const std::byte* previous = newest_row(store, stream);
    // Before the eviction, while the step before is sure to be there to share its frames.
    const bool same_frames = store.frame_writer.log(steps, row, store.ring.head(), previous);
    if (store.layout.check_continuity && previous && !(header_of(previous).flags & kIsLast) &&
        !(same_frames && continues_from(store.layout, previous, steps, row))) {
      store.index.end_episode(stream);
      ++store.counters->breaks;
    }
    const Slot slot = write_head(store, steps, row, stream);
    store.sampler->added(slot, priorities.empty() ? nullptr : &entry_for(priorities, row));
    store.ring.publish_head();
  }
  return first;
}

}  // namespace relive
