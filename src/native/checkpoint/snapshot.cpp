#include "checkpoint/snapshot.hpp"

#include <numeric>

#include "memory/gather.hpp"

namespace relive {
namespace {

// How many journals' worth of old values the saver holds, before updates have to wait.
constexpr size_t kRowJournalsHeld = 3, kPriorityJournalsHeld = 8;

template <class T, class ValueAt>
Snapshot::Member member_of(size_t count, ValueAt value_at) {
  ResultMemory memory = allocate_result(count * sizeof(T));
  T* values = reinterpret_cast<T*>(memory.get());
  for (size_t index = 0; index < count; ++index) values[index] = value_at(index);
  return {std::move(memory), count * sizeof(T)};
}

Snapshot::Member member_of(const std::vector<int64_t>& values) {
  return member_of<int64_t>(values.size(), [&](size_t index) { return values[index]; });
}

}  // namespace

Snapshot::Snapshot(Store& store, const StreamTable& own, StreamNames names, bool pauses)
    : store_(store),
      pauses_(pauses),
      state_{.first_id = store.ring.tail(),
             .first_slot = store.ring.slot(store.ring.tail()),
             .steps = store.ring.size(),
             .sampled = store.counters->sampled,
             .breaks = store.counters->breaks,
             .episodes = store.index.episodes_begun(),
             .stale_updates = store.counters->stale_updates,
             .completed = store.index.episodes_completed(),
             .copies = store.processes.copies(),
             .given_before = store.prioritized ? std::optional(store.prioritized->given_before())
                                               : std::nullopt,
             .random = store.draws.position().random.state(),
             .sampler_state = store.sampler->state()},
      unread_{store.ring.tail(), store.ring.head()},
      has_marks_(store.drawable.is_active()),
      names_(std::move(names)) {
  if (has_marks_ && (store.drawable.max_uses() || !store.drawable.allows_all(false))) {
    usage_.reserve(store.ring.size());
    for (Id id = unread_.first; id < unread_.end; ++id) {
      usage_.push_back(store.drawable.usage(store.ring.slot(id)));
    }
  }
  for (size_t number = 0; number < own.size(); ++number) {
    if (const uint32_t stream = own[number]) {
      own_.push_back({number, stream, store.index.is_mid_episode(stream)});
    }
  }
  for (const Id id : store.index.open_steps()) {
    open_flags_.emplace_back(id, store.ring.header(id).flags);
  }
  std::ranges::sort(open_flags_);
}

std::vector<Id> Snapshot::open_steps() const {
  std::vector<Id> ids;
  for (const auto& [id, flags] : open_flags_) ids.push_back(id);
  return ids;
}

std::vector<KeptStream> Snapshot::kept_streams() const {
  std::vector<KeptStream> kept = own_;
  for (auto& [number, stream, mid_episode] : kept) {
    const size_t name_plus_one = stream < names_.of_stream.size() ? names_.of_stream[stream] : 0;
    stream = name_plus_one - 1;
  }
  return kept;
}

std::pair<size_t, Snapshot::Members> Snapshot::steps(IdRange range, size_t max_bytes,
                                                     std::span<const size_t> columns,
                                                     LogExporter* exporter) {
  check(range);
  take_journals();
  const RowFormat& format = store_.format;
  LogExporter::Runs logs(exporter ? LogExporter::log_count(format) : 0);
  RowPointers rows;
  for (size_t bytes = 0; range.first + std::ssize(rows) < range.end;) {
    rows.push_back(row(range.first + std::ssize(rows)));
    bytes += format.row_bytes + (logs.empty() ? 0 : exporter->add(format, rows.back(), &logs));
    if (bytes >= max_bytes) break;
  }
  std::vector<Id> ids(rows.size());
  std::iota(ids.begin(), ids.end(), range.first);

  Members members;
  members.push_back(member_of<uint32_t>(rows.size(), [&](size_t index) {
    const uint32_t stream = header_of(rows[index]).stream;
    if (stream >= names_.of_stream.size()) names_.of_stream.resize(stream + size_t{1});
    uint32_t& name_plus_one = names_.of_stream[stream];
    if (!name_plus_one) name_plus_one = ++names_.count;
    return name_plus_one - 1;
  }));
  add_flags_and_columns(ids, rows, columns, members);
  for (size_t log = 0; log < logs.size(); ++log) {
    const auto& [numbers, entries, ends] = logs[log];
    members.push_back(member_of(numbers));
    members.push_back(member_of(ends));
    members.push_back(log < format.frame_fields.size() ? store_.frames.copy_out(entries)
                                                       : store_.items->log.copy_out(entries));
  }
  return {rows.size(), std::move(members)};
}

// No update rewrites a reference to a frame or an item during a save, so this can ignore
// `old_rows_`.
void Snapshot::measure(IdRange range, LogExporter& exporter) {
  check(range);
  take_journals();
  for (Id id = range.first; id < range.end; ++id) {
    exporter.add(store_.format, store_.ring.row(id), nullptr);
  }
}

Snapshot::Members Snapshot::rows(std::span<const Id> ids, std::span<const size_t> columns) {
  take_journals();
  RowPointers rows;
  for (const Id id : ids) {
    check({id, std::min(id, kMaxId) + 1});
    rows.push_back(row(id));
  }
  Members members;
  add_flags_and_columns(ids, rows, columns, members);
  return members;
}

Snapshot::Members Snapshot::priorities(IdRange range) {
  check(range);
  take_journals();
  const PrioritySampler& sampler = store_.require_priorities();
  std::vector<uint64_t> packed(static_cast<size_t>(range.end - range.first));
  Id id = range.first;
  for (uint64_t& priority : packed) priority = sampler.packed(store_.ring.slot(id++));
  const auto end = old_priorities_.lower_bound(range.end);
  for (auto old = old_priorities_.lower_bound(range.first); old != end; ++old) {
    packed[static_cast<size_t>(old->first - range.first)] = old->second;
  }
  Members members;
  members.push_back(member_of<double>(
      packed.size(), [&](size_t index) { return PrioritySampler::unpack(packed[index]); }));
  members.push_back(member_of<bool>(
      packed.size(), [&](size_t index) { return PrioritySampler::is_explicit(packed[index]); }));
  return members;
}

Snapshot::Members Snapshot::marks(IdRange range) {
  check(range);
  const auto count = static_cast<size_t>(range.end - range.first);
  const auto usage_at = [&, first = static_cast<size_t>(range.first - state_.first_id)](size_t at) {
    return usage_.empty() ? 0 : usage_[first + at];
  };
  Members members;
  members.push_back(
      member_of<uint32_t>(count, [&](size_t at) { return usage_at(at) & ~Drawable::kRetiredBit; }));
  members.push_back(
      member_of<bool>(count, [&](size_t at) { return usage_at(at) & Drawable::kRetiredBit; }));
  members.push_back(member_of<bool>(count, [&](size_t at) {
    return store_.ring.header(range.first + static_cast<Id>(at)).flags & kNoNextObs;
  }));
  return members;
}

std::vector<Id> Snapshot::rewritten(IdRange range, Rewrites::Epoch since) {
  check(range);
  return store_.rewrites.since(since, range.first, range.end);
}

void Snapshot::release_before(Id id) {
  check({id, id});
  unread_.first = id;
  if (pauses_) return;
  store_.save_gate.release_before(id);
  old_rows_.erase(old_rows_.begin(), old_rows_.lower_bound(id));
  old_priorities_.erase(old_priorities_.begin(), old_priorities_.lower_bound(id));
  take_journals();
}

void Snapshot::check(IdRange range) const {
  if (range.first < unread_.first || range.first > range.end || range.end > unread_.end) {
    fail("the range is outside the steps that are left to read");
  }
  // In the child of a fork the gate no longer guards the steps, so they may have been evicted.
  if (range.first < std::min(range.end, store_.ring.tail())) {
    fail<std::runtime_error>("the save began before a fork");
  }
}

// Moves the journals' entries into this snapshot, which makes room for more updates. Only a step's
// first entry is kept, since it has the value from the snapshot's moment.
void Snapshot::take_journals() {
  if (pauses_) return;
  const auto take = [&](Journal& journal, auto& held, size_t journals, auto convert) {
    journal.for_each([&](Id id, Bytes value) {
      if (id >= unread_.first && !held.contains(id)) held.emplace(id, convert(value));
    });
    const size_t most = journals * journal.max_entries();
    journal.reset(most - std::min(most, held.size()));
  };
  take(store_.save_gate.old_rows, old_rows_, kRowJournalsHeld,
       [](Bytes value) { return std::vector(value.begin(), value.end()); });
  take(store_.save_gate.old_priorities, old_priorities_, kPriorityJournalsHeld, [](Bytes value) {
    uint64_t packed;
    std::memcpy(&packed, value.data(), sizeof packed);
    return packed;
  });
}

const std::byte* Snapshot::row(Id id) const {
  const auto old = old_rows_.find(id);
  return old == old_rows_.end() ? store_.ring.row(id) : old->second.data();
}

void Snapshot::add_flags_and_columns(std::span<const Id> ids, const RowPointers& rows,
                                     std::span<const size_t> columns, Members& members) const {
  if (!std::ranges::is_sorted(ids)) fail("the ids must ascend");
  std::vector<uint8_t> flags(rows.size());
  auto open = std::ranges::lower_bound(open_flags_, std::pair(ids.empty() ? 0 : ids[0], 0u));
  for (size_t index = 0; index < rows.size(); ++index) {
    while (open != open_flags_.end() && open->first < ids[index]) ++open;
    const bool was_open = open != open_flags_.end() && open->first == ids[index];
    flags[index] = static_cast<uint8_t>(was_open ? open->second : header_of(rows[index]).flags);
  }
  for (const Flag flag : {kTerminated, kTruncated, kIsFirst, kIsLast, kCut}) {
    members.push_back(member_of<bool>(
        rows.size(), [bits = flags.data(), flag](size_t index) { return bits[index] & flag; }));
  }
  for (const size_t number : columns) {
    const Column column = store_.format.column_at(number);
    const size_t bytes = rows.size() * column.bytes;
    gather(rows, column, members.emplace_back(allocate_result(bytes), bytes).first.get());
  }
}

}  // namespace relive
