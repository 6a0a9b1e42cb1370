#include "ring/frame_log.hpp"

#include <cstring>

namespace relive {
namespace {

size_t max_frame_bytes(const RowFormat& format) {
  size_t longest = 1;
  for (const FrameField& field : format.frame_fields) {
    longest = std::max(longest, format.max_frame_bytes(field));
  }
  return longest;
}

// A block holds a whole number of the largest frames, so that frames of one size waste nothing.
size_t block_size(size_t frame) {
  const size_t frames = std::max<size_t>(16, (size_t{64} << 10) / frame);
  return frame * std::min(frames, 2 * kMaxRowBytes / frame);
}

size_t max_bytes_per_step(const RowFormat& format) {
  size_t bytes = 0;
  for (const FrameField& field : format.frame_fields) {
    bytes += 2 * field.stack.frames * format.max_frame_bytes(field);
  }
  return bytes;
}

}  // namespace

// No step refers to a block that was full more than `max_age_` steps before it. So an idle stream
// or a constant frame can't pin a block for ever, and the live blocks are bounded.
FrameLog::FrameLog(Allocator& allocator, const RowFormat& format, size_t capacity)
    : max_frame_bytes_(max_frame_bytes(format)),
      block_bytes_(block_size(max_frame_bytes_)),
      max_age_(static_cast<Id>(capacity / 2 + 1)),
      max_blocks_(blocks_for((capacity + capacity / 2 + 3) * max_bytes_per_step(format)) + 2),
      state_(allocator, "frame log"),
      blocks_(allocator, "blocks", max_blocks_),
      data_(allocator, "frames", block_bytes_, max_blocks_) {}

void FrameLog::reserve(size_t bytes) {
  blocks_.reserve(blocks_for(bytes));
  data_.commit(blocks_.live() + blocks_for(bytes));
}

bool FrameLog::add(Id id, std::span<const Bytes> step_frames, std::span<const LogRef> previous,
                   LogRef* out) {
  const size_t depth = step_frames.size() / 2;
  bool continues = !previous.empty();
  for (size_t index = 0; index < step_frames.size(); ++index) {
    const Bytes bytes = step_frames[index];
    // In a true stack, `obs` is the last `next_obs`, and `next_obs` is `obs` moved on by a frame.
    const LogRef* likely = nullptr;
    if (index < depth) {
      if (!previous.empty()) likely = &previous[index];
    } else if (index + 1 < step_frames.size()) {
      likely = &out[index - depth + 1];
    }
    const bool as_expected = likely && same_bytes(read(*likely), bytes);
    if (index < depth) continues = continues && as_expected;

    const LogRef* equal = as_expected && is_young(*likely, id) ? likely : nullptr;
    if (!equal) equal = find_among({out, index}, bytes, id);
    if (!equal && !continues) equal = find_among(previous, bytes, id);
    out[index] = equal ? *equal : append(bytes, id);
    ++blocks_[out[index].block].references;
  }
  return continues;
}

void FrameLog::release(std::span<const LogRef> frames) {
  for (const LogRef frame : frames) release_block(frame.block);
}

void FrameLog::repair(const Ring& ring, const RowFormat& format) {
  if (state_->open_block > blocks_.created()) state_->open_block = 0;
  for (uint32_t block = 1; block <= blocks_.created(); ++block) {
    blocks_[block].references = block == state_->open_block;
  }
  state_->used = 0;
  for (const FrameField& field : format.frame_fields) {
    for (Id id = ring.tail(); id < ring.head(); ++id) {
      for (const size_t column : {field.obs, field.next_obs}) {
        for (const LogRef frame : format.refs_in(ring.row(id), column)) {
          ++blocks_[frame.block].references;
          if (frame.block != state_->open_block) continue;
          state_->used = std::max(state_->used, frame.offset + frame.bytes);
        }
      }
    }
  }
  blocks_.rebuild([&](uint32_t block) { return blocks_[block].references > 0; });
}

bool FrameLog::is_young(LogRef frame, Id id) const {
  return frame.block == state_->open_block || id - blocks_[frame.block].filled_at <= max_age_;
}

const LogRef* FrameLog::find_among(std::span<const LogRef> frames, Bytes bytes, Id id) const {
  frames = frames.last(std::min(frames.size(), kMaxCandidates));
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const bool tried = std::find(frames.rbegin(), frame, *frame) != frame;
    if (!tried && is_young(*frame, id) && same_bytes(read(*frame), bytes)) return &*frame;
  }
  return nullptr;
}

LogRef FrameLog::append(Bytes bytes, Id id) {
  State& state = *state_;
  if (!state.open_block || bytes.size() > block_bytes_ - state.used) {
    const uint32_t full = state.open_block;
    if (full) blocks_[full].filled_at = id;
    state.open_block = blocks_.allocate();
    state.used = 0;
    blocks_[state.open_block].references = 1;
    if (full) release_block(full);
  }
  const LogRef frame{state.open_block, state.used, static_cast<uint32_t>(bytes.size())};
  std::memcpy(const_cast<std::byte*>(read(frame).data()), bytes.data(), bytes.size());
  state.used += frame.bytes;
  return frame;
}

void FrameLog::release_block(uint32_t block) {
  if (--blocks_[block].references == 0) blocks_.free(block);
}

std::pair<ResultMemory, size_t> FrameLog::copy_out(std::span<const LogRef> frames) const {
  size_t bytes = 0;
  for (const LogRef frame : frames) {
    prefetch(read(frame).data());
    bytes += frame.bytes;
  }
  ResultMemory data = allocate_result(bytes);
  std::byte* out = data.get();
  for (const LogRef frame : frames) out = std::ranges::copy(read(frame), out).out;
  return {std::move(data), bytes};
}

size_t FrameLog::nbytes() const {
  const bool open_is_newest = state_->open_block && state_->open_block == blocks_.created();
  const size_t untouched = open_is_newest ? block_bytes_ - state_->used : 0;
  return blocks_.nbytes() + blocks_.created() * block_bytes_ - untouched;
}

}  // namespace relive
