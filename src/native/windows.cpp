#include "windows.hpp"

namespace relive {
namespace {

constexpr size_t kRowsAhead = 16;
// The gather will want the rest of the row next. Past this, the hardware prefetches by itself.
constexpr size_t kMostPrefetched = 10 * kCacheLine;

void prefetch_row(const Ring& ring, Id id) {
  if (id == kPadding) return;
  const std::byte* row = ring.row(id);
  const std::byte* end = row + std::min(ring.row_bytes(), kMostPrefetched);
  for (row -= reinterpret_cast<uintptr_t>(row) % kCacheLine; row < end; row += kCacheLine) {
    prefetch(row);
  }
}

}  // namespace

void walk_windows(const Ring& ring, std::span<const Id> first, size_t n_step, double gamma,
                  size_t reward_width, Windows& windows) {
  const size_t count = first.size();
  for (size_t row = 0; row < std::min(count, kRowsAhead); ++row) prefetch_row(ring, first[row]);
  windows.last.assign(first.begin(), first.end());
  windows.steps.assign(count, 0);
  windows.returns.assign(count * reward_width, 0);
  windows.discounts.assign(count, 0);

  std::vector<uint32_t> open(count);
  size_t open_count = 0;
  for (uint32_t row = 0; row < count; ++row) {
    if (first[row] != kPadding) open[open_count++] = row;
  }
  // All windows take a step at a time, so that their cache misses overlap.
  double scale = 1;
  for (size_t step = 0; open_count > 0; ++step, scale *= gamma) {
    size_t still_open = 0;
    for (size_t index = 0; index < open_count; ++index) {
      if (step == 0 && index + kRowsAhead < open_count) {
        prefetch_row(ring, first[open[index + kRowsAhead]]);
      }
      const uint32_t row = open[index];
      const Header& header = ring.header(windows.last[row]);
      const float* reward = header.reward();
      double* sum = &windows.returns[row * reward_width];
      for (size_t part = 0; part < reward_width; ++part) {
        sum[part] = step == 0 ? reward[part] : sum[part] + scale * reward[part];
      }
      if (step + 1 < n_step && header.next) {
        windows.last[row] += header.next;
        if (step + 2 < n_step) {
          prefetch(ring.row(windows.last[row]));  // mid-window, the header and reward will do
        } else {
          prefetch_row(ring, windows.last[row]);
        }
        open[still_open++] = row;
      } else {
        windows.steps[row] = static_cast<int64_t>(step + 1);
        windows.discounts[row] = header.flags & kTerminated ? 0 : static_cast<float>(scale * gamma);
      }
    }
    open_count = still_open;
  }
}

void list_window_steps(const Ring& ring, std::span<const Id> first, const Windows& windows,
                       std::vector<Id>& ids) {
  ids.clear();
  for (size_t row = 0; row < first.size(); ++row) {
    Id id = first[row];
    for (int64_t step = 0; step < windows.steps[row]; ++step) {
      ids.push_back(id);
      id += ring.header(id).next;
    }
  }
}

}  // namespace relive
