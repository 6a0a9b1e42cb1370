#include "platform/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "platform/posix/error.hpp"

namespace relive::platform {

std::error_code write_at(int descriptor, size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min(bytes.size(), size_t{1} << 30);  // macOS refuses 2 GiB
    const ssize_t written = pwrite(descriptor, bytes.data(), count, static_cast<off_t>(offset));
    if (written < 0 && errno != EINTR) return error_code();
    const size_t done = written < 0 ? 0 : static_cast<size_t>(written);
    bytes = bytes.subspan(done), offset += done;
  }
  return {};
}

File::File(int descriptor) : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  if (descriptor_ < 0) throw std::system_error(error_code(), "can't keep the buffer's file open");
}

File::~File() { close(descriptor_); }

std::error_code File::allocate(size_t from, size_t to) const {
#ifdef __APPLE__
  struct stat status;
  if (fstat(descriptor_, &status) != 0) return error_code();
  from = static_cast<size_t>(status.st_size);
  if (from >= to) return {};
  fstore_t request{F_ALLOCATEALL, F_PEOFPOSMODE, 0, static_cast<off_t>(to - from), 0};
  const bool done = (fcntl(descriptor_, F_PREALLOCATE, &request) == 0 || errno == ENOTSUP) &&
                    ftruncate(descriptor_, static_cast<off_t>(to)) == 0;
  return done ? std::error_code() : error_code();
#else
  int error;
  do {
    error = posix_fallocate(descriptor_, static_cast<off_t>(from), static_cast<off_t>(to - from));
  } while (error == EINTR);
  return error_code(error);
#endif
}

void File::deallocate([[maybe_unused]] size_t from, [[maybe_unused]] size_t to) const {
#ifdef __linux__
  // If it fails, the room merely stays taken.
  [[maybe_unused]] const int failed =
      fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(from),
                static_cast<off_t>(to - from));
#endif
}

std::error_code File::map(size_t offset, size_t bytes, std::byte*& start) const {
  void* mapped = mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (start ? MAP_FIXED : 0),
                      descriptor_, static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) return error_code();
  start = static_cast<std::byte*>(mapped);
  return {};
}

}  // namespace relive::platform
