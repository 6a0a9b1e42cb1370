// Arrays whose limit is far above their usual size. They reserve address space only as they grow,
// since a cluster may limit that as it does memory.
//
// Each process maps its own segments. So it must call `commit` itself before it touches a block,
// even if another process has committed that block.
#pragma once

#include <vector>

#include "memory/array.hpp"

namespace relive {

// Equal blocks of bytes, which lie in segments of growing size.
class BlockArray {
 public:
  BlockArray(Allocator& allocator, const char* name, size_t block_bytes, size_t max_blocks,
             bool may_shrink = false);

  std::byte* operator[](size_t block) const {
    if (block >= committed_) fail<std::out_of_range>("block ", block, " is not committed");
    return starts_[block];
  }
  // Commits the first `blocks`, or throws.
  void commit(size_t blocks) {
    if (blocks > committed_) grow(std::min(blocks, max_blocks_));
  }
  // `Region::discard` and `Region::reclaim`, for one committed block.
  void discard(size_t block);
  void reclaim(size_t block);

 private:
  struct Segment {
    Region* region;
    size_t first_block;
  };

  // The region that holds a block, and the block's offset there.
  std::pair<Region*, size_t> locate(size_t block) const;
  size_t segment_blocks(size_t blocks_before) const;
  void grow(size_t blocks);

  Allocator& allocator_;
  const size_t block_bytes_, max_blocks_;
  Placement next_segment_;
  std::vector<Segment> segments_;
  std::vector<std::byte*> starts_;  // of each block of the segments so far
  size_t committed_ = 0;
};

// A `BlockArray` of elements, with the interface of `Array`.
template <class T>
class PagedArray {
 public:
  PagedArray(Allocator& allocator, const char* name, size_t count)
      : pages_(allocator, name, kPerPage * sizeof(T), pages_for(count)), count_(count) {}

  T& operator[](size_t index) const {
    return reinterpret_cast<T*>(pages_[index / kPerPage])[index % kPerPage];
  }
  size_t size() const { return count_; }
  void commit(size_t count) { pages_.commit(pages_for(count)); }

 private:
  static constexpr size_t kPerPage = 256;
  static size_t pages_for(size_t count) { return (count + kPerPage - 1) / kPerPage; }

  BlockArray pages_;
  size_t count_;
};

}  // namespace relive
