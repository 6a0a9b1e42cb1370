// When each step was last rewritten, so that an incremental save can find those that changed.
//
// Time counts in epochs, and each incremental save begins a new one. Nothing is recorded before the
// first epoch.
#pragma once

#include "memory/block_array.hpp"
#include "ring/ring.hpp"

namespace relive {

class Rewrites {
 public:
  using Epoch = uint32_t;

  Rewrites(Allocator& allocator, const Ring& ring)
      : ring_(ring), state_(allocator, "epoch"), epochs_(allocator, "epochs", ring.capacity()) {}

  Epoch begin_epoch() { return ++state_->epoch; }

  // After this, `note` can't fail.
  void reserve() {
    if (!state_->epoch) return;
    epochs_.commit(ring_.slots_used());
    state_->slots = ring_.slots_used();
  }
  void note(Id id) {
    if (state_->epoch) epochs_[ring_.slot(id)] = state_->epoch;
  }

  // An item lies in a log that a save can't patch, so the save writes all again from its step on.
  void note_new_item(Id id) {
    State& state = *state_;
    if (state.item_epoch != state.epoch) {
      state.earlier_item_epoch = state.item_epoch;
      state.oldest_new_item = id;
      compiler_barrier();
      state.item_epoch = state.epoch;
    }
    state.oldest_new_item = std::min(state.oldest_new_item, id);
  }
  // No step before this one has got a new item in `epoch` or later.
  Id oldest_new_item(Epoch epoch) const {
    if (state_->item_epoch < epoch) return kMaxId;
    return state_->earlier_item_epoch < epoch ? state_->oldest_new_item : 0;
  }

  // The steps in [first, end) whose slots were rewritten in `epoch` or later. All must be stored.
  std::vector<Id> since(Epoch epoch, Id first, Id end) {
    std::vector<Id> ids;
    const size_t slots = state_->slots;
    epochs_.commit(slots);  // another process may have reserved them
    if (slots == 0) return ids;
    for (Id id = first; id < end; ++id) {
      if (const Slot slot = ring_.slot(id); slot < slots && epochs_[slot] >= epoch) {
        ids.push_back(id);
      }
    }
    return ids;
  }
  size_t nbytes() const { return state_->slots * sizeof(Epoch); }

 private:
  struct State {
    Epoch epoch;
    Epoch item_epoch, earlier_item_epoch;  // the last two in which steps got new items
    Id oldest_new_item;                    // in `item_epoch`
    size_t slots;                          // how many slots of `epochs_` are committed
  };

  const Ring& ring_;
  Record<State> state_;
  PagedArray<Epoch> epochs_;
};

}  // namespace relive
