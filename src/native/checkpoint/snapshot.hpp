// A store's steps as they were at one moment, as the members of a checkpoint.
//
// It is read in pieces, oldest first, and each piece under the store's lock. In between the store
// goes on changing, as far as the save gate allows.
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

// The numbers that streams have in a file. One that has none gets the next when it first comes.
struct StreamNames {
  std::vector<uint32_t> of_stream;  // plus one, by the episode index's number
  uint32_t count = 0;
};

class Snapshot {
 public:
  using Member = std::pair<ResultMemory, size_t>;  // bytes, and how many
  using Members = std::vector<Member>;

  // It has a use only if the save gate begins under the same hold of the lock. `own` are the
  // streams that a load is to go on with. If the save `pauses`, nothing is journalled for it.
  Snapshot(Store& store, const StreamTable& own, StreamNames names, bool pauses);

  const ResumeState& resume_state() const { return state_; }
  std::vector<Id> open_steps() const;
  const StreamNames& names() const { return names_; }
  // Their `number_in_checkpoint` is -1 unless the stream has a name by now.
  std::vector<KeptStream> kept_streams() const;

  // As many of the steps as come to `max_bytes`, and at least one. The members are `stream`, the
  // five flags, these columns and, with an exporter, `references`, `ends` and `data` of each log.
  std::pair<size_t, Members> steps(IdRange range, size_t max_bytes, std::span<const size_t> columns,
                                   LogExporter* exporter);
  // Gives the exporter the steps, only to learn its totals.
  void measure(IdRange range, LogExporter& exporter);
  // The five flags and these columns, for any steps.
  Members rows(std::span<const Id> ids, std::span<const size_t> columns);
  // `priority` and `priority_is_explicit`.
  Members priorities(IdRange range);
  // It may list steps that were rewritten only after the snapshot's moment.
  std::vector<Id> rewritten(IdRange range, Rewrites::Epoch since);
  // Older steps won't be read again, and so may change and go.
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
  StreamNames names_;
  std::vector<KeptStream> own_;                      // by the episode index's numbers
  std::vector<std::pair<Id, uint32_t>> open_flags_;  // ascending
  std::map<Id, std::vector<std::byte>> old_rows_;
  std::map<Id, uint64_t> old_priorities_;
};

}  // namespace relive
