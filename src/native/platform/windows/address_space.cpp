#include "platform/address_space.hpp"

#include "platform/windows/system.hpp"

namespace relive::platform {

// Huge pages need a privilege here, so the start needs no more than the system's own alignment.
std::error_code reserve_addresses(size_t bytes, std::byte*& start) {
  start = static_cast<std::byte*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS));
  return start ? std::error_code() : make_error_code(std::errc::not_enough_memory);
}

std::error_code commit_memory(std::byte* start, size_t bytes) {
  return VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) ? std::error_code() : last_error();
}

void release_addresses(std::byte* start, size_t) {
  MEMORY_BASIC_INFORMATION region;
  if (VirtualQuery(start, &region, sizeof region) && region.Type == MEM_MAPPED) {
    UnmapViewOfFile(start);
  } else {
    VirtualFree(start, 0, MEM_RELEASE);
  }
}

// The pages stay committed, since committing them again could fail. Unlocking pages that aren't
// locked takes them out of the working set.
void discard_memory(std::byte* start, size_t bytes) {
  constexpr size_t kPage = 4096;
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % kPage;
  if (bytes < lead + kPage) return;
  start += lead, bytes = (bytes - lead) / kPage * kPage;
  VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(start, bytes);
}

void collapse_into_huge_page(std::byte*) {}
void avoid_huge_pages(std::byte*, size_t) {}
void disable_read_ahead(std::byte*, size_t) {}

}  // namespace relive::platform
