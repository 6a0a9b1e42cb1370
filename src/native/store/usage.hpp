// Retiring steps, and counting their uses.
#pragma once

#include "store/store.hpp"

namespace relive {

// Skips evicted and padding ids, and returns how many steps it has newly retired.
size_t retire(Store& store, std::span<const Id> ids);

// Takes one use from each of these steps that is still stored.
void give_back_uses(Store& store, std::span<const Id> ids);

// The uses of one draw. They count at once, and are given back unless the draw gets to `keep` them.
class Uses {
 public:
  // It throws if the store counts uses and is another process's.
  explicit Uses(Store& store);
  ~Uses() { give_back_uses(store_, ids_); }
  Uses(const Uses&) = delete;

  bool are_counted() const { return store_.drawable.max_uses() > 0; }
  // Counts a use of a step that is drawable, and returns how many it has had.
  int64_t take(Id id);
  void keep();

  // Calls `work` on the store as it was before the draw.
  template <class Work>
  void without(Work work) {
    const std::vector<Id> ids = std::exchange(ids_, {});
    give_back_uses(store_, ids);
    work();
    for (const Id id : ids) take(id);
  }

 private:
  Store& store_;
  std::vector<Id> ids_;
};

}  // namespace relive
