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
 public:
  EpisodeIndex(Allocator& allocator, Ring& ring);

  // Commits the memory for so many new streams and steps, after which opening and linking can't
  // fail.
  void reserve(size_t streams, size_t steps);

  // Commits here the streams that other processes have opened.
  void catch_up() { streams_.catch_up(); }

  uint32_t open_stream(ProcessNumber owner);
  // Ends the stream's episode. The record lives on until its last step is evicted.
  void release_stream(uint32_t stream);
  // `owners` is sorted.
  void release_streams_of(std::span<const ProcessNumber> owners);

  // The stream's newest step, if that is stored.
  std::optional<Id> newest_step(uint32_t stream) const {
    const Stream& record = streams_[stream];
    return record.stored.length() > 0 ? std::optional(record.newest) : std::nullopt;
  }
  // The same, unless its episode has ended. So it is the step that the next would continue.
  std::optional<Id> open_step(uint32_t stream) const {
    const Stream& record = streams_[stream];
    return record.episode ? std::optional(record.newest) : std::nullopt;
  }
  // Those of all streams. They are the only steps whose flags can change without an update
  // or `cut_short`.
  std::vector<Id> open_steps() const;
  bool is_mid_episode(uint32_t stream) const { return streams_[stream].mid_episode; }
  // Lets the stream's next step continue an episode whose earlier steps are gone.
  void resume_episode(uint32_t stream) { streams_[stream].mid_episode = true; }
  // Unless a step continues it, the open episode will count as cut short.
  void mark_resumed(uint32_t stream) { streams_[stream].resumed = true; }
  // Every way in which an episode ends comes here. Its last step then never gets a link.
  void end_episode(uint32_t stream);
  void end_all_episodes();
  // Whether a stored step has no successor, and so may be its episode's last.
  bool can_end_at(Id id) const { return !ring_.header(id).to_next; }
  // Makes such a step a termination. An episode that a load had cut short there is then complete.
  void terminate_at(Id id);
  // Makes the whole episode of a stored step count as cut short. Any other is left as it is.
  void cut_short(Id id);

  // Fills in the header of the step about to be published, and appends it to its stream.
  void link_head(uint32_t stream, uint32_t flags);
  // Forgets the step about to be evicted.
  void unlink_tail();
  // Builds everything again from the stored rows' streams and flags, and the streams' owners.
  void repair();

  // What is stored of a step's episode and stream.
  PositionRange episode_range(const Header& step) const { return episodes_[step.episode].stored; }
  PositionRange stream_range(const Header& step) const { return streams_[step.stream].stored; }
  // Whether the first step of this step's episode is stored.
  bool has_start(const Header& step) const { return episodes_[step.episode].has_start; }
  // The id at each position, all of which are stored or padding, in O(1) each.
  void locate(std::span<const StreamPosition> positions, std::span<Id> ids) const;
  // The same for one stored step.
  Slot slot_at(StreamPosition at) const;

  void prefetch_episode(const Header& step) const { prefetch(&episodes_[step.episode]); }
  void prefetch_bucket(StreamPosition at) const { prefetch(&bucket(at.stream, at.position)); }
  // What linking the stream's next step will touch.
  void prefetch_link(uint32_t stream) const {
    prefetch_bucket({stream, streams_[stream].stored.end});
    prefetch(&episodes_[streams_[stream].episode]);
  }
  // The row that `locate` will try first, which is usually the right one.
  const std::byte* likely_row(StreamPosition at) const {
    return ring_.row_in(bucket(at.stream, at.position));
  }

  // A whole episode has ended, and has lost no step to an eviction or a cut.
  bool is_whole(const Header& step) const {
    return episodes_[step.episode].ended && episodes_[step.episode].intact;
  }
  size_t whole_count() const { return whole_.size(); }
  Id whole_start(size_t rank) const { return ring_.id_in(whole_.select(rank)); }

  int64_t episodes_ended() const { return counts_->ended; }
  // A checkpoint keeps this count instead, since a load ends some episodes that were open.
  int64_t episodes_begun() const;
  void set_episodes_begun(int64_t count) { counts_->ended += count - episodes_begun(); }
  size_t nbytes() const;

 private:
  struct Stream {
    Id newest;
    PositionRange stored;
    uint32_t episode;  // the unfinished one, while any of it is stored
    bool mid_episode;
    bool resumed;         // from a checkpoint, with no step since
    ProcessNumber owner;  // nobody, once it is released
  };
  struct Episode {
    PositionRange stored;
    Slot start;      // of its first step
    bool has_start;  // that step is still stored
    bool intact;     // likewise, and the episode hasn't been cut short
    bool ended;
  };
  struct Counts {
    int64_t ended;
    uint32_t buckets;
  };

  void link(Id id, uint32_t stream, Stream& record, uint32_t flags);
  void grow_buckets(size_t steps);
  // `end_episode` without the count, as a repair needs it.
  void mark_ended(Stream& record);
  Slot& bucket(uint32_t stream, uint32_t position) const;

  Ring& ring_;
  Record<Counts> counts_;
  Pool<Stream, PagedArray> streams_;
  Pool<Episode> episodes_;
  SlotSet whole_;  // the first steps of whole episodes

  // A hash table from (stream, position) to slot, chained through the rows, newest first. Only
  // stored steps are looked up, and all that precedes one in its chain is newer and so stored too.
  // Eviction therefore has nothing to remove. It grows as the ring fills.
  Array<Slot> buckets_;
};

}  // namespace relive
