// Which steps belong together: streams, their episodes, and the step at any position of a stream.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "memory/block_array.hpp"
#include "memory/pool.hpp"
#include "processes/process_table.hpp"
#include "ring/slot_set.hpp"

namespace relive {

// Stored positions [first, end) of a stream. They count modulo 2^32, so compare only differences.
struct PositionRange {
  uint32_t first, end;

  uint32_t length() const { return end - first; }
  bool contains(uint32_t position) const { return position - first < length(); }
};

// A step, by its position in its stream. Stream 0 stands for padding.
struct StreamPosition {
  uint32_t stream = 0, position = 0;
};

class EpisodeIndex {
  struct Stream;

 public:
  EpisodeIndex(Allocator& allocator, Ring& ring);

  // Commits the memory for so many new streams and steps, after which opening and linking can't
  // fail.
  void reserve(size_t streams, size_t steps);

  // Commits, in this process, the streams that other processes have opened.
  void catch_up() { streams_.catch_up(); }

  uint32_t open_stream(ProcessNumber owner);
  // Cuts the stream's episode, and takes the stream from its owner. The stream's record lives on
  // until its last step is evicted.
  void release_stream(uint32_t stream);
  // Releases every stream of these processes. `owners` is sorted.
  void release_streams_of(std::span<const ProcessNumber> owners);

  // The stream's newest step, if that is stored.
  std::optional<Id> newest_step(uint32_t stream) const {
    const Stream& record = streams_[stream];
    return record.stored.length() > 0 ? std::optional(record.newest) : std::nullopt;
  }
  // The stored step that the stream's next step would continue: its newest, unless the episode has
  // ended.
  std::optional<Id> open_step(uint32_t stream) const {
    const Stream& record = streams_[stream];
    return record.episode ? std::optional(record.newest) : std::nullopt;
  }
  // The open steps of all streams. No other step's flags can change, except by an update.
  std::vector<Id> open_steps() const;
  bool is_mid_episode(uint32_t stream) const { return streams_[stream].mid_episode; }
  // Lets the stream's next step continue an episode whose earlier steps are gone.
  void resume_episode(uint32_t stream) { streams_[stream].mid_episode = true; }
  // Marks a stream as loaded from a checkpoint. If its open episode ends before a new step has
  // continued it, that episode counts as cut.
  void mark_resumed(uint32_t stream) { streams_[stream].cut_if_ended = true; }
  // Ends the stream's episode, if it is in one. All the ways in which an episode can end call this.
  // The episode's last step then never gets a link.
  void end_episode(uint32_t stream);
  // Ends the stream's episode, if it is in one, so that it never counts as whole.
  void cut_episode(uint32_t stream);
  void cut_all_episodes();
  // Gives a stored step these of kStops, and clears the others. If that `sets` a flag on an
  // episode's newest step, the episode has ended there, and no longer counts as cut. An episode
  // that loses the last flag at its end is truncated.
  void set_flags(Id id, uint32_t flags, bool sets);
  // Says whether the episode of a stored step holds a retired step, and so is not to be drawn.
  void set_spoiled(const Header& step, bool spoiled);

  // Fills in the header of the step about to be published, and appends it to its stream. The
  // episode ends if `flags` has kIsLast.
  void link_head(uint32_t stream, uint32_t flags);
  // Forgets the step about to be evicted.
  void unlink_tail();
  // Builds everything again from the stored rows' streams and flags, and the streams' owners.
  void repair();

  // Where a coming step would be linked, if it went on from the step `before`.
  struct Link {
    Id before;  // padding if the stream has no open step
    std::byte* row_before;
    Stream* record;
    Slot* bucket;
    uint32_t stream;
  };
  // Finds the links of the next steps, which must not wrap around the ring. `streams` has each
  // step's stream, or one for all, and 0 for a stream that isn't open yet. Only in the second case
  // is a step expected to follow another of these steps.
  void find_links(std::span<const uint32_t> streams, std::span<Link> links) const;
  // Evicts, links and publishes a step with no flags for each link in turn, and returns how many.
  // It stops at a link that doesn't hold, and where it would evict an episode's first or last
  // stored step. The ring moves only at the end, so the store must not be shared.
  size_t lengthen_episodes(std::span<const Link> links);

