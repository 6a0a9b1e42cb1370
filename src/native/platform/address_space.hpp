// Virtual memory: addresses are reserved first, and get memory or a file behind them later.
#pragma once

#include <cstddef>
#include <system_error>

namespace relive::platform {

inline constexpr size_t kPageMultiple = size_t{64} << 10;  // of every page size in use
inline constexpr size_t kHugePage = size_t{2} << 20;

// The addresses start on a huge page, if the system gives those, and can't be touched yet.
[[nodiscard]] std::error_code reserve_addresses(size_t bytes, std::byte*& start);
// Makes reserved addresses read as zeros.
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
