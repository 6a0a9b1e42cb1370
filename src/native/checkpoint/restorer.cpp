#include "checkpoint/restorer.hpp"

namespace relive {

void Restorer::append(SavedSteps& steps) {
  if ((!steps.priorities.empty() && steps.priorities.size() != steps.count) ||
      (!steps.usage.empty() && steps.usage.size() != steps.count) || !steps.ends) {
    fail("the arrays of a write differ in length");
  }
  check_steps(store_.format, steps);
  for (const auto packed : steps.priorities) {
    const double priority = PrioritySampler::unpack(packed);
    store_.require_priorities().check({&priority, 1}, "priority");
  }
  const bool has_usage = std::ranges::count(steps.usage, 0) < std::ssize(steps.usage);
  if (has_usage) store_.drawable.activate();
  // A checkpoint has the streams of all writers, which may be more than one writer may have.
  reserve_rows(store_, table_, steps, store_.ring.capacity());

  for (size_t row = 0; row < steps.count; ++row) {
    const uint32_t stream = find_or_open_stream(store_, table_, entry_for(steps.streams, row));
    log_step(store_, steps, row, stream);
    if (steps.is_first[row] != std::byte{0}) {
      store_.index.end_episode(stream);
    } else {
      store_.index.resume_episode(stream);
    }
    const Slot slot = make_room(store_);
    copy_values(store_, steps, row, slot);
    if (has_usage) store_.drawable.usage(slot) = static_cast<Drawable::Usage>(steps.usage[row]);
    link_step(store_, steps, row, slot, stream);
    if (steps.priorities.empty()) {
      if (store_.prioritized) store_.prioritized->added(slot, nullptr);
    } else {
      const auto priority = steps.priorities[row];
      if (PrioritySampler::is_explicit(priority))
        store_.prioritized->note_given(store_.ring.head());
      store_.prioritized->insert(slot, priority);
    }
    store_.ring.publish_head();
  }
  if (store_.items) store_.items->log.trim();
}

StreamTable Restorer::take_streams(std::span<const KeptStream> kept) {
  StreamTable taken;
  for (const auto [number, old_number, mid_episode] : kept) {
    if (number >= kMaxStreams) fail("stream ", number, " is out of range");
    taken.resize(std::max(taken.size(), number + 1));
  }
  store_.index.reserve(kept.size(), 0);
  for (const uint32_t stream : table_) {
    if (stream) store_.index.mark_resumed(stream);
  }
  for (const auto [number, old_number, mid_episode] : kept) {
    if (taken[number]) continue;
    if (old_number < table_.size()) taken[number] = std::exchange(table_[old_number], 0);
    if (taken[number]) continue;
    // The checkpoint has no step of this stream, so it is opened afresh.
    taken[number] = store_.index.open_stream(store_.processes.this_process());
    if (mid_episode) store_.index.resume_episode(taken[number]);
  }
  release_streams(store_, table_);
  return taken;
}

void Restorer::restore_state(const ResumeState& state) {
  if (!state.sampler_state.empty()) store_.sampler->set_state(state.sampler_state);
  if (state.random != Random::State{}) store_.draws.set_random(Random(state.random));
  *store_.counters = {state.sampled, state.breaks, state.stale_updates, 0};
  store_.index.set_episodes_begun(state.episodes);
  store_.index.set_episodes_completed(state.completed);
  store_.processes.set_copies(state.copies);
  if (store_.prioritized && state.given_before) {
    store_.prioritized->set_given_before(*state.given_before);
  }
  if (store_.limiter) store_.limiter->reset_lead();
}

}  // namespace relive
