#include "views/windows.hpp"

#include <bit>

#include "base/parallel.hpp"

namespace relive {
namespace {

constexpr size_t kWalksAtOnce = 64;  // one for each bit of a uint64_t

// Walks a range of windows along their episodes' links, and writes their entries of `Windows`.
class Walker {
 public:
  Walker(const Ring& ring, std::span<const Id> first, const WindowRule& rule,
         const WindowCopiers& copiers, Windows& windows)
      : rows_(ring.row_lookup()),
        rule_(rule),
        copiers_(copiers),
        first_(first.data()),
        last_(windows.last.data()),
        steps_(windows.steps.data()),
        returns_(windows.returns.data()),
        discounts_(windows.discounts.data()) {}

  void take_single_steps(size_t begin, size_t end) const {
    copiers_.both.copy_and_visit(rows_, first_, begin, end, [this](size_t window, auto* row) {
      if (!row) return leave_empty(window);
      begin_return(window, header_of(row));
      last_[window] = first_[window];
      stop(window, header_of(row), 1, rule_.gamma);
    });
  }

  // A group of windows takes each step together, so that their cache misses overlap. Meanwhile the
  // first rows of the next group are on their way.
  void walk(size_t begin, size_t end) const {
    const std::byte *rows[kWalksAtOnce], *coming[kWalksAtOnce];
    const auto fetch_group = [&](size_t first) {
      for (size_t window = first; window < std::min(end, first + kWalksAtOnce); ++window) {
        const std::byte* row = first_[window] == kPadding ? nullptr : rows_[first_[window]];
        coming[window - first] = row;
        if (row) copiers_.first.prefetch_row(row);
      }
    };
    for (fetch_group(begin); begin < end; begin += kWalksAtOnce) {
      const std::span group(rows, std::min(kWalksAtOnce, end - begin));
      std::copy_n(coming, group.size(), rows);
      uint64_t open = 0;  // a bit for each window that goes on
      for (size_t member = 0; member < group.size(); ++member) {
        if (!rows[member]) {
          leave_empty(begin + member);
          continue;
        }
        last_[begin + member] = first_[begin + member];
        begin_return(begin + member, header_of(rows[member]));
        open |= uint64_t{go_on(begin + member, rows[member], 1, rule_.gamma)} << member;
      }
      copiers_.first.prefetch_frames({coming, group.size()});
      copiers_.first.copy_group({coming, group.size()}, begin);
      fetch_group(begin + kWalksAtOnce);

      double scale = rule_.gamma;
      for (size_t taken = 2; open; ++taken, scale *= rule_.gamma) {
        for (uint64_t left = open; left; left &= left - 1) {
          const auto member = static_cast<size_t>(std::countr_zero(left));
          add_reward(begin + member, header_of(rows[member]), scale);
          open ^= uint64_t{!go_on(begin + member, rows[member], taken, scale * rule_.gamma)}
                  << member;
        }
      }
      copiers_.last.prefetch_frames(group);
      copiers_.last.copy_group(group, begin);
    }
  }

 private:
  // Moves `row` to the window's next step, or returns false. A window stops at n steps, at a flag,
  // or where there is no link: at the end of its episode, and at the newest step of its stream.
  bool go_on(size_t window, const std::byte*& row, size_t taken, double discount) const {
    const Header& step = header_of(row);
    if (taken >= rule_.n_step || !step.to_next || step.flags & rule_.stops) {
      stop(window, step, taken, discount);
      return false;
    }
    last_[window] += step.to_next;
    row = rows_[last_[window]];
    // In the middle of a window, only the header and the reward are read.
    if (taken + 1 < rule_.n_step) {
      prefetch_header(row);
    } else {
      copiers_.last.prefetch_row(row);
    }
    return true;
  }

  void add_reward(size_t window, const Header& step, double scale) const {
    double* const sum = returns_ + window * rule_.reward_width;
    for (size_t part = 0; part < rule_.reward_width; ++part)
      sum[part] += scale * step.reward()[part];
  }

  void begin_return(size_t window, const Header& step) const {
    double* const sum = returns_ + window * rule_.reward_width;
    sum[0] = step.reward()[0];
    for (size_t part = 1; part < rule_.reward_width; ++part) sum[part] = step.reward()[part];
  }

  void stop(size_t window, const Header& last, size_t taken, double discount) const {
    steps_[window] = static_cast<int64_t>(taken);
    discounts_[window] = last.flags & kTerminated ? 0 : static_cast<float>(discount);
  }

  void leave_empty(size_t window) const {
    std::fill_n(returns_ + window * rule_.reward_width, rule_.reward_width, 0);
    last_[window] = kPadding;
    steps_[window] = 0;
    discounts_[window] = 0;
  }

  const Ring::RowLookup rows_;
  const WindowRule rule_;
  const WindowCopiers copiers_;
  const Id* const first_;
  Id* const last_;
  int64_t* const steps_;
  double* const returns_;
  float* const discounts_;
};

}  // namespace

void walk_windows(const Ring& ring, std::span<const Id> first, const WindowRule& rule,
                  const WindowCopiers& copiers, Windows& windows) {
  windows.shared_steps.clear();
  windows.last.resize(first.size());
  windows.steps.resize(first.size());
  windows.returns.resize(first.size() * rule.reward_width);
  windows.discounts.resize(first.size());
  for_each_part(first.size(), copiers.both.bytes_per_row(), [&](size_t begin, size_t end) {
    const Walker walker(ring, first, rule, copiers, windows);
    if (rule.n_step > 1) {
      walker.walk(begin, end);
    } else {
      walker.take_single_steps(begin, end);
    }
  });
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
