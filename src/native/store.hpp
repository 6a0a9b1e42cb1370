// A buffer's contents, and every change to them.
//
// The caller holds the store's lock around every call. A call that throws has changed nothing.
#pragma once

#include <vector>

#include "episode_index.hpp"
#include "lock.hpp"
#include "samplers/priority_sampler.hpp"

namespace relive {

// Where a step's fields lie in a row. Column 0 is the reward: float32, right after the header.
struct Layout {
  size_t row_bytes;
  std::vector<Column> columns;
  // The (obs, next_obs) columns that must agree for a step to continue its episode.
  std::vector<std::pair<size_t, size_t>> continuity;

  size_t reward_width() const { return columns[0].bytes / sizeof(float); }
};

// The steps of one write. Each array has `count` entries, end to end.
struct Steps {
  size_t count = 0;
  std::vector<const std::byte*> columns;
  const std::byte* terminated = nullptr;
  const std::byte* truncated = nullptr;
  // These two may hold a single entry for all the steps, and `priorities` none.
  std::vector<int64_t> streams;
  std::vector<double> priorities;
};

// New values for one column, end to end.
struct ColumnValues {
  size_t column;
  const std::byte* data;
};

// A writer's own stream numbers: the record of the episode index for each, or 0.
using StreamTable = std::vector<uint32_t>;

struct Counts {
  int64_t sampled, breaks, stale_updates;
};

// How far this process has come in drawing.
struct Draws {
  Random random;
  int64_t steps = 0;
};

class Store {
 public:
  Store(const Allocator& allocate, size_t capacity, Layout layout, const SamplerFactory& sampler,
        const Random::State& seed);

  Lock& lock() { return lock_; }
  const Layout& layout() const { return layout_; }  // constant, and so needs no lock
  const Ring& ring() const { return ring_; }
  const EpisodeIndex& index() const { return index_; }
  Sampler& sampler() { return *sampler_; }
  // Null unless the sampler has priorities.
  PrioritySampler* prioritized() const { return prioritized_; }
  const Draws& draws() const { return draws_; }
  // Records a read that has succeeded, or with an earlier state takes back those since.
  void set_draws(const Draws& draws) {
    counts_->sampled += draws.steps - draws_.steps;
    draws_ = draws;
  }
  Counts& counts() const { return *counts_; }
  size_t nbytes() const { return ring_.nbytes() + index_.nbytes() + sampler_->nbytes(); }

  // Returns the first of the new ids, which are consecutive.
  Id append(StreamTable& table, const Steps& steps);
  void end_episodes(const StreamTable& table, std::optional<size_t> stream);
  void release_streams(StreamTable& table);

  // These two skip evicted and padding ids, and return how many entries they applied.
  size_t update(std::span<const Id> ids, std::span<const ColumnValues> values);
  size_t update_priorities(std::span<const Id> ids, std::span<const double> errors);
  std::vector<double> priorities(std::span<const Id> ids) const;

  size_t drop_before(Id id);
  void clear();

  // Gives the memory back. After it, only `closed` and `close` may be called.
  void close();
  bool closed() const { return closed_; }

  void require_stored(std::span<const Id> ids) const;

 private:
  void check_rewards(const std::byte* rewards, size_t count) const;
  void reserve(StreamTable& table, const Steps& steps);
  bool follows(Id previous, const Steps& steps, size_t row) const;
  void evict_oldest();
  std::vector<size_t> entries_to_apply(std::span<const Id> ids);
  void require_issued(std::span<const Id> ids) const;
  PrioritySampler& require_priorities() const;

  std::vector<std::shared_ptr<Region>> regions_;  // all but the lock's, which outlives `close`
  Allocator allocate_;                            // set during construction only
  const Layout layout_;
  Lock lock_;
  Record<Counts> counts_;
  Ring ring_;
  EpisodeIndex index_;
  std::unique_ptr<Sampler> sampler_;
  PrioritySampler* prioritized_;
  Draws draws_;
  bool closed_ = false;
};

}  // namespace relive
