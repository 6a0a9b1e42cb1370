// Reads a store's steps as they were at one moment, into the arrays ("members") of a checkpoint.
//
// The steps are read in runs, oldest first, and each run under the store's lock. Between runs the
// store goes on changing, as far as the save gate allows.
#pragma once

#include <map>

#include "checkpoint/log_exporter.hpp"
#include "checkpoint/resume_state.hpp"
#include "memory/result_memory.hpp"
#include "store/streams.hpp"

namespace relive {

struct IdRange {
  Id first, end;
};

// The numbers ("names") that streams have in a checkpoint. A stream gets the next unused name when
// its first step is read.
struct StreamNames {
  std::vector<uint32_t> of_stream;  // by the episode index's number: the name plus one, or 0
  uint32_t count = 0;
};

class Snapshot {
 public:
  using Member = std::pair<ResultMemory, size_t>;  // bytes, and how many
  using Members = std::vector<Member>;

  // The caller must begin the save gate under the same hold of the lock, or the steps may change
  // before they are read. `own` are the streams that a load is to go on with. A save that `pauses`
  // holds back all changes, and so uses no journals.
  Snapshot(Store& store, const StreamTable& own, StreamNames names, bool pauses);

  const ResumeState& resume_state() const { return state_; }
  std::vector<Id> open_steps() const;
  const StreamNames& names() const { return names_; }
  // The `own` streams. `number_in_checkpoint` is -1 for a stream that has no name yet.
  std::vector<KeptStream> kept_streams() const;

  // Reads steps from the start of `range` until they reach `max_bytes`, and so at least one.
  // Returns their count, and these members: `stream`, the five flags, `columns` and, with an
  // exporter, `references`, `ends` and `data` of each log.
  std::pair<size_t, Members> steps(IdRange range, size_t max_bytes, std::span<const size_t> columns,
                                   LogExporter* exporter);
  // Passes the steps to the exporter without copying them, so that it learns its totals.
  void measure(IdRange range, LogExporter& exporter);
  // Reads the five flags and `columns` of the steps `ids`, which must ascend.
  Members rows(std::span<const Id> ids, std::span<const size_t> columns);
  // Reads the members `priority` and `priority_is_explicit`.
  Members priorities(IdRange range);
  // Whether any step may be retired, counted or without `next_obs`, and so needs `marks`.
  bool has_marks() const { return has_marks_; }
  // Reads the members `uses`, `is_retired` and `lacks_next_obs`.
  Members marks(IdRange range);
  // The steps that were rewritten in the epoch `since` or later. It may also list steps that were
  // rewritten only after the snapshot's moment.
  std::vector<Id> rewritten(IdRange range, Rewrites::Epoch since);
  // Declares that the steps before `id` won't be read again, so that they may be changed or
  // evicted.
  void release_before(Id id);

 private:
  using RowPointers = std::vector<const std::byte*>;

  void check(IdRange range) const;
  void take_journals();
  const std::byte* row(Id id) const;
  void add_flags_and_columns(std::span<const Id> ids, const RowPointers& rows,
                             std::span<const size_t> columns, Members& members) const;

  Store& store_;
  const bool pauses_;
  ResumeState state_;
  IdRange unread_;
  const bool has_marks_;
  // Draws change these, and must not wait for a save, so all are copied at once. By id.
  std::vector<Drawable::Usage> usage_;
  StreamNames names_;
  std::vector<KeptStream> own_;  // by the episode index's numbers
  // Each open step and its flags at the snapshot's moment, in the order of their ids.
  std::vector<std::pair<Id, uint32_t>> open_flags_;
  // The values at the snapshot's moment of unread steps that have been updated since.
  std::map<Id, std::vector<std::byte>> old_rows_;
  std::map<Id, uint64_t> old_priorities_;
};

}  // namespace relive
