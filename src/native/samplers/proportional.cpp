#include "samplers/proportional.hpp"

#include "samplers/descent.hpp"

namespace relive {

Proportional::Proportional(Allocator& allocator, const StoredSteps& steps, const PriorityRule& rule)
    : PrioritySampler(allocator, steps, rule),
      of_transitions_(allocator, ring_.capacity(), rule.normalize_by_buffer),
      of_absent_(allocator, ring_.capacity(), rule.normalize_by_buffer),
      has_absent_(allocator, "has absent masses"),
      anchor_masses_(allocator, ring_, index_, of_transitions_.sums) {
  of_transitions_.reserve(1);
}

void Proportional::draw(Random& random, std::span<Id> ids, bool needs_next_obs) {
  if (of_transitions_.sums.root() + absent_mass(needs_next_obs) <= 0) {
    fail<NotEnoughData>("every ", drawable_.allows_all(needs_next_obs) ? "stored" : "drawable",
                        " step has priority 0");
  }
  draw_from(of_transitions_.sums, absent_mass(needs_next_obs), random, ids);
}

void Proportional::draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  if (index_.absent_steps()) return Sampler::draw_rare_anchors(random, ids, full);
  const WideTree<Sum>& masses = anchor_masses_.for_shape(full.shape());
  if (masses.root() <= 0) {
    anchor_masses_.drop();
    full.fail_none_found();
  }
  draw_from(masses, 0, random, ids);
}

// The absent steps' mass, if it is given, lies after that of `masses`.
void Proportional::draw_from(const WideTree<Sum>& masses, double absent_mass, Random& random,
                             std::span<Id> ids) const {
  const double slice = (masses.root() + absent_mass) / static_cast<double>(ids.size());
  std::vector<double> offsets(ids.size());
  std::vector<size_t> nodes(ids.size());
  for (size_t row = 0; row < ids.size(); ++row) {
    offsets[row] = (static_cast<double>(row) + random.fraction()) * slice;
  }
  size_t rows = ids.size();  // that fall in `masses`
  if (absent_mass > 0) {
    for (; rows > 0 && offsets[rows - 1] >= masses.root(); --rows)
      offsets[rows - 1] -= masses.root();
    descend(of_absent_.sums, std::span(offsets).subspan(rows), std::span(nodes).subspan(rows));
  }
  descend(masses, std::span(offsets).first(rows), std::span(nodes).first(rows));
  for (size_t row = 0; row < ids.size(); ++row) {
    ids[row] = ring_.id_in(static_cast<Slot>(nodes[row]));
  }
  // The ids are in slot order. Without a shuffle, a part of the batch would cover only a part of
  // the buffer.
  random.shuffle(ids);
}

void Proportional::update(std::span<const Slot> slots, std::span<const PackedPriority> priorities) {
  std::vector<double> masses(slots.size());
  for (size_t entry = 0; entry < slots.size(); ++entry) {
    priorities_.prefetch_leaf(slots[entry]);  // arrives while the powers are taken
    of_transitions_.sums.prefetch_leaf(slots[entry]);
    masses[entry] = mass_of(unpack(priorities[entry]));
  }
  for (size_t entry = 0; drawable_.is_active() && entry < slots.size(); ++entry) {
    const Status status = drawable_.status(slots[entry]);
    if (status == Status::kAbsent) of_absent_.set(slots[entry], masses[entry]);
    if (status != Status::kTransition) masses[entry] = 0;
  }
  of_transitions_.set_all(slots, masses);
  anchor_masses_.updated(slots);
  priorities_.set_all(slots, priorities);
}

void Proportional::probabilities(std::span<const Id> ids, bool needs_next_obs,
                                 std::span<double> out) const {
  const double absent = absent_mass(needs_next_obs), total = of_transitions_.sums.root() + absent;
  for (size_t row = 0; row < ids.size(); ++row) {
    const Slot slot = ring_.slot(ids[row]);
    const double mass =
        of_transitions_.sums.leaf(slot) + (absent > 0 ? of_absent_.sums.leaf(slot) : 0);
    out[row] = total > 0 ? mass / total : 0;
  }
}

double Proportional::least_probability(bool needs_next_obs) const {
  const double absent = absent_mass(needs_next_obs);
  const double least =
      std::min(of_transitions_.least(), absent > 0 ? of_absent_.least() : HUGE_VAL);
  return least / (of_transitions_.sums.root() + absent);
}

void Proportional::reserve(size_t steps) {
  PrioritySampler::reserve(steps);
  of_transitions_.reserve(ring_.slots_used(steps));
  if (*has_absent_) of_absent_.reserve(ring_.slots_used(steps));
  anchor_masses_.reserve(ring_.slots_used(steps));
}

void Proportional::expect_absent_steps() {
  of_absent_.reserve(ring_.slots_used(1));
  *has_absent_ = true;
}

// The tree of anchors can't follow absent steps, and is built again once they have all gone.
void Proportional::set_mass(Slot slot, double mass) {
  const Status status = drawable_.status(slot);
  of_transitions_.set(slot, status == Status::kTransition ? mass : 0);
  if (!*has_absent_) return;
  of_absent_.set(slot, status == Status::kAbsent ? mass : 0);
  if (index_.absent_steps()) anchor_masses_.drop();
}

void Proportional::insert(Slot slot, PackedPriority priority) {
  priorities_.set(slot, priority);
  // Most steps get the same priority as the step before, so its mass is cached: `pow` costs as much
  // as the rest of the insert.
  if (priority != last_inserted_.priority) last_inserted_ = {priority, mass_of(unpack(priority))};
  set_mass(slot, last_inserted_.mass);
  anchor_masses_.added(slot);
}

void Proportional::changed(Slot slot, Status) {
  set_mass(slot, mass_of(unpack(packed(slot))));
  anchor_masses_.updated({&slot, 1});
}

void Proportional::evicted(Slot slot, Status status) {
  PrioritySampler::evicted(slot, status);
  set_mass(slot, 0);
  anchor_masses_.evicted(slot);
}

void Proportional::repair() {
  anchor_masses_.drop();
  PrioritySampler::repair();
  const auto rebuild = [&](Masses& masses, Status status) {
    masses.rebuild(ring_.slots_used(1), [&](Slot slot) {
      return drawable_.status(slot) == status ? mass_of(unpack(packed(slot))) : 0;
    });
  };
  rebuild(of_transitions_, Status::kTransition);
  if (*has_absent_) rebuild(of_absent_, Status::kAbsent);
}

size_t Proportional::nbytes() const {
  const size_t slots = ring_.slots_used();
  return PrioritySampler::nbytes() + of_transitions_.nbytes(slots) * (*has_absent_ ? 2 : 1) +
         anchor_masses_.nbytes();
}

// 0^0 would be 1, but a step with p = 0 is never drawn.
double Proportional::mass_of(double priority) const {
  return priority > 0 ? std::pow(priority, rule_.alpha) : 0;
}

}  // namespace relive
