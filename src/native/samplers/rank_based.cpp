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

void RankBased::draw(Random& random, std::span<Id> ids, bool needs_next_obs) {
  const size_t count = drawable_.count(needs_next_obs);
  const double slice = law_.total(count) / static_cast<double>(ids.size());
  std::vector<size_t> ranks(ids.size());
  for (size_t row = 0, least = 0; row < ids.size(); ++row) {
    const double point = (static_cast<double>(row) + random.fraction()) * slice;
    // `select` needs ascending ranks, which rounding could otherwise upset.
    ranks[row] = least = std::max(least, law_.rank_at(point, count));
  }
  std::vector<Key> keys(ids.size());
  keys_for(needs_next_obs).select(ranks, keys);
  drawn_with_next_obs_ = needs_next_obs;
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
    const Key before = key(packed(slots[index]), id), after = key(priorities[index], id);
    if (const Status status = drawable_.status(slots[index]); status != Status::kTransition) {
      erase_key(before, status);
      insert_key(after, status);
      continue;
    }
    old_keys.push_back(before);
    new_keys.push_back(after);
  }
  priorities_.set_all(slots, priorities);
  transitions_.replace_all(old_keys, new_keys);
  if (*has_absent_) with_absent_.replace_all(old_keys, new_keys);
}

void RankBased::probabilities(std::span<const Id> ids, bool needs_next_obs,
                              std::span<double> out) const {
  std::vector<size_t> ranks(ids.size());
  if (drawn_at_ == *changes_ && drawn_with_next_obs_ == needs_next_obs &&
      std::ranges::equal(ids, drawn_, {}, {}, &std::pair<Id, size_t>::first)) {
    std::ranges::transform(drawn_, ranks.begin(), &std::pair<Id, size_t>::second);
  } else {
    std::vector<Key> keys;
    for (const Id id : ids) {
      if (drawable_.allows(id, needs_next_obs)) keys.push_back(key(packed(ring_.slot(id)), id));
    }
    if (!keys.empty()) keys_for(needs_next_obs).ranks_of(keys, std::span(ranks).first(keys.size()));
  }
  const size_t count = drawable_.count(needs_next_obs);
  const double total = count ? law_.total(count) : 0;
  for (size_t row = 0, ranked = 0; row < ids.size(); ++row) {
    out[row] = drawable_.allows(ids[row], needs_next_obs) ? law_.mass(ranks[ranked++]) / total : 0;
  }
}

void RankBased::reserve(size_t steps) {
  PrioritySampler::reserve(steps);
  const size_t keys = std::min(ring_.size() + steps, ring_.capacity());
  transitions_.reserve(keys);
  if (*has_absent_) with_absent_.reserve(keys);
}

void RankBased::expect_absent_steps() {
  if (*has_absent_) return;
  with_absent_.clear();  // a process may have died in here
  with_absent_.reserve(ring_.size());
  for (const Id id : drawable_.ids(false)) with_absent_.insert(key(packed(ring_.slot(id)), id));
  compiler_barrier();
  *has_absent_ = true;
}

void RankBased::insert_key(Key key, Status status) {
  if (status == Status::kTransition) transitions_.insert(key);
  if (status != Status::kRetired && *has_absent_) with_absent_.insert(key);
}

void RankBased::erase_key(Key key, Status status) {
  if (status == Status::kTransition) transitions_.erase(key);
  if (status != Status::kRetired && *has_absent_) with_absent_.erase(key);
}

void RankBased::insert(Slot slot, PackedPriority priority) {
  ++*changes_;
  priorities_.set(slot, priority);
  insert_key(key(priority, ring_.head()), drawable_.status(slot));
}

void RankBased::changed(Slot slot, Status before) {
  ++*changes_;
  const Key own = key(packed(slot), ring_.id_in(slot));
  erase_key(own, before);
  insert_key(own, drawable_.status(slot));
}

void RankBased::evicted(Slot slot, Status status) {
  ++*changes_;
  erase_key(key(packed(slot), ring_.tail() - 1), status);
  PrioritySampler::evicted(slot, status);
}

void RankBased::repair() {
  ++*changes_;
  transitions_.clear();
  with_absent_.clear();
  PrioritySampler::repair();
  for (Id id = ring_.tail(); id < ring_.head(); ++id) {
    insert_key(key(packed(ring_.slot(id)), id), drawable_.status(ring_.slot(id)));
  }
}

}  // namespace relive
