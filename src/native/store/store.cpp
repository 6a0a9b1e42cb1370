#include "store/store.hpp"

namespace relive {

Store::Store(const FileDescriptors& files, size_t capacity, RowFormat row_format,
             const SamplerFactory& make_sampler, const Random::State& seed, const Limits& limits)
    : format(std::move(row_format)),
      when_full(limits.when_full),
      allocator(files),
      processes(allocator),
      counters(allocator, "counters"),
      draws(allocator, seed, processes, *counters),
      ring(allocator, capacity, format.row_bytes),
      save_gate(allocator, processes, ring),
      rewrites(allocator, ring),
      index(allocator, ring),
      drawable(allocator, ring, index, limits.max_uses),
      frames(allocator, format, capacity),
      frame_writer(format, frames),
      sampler(make_sampler(allocator, stored())),
      prioritized(dynamic_cast<PrioritySampler*>(sampler.get())) {
  if (format.compressed) {
    for (const FrameField& field : format.frame_fields) {
      dictionaries.emplace_back(allocator, field.stack.frame_bytes());
    }
  }
  if (limits.rate) limiter.emplace(allocator, *limits.rate, ring, counters->sampled);
  if (processes.table) undo_log.emplace(allocator, ring);
  if (!format.item_fields.empty()) items.emplace(allocator, format, capacity);
}

void Store::evict_oldest() {
  const Slot slot = ring.slot(ring.tail());
  frame_writer.release(ring.row_in(slot));
  if (items) items->release(ring.row_in(slot));
  const bool has_usage = drawable.is_active();
  const Status status = has_usage ? drawable.leave(slot) : Status::kTransition;
  index.unlink_tail();
  ring.evict_oldest();
  if (has_usage) drawable.usage(slot) = 0;  // only now, or a kill could bring a used step back
  if (prioritized) prioritized->evicted(slot, status);
}

size_t Store::nbytes() const {
  return ring.nbytes() + index.nbytes() + frames.nbytes() + sampler->nbytes() + rewrites.nbytes() +
         drawable.nbytes() + (items ? items->log.nbytes() : 0);
}

PrioritySampler& Store::require_priorities() const {
  if (!prioritized) {
    fail("this buffer's sampler has no priorities: pass sampler=relive.Prioritized()");
  }
  return *prioritized;
}

void Store::handle_process_events() {
  if (closed_) fail("the buffer is closed");
  if (!processes.table) {
    // The child would share the files with its parent, but not the lock or the index.
    if (allocator.uses_files()) {
      fail("a buffer with scratch_dir can't be used after a fork, unless it has shared=True");
    }
    // If a thread of the parent was saving, that thread doesn't exist in this child.
    save_gate.cancel_save_of(processes.this_process());
    processes.forked = false;
    return;
  }
  index.catch_up();
  frames.catch_up();
  if (items) items->log.catch_up();
  if (processes.lock.needs_repair()) repair();
  if (!processes.table->own()) join();
  if (processes.table->is_time_to_reap()) reap_dead_processes();
}

// Each process but the first gets a random sequence of its own.
void Store::join() {
  reap_dead_processes();
  processes.join_number = processes.table->join();
  if (processes.join_number > 0) draws.branch(processes.join_number);
}

// A copy of a private store gets its own random sequence only now, at its first draw. So a child
// that was forked to save a checkpoint writes the parent's random state.
Store::SavedDrawState Store::begin_draws() {
  if (const uint64_t key = std::exchange(processes.copy_key, 0)) {
    draws.branch(key);
    sampler->restart();
  }
  return {draws.position(), sampler->state()};
}

void Store::undo_draws(const SavedDrawState& saved) {
  if (sampler->state() != saved.sampler_state) sampler->set_state(saved.sampler_state);
  draws.move_to(saved.position);
}

void Store::reap_dead_processes() {
  if (!processes.table) return;
  const std::vector<ProcessNumber> dead = processes.table->find_dead();
  for (const ProcessNumber process : dead) save_gate.cancel_save_of(process);
  if (dead.empty()) return;
  index.release_streams_of(dead);
  compiler_barrier();
  for (const ProcessNumber process : dead) processes.table->remove(process);
}

// Repairs the store after a process has died with the lock. Whenever it died, the rows from the
// tail to the head are complete, and everything else is rebuilt from them.
void Store::repair() {
  ring.begin_lap_if_due();
  undo_log->repair();
  index.repair();
  drawable.repair();
  frames.repair(ring, format);
  if (items) items->log.repair(ring, format);
  sampler->repair();
  ++counters->repairs;
  processes.lock.mark_repaired();
}

void Store::end_save(bool paused) {
  const auto guard = processes.lock.lock_threads();
  // After a fork, the save was the parent's.
  if (!closed_ && (processes.table || !processes.forked)) save_gate.end(paused);
}

void Store::close() {
  const auto guard = processes.lock.lock_threads();
  processes.lock.detach_from_shared_memory();
  closed_ = true;
  if (processes.table) processes.table->leave();
  allocator.release();
}

}  // namespace relive
