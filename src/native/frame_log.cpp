#include "frame_log.hpp"

#include <cstring>

namespace relive {
namespace {

// How far back a frame is looked for. It bounds the comparisons in a very deep stack.
constexpr size_t kMostCandidates = 16;

size_t longest_frame(const Layout& layout) {
  size_t longest = 1;
  for (const Channel& channel : layout.channels) {
    longest = std::max(longest, layout.longest_frame(channel));
  }
  return longest;
}

// A whole number of frames, so that frames of one size waste nothing.
size_t block_size(size_t frame) {
  const size_t frames = std::max<size_t>(16, (size_t{64} << 10) / frame);
  return frame * std::min(frames, 2 * kMaxRowBytes / frame);
}

size_t one_frame_of_each(const Layout& layout) {
  size_t bytes = 0;
  for (const Channel& channel : layout.channels) bytes += channel.stack.frame_bytes();
  return bytes;
}

size_t most_bytes_per_step(const Layout& layout) {
  size_t bytes = 0;
  for (const Channel& channel : layout.channels) {
    bytes += 2 * channel.stack.frames * layout.longest_frame(channel);
  }
  return bytes;
}

}  // namespace

// No step refers to a block that was full more than `horizon_` steps before it. So an idle stream
// or a constant frame can't pin a block for ever, and the live blocks are bounded.
FrameLog::FrameLog(Allocator& allocate, const Layout& layout, size_t capacity)
    : longest_frame_(longest_frame(layout)),
      block_bytes_(block_size(longest_frame_)),
      horizon_(static_cast<Id>(capacity / 2 + 1)),
      most_blocks_(blocks_for((capacity + capacity / 2 + 3) * most_bytes_per_step(layout)) + 2),
      state_(allocate, "frame log"),
      blocks_(allocate, "blocks", most_blocks_),
      data_(allocate, "frames", most_blocks_ * block_bytes_),
      dictionary_(allocate, "dictionary", one_frame_of_each(layout)) {}

void FrameLog::reserve(size_t bytes) {
  blocks_.reserve(blocks_for(bytes));
  data_.back(std::min(blocks_.live() + blocks_for(bytes), most_blocks_) * block_bytes_);
}

bool FrameLog::add(Id id, std::span<const Piece> pieces, std::span<const Frame> previous,
                   Frame* out) {
  const size_t depth = pieces.size() / 2;
  bool continues = !previous.empty();
  for (size_t index = 0; index < pieces.size(); ++index) {
    const Piece piece = pieces[index];
    // In a true stack, `obs` is the last `next_obs`, and `next_obs` is `obs` moved on by a frame.
    const Frame* likely = index < depth ? (previous.empty() ? nullptr : &previous[index])
                          : index + 1 < pieces.size() ? &out[index - depth + 1]
                                                      : nullptr;
    const bool as_expected = likely && holds(*likely, piece);
    if (index < depth) continues = continues && as_expected;

    const Frame* equal = as_expected && may_share(*likely, id) ? likely : nullptr;
    if (!equal) equal = find_among({out, index}, piece, id);
    if (!equal && !continues) equal = find_among(previous, piece, id);
    out[index] = equal ? *equal : append(piece, id);
    ++blocks_[out[index].block].references;
  }
  return continues;
}

void FrameLog::release(std::span<const Frame> frames) {
  for (const Frame frame : frames) release_block(frame.block);
}

void FrameLog::repair(const Ring& ring, const Layout& layout) {
  if (state_->open_block > blocks_.created()) state_->open_block = 0;
  for (uint32_t block = 1; block <= blocks_.created(); ++block) {
    blocks_[block].references = block == state_->open_block;
  }
  state_->used = 0;
  for (const Channel& channel : layout.channels) {
    for (Id id = ring.tail(); id < ring.head(); ++id) {
      for (const size_t column : {channel.obs, channel.next_obs}) {
        for (const Frame frame : layout.frames_in(ring.row(id), column)) {
          ++blocks_[frame.block].references;
          if (frame.block != state_->open_block) continue;
          state_->used = std::max(state_->used, frame.offset + frame.bytes);
        }
      }
    }
  }
  blocks_.rebuild([&](uint32_t block) { return blocks_[block].references > 0; });
}

bool FrameLog::holds(Frame frame, Piece piece) const {
  return frame.bytes == piece.size() &&
         std::memcmp(read(frame).data(), piece.data(), piece.size()) == 0;
}

bool FrameLog::may_share(Frame frame, Id id) const {
  return frame.block == state_->open_block || id - blocks_[frame.block].closed_at <= horizon_;
}

const Frame* FrameLog::find_among(std::span<const Frame> frames, Piece piece, Id id) const {
  frames = frames.last(std::min(frames.size(), kMostCandidates));
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const bool tried = std::find(frames.rbegin(), frame, *frame) != frame;
    if (!tried && may_share(*frame, id) && holds(*frame, piece)) return &*frame;
  }
  return nullptr;
}

Frame FrameLog::append(Piece piece, Id id) {
  State& state = *state_;
  if (!state.open_block || piece.size() > block_bytes_ - state.used) {
    const uint32_t full = state.open_block;
    if (full) blocks_[full].closed_at = id;
    state.open_block = blocks_.take();
    state.used = 0;
    blocks_[state.open_block].references = 1;
    if (full) release_block(full);
  }
  const Frame frame{state.open_block, state.used, static_cast<uint32_t>(piece.size())};
  std::memcpy(const_cast<std::byte*>(read(frame).data()), piece.data(), piece.size());
  state.used += frame.bytes;
  return frame;
}

void FrameLog::release_block(uint32_t block) {
  if (--blocks_[block].references == 0) blocks_.give_back(block);
}

std::pair<ResultMemory, size_t> FrameLog::copy_out(std::span<const Frame> frames) const {
  size_t bytes = 0;
  for (const Frame frame : frames) {
    prefetch(read(frame).data());
    bytes += frame.bytes;
  }
  ResultMemory data = allocate_result(bytes);
  std::byte* out = data.get();
  for (const Frame frame : frames) out = std::ranges::copy(read(frame), out).out;
  return {std::move(data), bytes};
}

std::vector<std::byte> FrameLog::settle_dictionary(Piece offered) {
  if (state_->dictionary_bytes == 0 && !offered.empty()) {
    if (offered.size() != dictionary_.size()) fail("the dictionary's size is off");
    dictionary_.back(offered.size());
    std::memcpy(dictionary_.range(0, offered.size()), offered.data(), offered.size());
    keep_order();
    state_->dictionary_bytes = offered.size();
  }
  const std::byte* first = dictionary_.range(0, state_->dictionary_bytes);
  return {first, first + state_->dictionary_bytes};
}

size_t FrameLog::nbytes() const {
  const bool open_is_newest = state_->open_block && state_->open_block == blocks_.created();
  const size_t untouched = open_is_newest ? block_bytes_ - state_->used : 0;
  return blocks_.nbytes() + blocks_.created() * block_bytes_ - untouched;
}

}  // namespace relive
