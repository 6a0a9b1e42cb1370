#include "samplers/proportional.hpp"

#include "samplers/descent.hpp"

namespace relive {

Proportional::Proportional(Allocator& allocator, const Ring& ring, const EpisodeIndex& index,
                           const PriorityRule& rule)
    : PrioritySampler(allocator, ring, rule),
      masses_(allocator, "masses", ring.capacity()),
      anchor_masses_(allocator, ring, index, masses_) {
  if (rule.normalize_by_buffer) least_.emplace(allocator, "least masses", ring.capacity());
  masses_.reserve(1);
  if (least_) least_->reserve(1);
}

void Proportional::draw(Random& random, std::span<Id> ids) {
  if (masses_.root() <= 0) fail<NotEnoughData>("every stored step has priority 0");
  draw_from(masses_, random, ids);
}

void Proportional::draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) {
  const WideTree<Sum>& masses = anchor_masses_.for_shape(full.shape());
  if (masses.root() <= 0) {
    anchor_masses_.drop();
    full.fail_none_found();
  }
  draw_from(masses, random, ids);
}

void Proportional::draw_from(const WideTree<Sum>& masses, Random& random, std::span<Id> ids) const {
  const double slice = masses.root() / static_cast<double>(ids.size());
  std::vector<double> offsets(ids.size());
  std::vector<size_t> nodes(ids.size());
  for (size_t row = 0; row < ids.size(); ++row) {
    offsets[row] = (static_cast<double>(row) + random.fraction()) * slice;
  }
  descend(masses, offsets, nodes);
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
    masses_.prefetch_leaf(slots[entry]);
    masses[entry] = mass_of(unpack(priorities[entry]));
  }
  masses_.set_all(slots, masses);
  anchor_masses_.updated(slots);
  priorities_.set_all(slots, priorities);
  if (!least_) return;
  for (size_t entry = 0; entry < slots.size(); ++entry) {
    update_least(slots[entry], masses[entry]);
  }
}

void Proportional::probabilities(std::span<const Id> ids, std::span<double> out) const {
  const double total = masses_.root();
  for (size_t row = 0; row < ids.size(); ++row) {
    out[row] = total > 0 ? masses_.leaf(ring_.slot(ids[row])) / total : 0;
  }
}

double Proportional::least_probability() const {
  return std::bit_cast<double>(~least_.value().root()) / masses_.root();
}

void Proportional::reserve(size_t steps) {
  PrioritySampler::reserve(steps);
  masses_.reserve(ring_.slots_used(steps));
  anchor_masses_.reserve(ring_.slots_used(steps));
  if (least_) least_->reserve(ring_.slots_used(steps));
}

void Proportional::insert(Slot slot, PackedPriority priority) {
  priorities_.set(slot, priority);
  // Most steps get the same priority as the step before, so its mass is cached: `pow` costs as much
  // as the rest of the insert.
  if (priority != last_inserted_.priority) last_inserted_ = {priority, mass_of(unpack(priority))};
  const double mass = last_inserted_.mass;
  masses_.set(slot, mass);
  anchor_masses_.added(slot);
  update_least(slot, mass);
}

void Proportional::evicted(Slot slot) {
  PrioritySampler::evicted(slot);
  masses_.set(slot, 0);
  anchor_masses_.evicted(slot);
  update_least(slot, 0);
}

void Proportional::repair() {
  anchor_masses_.drop();
  PrioritySampler::repair();
  const size_t slots = ring_.slots_used(1);
  masses_.rebuild(slots, [&](Slot slot) { return mass_of(unpack(packed(slot))); });
  if (least_) least_->rebuild(slots, [&](Slot slot) { return inverted(masses_.leaf(slot)); });
}

size_t Proportional::nbytes() const {
  const size_t slots = ring_.slots_used();
  return PrioritySampler::nbytes() + masses_.nbytes(slots) + anchor_masses_.nbytes() +
         (least_ ? least_->nbytes(slots) : 0);
}

// 0^0 would be 1, but a step with p = 0 is never drawn.
double Proportional::mass_of(double priority) const {
  return priority > 0 ? std::pow(priority, rule_.alpha) : 0;
}

void Proportional::update_least(Slot slot, double mass) {
  if (least_) least_->set(slot, inverted(mass));
}

}  // namespace relive
