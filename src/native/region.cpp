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

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

[[noreturn]] void fail_system(int error, const char* action, size_t bytes) {
  throw std::system_error(
      error, std::generic_category(),
      "can't " + std::string(action) + " " + std::to_string(bytes) + " bytes for the buffer");
}

// Huge pages need an aligned start, so map more than is needed and trim both ends.
void* reserve_heap(size_t size) {
  void* mapped = mmap(nullptr, size + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return mapped;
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

Region::Region(size_t size, int file) : size_(round_up(std::max<size_t>(size, 1), kSmallStep)) {
  if (size > size_t{1} << 62) fail_system(ENOMEM, "reserve", size);
  void* mapped = file < 0 ? reserve_heap(size_)
                          : mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) fail_system(errno, "reserve", size);
  data_ = static_cast<std::byte*>(mapped);
  if (file >= 0) madvise(data_, size_, MADV_RANDOM);  // reading ahead would only crowd the cache
  if (file >= 0 && (file_ = fcntl(file, F_DUPFD_CLOEXEC, 0)) < 0) {
    const int error = errno;
    release();
    fail_system(error, "map", size);
  }
}

void Region::grow(size_t bytes) {
  if (bytes > size_) fail<std::out_of_range>("a region of ", size_, " bytes can't hold ", bytes);
  // Arrays that stay small must not cost a huge page each.
  const size_t step = bytes < kHugePage / 2 ? kSmallStep : kHugePage;
  const size_t target = std::min(size_, round_up(bytes, step));
  if (file_ >= 0) {
    if (int error = allocate_in_file(file_, backed_, target)) fail_system(error, "store", target);
  } else if (mprotect(data_ + backed_, target - backed_, PROT_READ | PROT_WRITE) != 0) {
    fail_system(errno, "allocate", target);
  }
  backed_ = target;
}

void Region::release() {
  if (data_) munmap(data_, size_);
  if (file_ >= 0) close(file_);
  data_ = nullptr;
  file_ = -1;
  size_ = backed_ = 0;
}

}  // namespace relive
