#include "result_memory.hpp"

#include <atomic>
#include <bit>
#include <cstdlib>
#include <new>

#include "region.hpp"

namespace relive {
namespace {

constexpr size_t kSmallestKept = size_t{32} << 10;
constexpr size_t kMostKept = size_t{256} << 20;
constexpr size_t kKeptPerSize = 8;

// Lies just before the data.
struct Prefix {
  void* allocation;
  size_t bytes;
};

std::atomic<std::byte*> kept[64][kKeptPerSize];  // by the bit width of the size
std::atomic<size_t> kept_bytes;

Prefix& prefix_of(std::byte* data) { return reinterpret_cast<Prefix*>(data)[-1]; }
bool worth_keeping(size_t bytes) { return bytes >= kSmallestKept && bytes <= kMostKept / 2; }

}  // namespace

ResultMemory allocate_result(size_t bytes) {
  if (worth_keeping(bytes)) {
    bytes = std::bit_ceil(bytes);
    for (auto& place : kept[std::bit_width(bytes)]) {
      if (std::byte* data = place.exchange(nullptr)) {
        kept_bytes -= bytes;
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

void Recycle::operator()(std::byte* data) const noexcept {
  const auto [allocation, bytes] = prefix_of(data);
  if (worth_keeping(bytes)) {
    if ((kept_bytes += bytes) <= kMostKept) {
      for (auto& place : kept[std::bit_width(bytes)]) {
        std::byte* empty = nullptr;
        if (place.compare_exchange_strong(empty, data)) return;
      }
    }
    kept_bytes -= bytes;
  }
  std::free(allocation);
}

}  // namespace relive
