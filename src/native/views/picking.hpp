// Which steps or episodes a read begins from: drawn by a sampler, or chosen by the caller.
#pragma once

#include <variant>

#include "samplers/selected.hpp"
#include "store/usage.hpp"
#include "views/episodes.hpp"

namespace relive {

// Asks the store's sampler, or a selection, for so many.
struct Draw {
  size_t count;
  Selected* selection = nullptr;
};

// The caller's own choice, which counts as a draw. If one can't be drawn, it throws Undrawable.
struct Choice {
  std::vector<Id> ids;
};

// Every stored step, or all those of a selection, oldest first. It is no draw.
struct All {
  Selected* selection = nullptr;
};

// Plain ids are merely looked up, and may be padding.
using Picks = std::variant<Draw, Choice, All, std::vector<Id>>;

// What a read needs of the steps that it begins from.
struct Needs {
  bool next_obs = false;
  std::optional<SequenceShape> full_sequence;
  bool whole_episode = false;
};

// It is 0 for `All`, whose count is known only under the lock.
size_t count_of(const Picks& picks);

// For each id in turn, whether it could be drawn, were those before it drawn too.
std::vector<uint8_t> find_drawable(const Store& store, std::span<const Id> ids, const Needs& needs);

// One read's claim on a store's random numbers, counters and uses. Nothing stays until `finish`,
// except in the sampler's own state.
class Picker {
 public:
  Picker(Store& store, const Picks& picks, const Needs& needs);

  bool is_a_draw() const {
    return std::holds_alternative<Draw>(picks_) || std::holds_alternative<Choice>(picks_);
  }
  bool is_by_the_sampler() const;
  // The store's random numbers, for what a view draws besides.
  Random& random() { return position_.random; }

  // Fills `ids`, and under `max_uses` each one's count in `uses`.
  void pick_steps(std::vector<Id>& ids, std::vector<int64_t>& uses);
  // Returns the episodes' first ids or, if `lists_steps`, all their ids. `uses` has each step's.
  EpisodeSteps pick_episodes(bool replace, size_t max_steps, bool lists_steps,
                             std::vector<int64_t>& uses);
  // Calls `work` on the store as it was before the draw.
  template <class Work>
  void before_the_draw(Work work) {
    uses_ ? uses_->without(work) : work();
  }
  // Makes the read count, as so many steps sampled if it is a draw.
  void finish(int64_t steps);

 private:
  void draw_steps(const Draw& draw, std::span<Id> ids);
  std::vector<Id> draw_starts(const Draw& draw, size_t count, bool replace);
  void require_drawable(std::span<const Id> ids) const;
  [[noreturn]] void fail_used_up(size_t count, size_t filled) const;

  Store& store_;
  const Picks& picks_;
  const Needs needs_;
  DrawState::Position position_;
  Selected* selection_ = nullptr;
  std::optional<Random> selection_random_;
  std::optional<Uses> uses_;  // only for a draw under `max_uses`
};

}  // namespace relive