  // What is stored of a step's episode and stream.
  PositionRange episode_range(const Header& step) const { return episodes_[step.episode].stored; }
  PositionRange stream_range(const Header& step) const { return streams_[step.stream].stored; }
  // The part of `episode_range` that a read has, which may leave an absent last step out.
  PositionRange present_range(const Header& step, bool needs_next_obs) const {
    const Episode& episode = episodes_[step.episode];
    return {episode.stored.first, episode.stored.end - (needs_next_obs && episode.ends_absent)};
  }
  // Whether the last step of this step's episode has kNoNextObs.
  bool lacks_final_obs(const Header& step) const { return episodes_[step.episode].lacks_final_obs; }
  // The distance between the ids of any two neighbours in this step's episode, or 0 if that varies.
  uint32_t stride(const Header& step) const { return episodes_[step.episode].stride; }
  size_t absent_steps() const { return counts_->absent; }
  // Whether the first step of this step's episode is stored.
  bool has_start(const Header& step) const { return episodes_[step.episode].has_start; }
  // Finds the id at each position, in O(1) each. Every position must be stored, or be padding.
  void locate(std::span<const StreamPosition> positions, std::span<Id> ids) const;
  // Finds the slot of one stored position.
  Slot slot_at(StreamPosition at) const;

  void prefetch_episode(const Header& step) const { prefetch(&episodes_[step.episode]); }
  void prefetch_bucket(StreamPosition at) const { prefetch(&bucket(at.stream, at.position)); }

  // Whether a step's episode is whole: it has ended, has lost no step to an eviction, and isn't
  // cut.
  bool is_whole(const Header& step) const {
    return episodes_[step.episode].ended && episodes_[step.episode].intact;
  }
  size_t whole_count() const { return counts_->whole; }

  // The episodes that can be drawn: whole ones with no retired step. They are ranked by slot.
  bool is_listed(const Header& step) const {
    return is_whole(step) && !episodes_[step.episode].spoiled;
  }
  size_t listed_count() const { return listed_.size(); }
  Id listed_start(size_t rank) const { return ring_.id_in(listed_.select(rank)); }
  // How many of those have any step for a read. An episode may be one absent step.
  size_t drawable_episodes(bool needs_next_obs) const {
    return listed_.size() - (needs_next_obs ? counts_->only_absent : 0);
  }

  int64_t episodes_ended() const { return counts_->ended; }
  // The episodes that have ended without being cut, whether or not they are still stored.
  int64_t episodes_completed() const { return counts_->completed; }
  void set_episodes_completed(int64_t count) { counts_->completed = count; }
  // The episodes that have ended or are open. A checkpoint keeps this count and not
  // `episodes_ended`, since a load ends some episodes that were open.
  int64_t episodes_begun() const;
  void set_episodes_begun(int64_t count) { counts_->ended += count - episodes_begun(); }
  size_t nbytes() const;

 private:
  struct Stream {
    Id newest;
    PositionRange stored;
    uint32_t episode;     // the open episode while any of its steps is stored, else 0
    bool mid_episode;     // an episode is open, even if all its steps are evicted
    bool cut_if_ended;    // as after a load. The next step clears it
    ProcessNumber owner;  // 0 once the stream is released
  };
  static constexpr int kStrideBits = 26;
  struct Episode {
    PositionRange stored;
    Slot start;  // of its first step
    uint32_t stride : kStrideBits;
    uint32_t has_start : 1;  // its first step is still stored
    uint32_t intact : 1;     // it has its start, and hasn't been cut
    uint32_t ended : 1, spoiled : 1, lacks_final_obs : 1, ends_absent : 1;
  };
  struct Counts {
    int64_t ended, completed;
    uint32_t buckets, whole, only_absent, absent;
  };

  void link(Id id, uint32_t stream, Stream& record, uint32_t flags);
  static void note_distance(Episode& episode, uint32_t distance);
  // Takes an episode out of the counts of whole ones before it changes, or puts it back after.
  void count_whole(const Episode& episode, bool is_counted);
  // Brings an episode, and the step before its last, into line with the last step's flags.
  void note_last_flags(Episode& episode, uint32_t flags, Header* before);
  void grow_buckets(size_t steps);
  // Ends the stream's episode without counting it in `episodes_ended`, as a repair must.
  void mark_ended(Stream& record);
  static uint32_t bucket_number(StreamPosition at, uint32_t buckets);
  Slot& bucket(uint32_t stream, uint32_t position) const {
    return buckets_[bucket_number({stream, position}, counts_->buckets)];
  }

  Ring& ring_;
  Record<Counts> counts_;
  Pool<Stream, PagedArray> streams_;
  Pool<Episode> episodes_;
  SlotSet listed_;  // the first steps of the episodes that can be drawn

  // A hash table from (stream, position) to slot, chained through the rows, newest first. Only
  // stored steps are looked up, and all that precedes one in its chain is newer and so stored too.
  // Eviction therefore has nothing to remove. It grows as the ring fills.
  Array<Slot> buckets_;
};

}  // namespace relive
