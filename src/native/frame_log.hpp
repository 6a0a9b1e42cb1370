// Large observations, a frame at a time. Rows refer to frames, and share those that are equal.
//
// Frames are appended to blocks. A block counts the references to it, and returns to the pool when
// the last is evicted.
#pragma once

#include "layout.hpp"
#include "pool.hpp"
#include "result_memory.hpp"

namespace relive {

class FrameLog {
 public:
  FrameLog(Allocator& allocate, const Layout& layout, size_t capacity);

  // Backs the memory for frames of so many bytes, after which `add` can't fail.
  void reserve(size_t bytes);

  // Stores the frames of the step `id`, those of `obs` and then as many of `next_obs`, and puts a
  // reference to each in `out`. `previous` is the `next_obs` of the stream's last step, or empty.
  // Returns whether `obs` equals it.
  bool add(Id id, std::span<const Piece> pieces, std::span<const Frame> previous, Frame* out);
  void release(std::span<const Frame> frames);
  // Counts the references again, from the stored rows.
  void repair(const Ring& ring, const Layout& layout);

  Piece read(Frame frame) const {
    return {data_.range((frame.block - size_t{1}) * block_bytes_ + frame.offset, frame.bytes),
            frame.bytes};
  }

  // The frames end to end, and how many bytes that is.
  std::pair<ResultMemory, size_t> copy_out(std::span<const Frame> frames) const;

  // The codec's dictionary. The first that is offered stays for good, and is returned.
  std::vector<std::byte> settle_dictionary(Piece offered);

  size_t nbytes() const;

 private:
  struct Block {
    uint64_t references;
    Id closed_at;  // when it became full
  };
  struct State {
    uint32_t open_block;  // it holds a reference to itself
    uint32_t used;        // bytes of that block
    uint64_t dictionary_bytes;
  };

  size_t blocks_for(size_t bytes) const { return bytes / (block_bytes_ - longest_frame_) + 1; }
  bool holds(Frame frame, Piece piece) const;
  bool may_share(Frame frame, Id id) const;
  const Frame* find_among(std::span<const Frame> frames, Piece piece, Id id) const;
  Frame append(Piece piece, Id id);
  void release_block(uint32_t block);

  const size_t longest_frame_, block_bytes_;
  const Id horizon_;
  const size_t most_blocks_;
  Record<State> state_;
  Pool<Block> blocks_;
  Array<std::byte> data_, dictionary_;
};

}  // namespace relive
