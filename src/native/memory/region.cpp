#include "memory/region.hpp"

#include <algorithm>
#include <new>

#include "base/errors.hpp"
#include "platform/address_space.hpp"
#include "platform/cpu.hpp"

namespace relive {
namespace {

using platform::kHugePage;
using platform::kPageMultiple;

constexpr size_t kMaxOnHeap = size_t{16} << 10;
// The size from which an array gets huge pages. Smaller arrays must not cost a huge page each. But
// without huge pages, a tree's upper levels and its last leaves slow a prioritized draw by a tenth.
constexpr size_t kMinForHugePages = kHugePage * 3 / 8;
constexpr std::align_val_t kHeapAlignment{kCacheLine};

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

size_t alignment_in(const BackingFile* file) {
  return file && file->in_memory() ? kHugePage : kPageMultiple;
}

void check(std::error_code error, const char* action, size_t bytes) {
  if (!error) return;
  throw std::system_error(error, "can't " + std::string(action) + " " + std::to_string(bytes) +
                                     " bytes for the buffer");
}

}  // namespace

size_t Placement::room_for(size_t bytes) const {
  return alignment_in(file) + round_up(std::max<size_t>(bytes, 1), alignment_in(file));
}

size_t Placement::padded(size_t bytes) const {
  return file || bytes < kMinForHugePages ? bytes : std::max(bytes, round_up(bytes, kHugePage));
}

Region::Region(size_t size, Placement placement)
    : size_(round_up(std::max<size_t>(size, 1), kPageMultiple)),
      file_(placement.file),
      may_shrink_(placement.may_shrink) {
  // A small private region goes on the heap: a mapping costs system calls, and a process may have
  // only so many mappings.
  if (!file_ && size <= kMaxOnHeap) {
    data_ = static_cast<std::byte*>(operator new[](size, kHeapAlignment));
    std::fill_n(data_, size, std::byte{0});
    size_ = committed_ = size;
    on_heap_ = true;
    return;
  }
  offset_ = placement.offset + alignment_in(file_);
  if (size > size_t{1} << 62) check(make_error_code(std::errc::not_enough_memory), "reserve", size);
  check(platform::reserve_addresses(size_, data_), "reserve", size_);
  try {
    if (file_) map_file();
    if (may_shrink_) platform::avoid_huge_pages(data_, size_);
  } catch (...) {
    release();
    throw;
  }
}

void Region::map_file() {
  const size_t header = offset_ - kPageMultiple;
  check(file_->allocate(header, header + sizeof(size_t)), "store", kPageMultiple);
  check(file_->map(offset_, size_, data_), "map", size_);
  check(file_->map(header, sizeof(size_t), header_), "map", sizeof(size_t));
  // Draws are random, so reading ahead would only crowd the cache.
  if (!file_->in_memory()) platform::disable_read_ahead(data_, size_);
}

void Region::grow(size_t bytes) {
  if (bytes > size_) fail<std::out_of_range>("a region of ", size_, " bytes can't hold ", bytes);
  const size_t step = may_shrink_ || bytes < kMinForHugePages ? kPageMultiple : kHugePage;
  const size_t target = std::min(size_, round_up(bytes, step));
  if (file_) {
    grow_in_file(target);
  } else {
    check(platform::commit_memory(data_ + committed_, target - committed_), "allocate", target);
  }
  committed_ = target;
}

void Region::grow_in_file(size_t target) {
  const auto allocate = [&](size_t from, size_t to) {
    check(file_->allocate(offset_ + from, offset_ + to), "store", target);
  };
  size_t& allocated = *reinterpret_cast<size_t*>(header_);
  if (allocated >= target) return;
  // Most systems give shared memory huge pages only on request. The request is cheapest while the
  // page is nearly empty, so only the page's last byte is allocated before it.
  if (file_->in_memory() && !may_shrink_) {
    for (size_t end = round_up(allocated + 1, kHugePage); end <= target; end += kHugePage) {
      allocate(end - 1, end);
      platform::collapse_into_huge_page(data_ + end - kHugePage);
    }
  }
  allocate(allocated, target);
  allocated = target;
}

void Region::discard(size_t offset, size_t bytes) {
  if (file_) return file_->deallocate(offset_ + offset, offset_ + offset + bytes);
  if (!on_heap_) platform::discard_memory(data_ + offset, bytes);
}

void Region::reclaim(size_t offset, size_t bytes) {
  if (file_) check(file_->allocate(offset_ + offset, offset_ + offset + bytes), "store", bytes);
}

void Region::release() {
  if (on_heap_) operator delete[](data_, kHeapAlignment);
  if (data_ && !on_heap_) platform::release_addresses(data_, size_);
  if (header_) platform::release_addresses(header_, sizeof(size_t));
  data_ = header_ = nullptr;
  file_ = nullptr;
  size_ = committed_ = 0;
}

}  // namespace relive
