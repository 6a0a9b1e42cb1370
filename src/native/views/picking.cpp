#include "views/picking.hpp"

#include <numeric>
#include <unordered_map>

namespace relive {
namespace {

// Whether each step of this one's episode that a read has can be drawn once more than `taken` says.
bool episode_has_uses(const Store& store, Id id, const Needs& needs, uint32_t taken) {
  if (taken == 0) return true;  // or it wouldn't be listed
  const auto steps =
      list_episode_steps(store.ring, store.index, {&id, 1}, needs.next_obs, SIZE_MAX);
  return std::ranges::all_of(steps.ids, [&](Id step) {
    return store.drawable.uses(step) + taken < store.drawable.max_uses();
  });
}

}  // namespace

size_t count_of(const Picks& picks) {
  if (const auto* draw = std::get_if<Draw>(&picks)) return draw->count;
  if (std::holds_alternative<All>(picks)) return 0;
  const auto* choice = std::get_if<Choice>(&picks);
  return (choice ? choice->ids : std::get<std::vector<Id>>(picks)).size();
}

std::vector<uint8_t> find_drawable(const Store& store, std::span<const Id> ids,
                                   const Needs& needs) {
  const uint32_t max_uses = store.drawable.max_uses();
  std::vector<uint8_t> mask(ids.size());
  if (!max_uses && !needs.whole_episode && !needs.full_sequence &&
      store.drawable.allows_all(needs.next_obs)) {
    const Id tail = store.ring.tail(), head = store.ring.head();
    std::ranges::transform(ids, mask.begin(), [=](Id id) { return tail <= id && id < head; });
    return mask;
  }
  std::unordered_map<Id, uint32_t> taken;  // by id, or by the episode's number
  const auto can_draw = [&](Id id) {
    if (!store.ring.holds(id)) return false;
    if (needs.whole_episode) {
      const Header& step = store.ring.header(id);
      return store.index.is_listed(step) &&
             store.index.present_range(step, needs.next_obs).length() > 0 &&
             (!max_uses || episode_has_uses(store, id, needs, taken[step.episode]++));
    }
    return store.drawable.allows(id, needs.next_obs) &&
           (!needs.full_sequence ||
            FullSequences(store.ring, store.index, *needs.full_sequence).at(id)) &&
           (!max_uses || store.drawable.uses(id) + taken[id]++ < max_uses);
  };
  std::ranges::transform(ids, mask.begin(), can_draw);
  return mask;
}

Picker::Picker(Store& store, const Picks& picks, const Needs& needs)
    : store_(store), picks_(picks), needs_(needs), position_(store.draws.position()) {
  if (!is_a_draw()) return;
  if (count_of(picks) == 0) fail("a draw needs at least one step");
  if (store.limiter) store.limiter->check_draw();
  if (store.drawable.max_uses()) uses_.emplace(store);
  if (const auto* draw = std::get_if<Draw>(&picks); draw && draw->selection) {
    selection_ = draw->selection;
    selection_random_ = selection_->random_for(store.draws.branch_key());
  }
}

bool Picker::is_by_the_sampler() const {
  return std::holds_alternative<Draw>(picks_) && !selection_;
}

void Picker::pick_steps(std::vector<Id>& ids, std::vector<int64_t>& uses) {
  uses.clear();
  if (const auto* draw = std::get_if<Draw>(&picks_)) {
    ids.resize(draw->count);
    if (!uses_) return draw_steps(*draw, ids);
    // A step's uses may run out within the batch. Its further rows are then drawn again.
    const size_t at_once = selection_ ? ids.size() : store_.sampler->ids_at_once(ids.size());
    while (uses.size() < ids.size()) {
      const auto part =
          std::span(ids).subspan(uses.size()).first(std::min(at_once, ids.size() - uses.size()));
      try {
        draw_steps(*draw, part);
      } catch (const NotEnoughData&) {
        if (uses.empty()) throw;
        fail_used_up(ids.size(), uses.size());
      }
      for (const Id id : part) {
        if (!store_.drawable.allows(id, false)) continue;
        ids[uses.size()] = id;
        uses.push_back(uses_->take(id));
      }
    }
  } else if (const auto* choice = std::get_if<Choice>(&picks_)) {
    require_drawable(ids = choice->ids);
    for (size_t row = 0; uses_ && row < ids.size(); ++row) uses.push_back(uses_->take(ids[row]));
  } else if (const auto* all = std::get_if<All>(&picks_); all && all->selection) {
    ids = all->selection->candidates(false);
  } else if (all) {
    ids.resize(store_.ring.size());
    std::iota(ids.begin(), ids.end(), store_.ring.tail());
  } else {
    store_.ring.require_stored(ids = std::get<std::vector<Id>>(picks_), true);
    if (needs_.full_sequence) {
      FullSequences(store_.ring, store_.index, *needs_.full_sequence).require(ids);
    }
    for (size_t row = 0; store_.drawable.max_uses() && row < ids.size(); ++row) {
      uses.push_back(ids[row] == kPadding ? 0 : store_.drawable.uses(ids[row]));
    }
  }
}

void Picker::draw_steps(const Draw& draw, std::span<Id> ids) {
  if (!draw.selection && store_.drawable.count(needs_.next_obs) == 0) {
    const size_t size = store_.ring.size(), retired = size - store_.drawable.count(false);
    if (size == 0) fail<NotEnoughData>("the buffer is empty");
    if (retired == size) fail<NotEnoughData>("all ", size, " stored steps are retired");
    fail<NotEnoughData>("of the ", size, " stored steps, ", retired, " are retired, and the other ",
                        size - retired,
                        " have no next_obs. To draw those, leave it out of fields=");
  }
  Sampler& sampler = draw.selection ? *draw.selection : *store_.sampler;
  Random& random = draw.selection ? *selection_random_ : position_.random;
  if (!needs_.full_sequence) return sampler.draw(random, ids, needs_.next_obs);
  sampler.draw_anchors(random, ids,
                       FullSequences(store_.ring, store_.index, *needs_.full_sequence));
}

EpisodeSteps Picker::pick_episodes(bool replace, size_t max_steps, bool lists_steps,
                                   std::vector<int64_t>& uses) {
  const size_t count = count_of(picks_);
  check_id_count(count, max_steps);
  const auto list = [&](std::span<const Id> ids, size_t most) {
    return list_episode_steps(store_.ring, store_.index, ids, needs_.next_obs, most);
  };
  const auto take_uses = [&](Id id) {
    for (const Id step : list({&id, 1}, max_steps).ids) uses.push_back(uses_->take(step));
    check_id_count(uses.size(), max_steps);
  };

  std::vector<Id> picked;
  if (const auto* choice = std::get_if<Choice>(&picks_)) {
    require_drawable(picked = choice->ids);
    if (uses_) std::ranges::for_each(picked, take_uses);
  } else if (!uses_) {
    picked = draw_starts(std::get<Draw>(picks_), count, replace);
  }
  // As with steps, an episode's uses may run out within the batch.
  while (picked.size() < count) {
    std::vector<Id> starts;
    try {
      starts = draw_starts(std::get<Draw>(picks_), count - picked.size(), replace);
    } catch (const NotEnoughData&) {
      if (picked.empty()) throw;
      fail_used_up(count, picked.size());
    }
    for (const Id start : starts) {
      if (!store_.index.is_listed(store_.ring.header(start))) continue;
      take_uses(start);
      picked.push_back(start);
    }
  }
  if (lists_steps) return list(picked, max_steps);
  EpisodeSteps starts;
  for (const Id id : picked) {
    const Header& step = store_.ring.header(id);
    const PositionRange range = store_.index.present_range(step, needs_.next_obs);
    starts.ids.push_back(store_.ring.id_in(store_.index.slot_at({step.stream, range.first})));
    starts.lengths.push_back(range.length());
  }
  return starts;
}

std::vector<Id> Picker::draw_starts(const Draw& draw, size_t count, bool replace) {
  if (!draw.selection) {
    return draw_episodes(store_.stored(), position_.random, count, replace, needs_.next_obs);
  }
  return draw_episodes_among(draw.selection->episodes(needs_.next_obs), *selection_random_, count,
                             replace);
}

void Picker::require_drawable(std::span<const Id> ids) const {
  const std::vector<uint8_t> mask = find_drawable(store_, ids, needs_);
  if (const auto refused = std::ranges::find(mask, 0); refused != mask.end()) {
    fail<Undrawable>("id ", ids[static_cast<size_t>(refused - mask.begin())], " can't be drawn");
  }
}

void Picker::fail_used_up(size_t count, size_t filled) const {
  fail<NotEnoughData>("can't draw ", count, ": under max_uses=", store_.drawable.max_uses(),
                      ", the remaining uses ran out after ", filled);
}

void Picker::finish(int64_t steps) {
  if (uses_) uses_->keep();
  if (selection_) selection_->set_random(*selection_random_, store_.draws.branch_key());
  if (is_a_draw()) position_.steps += steps;
  store_.draws.move_to(position_);
}

}  // namespace relive
