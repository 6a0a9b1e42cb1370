#include "memory/block_array.hpp"

namespace relive {

BlockArray::BlockArray(Allocator& allocator, const char* name, size_t block_bytes,
                       size_t max_blocks, bool may_shrink)
    : allocator_(allocator),
      block_bytes_(block_bytes),
      max_blocks_(max_blocks),
      next_segment_(allocator.placement_for(name)) {
  next_segment_.may_shrink = may_shrink;
  // Claim the room of all the segments now: offsets in a file cost nothing until they are used, and
  // all processes must agree on them.
  size_t room = 0;
  for (size_t blocks = 0; blocks < max_blocks; blocks += segment_blocks(blocks)) {
    room += next_segment_.room_for(segment_blocks(blocks) * block_bytes);
  }
  allocator.claim(next_segment_, room);
}

// The size of the next segment. The array doubles while it is small, and later grows by a quarter.
size_t BlockArray::segment_blocks(size_t blocks_before) const {
  const size_t doubling = std::min(blocks_before, (size_t{32} << 20) / block_bytes_);
  return std::min(std::max({size_t{1}, doubling, blocks_before / 4}), max_blocks_ - blocks_before);
}

void BlockArray::grow(size_t blocks) {
  while (committed_ < blocks) {
    if (committed_ == starts_.size()) {
      const size_t count = segment_blocks(committed_);
      starts_.reserve(committed_ + count);
      segments_.push_back(
          {&allocator_.new_region(count * block_bytes_, next_segment_), committed_});
      next_segment_.offset += next_segment_.room_for(count * block_bytes_);
      for (size_t block = 0; block < count; ++block) {
        starts_.push_back(segments_.back().region->data() + block * block_bytes_);
      }
    }
    const size_t target = std::min(blocks, starts_.size());
    segments_.back().region->commit((target - segments_.back().first_block) * block_bytes_);
    committed_ = target;
  }
}

std::pair<Region*, size_t> BlockArray::locate(size_t block) const {
  const std::byte* start = (*this)[block];
  const auto next_segment = std::ranges::upper_bound(segments_, block, {}, &Segment::first_block);
  Region* region = std::prev(next_segment)->region;
  return {region, static_cast<size_t>(start - region->data())};
}

void BlockArray::discard(size_t block) {
  const auto [region, offset] = locate(block);
  region->discard(offset, block_bytes_);
}

void BlockArray::reclaim(size_t block) {
  const auto [region, offset] = locate(block);
  region->reclaim(offset, block_bytes_);
}

}  // namespace relive
