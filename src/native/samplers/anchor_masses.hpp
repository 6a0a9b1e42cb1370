// A second tree of masses, in which a step has no mass unless it anchors a full sequence.
//
// Under `pad=False` the other steps are never drawn, so their priorities never fall, and in time
// they hold nearly all the mass. Rejection then fails. This tree is built the first time that
// happens, for that shape of sequence, and is kept exact from then on. So draws don't depend on
// when it was built.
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

  // The tree for this shape. It is built now, unless it is being kept for the same shape already.
  const WideTree<Sum>& for_shape(const SequenceShape& shape) {
    if (state_->active && state_->shape == shape) return tree_;
    tree_.reserve(ring_.slots_used());
    *state_ = {shape, true};
    tree_.rebuild(ring_.slots_used(),
                  [&](Slot slot) { return ring_.holds(ring_.id_in(slot)) ? mass_in(slot) : 0; });
    return tree_;
  }

  void drop() { state_->active = false; }

  // The sampler calls each of the next four methods after making the same change to its own masses.

  void reserve(size_t slots) {
    if (state_->active) tree_.reserve(slots);
  }
  // A new step turns into anchors the steps whose sequences end with its rows.
  void added(Slot slot) {
    if (!state_->active) return;
    const Header& step = ring_.header_in(slot);
    const PositionRange range = sequence_range(index_, state_->shape, step);
    refresh_before(step.stream, range, range.length() - full().too_late(step));
  }
  // Once a step is evicted, the steps whose sequences began with its rows are no longer anchors.
  void evicted(Slot slot) {
    if (!state_->active) return;
    tree_.set(slot, 0);
    const Header& gone = ring_.header_in(slot);
    if (index_.stream_range(gone).length() == 0) return;
    const Header& next = ring_.header_in(index_.slot_at({gone.stream, gone.position + 1}));
    refresh_before(next.stream, sequence_range(index_, state_->shape, next),
                   full().too_early(next));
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

  FullSequences full() const { return {ring_, index_, state_->shape}; }
  double mass_in(Slot slot) const {
    return full().at(ring_.header_in(slot)) ? masses_.leaf(slot) : 0;
  }
  // Recomputes the masses of the steps just before the offset `end` into `range`. A step brings one
  // row or, with opening rows, up to two, so that many steps are recomputed.
  void refresh_before(uint32_t stream, PositionRange range, int64_t end) {
    const int64_t first = std::max<int64_t>(end - 1 - state_->shape.opening_rows, 0);
    for (int64_t at = first; at < std::min<int64_t>(end, range.length()); ++at) {
      const Slot slot = index_.slot_at({stream, range.first + static_cast<uint32_t>(at)});
      tree_.set(slot, mass_in(slot));
    }
  }

  const Ring& ring_;
  const EpisodeIndex& index_;
  const WideTree<Sum>& masses_;
  Record<State> state_;
  WideTree<Sum> tree_;
};

}  // namespace relive
