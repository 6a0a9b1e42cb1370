// A buffer's contents, and every change to them.
//
// The caller holds the store's lock around every call, and calls `attend` first. A call that throws
// has changed nothing.
#pragma once

#include <vector>

#include "episode_index.hpp"
#include "frame_log.hpp"
#include "lock.hpp"
#include "pace.hpp"
#include "samplers/priority_sampler.hpp"
#include "undo.hpp"

namespace relive {

// The steps of one write. Each array has `count` entries, end to end.
struct Steps {
  size_t count = 0;
  std::vector<const std::byte*> columns;
  // A channel's column may come as frames instead, and then its entry above is null.
  std::vector<std::vector<Piece>> frames;
  const std::byte* terminated = nullptr;
  const std::byte* truncated = nullptr;
  // These two may hold a single entry for all the steps, and `priorities` none.
  std::vector<int64_t> streams;
  std::vector<double> priorities;
  // From a checkpoint only: each step's kFirst and kLast, which replace the test of continuity,
  // and its priority entry, if it has one.
  const std::byte* marks = nullptr;
  std::vector<PrioritySampler::Entry> entries;
};

// New values for one column, end to end.
struct ColumnValues {
  size_t column;
  const std::byte* data;
};

// A writer's own stream numbers: the record of the episode index for each, or 0.
using StreamTable = std::vector<uint32_t>;

struct Counts {
  int64_t sampled, breaks, stale_updates, repairs;
};

// How far this process has come in drawing.
struct Draws {
  Random random;
  int64_t steps = 0;
};

// What a checkpoint holds beside the steps.
struct Progress {
  Id first_id = 0;
  Slot first_slot = 0;
  size_t steps = 0;
  int64_t sampled = 0, breaks = 0, episodes = 0, stale_updates = 0;  // episodes begun
  Random::State random{};
  std::vector<int64_t> sampler_state;
};

// A stream that a loaded buffer goes on writing to.
struct KeptStream {
  size_t number, number_in_checkpoint;
  bool mid_episode;
};

class Store {
 public:
  // `files` are the allocator's. If they hold a store already, this one attaches to it.
  Store(const std::map<std::string, int>& files, size_t capacity, Layout layout,
        const SamplerFactory& sampler, const Random::State& seed,
        const std::optional<RateLimit>& limit);

  // Throws if the store can't be used. Otherwise it deals with forks and with dead processes.
  void attend() {
    if (closed_ || forked_ || members_) [[unlikely]]
      attend_fully();
  }
  // Ends the episodes of the processes that are gone. `attend` does that only now and then.
  void call_the_roll();
  // It changes when a fork makes this process a member of its own, with no streams yet.
  uint64_t arrival() const { return arrival_; }
  std::map<std::string, int> files() const { return allocate_.descriptors(); }

  Lock& lock() { return lock_; }
  const Layout& layout() const { return layout_; }  // constant, and so needs no lock
  const Ring& ring() const { return ring_; }
  const EpisodeIndex& index() const { return index_; }
  FrameLog& frames() { return frames_; }
  Sampler& sampler() { return *sampler_; }
  // Null unless the sampler has priorities.
  PrioritySampler* prioritized() const { return prioritized_; }
  const Draws& draws() const { return draws_; }
  // Records a read that has succeeded, or with an earlier state takes back those since.
  void set_draws(const Draws& draws) {
    counts_->sampled += draws.steps - draws_.steps;
    draws_ = draws;
    claim_draws();
  }
  // Returns a number that stays the same for as long as no other thread draws.
  uint64_t claim_draws() {
    if (turn_->drawer != this_thread()) *turn_ = {this_thread(), turn_->number + 1};
    return turn_->number;
  }
  // Throws HeldBack if the rate limit says so.
  void admit_draw() const {
    if (pace_) pace_->admit_draw();
  }
  Counts& counts() const { return *counts_; }
  size_t nbytes() const {
    return ring_.nbytes() + index_.nbytes() + frames_.nbytes() + sampler_->nbytes();
  }

  // Returns the first of the new ids, which are consecutive.
  Id append(StreamTable& table, Steps& steps);
  void end_episodes(const StreamTable& table, std::optional<size_t> stream);
  void release_streams(StreamTable& table);

  // These two skip evicted and padding ids, and return how many entries they applied.
  size_t update(std::span<const Id> ids, std::span<const ColumnValues> values);
  size_t update_priorities(std::span<const Id> ids, std::span<const double> errors);
  std::vector<double> priorities(std::span<const Id> ids) const;

  // These two return how many steps they evicted.
  size_t drop_before(Id id);
  size_t clear();

  // Lets go of the memory. Unlike the rest, it is called without the lock.
  void close();

  // While a save reads the store, other threads' changes must wait.
  void pause() { *saver_ = this_thread(); }
  void resume() {
    if (saver_->member == member()) *saver_ = {};
  }
  bool is_paused() const { return saver_->member && must_wait(); }
  Progress progress() const;

  // A load calls the first of these, appends the steps, and then calls the other two.
  void start_at(Id first_id, Slot first_slot);
  // Releases the streams that aren't kept.
  void renumber_streams(StreamTable& table, std::span<const KeptStream> kept);
  void set_progress(const Progress& progress);

  PrioritySampler& require_priorities() const;
  void require_stored(std::span<const Id> ids) const;

 private:
  void check_rewards(const std::byte* rewards, size_t count) const;
  void reserve(StreamTable& table, const Steps& steps);
  size_t most_frame_bytes(const Steps& steps) const;
  bool small_leaves_follow(const std::byte* previous, const Steps& steps, size_t row) const;
  bool log_frames(const std::byte* previous, const Steps& steps, size_t row);
  void write_row(std::byte* target, const Steps& steps, size_t row) const;
  void evict_oldest();
  std::vector<size_t> entries_to_apply(std::span<const Id> ids);
  void require_issued(std::span<const Id> ids) const;
  bool must_wait() const;
  void attend_fully();
  void join();
  void repair();

  struct Thread {
    Member member;
    pthread_t id;

    bool operator==(const Thread&) const = default;
  };
  struct Turn {
    Thread drawer;
    uint64_t number;
  };
  Member member() const { return members_ ? members_->own() : Member{1}; }
  Thread this_thread() const { return {member(), pthread_self()}; }

  const Layout layout_;
  Allocator allocate_;
  // A fork changes these two through the lock, so they must outlive it.
  std::optional<Members> members_;  // of a shared store
  bool forked_ = false;
  Lock lock_;
  Record<Counts> counts_;
  Record<Thread> saver_;
  Record<Turn> turn_;
  Ring ring_;
  EpisodeIndex index_;
  FrameLog frames_;
  std::unique_ptr<Sampler> sampler_;
  PrioritySampler* prioritized_;
  std::optional<Pace> pace_;
  std::optional<Undo> undo_;  // of a shared store
  Draws draws_;
  uint64_t arrival_ = 0;
  bool closed_ = false;

  // Working memory for the row being written.
  std::vector<size_t> inline_columns_;
  std::vector<Frame> logged_;  // for each channel, the frames of `obs` and then of `next_obs`
  std::vector<Piece> pieces_;
  std::vector<std::byte> separated_;
};

}  // namespace relive
