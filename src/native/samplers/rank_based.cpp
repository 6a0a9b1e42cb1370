#include "samplers/rank_based.hpp"

namespace relive {

PowerLaw::PowerLaw(double alpha)
    : alpha_(alpha), tail_scale_(std::pow(kEdge, 1 - alpha)), sums_(kTabulated) {
  double sum = 0;
  for (size_t rank = 0; rank < kTabulated; ++rank) sums_[rank] = sum += mass(rank);
}

// expm1 and log1p keep the integral accurate as alpha nears 1, where it becomes a logarithm.
double PowerLaw::total(size_t count) const {
  if (count <= kTabulated) return sums_.at(count - 1);
  const double span = std::log((static_cast<double>(count) + 0.5) / kEdge), power = 1 - alpha_;
  return sums_.back() + tail_scale_ * (power == 0 ? span : std::expm1(power * span) / power);
}

size_t PowerLaw::rank_at(double point, size_t count) const {
  if (point < sums_.back()) {
    const auto found = std::upper_bound(sums_.begin(), sums_.end(), point);
    return std::min(static_cast<size_t>(found - sums_.begin()), count - 1);
  }
  const double area = (point - sums_.back()) / tail_scale_, power = 1 - alpha_;
  const double rank = kEdge * std::exp(power == 0 ? area : std::log1p(power * area) / power) - 0.5;
  return rank < static_cast<double>(count) ? static_cast<size_t>(rank) : count - 1;
}

void RankBased::draw(Random& random, std::span<Id> ids) {
  const double slice = law_.total(ring_.size()) / static_cast<double>(ids.size());
  std::vector<size_t> ranks(ids.size());
  for (size_t row = 0, least = 0; row < ids.size(); ++row) {
    const double point = (static_cast<double>(row) + random.fraction()) * slice;
    // `select` needs ascending ranks, which rounding could otherwise upset.
    ranks[row] = least = std::max(least, law_.rank_at(point, ring_.size()));
  }
  std::vector<Key> keys(ids.size());
  keys_.select(ranks, keys);
  drawn_at_ = *changes_;
  drawn_.resize(ids.size());
  for (size_t row = 0; row < ids.size(); ++row)
    drawn_[row] = {static_cast<Id>(~low_half(keys[row])), ranks[row]};
  random.shuffle(std::span(drawn_));
  for (size_t row = 0; row < ids.size(); ++row) {
    ids[row] = drawn_[row].first;
    priorities_.prefetch_leaf(ring_.slot(ids[row]));  // for the update that follows
  }
}

void RankBased::update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) {
  ++*changes_;
  // A slot's last entry wins, so go backwards and skip the slots that have been seen.
  NumberSet seen(slots.size());
  std::vector<Key> old_keys, new_keys;
  old_keys.reserve(slots.size());
  new_keys.reserve(slots.size());
  for (size_t index = slots.size(); index-- > 0;) {
    if (!seen.insert(slots[index])) continue;
    const Id id = ring_.id_in(slots[index]);
    old_keys.push_back(key(packed(slots[index]), id));
    new_keys.push_back(key(priorities[index], id));
  }
  priorities_.set_all(slots, priorities);
  keys_.replace_all(old_keys, new_keys);
}

void RankBased::probabilities(std::span<const Id> ids, std::span<double> out) const {
  if (ids.empty()) return;
  std::vector<size_t> ranks(ids.size());
  if (drawn_at_ == *changes_ &&
      std::ranges::equal(ids, drawn_, {}, {}, &std::pair<Id, size_t>::first)) {
    std::ranges::transform(drawn_, ranks.begin(), &std::pair<Id, size_t>::second);
  } else {
    std::vector<Key> keys(ids.size());
    std::ranges::transform(ids, keys.begin(),
                           [&](Id id) { return key(packed(ring_.slot(id)), id); });
    keys_.ranks_of(keys, ranks);
  }
  const double total = law_.total(ring_.size());
  std::ranges::transform(ranks, out.begin(), [&](size_t rank) { return law_.mass(rank) / total; });
}

void RankBased::reserve(size_t steps) {
  PrioritySampler::reserve(steps);
  keys_.reserve(std::min(ring_.size() + steps, ring_.capacity()));
}

void RankBased::insert(Slot slot, PackedPriority priority) {
  ++*changes_;
  priorities_.set(slot, priority);
  keys_.insert(key(priority, ring_.head()));
}

void RankBased::evicted(Slot slot) {
  ++*changes_;
  keys_.erase(key(packed(slot), ring_.tail() - 1));
  PrioritySampler::evicted(slot);
}

void RankBased::repair() {
  ++*changes_;
  keys_.clear();
  PrioritySampler::repair();
  for (Id id = ring_.tail(); id < ring_.head(); ++id) keys_.insert(key(packed(ring_.slot(id)), id));
}

}  // namespace relive
