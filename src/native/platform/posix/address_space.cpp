#include "platform/address_space.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "platform/posix/error.hpp"

namespace relive::platform {

// Maps more than is needed and trims both ends, to get an aligned start.
std::error_code reserve_addresses(size_t bytes, std::byte*& start) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return error_code();
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return {};
}

std::error_code commit_memory(std::byte* start, size_t bytes) {
  return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0 ? std::error_code() : error_code();
}

void release_addresses(std::byte* start, size_t bytes) { munmap(start, bytes); }

void discard_memory(std::byte* start, size_t bytes) {
#ifdef __APPLE__
  constexpr int kDiscard = MADV_FREE;  // on macOS, MADV_DONTNEED keeps the contents
#else
  constexpr int kDiscard = MADV_DONTNEED;
#endif
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % page;
  if (bytes >= lead + page) madvise(start + lead, (bytes - lead) / page * page, kDiscard);
}

void avoid_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_NOHUGEPAGE
  madvise(start, bytes, MADV_NOHUGEPAGE);
#endif
}

void collapse_into_huge_page([[maybe_unused]] std::byte* start) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // Linux 6.1's MADV_COLLAPSE, which older headers lack
  madvise(start, kHugePage, kCollapse);
#endif
}

void disable_read_ahead(std::byte* start, size_t bytes) { madvise(start, bytes, MADV_RANDOM); }

}  // namespace relive::platform
