// Large observations, a frame at a time. Rows refer to frames, and share those that are equal.
//
// Frames are appended to blocks. A block counts the references to it, and returns to the pool when
// the last is evicted.
#pragma once

#include "memory/block_array.hpp"
#include "memory/pool.hpp"
#include "memory/result_memory.hpp"
#include "ring/row_format.hpp"

namespace relive {

class FrameLog {
 public:
  FrameLog(Allocator& allocator, const RowFormat& format, size_t capacity);

  // Commits the memory for frames of so many bytes, after which `add` can't fail.
  void reserve(size_t bytes);
  // Commits, in this process, the blocks that other processes have filled.
  void catch_up() { data_.commit(blocks_.created()); }

  // Stores one field's frames for the step `id`, and puts a reference to each frame in `out`.
  // `step_frames` has the frames of `obs`, and then those of `next_obs`. `previous` is the
  // `next_obs` of the stream's step before, or empty. Returns whether `obs` equals `previous`.
  bool add(Id id, std::span<const Bytes> step_frames, std::span<const LogRef> previous,
           LogRef* out);
  void release(std::span<const LogRef> frames);
  // Counts the references again, from the stored rows.
  void repair(const Ring& ring, const RowFormat& format);

  Bytes read(LogRef frame) const {
    if (size_t{frame.offset} + frame.bytes > block_bytes_) {
      fail<std::out_of_range>("a frame lies outside its block");
    }
    return {data_[frame.block - size_t{1}] + frame.offset, frame.bytes};
  }

  // Copies the frames end to end. Returns the copy and its size in bytes.
  std::pair<ResultMemory, size_t> copy_out(std::span<const LogRef> frames) const;

  size_t block_bytes() const { return block_bytes_; }
  // For how many steps after a block has filled up its frames may still be shared.
  size_t max_age() const { return static_cast<size_t>(max_age_); }
  size_t nbytes() const;

 private:
  struct Block {
    uint64_t references;
    Id filled_at;  // the step that found it full
  };
  struct State {
    uint32_t open_block;  // the block being filled, which holds a reference to itself
    uint32_t used;        // the bytes written to the open block
  };

  size_t blocks_for(size_t bytes) const { return bytes / (block_bytes_ - max_frame_bytes_) + 1; }
  // Whether the step `id` may still share this frame. See `max_age`.
  bool is_young(LogRef frame, Id id) const;
  const LogRef* find_among(std::span<const LogRef> frames, Bytes bytes, Id id) const;
  LogRef append(Bytes bytes, Id id);
  void release_block(uint32_t block);

  const size_t max_frame_bytes_, block_bytes_;
  const Id max_age_;
  const size_t max_blocks_;
  Record<State> state_;
  Pool<Block> blocks_;
  BlockArray data_;
};

}  // namespace relive
