// N-step windows. Like every view, they read headers and rewards, and no more.
#pragma once

#include <span>
#include <vector>

#include "ring/episode_index.hpp"

namespace relive {

// One n-step window for each row of a batch.
struct Windows {
  std::vector<Id> last;
  std::vector<int64_t> steps;
  std::vector<double> returns;  // `reward_width` for each row
  std::vector<float> discounts;
  // Only if they overlap much: each of their steps once, and where each window starts among those.
  std::vector<Id> shared_steps;
  std::vector<int64_t> starts;
};

// Follows each episode from `first` for up to `n_step` steps. A padding id gives an empty window.
// `rows` are those of `first`.
void walk_windows(const Ring& ring, std::span<const Id> first,
                  std::span<const std::byte* const> rows, size_t n_step, double gamma,
                  size_t reward_width, Windows& windows);

// The ids of every step of every window, one window after another.
void list_window_steps(const Ring& ring, std::span<const Id> first, const Windows& windows,
                       std::vector<Id>& ids);

}  // namespace relive
