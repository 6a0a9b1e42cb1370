#include "store.hpp"

#include "gather.hpp"

namespace relive {
namespace {

Layout checked(Layout layout) {
  layout.check();
  return layout;
}

template <class T>
const T& entry_for(const std::vector<T>& values, size_t row) {
  return values[values.size() == 1 ? 0 : row];
}

}  // namespace

Store::Store(const std::map<std::string, int>& files, size_t capacity, Layout layout,
             const SamplerFactory& sampler, const Random::State& seed,
             const std::optional<RateLimit>& limit)
    : layout_(checked(std::move(layout))),
      allocate_(files),
      lock_(allocate_,
            [this] {
              forked_ = true;
              if (members_) members_->leave();
            }),
      counts_(allocate_, "counts"),
      saver_(allocate_, "saver"),
      turn_(allocate_, "turn"),
      ring_(allocate_, capacity, layout_.row_bytes),
      index_(allocate_, ring_),
      frames_(allocate_, layout_, capacity),
      sampler_(sampler(allocate_, ring_, index_)),
      prioritized_(dynamic_cast<PrioritySampler*>(sampler_.get())),
      draws_{Random(seed)} {
  if (limit) pace_.emplace(allocate_, *limit, ring_, counts_->sampled);
  if (allocate_.shared_file()) members_.emplace(allocate_), undo_.emplace(allocate_, ring_);
  for (size_t column = 0; column < layout_.columns.size(); ++column) {
    if (!layout_.channel_of(column)) inline_columns_.push_back(column);
  }
  for (const auto& [obs, next_obs, stack] : layout_.channels) {
    logged_.resize(logged_.size() + 2 * stack.frames);
    if (stack.outer > 1) separated_.resize(std::max(separated_.size(), 2 * stack.bytes()));
  }
  pieces_.resize(logged_.size());
}

Id Store::append(StreamTable& table, Steps& steps) {
  const auto covers_steps = [&](size_t entries) { return entries == 1 || entries == steps.count; };
  if (steps.columns.size() != layout_.columns.size() || !covers_steps(steps.streams.size()) ||
      !(steps.priorities.empty() || covers_steps(steps.priorities.size())) ||
      !(steps.entries.empty() || steps.entries.size() == steps.count)) {
    fail("the arrays of a write differ in length");
  }
  check_rewards(steps.columns[0], steps.count);
  if (!steps.priorities.empty()) require_priorities().check(steps.priorities, "priority");
  for (auto& entry : steps.entries) entry = require_priorities().entry_from_checkpoint(entry);
  if (pace_ && !steps.marks) pace_->admit_add();
  reserve(table, steps);

  // Nothing below can fail.
  const Id first = ring_.head();
  for (size_t row = 0; row < steps.count; ++row) {
    uint32_t& stream = table[static_cast<size_t>(entry_for(steps.streams, row))];
    if (!stream) stream = index_.open_stream(member());
    const auto newest = index_.newest_step(stream);
    const std::byte* previous = newest ? ring_.row(*newest) : nullptr;
    const bool frames_follow = log_frames(previous, steps, row);
    const auto marks = steps.marks ? std::to_integer<uint32_t>(steps.marks[row]) : 0;
    if (steps.marks) {
      marks& kFirst ? index_.end_episode(stream) : index_.resume_episode(stream);
    } else if (layout_.check_continuity && newest && !(ring_.header(*newest).flags & kLast) &&
               !(frames_follow && small_leaves_follow(previous, steps, row))) {
      index_.end_episode(stream);
      ++counts_->breaks;
    }
    if (ring_.size() == ring_.capacity()) evict_oldest();

    const Slot slot = ring_.slot(ring_.head());
    write_row(ring_.row_in(slot), steps, row);
    index_.link_head(stream, (marks & kLast) |
                                 (steps.terminated[row] != std::byte{0} ? kTerminated : 0u) |
                                 (steps.truncated[row] != std::byte{0} ? kTruncated : 0u));
    if (steps.entries.empty()) {
      sampler_->added(slot, steps.priorities.empty() ? nullptr : &entry_for(steps.priorities, row));
    } else {
      prioritized_->insert(slot, steps.entries[row]);
    }
    ring_.publish_head();
  }
  return first;
}

void Store::check_rewards(const std::byte* rewards, size_t count) const {
  const size_t width = layout_.reward_width();
  for (size_t entry = 0; entry < count * width; ++entry) {
    float reward;
    std::memcpy(&reward, rewards + entry * sizeof reward, sizeof reward);
    if (!std::isfinite(reward)) {
      fail<Refused>("reward: expected finite values, got ", reward, " in row ", entry / width);
    }
  }
}

// Checks the stream numbers, and backs all the memory that the steps can need.
void Store::reserve(StreamTable& table, const Steps& steps) {
  size_t new_streams = 0;
  size_t table_size = table.size();
  for (const int64_t stream : steps.streams) {
    const auto number = static_cast<size_t>(stream);
    // A checkpoint has the streams of all writers, which may be more than one writer may have.
    if (number >= (steps.marks ? ring_.capacity() : kMaxStreams)) {
      fail<Refused>("stream: expected a number from 0 to ", kMaxStreams - 1, ", got ", stream);
    }
    new_streams += number >= table.size() || !table[number];
    table_size = std::max(table_size, number + 1);
  }
  table.resize(table_size);
  if (!layout_.channels.empty()) frames_.reserve(most_frame_bytes(steps));
  index_.reserve(std::min(new_streams, table_size), steps.count);
  ring_.reserve(steps.count);
  sampler_->reserve(steps.count);
}

// What the steps would take if no frame were shared. It also checks frames that come ready made.
size_t Store::most_frame_bytes(const Steps& steps) const {
  size_t bytes = 0;
  for (const Channel& channel : layout_.channels) {
    for (const size_t column : {channel.obs, channel.next_obs}) {
      if (steps.columns[column]) {
        if (layout_.compressed) fail("this store takes compressed frames only");
        bytes += steps.count * channel.stack.bytes();
        continue;
      }
      const auto& pieces = steps.frames.at(column);
      if (pieces.size() != steps.count * channel.stack.frames) fail("a stack lacks frames");
      const size_t longest = layout_.longest_frame(channel);
      for (const Piece piece : pieces) {
        if (piece.size() > longest || piece.size() < (layout_.compressed ? 1 : longest)) {
          fail("a frame can't have ", piece.size(), " bytes");
        }
        bytes += piece.size();
      }
    }
  }
  return bytes;
}

bool Store::small_leaves_follow(const std::byte* previous, const Steps& steps, size_t row) const {
  for (const auto& [obs, next_obs] : layout_.small_leaves) {
    const auto [offset, bytes] = layout_.columns[next_obs];
    if (std::memcmp(previous + offset, steps.columns[obs] + row * bytes, bytes) != 0) return false;
  }
  return true;
}

// Puts a step's frames in the log, while the step before is sure to be there to share them.
// Returns whether they continue from that step.
bool Store::log_frames(const std::byte* previous, const Steps& steps, size_t row) {
  bool follow = true;
  Frame* out = logged_.data();
  for (const auto& [obs, next_obs, stack] : layout_.channels) {
    size_t half = 0;
    for (const size_t column : {obs, next_obs}) {
      Piece* pieces = &pieces_[half * stack.frames];
      if (const std::byte* values = steps.columns[column]) {
        std::byte* spare = stack.outer > 1 ? &separated_[half * stack.bytes()] : nullptr;
        split_frames(stack, values + row * stack.bytes(), spare, pieces);
      } else {
        std::copy_n(&steps.frames[column][row * stack.frames], stack.frames, pieces);
      }
      ++half;
    }
    const auto before = previous ? layout_.frames_in(previous, next_obs) : std::span<const Frame>();
    follow &= frames_.add(ring_.head(), {pieces_.data(), 2 * stack.frames}, before, out);
    out += 2 * stack.frames;
  }
  return follow;
}

void Store::write_row(std::byte* target, const Steps& steps, size_t row) const {
  for (const size_t column : inline_columns_) {
    const auto [offset, bytes] = layout_.columns[column];
    copy_field(target + offset, steps.columns[column] + row * bytes, bytes);
  }
  const Frame* frames = logged_.data();
  for (const auto& [obs, next_obs, stack] : layout_.channels) {
    for (const size_t column : {obs, next_obs}) {
      std::memcpy(target + layout_.columns[column].offset, frames, stack.frames * sizeof(Frame));
      frames += stack.frames;
    }
  }
}

void Store::evict_oldest() {
  const Slot slot = ring_.slot(ring_.tail());
  for (const Channel& channel : layout_.channels) {
    frames_.release(layout_.frames_in(ring_.row_in(slot), channel.obs));
    frames_.release(layout_.frames_in(ring_.row_in(slot), channel.next_obs));
  }
  index_.unlink_tail();
  ring_.evict_oldest();
  sampler_->evicted(slot);
}

void Store::end_episodes(const StreamTable& table, std::optional<size_t> stream) {
  if (stream) {
    if (*stream < table.size() && table[*stream]) index_.end_episode(table[*stream]);
    return;
  }
  for (const uint32_t record : table) {
    if (record) index_.end_episode(record);
  }
}

void Store::release_streams(StreamTable& table) {
  for (const uint32_t record : table) {
    if (record) index_.release_stream(record);
  }
  table.clear();
}

size_t Store::update(std::span<const Id> ids, std::span<const ColumnValues> values) {
  require_issued(ids);
  for (const auto [column, data] : values) {
    if (layout_.channel_of(column)) fail("frames can't be rewritten");
    if (column == 0) check_rewards(data, ids.size());
  }
  const std::vector<size_t> entries = entries_to_apply(ids);
  for (const size_t entry : entries) {
    if (undo_) undo_->begin(ids[entry]);
    for (const auto [column, data] : values) {
      const auto [offset, bytes] = layout_.columns.at(column);
      copy_field(ring_.row(ids[entry]) + offset, data + entry * bytes, bytes);
    }
    if (undo_) undo_->finish();
  }
  return entries.size();
}

size_t Store::update_priorities(std::span<const Id> ids, std::span<const double> errors) {
  if (ids.size() != errors.size()) fail("ids and errors differ in length");
  PrioritySampler& sampler = require_priorities();
  require_issued(ids);
  sampler.check(errors, "errors");
  const std::vector<size_t> entries = entries_to_apply(ids);
  std::vector<Slot> slots(entries.size());
  std::vector<PrioritySampler::Entry> updated(entries.size());
  for (size_t kept = 0; kept < entries.size(); ++kept) {
    slots[kept] = ring_.slot(ids[entries[kept]]);
    updated[kept] = sampler.entry_from_error(errors[entries[kept]]);
  }
  sampler.update(slots, updated);
  return entries.size();
}

std::vector<double> Store::priorities(std::span<const Id> ids) const {
  const PrioritySampler& sampler = require_priorities();
  require_stored(ids);
  std::vector<double> values;
  values.reserve(ids.size());
  for (const Id id : ids) values.push_back(sampler.priority_of(sampler.entry(ring_.slot(id))));
  return values;
}

size_t Store::drop_before(Id id) {
  if (id < 0 || id > ring_.head()) {
    fail("can't drop before id ", id, ": expected 0 to ", ring_.head(), ", the next id");
  }
  const size_t before = ring_.size();
  while (ring_.tail() < id) evict_oldest();
  return before - ring_.size();
}

size_t Store::clear() {
  index_.end_all_episodes();
  return drop_before(ring_.head());
}

void Store::require_stored(std::span<const Id> ids) const {
  for (const Id id : ids) {
    if (ring_.holds(id)) continue;
    if (ring_.size() == 0) fail<NotStored>("id ", id, " is not stored: the buffer is empty");
    fail<NotStored>("id ", id, " is not stored: the buffer holds ids ", ring_.tail(), " to ",
                    ring_.head() - 1);
  }
}

// The entries of an update whose steps are stored. It counts those that have been evicted.
std::vector<size_t> Store::entries_to_apply(std::span<const Id> ids) {
  std::vector<size_t> entries(ids.size());
  size_t kept = 0;
  int64_t stale = 0;
  for (size_t entry = 0; entry < ids.size(); ++entry) {
    entries[kept] = entry;
    kept += ids[entry] >= ring_.tail();
    stale += ids[entry] < ring_.tail() && ids[entry] != kPadding;
  }
  counts_->stale_updates += stale;
  entries.resize(kept);
  return entries;
}

void Store::require_issued(std::span<const Id> ids) const {
  for (const Id id : ids) {
    if (id < kPadding || id >= ring_.head()) {
      fail("id ", id, " was never issued: the next id is ", ring_.head());
    }
  }
}

PrioritySampler& Store::require_priorities() const {
  if (!prioritized_) {
    fail("this buffer's sampler has no priorities: pass sampler=relive.Prioritized()");
  }
  return *prioritized_;
}

}  // namespace relive
