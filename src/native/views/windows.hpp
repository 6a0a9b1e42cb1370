// N-step windows. They are found from headers and rewards alone.
#pragma once

#include <span>
#include <vector>

#include "ring/episode_index.hpp"
#include "views/row_copier.hpp"

namespace relive {

// One n-step window for each row of a batch.
struct Windows {
  std::vector<Id> last;
  std::vector<int64_t> steps;
  std::vector<double> returns;  // `reward_width` for each row
  std::vector<float> discounts;
  // Only for long windows that overlap much: each of their steps once, and where each window starts
  // in that list. Otherwise `shared_steps` is empty.
  std::vector<Id> shared_steps;
  std::vector<int64_t> starts;
};

struct WindowRule {
  size_t n_step;
  double gamma;
  size_t reward_width;
  uint32_t stops;  // the flags of a step at which a window ends
};

// The copiers for a window's first and last step, which run while the walk has the row at hand.
struct WindowCopiers {
  const RowCopier &first, &last;
  const RowCopier& both;  // does the work of both, for one-step windows
};

// Follows each episode from `first` for up to `n_step` steps. A padding id gives an empty window.
void walk_windows(const Ring& ring, std::span<const Id> first, const WindowRule& rule,
                  const WindowCopiers& copiers, Windows& windows);

// The ids of every step of every window, one window after another.
void list_window_steps(const Ring& ring, std::span<const Id> first, const Windows& windows,
                       std::vector<Id>& ids);

}  // namespace relive
