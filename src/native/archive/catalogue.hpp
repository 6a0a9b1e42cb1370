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
    std::vector<int64_t> admitted;  // the positions of the newcomers that stay, ascending
    size_t evicted = 0;             // how many of the lowest pieces must make room for them
  };

  Catalogue() = default;
  Catalogue(const Catalogue&) = delete;

  size_t size() const { return ranked_.size(); }
  int64_t steps() const { return steps_; }
  size_t nbytes() const {
    constexpr size_t kNodeOverhead = 48;  // a map node's links, and malloc's header
    return size() * (sizeof(Ranked::value_type) + kNodeOverhead) +
           in_ring_.size() * sizeof(in_ring_[0]);
  }

  // Works out what offering the newcomers one after another would do, and changes nothing. Their
  // `first` is ignored.
  Plan plan(std::span<const Piece> newcomers, int64_t capacity) const;
  // Adds pieces, which must lie after all the others in the ring. Each outranks the earlier pieces
  // of equal score.
  void insert(std::span<const Piece> pieces);
  std::vector<Piece> evict_lowest(size_t count);

  // The pieces that lie first in the ring: as many as fit in `max_steps`, but at least one.
  std::vector<Piece> oldest(int64_t max_steps) const;
  // Records that the `count` oldest pieces have been written again, end to end from the id `first`
  // on. Repeating the call does nothing.
  void move_oldest(size_t count, Id first);
  // All the pieces, lowest rank first.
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
  // Each piece's first id and its entry in `ranked_`, in the ring's order. An evicted piece has
  // `ranked_.end()` for an entry.
  std::deque<std::pair<Id, Ranked::iterator>> in_ring_;
  int64_t steps_ = 0;
  uint64_t arrivals_ = 0;
  Id end_ = 0;  // the id after the last piece in the ring
};

}  // namespace relive
