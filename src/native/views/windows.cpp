#include "views/windows.hpp"

#include "base/parallel.hpp"

namespace relive {
namespace {

constexpr size_t kWalksAtOnce = 48;

class Walker {
 public:
  Walker(const Ring& ring, std::span<const Id> first, const WindowRule& rule,
         const WindowCopiers& copiers, Windows& windows)
      : rows_(ring.rows()),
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
      stop({window, first_[window], row, 1, rule_.gamma});
    });
  }

  // Several windows are under way at once, and take a step in turn. So the row that one asks for
  // has arrived by its next turn.
  void walk(size_t next, size_t end) const {
    const auto begin_next = [&](Walk& walk) {
      for (; next < end && first_[next] == kPadding; ++next) {
        copiers_.both.copy_padding(next), leave_empty(next);
      }
      if (next == end) return false;
      walk = {next, first_[next], rows_[first_[next]], 0, 1};
      copiers_.first.prefetch_row(walk.row);
      return ++next, true;
    };
    Walk walks[kWalksAtOnce];
    size_t count = 0;
    while (count < std::size(walks) && begin_next(walks[count])) ++count;
    while (count > 0) {
      for (size_t turn = 0; turn < count; ++turn) {
        if (!take_step(walks[turn]) && !begin_next(walks[turn])) walks[turn] = walks[--count];
      }
    }
  }

 private:
  struct Walk {
    size_t window;
    Id id;
    const std::byte* row;
    size_t taken;
    double scale;  // gamma^taken
  };

  // Returns whether the window goes on. It stops at n steps, or where there is no link to a next
  // step: at the end of its episode, and at the newest step of its stream.
  bool take_step(Walk& walk) const {
    const Header& step = header_of(walk.row);
    if (walk.taken++ == 0) {
      copiers_.first.copy(walk.row, walk.window);
      begin_return(walk.window, step);
    } else {
      double* const sum = returns_ + walk.window * rule_.reward_width;
      for (size_t part = 0; part < rule_.reward_width; ++part) {
        sum[part] += walk.scale * step.reward()[part];
      }
    }
    walk.scale *= rule_.gamma;
    if (walk.taken >= rule_.n_step || !step.to_next) {
      copiers_.last.copy(walk.row, walk.window);
      return stop(walk), false;
    }
    walk.row = rows_[walk.id += step.to_next];
    // Mid-window, the header and reward will do.
    walk.taken + 1 < rule_.n_step ? prefetch(walk.row) : copiers_.last.prefetch_row(walk.row);
    return true;
  }

  void begin_return(size_t window, const Header& step) const {
    double* const sum = returns_ + window * rule_.reward_width;
    sum[0] = step.reward()[0];
    for (size_t part = 1; part < rule_.reward_width; ++part) sum[part] = step.reward()[part];
  }

  void stop(const Walk& walk) const {
    last_[walk.window] = walk.id;
    steps_[walk.window] = static_cast<int64_t>(walk.taken);
    const bool terminated = header_of(walk.row).flags & kTerminated;
    discounts_[walk.window] = terminated ? 0 : static_cast<float>(walk.scale);
  }

  void leave_empty(size_t window) const {
    std::fill_n(returns_ + window * rule_.reward_width, rule_.reward_width, 0);
    last_[window] = kPadding, steps_[window] = 0, discounts_[window] = 0;
  }

  const Ring::Rows rows_;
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
    rule.n_step > 1 ? walker.walk(begin, end) : walker.take_single_steps(begin, end);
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
