// The part of the store that serves checkpoints: pausing for a save, and resuming from one.
#include "store.hpp"

namespace relive {

bool Store::must_wait() const {
  if (*saver_ == this_thread()) {
    fail<std::runtime_error>("the buffer can't be changed by the thread that is saving it");
  }
  return true;
}

Progress Store::progress() const {
  return {.first_id = ring_.tail(),
          .first_slot = ring_.slot(ring_.tail()),
          .steps = ring_.size(),
          .sampled = counts_->sampled,
          .breaks = counts_->breaks,
          .episodes = index_.episodes_begun(),
          .stale_updates = counts_->stale_updates,
          .random = draws_.random.state(),
          .sampler_state = sampler_->state()};
}

void Store::start_at(Id first_id, Slot first_slot) { ring_.start_at(first_id, first_slot); }

void Store::set_progress(const Progress& progress) {
  const Random random(progress.random);
  if (!progress.sampler_state.empty()) sampler_->set_state(progress.sampler_state);
  draws_.random = random;
  *counts_ = {progress.sampled, progress.breaks, progress.stale_updates, 0};
  index_.set_episodes_begun(progress.episodes);
  if (pace_) pace_->forgive_the_past();
}

void Store::renumber_streams(StreamTable& table, std::span<const KeptStream> kept) {
  StreamTable renumbered, rest = table;
  for (const auto [number, old_number, mid_episode] : kept) {
    if (number >= kMaxStreams) fail("stream ", number, " is out of range");
    renumbered.resize(std::max(renumbered.size(), number + 1));
  }
  index_.reserve(kept.size(), 0);
  for (const auto [number, old_number, mid_episode] : kept) {
    if (renumbered[number]) continue;
    if (old_number < rest.size()) renumbered[number] = std::exchange(rest[old_number], 0);
    if (renumbered[number]) continue;
    renumbered[number] = index_.open_stream(member());
    if (mid_episode) index_.resume_episode(renumbered[number]);
  }
  release_streams(rest);
  table = std::move(renumbered);
}

}  // namespace relive
