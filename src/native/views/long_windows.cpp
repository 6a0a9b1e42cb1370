#include "views/long_windows.hpp"

#include <cmath>
#include <numeric>

namespace relive {

bool sum_overlapping_windows(const Ring& ring, const EpisodeIndex& index, std::span<const Id> first,
                             const WindowRule& rule, Windows& windows) {
  const size_t n_step = rule.n_step, reward_width = rule.reward_width;
  const double gamma = rule.gamma;
  struct Window {
    uint32_t episode, offset, steps;  // the offset is from the episode's oldest stored step
    size_t row;
  };
  std::vector<Window> sorted;
  size_t total = 0;
  for (size_t row = 0; row < first.size(); ++row) {
    if (first[row] == kPadding) continue;
    const Header& step = ring.header(first[row]);
    const PositionRange range = index.episode_range(step);
    const auto steps = static_cast<uint32_t>(std::min<size_t>(n_step, range.end - step.position));
    sorted.push_back({step.episode, step.position - range.first, steps, row});
    total += steps;
  }
  std::ranges::sort(sorted, {},
                    [](const Window& w) { return uint64_t{w.episode} << 32 | w.offset; });

  // How many steps a window shares with the window before it. Within an episode, windows that are
  // sorted by their starts are sorted by their ends too.
  const auto overlap = [&](size_t at) -> size_t {
    if (at == 0 || sorted[at - 1].episode != sorted[at].episode) return 0;
    return std::max(sorted[at - 1].offset + sorted[at - 1].steps, sorted[at].offset) -
           sorted[at].offset;
  };
  size_t distinct = total;
  for (size_t at = 0; at < sorted.size(); ++at) distinct -= overlap(at);
  if (4 * distinct >= total) return false;

  std::vector<Id>& ids = windows.shared_steps;
  std::vector<double> rewards;
  ids.clear();
  windows.last.assign(first.size(), kPadding);
  windows.steps.assign(first.size(), 0);
  windows.starts.assign(first.size(), 0);
  windows.discounts.assign(first.size(), 0);
  // So far `steps` is a bound, since a flag may stop a window sooner. It then stops each later
  // window that begins before it, too.
  size_t listed_end = 0;  // the offset after the last step in `ids`
  for (size_t at = 0; at < sorted.size(); ++at) {
    const auto [episode, offset, most_steps, row] = sorted[at];
    const bool overlaps = at > 0 && sorted[at - 1].episode == episode && offset < listed_end;
    size_t steps = overlaps ? listed_end - offset : 0;
    windows.starts[row] = static_cast<int64_t>(ids.size() - steps);
    for (; steps < most_steps; ++steps) {
      if (steps > 0 && ring.header(ids.back()).flags & rule.stops) break;
      ids.push_back(steps == 0 ? first[row] : ids.back() + ring.header(ids.back()).to_next);
      const float* reward = ring.header(ids.back()).reward();
      rewards.insert(rewards.end(), reward, reward + reward_width);
    }
    windows.last[row] = ids.back();
    windows.steps[row] = static_cast<int64_t>(steps);
    listed_end = offset + steps;
    const bool terminated = ring.header(ids.back()).flags & kTerminated;
    windows.discounts[row] = terminated ? 0 : static_cast<float>(std::pow(gamma, steps));
  }
  windows.returns = discounted_sums(rewards, reward_width, windows.starts, windows.steps, gamma);
  return true;
}

// Each window is split at `middle`. The sums from every start up to `middle` are tabulated
// backwards, and the sum past `middle` grows forwards, in `past_middle`. Nothing is ever
// subtracted, so a large reward can't spoil the windows after it.
std::vector<double> discounted_sums(std::span<const double> rewards, size_t width,
                                    std::span<const int64_t> starts, std::span<const int64_t> steps,
                                    double gamma) {
  if (width == 0 || starts.size() != steps.size())
    fail("expected a start and a length for each window");
  const auto length = static_cast<int64_t>(rewards.size() / width);
  for (size_t row = 0; row < starts.size(); ++row) {
    if (starts[row] < 0 || steps[row] < 0 || steps[row] > length - starts[row]) {
      fail("a window lies outside the rewards");
    }
  }
  std::vector<size_t> order(starts.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t row) { return steps[row] == 0; });
  std::ranges::sort(order, {}, [&](size_t row) { return starts[row]; });

  std::vector<double> sums(starts.size() * width), up_to_middle(static_cast<size_t>(length));
  for (size_t part = 0; part < width; ++part) {
    size_t middle = 0, reached = 0;
    double past_middle = 0, scale = 1;
    for (const size_t row : order) {
      const auto start = static_cast<size_t>(starts[row]);
      const size_t end = start + static_cast<size_t>(steps[row]);
      if (start >= middle || end < reached) {
        middle = reached = end;
        past_middle = 0;
        scale = 1;
        double sum = 0;
        for (size_t at = end; at-- > start;) {
          up_to_middle[at] = sum = rewards[at * width + part] + gamma * sum;
        }
      }
      for (; reached < end; ++reached, scale *= gamma)
        past_middle += scale * rewards[reached * width + part];
      sums[row * width + part] =
          up_to_middle[start] + std::pow(gamma, middle - start) * past_middle;
    }
  }
  return sums;
}

}  // namespace relive
