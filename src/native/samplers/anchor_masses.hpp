// A second tree of masses, in which steps that anchor no full sequence have none.
//
// Under `pad=False` those steps are never drawn, so their priorities never fall, and in time they
// hold nearly all the mass. The tree is built when that first defeats rejection, for that shape of
// sequence, and is kept exact from then on. So draws don't depend on when it was built.
#pragma once

#include "samplers/full_sequences.hpp"
#include "samplers/wide_tree.hpp"

namespace relive {

class AnchorMasses {
 public:
  AnchorMasses(Allocator& allocator, const Ring& ring, const EpisodeIndex& index,
               const WideTree<Sum>& masses)
      : ring_(ring),
        index_(index),
        masses_(masses),
        state_(allocator, "anchor shape"),
        tree_(allocator, "anchor masses", ring.capacity()) {}

  const WideTree<Sum>& for_shape(const SequenceShape& shape) {
    if (state_->active && state_->shape == shape) return tree_;
    tree_.reserve(ring_.slots_used());
    *state_ = {shape, true};
    tree_.rebuild(ring_.slots_used(),
                  [&](Slot slot) { return ring_.holds(ring_.id_in(slot)) ? mass_in(slot) : 0; });
    return tree_;
  }

  void drop() { state_->active = false; }

  // Each of the rest is called after the same change to the masses.

  void reserve(size_t slots) {
    if (state_->active) tree_.reserve(slots);
  }
  // A new step completes the sequence that ends with it.
  void added(Slot slot) {
    if (state_->active) refresh_at(ring_.header_in(slot), 1 - state_->shape.length);
  }
  // An evicted one spoils the sequence that began with it.
  void evicted(Slot slot) {
    if (!state_->active) return;
    tree_.set(slot, 0);
    refresh_at(ring_.header_in(slot), state_->shape.burn_in);
  }
  void updated(std::span<const Slot> slots) {
    if (!state_->active) return;
    for (const Slot slot : slots) tree_.set(slot, mass_in(slot));
  }
  size_t nbytes() const { return state_->active ? tree_.nbytes(ring_.slots_used()) : 0; }

 private:
  struct State {
    SequenceShape shape;
    bool active;
  };

  double mass_in(Slot slot) const {
    const FullSequences full(ring_, index_, state_->shape);
    return full.at(ring_.header_in(slot)) ? masses_.leaf(slot) : 0;
  }
  // `offset` counts positions in the step's stream, modulo 2^32.
  void refresh_at(const Header& step, uint32_t offset) {
    if (!index_.stream_range(step).contains(step.position + offset)) return;
    const Slot slot = index_.slot_at({step.stream, step.position + offset});
    tree_.set(slot, mass_in(slot));
  }

  const Ring& ring_;
  const EpisodeIndex& index_;
  const WideTree<Sum>& masses_;
  Record<State> state_;
  WideTree<Sum> tree_;
};

}  // namespace relive
