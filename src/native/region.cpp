#include "region.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace relive {
namespace {

constexpr size_t kSmallStep = size_t{64} << 10;  // a multiple of every page size in use
constexpr size_t kHugePage = size_t{2} << 20;
constexpr int kCollapse = 25;  // Linux 6.1's MADV_COLLAPSE, which older headers lack

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

[[noreturn]] void fail_system(int error, const char* action, size_t bytes) {
  throw std::system_error(
      error, std::generic_category(),
      "can't " + std::string(action) + " " + std::to_string(bytes) + " bytes for the buffer");
}

// Huge pages need an aligned start, so map more than is needed and trim both ends.
std::byte* reserve_addresses(size_t size) {
  void* mapped = mmap(nullptr, size + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) fail_system(errno, "reserve", size);
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = round_up(address, kHugePage) - address;
  std::byte* start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + size, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return start;
}

// Returns 0 or an errno. Leaves alone what the file already holds.
int allocate_in_file(int file, size_t from, size_t to) {
#ifdef __APPLE__
  struct stat status;
  if (fstat(file, &status) != 0) return errno;
  from = static_cast<size_t>(status.st_size);
  if (from >= to) return 0;
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, static_cast<off_t>(to - from), 0};
  const bool done =
      fcntl(file, F_PREALLOCATE, &request) == 0 && ftruncate(file, static_cast<off_t>(to)) == 0;
  return done ? 0 : errno;
#else
  int error;
  do {
    error = posix_fallocate(file, static_cast<off_t>(from), static_cast<off_t>(to - from));
  } while (error == EINTR);
  return error;
#endif
}

}  // namespace

File::File(int descriptor, bool in_memory)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), in_memory_(in_memory) {
  if (descriptor_ < 0) {
    throw std::system_error(errno, std::generic_category(), "can't keep the buffer's file open");
  }
}

File::~File() { close(descriptor_); }

size_t File::claim(size_t bytes) {
  const size_t offset = round_up(end_ + kSmallStep, in_memory_ ? kHugePage : kSmallStep);
  end_ = offset + bytes;
  return offset;
}

Region::Region(size_t size, std::shared_ptr<File> file)
    : size_(round_up(std::max<size_t>(size, 1), kSmallStep)), file_(std::move(file)) {
  if (size > size_t{1} << 62) fail_system(ENOMEM, "reserve", size);
  data_ = reserve_addresses(size_);
  try {
    if (file_) map_file();
  } catch (...) {
    release();
    throw;
  }
}

void Region::map_file() {
  offset_ = file_->claim(size_);
  const size_t spare_page = offset_ - kSmallStep;
  if (int error = allocate_in_file(file_->descriptor(), spare_page, spare_page + sizeof(size_t))) {
    fail_system(error, "store", kSmallStep);
  }
  const auto map = [&](void* address, size_t bytes, size_t offset) {
    void* mapped =
        mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (address ? MAP_FIXED : 0),
             file_->descriptor(), static_cast<off_t>(offset));
    if (mapped == MAP_FAILED) fail_system(errno, "map", bytes);
    return mapped;
  };
  map(data_, size_, offset_);
  backed_by_anyone_ = static_cast<size_t*>(map(nullptr, sizeof(size_t), spare_page));
  // Reading ahead would only crowd the cache.
  if (!file_->in_memory()) madvise(data_, size_, MADV_RANDOM);
}

void Region::grow(size_t bytes) {
  if (bytes > size_) fail<std::out_of_range>("a region of ", size_, " bytes can't hold ", bytes);
  // Arrays that stay small must not cost a huge page each.
  const size_t step = bytes < kHugePage / 2 ? kSmallStep : kHugePage;
  const size_t target = std::min(size_, round_up(bytes, step));
  if (file_) {
    grow_in_file(target);
  } else if (mprotect(data_ + backed_, target - backed_, PROT_READ | PROT_WRITE) != 0) {
    fail_system(errno, "allocate", target);
  }
  backed_ = target;
}

void Region::grow_in_file(size_t target) {
  const auto allocate = [&](size_t from, size_t to) {
    if (int error = allocate_in_file(file_->descriptor(), offset_ + from, offset_ + to)) {
      fail_system(error, "store", target);
    }
  };
  const size_t done = *backed_by_anyone_;
  if (done >= target) return;
  // Most systems give shared memory huge pages only on this request, which is cheapest while the
  // page is nearly empty. If it is refused, small pages serve.
  for (size_t end = round_up(done + 1, kHugePage); file_->in_memory() && end <= target;
       end += kHugePage) {
    allocate(end - 1, end);
    madvise(data_ + end - kHugePage, kHugePage, kCollapse);
  }
  allocate(done, target);
  *backed_by_anyone_ = target;
}

void Region::release() {
  if (data_) munmap(data_, size_);
  if (backed_by_anyone_) munmap(backed_by_anyone_, sizeof(size_t));
  data_ = nullptr;
  backed_by_anyone_ = nullptr;
  file_.reset();
  size_ = backed_ = 0;
}

Allocator::Allocator(const std::map<std::string, int>& descriptors) {
  for (const auto& [name, descriptor] : descriptors) {
    files_[name] = std::make_shared<File>(descriptor, name == "shared");
  }
}

Region& Allocator::operator()(const char* name, size_t bytes) {
  const auto own_file = file_named(name);
  return regions_.emplace_back(bytes, own_file ? own_file : shared_file());
}

std::map<std::string, int> Allocator::descriptors() const {
  std::map<std::string, int> listed;
  for (const auto& [name, file] : files_) listed[name] = file->descriptor();
  return listed;
}

void Allocator::release() {
  for (Region& region : regions_) region.release();
  files_.clear();
}

std::shared_ptr<File> Allocator::file_named(const char* name) const {
  const auto found = files_.find(name);
  return found == files_.end() ? nullptr : found->second;
}

}  // namespace relive
