#include "views/windows.hpp"

#include <utility>

namespace relive {
namespace {

constexpr size_t kRowsAhead = 16;
// The gather will want the rest of the row next. Past this, the hardware prefetches by itself.
constexpr size_t kMaxPrefetched = 10 * kCacheLine;

void prefetch_row(const std::byte* row, size_t bytes) {
  if (!row) return;
  const std::byte* end = row + bytes;
  for (row -= reinterpret_cast<uintptr_t>(row) % kCacheLine; row < end; row += kCacheLine) {
    prefetch(row);
  }
}

}  // namespace

// All windows take a step at a time, so that their cache misses overlap.
void walk_windows(const Ring& ring, std::span<const Id> first,
                  std::span<const std::byte* const> rows, size_t n_step, double gamma,
                  size_t reward_width, Windows& windows) {
  const size_t count = first.size(), bytes = std::min(ring.row_bytes(), kMaxPrefetched);
  for (size_t row = 0; row < std::min(count, kRowsAhead); ++row) prefetch_row(rows[row], bytes);
  windows.last.assign(first.begin(), first.end());
  windows.shared_steps.clear();
  windows.steps.assign(count, 0);
  windows.returns.assign(count * reward_width, 0);
  windows.discounts.assign(count, 0);
  Id* const last = windows.last.data();
  int64_t* const steps = windows.steps.data();
  double* const returns = windows.returns.data();
  float* const discounts = windows.discounts.data();

  std::vector<size_t> open(n_step > 1 ? count : 0);
  size_t still_open = 0;
  // A window stops at n steps, or where there is no link to a next step: at the end of its episode,
  // and at the newest step of its stream.
  const auto extend_or_stop = [&](size_t row, const Header& header, size_t taken, float discount) {
    if (taken < n_step && header.to_next) {
      // Mid-window, the header and reward will do.
      prefetch_row(ring.row(last[row] += header.to_next), taken + 1 < n_step ? 1 : bytes);
      open[still_open++] = row;
    } else {
      steps[row] = static_cast<int64_t>(taken);
      discounts[row] = header.flags & kTerminated ? 0 : discount;
    }
  };

  for (size_t row = 0; row < count; ++row) {
    if (row + kRowsAhead < count) prefetch_row(rows[row + kRowsAhead], bytes);
    if (!rows[row]) continue;
    const auto& header = header_of(rows[row]);
    double* const sum = returns + row * reward_width;
    sum[0] = header.reward()[0];
    for (size_t part = 1; part < reward_width; ++part) sum[part] = header.reward()[part];
    extend_or_stop(row, header, 1, static_cast<float>(gamma));
  }
  double scale = gamma;
  for (size_t taken = 2; still_open > 0; ++taken, scale *= gamma) {
    for (const size_t row : std::span(open).first(std::exchange(still_open, 0))) {
      const Header& header = ring.header(last[row]);
      double* const sum = returns + row * reward_width;
      for (size_t part = 0; part < reward_width; ++part) sum[part] += scale * header.reward()[part];
      extend_or_stop(row, header, taken, static_cast<float>(scale * gamma));
    }
  }
}

void list_window_steps(const Ring& ring, std::span<const Id> first, const Windows& windows,
                       std::vector<Id>& ids) {
  ids.clear();
  for (size_t row = 0; row < first.size(); ++row) {
    Id id = first[row];
    for (int64_t step = 0; step < windows.steps[row]; ++step) {
      ids.push_back(id);
      id += ring.header(id).to_next;
    }
  }
}

}  // namespace relive
