// Virtual memory: addresses are reserved first, and get memory or a file behind them later.
#pragma once

#include <cstddef>
#include <system_error>

namespace relive::platform {

inline constexpr size_t kPageMultiple = size_t{64} << 10;  // of every page size in use
inline constexpr size_t kHugePage = size_t{2} << 20;

// Reserves addresses, which can't be touched yet. They start on a huge page, if the system has
// those.
[[nodiscard]] std::error_code reserve_addresses(size_t bytes, std::byte*& start);
// Puts private memory behind reserved addresses. It reads as zeros at first.
[[nodiscard]] std::error_code commit_memory(std::byte* start, size_t bytes);
// Ends a reservation or a mapping.
void release_addresses(std::byte* start, size_t bytes);

// Gives the system back the whole pages of private memory in a range. They stay safe to touch.
void discard_memory(std::byte* start, size_t bytes);

// Hints, which a system may ignore.
void collapse_into_huge_page(std::byte* start);
void avoid_huge_pages(std::byte* start, size_t bytes);
void disable_read_ahead(std::byte* start, size_t bytes);

}  // namespace relive::platform
