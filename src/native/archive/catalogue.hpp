// The pieces of episodes that an archive keeps: their ranks, and where they lie in its ring.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "ring/ring.hpp"

namespace relive {

class Catalogue {
 public:
  struct Piece {
    double score;
    Id first;
    int64_t length;
  };
  struct Plan {
    std::vector<int64_t> admitted;  // the positions of those newcomers that stay, ascending
    size_t evicted = 0;             // how many of the lowest must go for them
  };

  Catalogue() = default;
  Catalogue(const Catalogue&) = delete;

  size_t size() const { return ranked_.size(); }
  int64_t steps() const { return steps_; }
  size_t nbytes() const {
    constexpr size_t kNodeOverhead = 48;  // its links, and the allocator's own
    return size() * (sizeof(Ranked::value_type) + kNodeOverhead) +
           in_ring_.size() * sizeof(in_ring_[0]);
  }

  // What would come of offering these, one after another. Their `first` is ignored.
  Plan plan(std::span<const Piece> newcomers, int64_t capacity) const;
  // Each outranks the earlier ones of equal score. They must lie after all the others in the ring.
  void insert(std::span<const Piece> pieces);
  std::vector<Piece> evict_lowest(size_t count);

  // The first in the ring, while they come to at most `max_steps`, but at least one.
  std::vector<Piece> oldest(int64_t max_steps) const;
  // Records that so many of those now lie end to end from `first` on. A second call does nothing.
  void move_oldest(size_t count, Id first);
  // Lowest first.
  std::vector<Piece> list() const;

 private:
  using Rank = std::pair<double, uint64_t>;  // the score, and then the order of arrival
  struct Place {
    Id first;
    int64_t length;
  };
  using Ranked = std::map<Rank, Place>;

  static Piece piece(Ranked::const_iterator entry) {
    return {entry->first.first, entry->second.first, entry->second.length};
  }
  void forget_evicted();

  Ranked ranked_;
  std::deque<std::pair<Id, Ranked::iterator>> in_ring_;  // an evicted one has `ranked_.end()`
  int64_t steps_ = 0;
  uint64_t arrivals_ = 0;
  Id end_ = 0;  // of the last in the ring
};

}  // namespace relive
