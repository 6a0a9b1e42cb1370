// A buffer's state. The store owns the parts, and does what concerns several of them at once.
//
// The operations on a store are functions in this folder, in views/ and in checkpoint/. Their
// caller holds `processes.lock`, and has called `ensure_usable`. An operation that throws has
// changed nothing.
#pragma once

#include "ring/dictionary.hpp"
#include "ring/episode_index.hpp"
#include "ring/frame_writer.hpp"
#include "ring/item_writer.hpp"
#include "ring/undo_log.hpp"
#include "samplers/priority_sampler.hpp"
#include "store/draw_state.hpp"
#include "store/rate_limiter.hpp"
#include "store/rewrites.hpp"
#include "store/save_gate.hpp"
#include "store/use_log.hpp"

namespace relive {

// What an add does if it would have to evict a step.
enum class WhenFull {
  kEvict,
  kRaise,
  kWait,  // unless the step is retired
};

// The rules that hold adds and draws back.
struct Limits {
  std::optional<RateLimit> rate;
  WhenFull when_full;
  uint32_t max_uses;  // 0 is no limit
};

class Store {
 public:
  // If `files` hold a store already, this one attaches to it.
  Store(const FileDescriptors& files, size_t capacity, RowFormat row_format,
        const SamplerFactory& make_sampler, const Random::State& seed, const Limits& limits);

  // Throws if the store can't be used. Otherwise it deals with forks and dead processes.
  void ensure_usable() {
    if (closed_ || processes.forked || processes.table) [[unlikely]]
      handle_process_events();
  }
  // Ends the episodes of the processes that have died. `ensure_usable` does that only now and then.
  void reap_dead_processes();
  // These two are called without the lock, and wait for no other process.
  void close();
  void end_save(bool paused);

  // All the state that a draw changes, so that the draws of a failed read can be taken back.
  struct SavedDrawState {
    DrawState::Position position;
    std::vector<int64_t> sampler_state;
  };
  // Returns the state for `undo_draws`. Call it before any use of random numbers.
  SavedDrawState begin_draws();
  void undo_draws(const SavedDrawState& saved);

  void evict_oldest();
  // Makes a `change` to a stored step's flags or usage, and tells all whom its status concerns.
  template <class Change>
  void change_status(Id id, Change change) {
    if (!drawable.is_active()) return change();
    const Slot slot = ring.slot(id);
    const Status before = drawable.leave(slot);
    change();
    drawable.enter(slot);
    sampler->changed(slot, before);
  }
  StoredSteps stored() const { return {ring, index, drawable}; }
  // Whether more than half of all the steps ever added were breaks.
  bool has_mostly_breaks() const { return 2 * counters->breaks > ring.head(); }
  size_t nbytes() const;
  // Throws unless the sampler has priorities.
  PrioritySampler& require_priorities() const;

  const RowFormat format;  // constant, and so needs no lock
  const WhenFull when_full;
  Allocator allocator;
  Processes processes;
  Record<Counters> counters;
  DrawState draws;
  Ring ring;
  SaveGate save_gate;
  Rewrites rewrites;
  EpisodeIndex index;
  Drawable drawable;
  UseLog use_log;
  FrameLog frames;
  FrameWriter frame_writer;
  std::vector<Dictionary> dictionaries;  // for each frame field, if they are compressed
  const std::unique_ptr<Sampler> sampler;
  PrioritySampler* const prioritized;  // the same sampler if it has priorities, else null
  std::optional<RateLimiter> limiter;
  std::optional<UndoLog> undo_log;  // only in a shared store
  std::optional<ItemWriter> items;  // only if there are ragged fields

 private:
  void handle_process_events();
  void join();
  void repair();

  bool closed_ = false;
};

}  // namespace relive
