// Long windows that overlap, as in returns-to-go. Walking each would take quadratic time.
#pragma once

#include "views/windows.hpp"

namespace relive {

// Windows of up to this many steps are always walked.
inline constexpr size_t kLongWindow = 32;

// Fills `windows` as `walk_windows` does, in time that is linear in the distinct steps, but copies
// no columns. Returns false, having done nothing, if the windows overlap too little to gain by it.
bool sum_overlapping_windows(const Ring& ring, const EpisodeIndex& index, std::span<const Id> first,
                             const WindowRule& rule, Windows& windows);

// For each window, the sum of gamma^i rewards[start + i] for i < steps. Each step has `width`
// rewards. It takes linear time if no window lies strictly inside another.
std::vector<double> discounted_sums(std::span<const double> rewards, size_t width,
                                    std::span<const int64_t> starts, std::span<const int64_t> steps,
                                    double gamma);

}  // namespace relive
