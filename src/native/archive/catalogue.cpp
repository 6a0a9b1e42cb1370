#include "archive/catalogue.hpp"

#include <cmath>

namespace relive {
namespace {

void check(std::span<const Catalogue::Piece> pieces) {
  for (const auto [score, first, length] : pieces) {
    if (!std::isfinite(score) || first < 0 || first > kMaxId || length < 1 ||
        length > static_cast<int64_t>(kMaxCapacity)) {
      fail("a piece's score, place or length is out of range");
    }
  }
}

}  // namespace

// The lowest ranks are evicted first. So a newcomer evicts a prefix of the pieces already kept
// (`old`), and a prefix of the newcomers admitted before it (`fresh`).
Catalogue::Plan Catalogue::plan(std::span<const Piece> newcomers, int64_t capacity) const {
  check(newcomers);
  if (capacity < steps_ || capacity > kMaxId) fail("the capacity is out of range");
  std::map<Rank, int64_t> admitted;  // each with its position among the newcomers
  auto lowest = ranked_.begin();
  int64_t free = capacity - steps_;
  for (size_t position = 0; position < newcomers.size(); ++position) {
    const Rank rank{newcomers[position].score, arrivals_ + position};
    const int64_t length = newcomers[position].length;
    auto old = lowest;
    auto fresh = admitted.begin();
    int64_t room = free;
    while (room < length) {
      const Rank old_rank = old == ranked_.end() ? rank : old->first;
      const Rank fresh_rank = fresh == admitted.end() ? rank : fresh->first;
      if (std::min(old_rank, fresh_rank) >= rank) break;
      if (old_rank < fresh_rank) {
        room += old->second.length;
        ++old;
      } else {
        room += newcomers[static_cast<size_t>(fresh->second)].length;
        ++fresh;
      }
    }
    if (room < length) continue;
    lowest = old;
    free = room - length;
    admitted.erase(admitted.begin(), fresh);
    admitted.emplace(rank, position);
  }
  Plan plan{{}, static_cast<size_t>(std::distance(ranked_.begin(), lowest))};
  for (const auto& [rank, position] : admitted) plan.admitted.push_back(position);
  std::ranges::sort(plan.admitted);
  return plan;
}

void Catalogue::insert(std::span<const Piece> pieces) {
  check(pieces);
  std::vector<size_t> order(pieces.size());
  for (size_t position = 0; position < order.size(); ++position) order[position] = position;
  std::ranges::sort(order, {}, [&](size_t position) { return pieces[position].first; });
  Id end = end_;
  for (const size_t position : order) {
    if (pieces[position].first < end) fail("two pieces overlap");
    end = pieces[position].first + pieces[position].length;
  }
  for (const size_t position : order) {
    const auto [score, first, length] = pieces[position];
    const auto entry = ranked_.emplace(Rank{score, arrivals_ + position}, Place{first, length});
    in_ring_.emplace_back(first, entry.first);
    steps_ += length;
  }
  arrivals_ += pieces.size();
  end_ = end;
}

std::vector<Catalogue::Piece> Catalogue::evict_lowest(size_t count) {
  if (count > size()) fail("there aren't ", count, " pieces");
  std::vector<Piece> evicted(count);
  for (Piece& gone : evicted) {
    gone = piece(ranked_.begin());
    const auto place = std::ranges::partition_point(
        in_ring_, [&](const auto& entry) { return entry.first < gone.first; });
    place->second = ranked_.end();
    ranked_.erase(ranked_.begin());
    steps_ -= gone.length;
  }
  forget_evicted();
  return evicted;
}

std::vector<Catalogue::Piece> Catalogue::oldest(int64_t max_steps) const {
  std::vector<Piece> pieces;
  int64_t steps = 0;
  for (const auto& [first, entry] : in_ring_) {
    if (entry == ranked_.end()) continue;
    steps += entry->second.length;
    if (steps > max_steps && !pieces.empty()) break;
    pieces.push_back(piece(entry));
    if (steps >= max_steps) break;
  }
  return pieces;
}

void Catalogue::move_oldest(size_t count, Id first) {
  if (count > size() || first > kMaxId) fail("the pieces can't move there");
  if (first < end_) return;
  end_ = first;
  for (; count > 0; --count) {
    const Ranked::iterator entry = in_ring_.front().second;
    in_ring_.emplace_back(end_, entry);
    in_ring_.pop_front();
    entry->second.first = end_;
    end_ += entry->second.length;
    forget_evicted();
  }
}

std::vector<Catalogue::Piece> Catalogue::list() const {
  std::vector<Piece> pieces;
  for (auto entry = ranked_.begin(); entry != ranked_.end(); ++entry)
    pieces.push_back(piece(entry));
  return pieces;
}

void Catalogue::forget_evicted() {
  while (!in_ring_.empty() && in_ring_.front().second == ranked_.end()) in_ring_.pop_front();
}

}  // namespace relive
