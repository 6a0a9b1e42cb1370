#include "ring/episode_index.hpp"

#include <utility>

namespace relive {

EpisodeIndex::EpisodeIndex(Allocator& allocator, Ring& ring)
    : ring_(ring),
      counts_(allocator, "episode counts"),
      streams_(allocator, "streams", ring.capacity() + 2 * kMaxStreams),
      episodes_(allocator, "episodes", ring.capacity()),
      listed_(allocator, "whole episodes", ring.capacity()),
      buckets_(allocator, "positions", ring.capacity()) {
  listed_.commit();
}

void EpisodeIndex::reserve(size_t streams, size_t steps) {
  if (streams > 0) {
    if (streams > streams_.room())
      fail<InvalidValue>("too many streams are open: close some writers");
    streams_.reserve(streams);
  }
  episodes_.reserve(steps);
  const size_t stored = std::min(ring_.size() + steps, ring_.capacity());
  if (stored > counts_->buckets) grow_buckets(stored);
}

// Grows the hash table, and chains all the stored rows again. It grows eightfold, so that all the
// growths together cost little more than one pass over the ring.
void EpisodeIndex::grow_buckets(size_t steps) {
  size_t count = size_t{1} << 17;
  while (count < steps) count *= 8;
  count = std::min(count, ring_.capacity());
  buckets_.commit(count);
  compiler_barrier();
  counts_->buckets = static_cast<uint32_t>(count);
  for (Id id = ring_.tail(); id < ring_.head(); ++id) {
    Header& step = ring_.header(id);
    step.next_in_bucket = std::exchange(bucket(step.stream, step.position), ring_.slot(id));
  }
}

uint32_t EpisodeIndex::open_stream(ProcessNumber owner) {
  const uint32_t stream = streams_.allocate();
  streams_[stream].owner = owner;
  return stream;
}

void EpisodeIndex::release_stream(uint32_t stream) {
  cut_episode(stream);
  streams_[stream].owner = 0;
  if (streams_[stream].stored.length() == 0) streams_.free(stream);
}

void EpisodeIndex::release_streams_of(std::span<const ProcessNumber> owners) {
  streams_.for_each([&](uint32_t stream) {
    if (std::ranges::binary_search(owners, streams_[stream].owner)) release_stream(stream);
  });
}

std::vector<Id> EpisodeIndex::open_steps() const {
  std::vector<Id> ids;
  streams_.for_each([&](uint32_t stream) {
    if (const auto id = open_step(stream)) ids.push_back(*id);
  });
  return ids;
}

void EpisodeIndex::end_episode(uint32_t stream) {
  Stream& record = streams_[stream];
  if (!record.mid_episode) return;
  if (record.cut_if_ended && record.episode) ring_.header(record.newest).flags |= kCut;
  mark_ended(record);
  ++counts_->ended;
  counts_->completed += !record.cut_if_ended;
}

void EpisodeIndex::cut_episode(uint32_t stream) {
  streams_[stream].cut_if_ended = true;
  end_episode(stream);
}

void EpisodeIndex::mark_ended(Stream& record) {
  if (record.episode) {
    Header& last = ring_.header(record.newest);
    last.flags |= kIsLast;
    Episode& episode = episodes_[record.episode];
    if (last.flags & kCut) episode.intact = false;
    episode.ended = true;
    count_whole(episode, true);
  }
  record.episode = 0;
  record.mid_episode = false;
}

void EpisodeIndex::cut_all_episodes() {
  streams_.for_each([this](uint32_t stream) { cut_episode(stream); });
}

void EpisodeIndex::count_whole(const Episode& episode, bool is_counted) {
  if (!episode.ended || !episode.intact) return;
  const uint32_t change = is_counted ? 1 : UINT32_MAX;
  counts_->whole += change;
  if (episode.spoiled) return;
  is_counted ? listed_.insert(episode.start) : listed_.erase(episode.start);
  if (episode.ends_absent && episode.stored.length() == 1) counts_->only_absent += change;
}

void EpisodeIndex::note_last_flags(Episode& episode, uint32_t flags, Header* before) {
  const bool absent = is_absent(flags);
  counts_->absent += uint32_t{absent} - episode.ends_absent;
  episode.lacks_final_obs = (flags & kNoNextObs) != 0;
  episode.ends_absent = absent;
  if (before) before->flags = (before->flags & ~kBeforeAbsent) | (absent ? kBeforeAbsent : 0u);
}

void EpisodeIndex::set_flags(Id id, uint32_t flags, bool sets) {
  Header& step = ring_.header(id);
  Episode& episode = episodes_[step.episode];
  if (!flags && step.flags & kIsLast && step.flags & kStops) flags = kTruncated;
  step.flags = (step.flags & ~kStops) | flags;
  if (step.to_next) return;
  if (!episode.ended) {
    if (!sets) return;
    streams_[step.stream].cut_if_ended = false;
    return end_episode(step.stream);
  }
  count_whole(episode, false);
  if (sets && step.flags & kCut) {
    step.flags &= ~kCut;
    episode.intact = episode.has_start;
    ++counts_->completed;
  }
  const bool has_before = episode.stored.length() > 1;
  note_last_flags(
      episode, step.flags,
      has_before ? &ring_.header_in(slot_at({step.stream, step.position - 1})) : nullptr);
  count_whole(episode, true);
}

void EpisodeIndex::set_spoiled(const Header& step, bool spoiled) {
  Episode& episode = episodes_[step.episode];
  count_whole(episode, false);
  episode.spoiled = spoiled;
  count_whole(episode, true);
}

int64_t EpisodeIndex::episodes_begun() const {
  int64_t count = counts_->ended;
  streams_.for_each([&](uint32_t stream) { count += streams_[stream].mid_episode; });
  return count;
}

void EpisodeIndex::link_head(uint32_t stream, uint32_t flags) {
  Stream& record = streams_[stream];
  link(ring_.head(), stream, record, flags);
  record.cut_if_ended = (flags & kCut) != 0;
  if (flags & kIsLast) end_episode(stream);
}

void EpisodeIndex::link(Id id, uint32_t stream, Stream& record, uint32_t flags) {
  const Slot slot = ring_.slot(id);
  const uint32_t position = record.stored.end++;
  const bool starts = !record.mid_episode;
  Header* const before = record.episode ? &ring_.header(record.newest) : nullptr;
  if (!before) {
    record.episode = episodes_.allocate();
    episodes_[record.episode] = {{position, position}, slot, 1, starts, starts, 0, 0, 0, 0};
  }
  Episode& episode = episodes_[record.episode];
  if (before) {
    before->to_next = static_cast<uint32_t>(id - record.newest);
    note_distance(episode, before->to_next);
  }
  if (flags & kNoNextObs) [[unlikely]]
    note_last_flags(episode, flags, before);
  ++episode.stored.end;
  record.newest = id;
  record.mid_episode = true;

  Slot& newest_in_bucket = bucket(stream, position);
  ring_.header_in(slot) = {.flags = (flags & ~kBeforeAbsent) | (starts ? kIsFirst : 0u),
                           .to_next = 0,
                           .stream = stream,
                           .episode = record.episode,
                           .position = position,
                           .next_in_bucket = newest_in_bucket};
  newest_in_bucket = slot;
}

void EpisodeIndex::note_distance(Episode& episode, uint32_t distance) {
  if (distance == episode.stride) return;
  constexpr uint32_t kMaxStride = (1u << kStrideBits) - 1;
  const bool is_first_link = episode.stored.length() == 1 && distance <= kMaxStride;
  episode.stride = (is_first_link ? distance : 0) & kMaxStride;
}

// This loop only reads, so its cache misses overlap. The writes that follow know their addresses at
// once, and so hold up no later read.
[[gnu::noinline]] void EpisodeIndex::find_links(std::span<const uint32_t> streams,
                                                std::span<Link> links) const {
  const Ring::RowLookup rows = ring_.row_lookup();
  const uint32_t buckets = counts_->buckets;
  const Id head = ring_.head();
  for (uint32_t index = 0; index < links.size(); ++index) {
    const uint32_t earlier = streams.size() == 1 ? index : 0;  // of the stream's coming steps
    const uint32_t stream = streams[index - earlier];
    Stream& record = streams_[stream];
    const bool is_open = stream && record.episode;
    const Id before = earlier ? head + earlier - 1 : is_open ? record.newest : kPadding;
    Slot& bucket = buckets_[bucket_number({stream, record.stored.end + earlier}, buckets)];
    prefetch(&bucket);
    links[index] = {before, rows[before == kPadding ? head : before], &record, &bucket, stream};
  }
}

// This is `unlink_tail` and `link` for the commonest step, without their other cases.
[[gnu::noinline]] size_t EpisodeIndex::lengthen_episodes(std::span<const Link> links) {
  const size_t room = ring_.capacity() - ring_.size(), row_bytes = ring_.row_bytes();
  if (room) links = links.first(std::min(links.size(), room));
  const Id first = ring_.head();
  Id id = first;
  Slot slot = ring_.slot(first);
  std::byte* row = ring_.row_in(slot);
  for (const auto& [before, row_before, record, bucket, stream] : links) {
    if (!stream || !record->episode || record->newest != before) break;
    auto& step = *reinterpret_cast<Header*>(row);
    if (!room) {
      Episode& evicted = episodes_[step.episode];
      if (evicted.has_start || evicted.stored.length() == 1) break;
      ++evicted.stored.first;
      ++streams_[step.stream].stored.first;
    }
    Episode& episode = episodes_[record->episode];
    const auto distance = static_cast<uint32_t>(id - before);
    reinterpret_cast<Header*>(row_before)->to_next = distance;
    note_distance(episode, distance);
    ++episode.stored.end;
    step = {.flags = 0,
            .to_next = 0,
            .stream = stream,
            .episode = record->episode,
            .position = record->stored.end++,
            .next_in_bucket = std::exchange(*bucket, slot++)};
    record->newest = id++;
    record->cut_if_ended = false;
    row += row_bytes;
  }
  ring_.advance(id - first);
  return static_cast<size_t>(id - first);
}

void EpisodeIndex::unlink_tail() {
  const Header& header = ring_.header(ring_.tail());
  Stream& stream = streams_[header.stream];
  Episode& episode = episodes_[header.episode];
  count_whole(episode, false);
  episode.has_start = episode.intact = false;
  if (++episode.stored.first == episode.stored.end) {
    if (!episode.ended) stream.episode = 0;
    counts_->absent -= episode.ends_absent;
    episodes_.free(header.episode);
  }
  if (++stream.stored.first == stream.stored.end && !stream.owner) {
    streams_.free(header.stream);
  }
}

// A repair changes nothing that it relies on, so it can be run again if its process is killed.
void EpisodeIndex::repair() {
  episodes_.clear();
  listed_.clear();
  counts_->whole = counts_->only_absent = counts_->absent = 0;
  for (uint32_t stream = 1; stream <= streams_.created(); ++stream) {
    streams_[stream].stored = {};
    streams_[stream].episode = 0;
  }
  for (Id id = ring_.tail(); id < ring_.head(); ++id) {
    const Header row = ring_.header(id);
    Stream& record = streams_[row.stream];
    record.mid_episode = !(row.flags & kIsFirst);
    link(id, row.stream, record, row.flags);
    if (row.flags & kIsLast) mark_ended(record);
  }
  streams_.rebuild([&](uint32_t stream) {
    if (!streams_[stream].owner) mark_ended(streams_[stream]);  // its flags were set before
    return streams_[stream].owner || streams_[stream].stored.length() > 0;
  });
}

// All searches follow their chains a link at a time, so that the cache misses overlap.
void EpisodeIndex::locate(std::span<const StreamPosition> positions, std::span<Id> ids) const {
  struct Search {
    uint32_t entry;
    Slot slot;
  };
  std::vector<Search> searches(positions.size());
  size_t count = 0;
  for (uint32_t entry = 0; entry < positions.size(); ++entry) {
    ids[entry] = kPadding;
    if (const auto [stream, position] = positions[entry]; stream) {
      searches[count++] = {entry, bucket(stream, position)};
    }
  }
  constexpr size_t kAhead = 32;
  for (size_t links = 0; count > 0; ++links) {
    if (links > ring_.size()) fail<std::out_of_range>("a position is not in the episode index");
    for (size_t index = 0; index < std::min(count, kAhead); ++index) {
      prefetch_header(ring_.row_in(searches[index].slot));
    }
    size_t kept = 0;
    for (size_t index = 0; index < count; ++index) {
      if (index + kAhead < count) prefetch_header(ring_.row_in(searches[index + kAhead].slot));
      const auto [entry, slot] = searches[index];
      const Header& step = ring_.header_in(slot);
      ids[entry] = ring_.id_in(slot);
      searches[kept] = {entry, step.next_in_bucket};
      kept += ((step.stream ^ positions[entry].stream) |
               (step.position ^ positions[entry].position)) != 0;
    }
    count = kept;
  }
}

Slot EpisodeIndex::slot_at(StreamPosition at) const {
  Slot slot = bucket(at.stream, at.position);
  for (size_t links = 0; links <= ring_.size(); ++links) {
    const Header& step = ring_.header_in(slot);
    if (step.stream == at.stream && step.position == at.position) return slot;
    slot = step.next_in_bucket;
  }
  fail<std::out_of_range>("a position is not in the episode index");
}

// A stream's steps take consecutive buckets, which suits the cache. Multiples of the golden ratio
// spread the streams' starting points evenly.
uint32_t EpisodeIndex::bucket_number(StreamPosition at, uint32_t buckets) {
  const uint32_t phase = (at.stream - 1) * 2654435769u;
  const auto start = static_cast<uint32_t>((uint64_t{phase} * buckets) >> 32);
  uint32_t number = start + at.position;
  number -= number >= buckets ? buckets : 0;  // this usually saves the division below
  return number < buckets ? number : number % buckets;
}

size_t EpisodeIndex::nbytes() const {
  return streams_.nbytes() + episodes_.nbytes() + listed_.nbytes() +
         counts_->buckets * sizeof(Slot);
}

}  // namespace relive
