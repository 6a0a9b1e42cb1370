#include "memory/result_memory.hpp"

#include <atomic>
#include <bit>
#include <cstdlib>
#include <new>

#include "platform/cpu.hpp"

namespace relive {
namespace {

constexpr size_t kMinCachedBytes = size_t{32} << 10;
constexpr size_t kMaxCachedBytes = size_t{256} << 20;
constexpr size_t kCachedPerSize = 8;

// What the deleter needs to know of a result. It lies just before the data.
struct Prefix {
  void* allocation;
  size_t bytes;
};

std::atomic<std::byte*> cache[64][kCachedPerSize];  // by the bit width of the size
std::atomic<size_t> cached_bytes;

Prefix& prefix_of(std::byte* data) { return reinterpret_cast<Prefix*>(data)[-1]; }
bool worth_caching(size_t bytes) {
  return bytes >= kMinCachedBytes && bytes <= kMaxCachedBytes / 2;
}

}  // namespace

ResultMemory allocate_result(size_t bytes) {
  if (worth_caching(bytes)) {
    bytes = std::bit_ceil(bytes);
    for (auto& entry : cache[std::bit_width(bytes)]) {
      if (std::byte* data = entry.exchange(nullptr)) {
        cached_bytes -= bytes;
        return ResultMemory(data);
      }
    }
  }
  void* allocation = std::malloc(bytes + sizeof(Prefix) + kCacheLine);
  if (!allocation) throw std::bad_alloc();
  std::byte* data = static_cast<std::byte*>(allocation) + sizeof(Prefix);
  data += -reinterpret_cast<uintptr_t>(data) % kCacheLine;
  prefix_of(data) = {allocation, bytes};
  return ResultMemory(data);
}

void ResultDeleter::operator()(std::byte* data) const noexcept {
  const auto [allocation, bytes] = prefix_of(data);
  if (worth_caching(bytes)) {
    if ((cached_bytes += bytes) <= kMaxCachedBytes) {
      for (auto& entry : cache[std::bit_width(bytes)]) {
        std::byte* empty = nullptr;
        if (entry.compare_exchange_strong(empty, data)) return;
      }
    }
    cached_bytes -= bytes;
  }
  std::free(allocation);
}

}  // namespace relive
