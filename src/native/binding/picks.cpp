// Selections, draws of episodes, and the questions that rules for drawing ask of a store.
#include "binding/picks.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>

#include <numeric>

#include "binding/locking.hpp"
#include "ring/relatives.hpp"

namespace relive::binding {

Picks read_picks(nb::handle rows, const Store& store) {
  if (size_t count; nb::try_cast(rows, count, false)) return Draw{count};
  if (PyArray_Check(rows.ptr())) return read_integers(rows);
  if (nb::isinstance<Choice>(rows)) return nb::cast<Choice>(rows);
  const auto selected_by = [&](const Selection& selection) {
    if (selection.store.get() != &store) fail("this is another store's selection");
    return selection.selected.get();
  };
  if (nb::isinstance<SelectionDraw>(rows)) {
    const auto& [selection, count] = nb::cast<const SelectionDraw&>(rows);
    return Draw{count, selected_by(*selection)};
  }
  if (nb::isinstance<Selection>(rows)) return All{selected_by(nb::cast<const Selection&>(rows))};
  if (!rows.is_none()) fail("expected a count or a contiguous int64 array");
  return All{};
}

namespace {

void create_needs(Needs* self, bool next_obs, std::optional<SequenceShape> full_sequence,
                  bool whole_episode) {
  if (full_sequence) full_sequence->needs_next_obs = next_obs;
  new (self) Needs{next_obs, full_sequence, whole_episode};
}

// Returns the episodes' ids and lengths, and their steps' uses. See `Picker::pick_episodes`.
nb::tuple pick_episodes(Store& store, nb::handle rows, bool needs_next_obs, bool replace,
                        size_t max_steps, bool lists_steps) {
  const Picks picks = read_picks(rows, store);
  if (!std::holds_alternative<Draw>(picks) && !std::holds_alternative<Choice>(picks))
    fail("expected a draw");
  std::vector<int64_t> uses;
  const EpisodeSteps steps =
      with_lock_to_report(store, release_if(count_of(picks) > kManyIds), [&] {
        store.begin_draws();
        Picker picker(store, picks, {needs_next_obs, std::nullopt, true});
        EpisodeSteps picked = picker.pick_episodes(replace, max_steps, lists_steps, uses);
        picker.finish(std::reduce(picked.lengths.begin(), picked.lengths.end()));
        return picked;
      });
  return nb::make_tuple(to_array(steps.ids, NPY_INT64), to_array(steps.lengths, NPY_INT64),
                        to_array(uses, NPY_INT64));
}

nb::object can_draw(Store& store, nb::handle id_array, const Needs& needs) {
  const auto ids = read_integers(id_array);
  return to_array(with_lock_to_report(store, release_if(ids.size() > kManyIds),
                                      [&] { return find_drawable(store, ids, needs); }),
                  NPY_BOOL);
}

// Returns the steps at these distances, clamped to each one's episode, and which were clamped.
nb::tuple shift(Store& store, nb::handle id_array, nb::handle offset_array) {
  const auto ids = read_integers(id_array), offsets = read_integers(offset_array);
  if (ids.size() != offsets.size()) fail("ids and offsets differ in length");
  std::vector<Id> shifted(ids.size());
  std::vector<uint8_t> is_pad(ids.size(), true);
  with_lock(store, release_if(ids.size() > kManyIds), [&] {
    store.ring.require_stored(ids, true);
    find_relatives(store.ring, store.index, ids, 1, false, shifted,
                   [&](size_t row, Reach reach, std::span<int64_t> distance) {
                     distance[0] = std::clamp(offsets[row], -reach.before, reach.after);
                     is_pad[row] = distance[0] != offsets[row];
                   });
  });
  return nb::make_tuple(to_array(shifted, NPY_INT64), to_array(is_pad, NPY_BOOL));
}

// Returns the oldest stored step of each one's episode, and the stored steps before and after it.
nb::tuple locate(Store& store, nb::handle id_array) {
  const auto ids = read_integers(id_array);
  std::vector<int64_t> firsts(ids.size()), before(ids.size()), after(ids.size());
  with_lock(store, release_if(ids.size() > kManyIds), [&] {
    store.ring.require_stored(ids, true);
    find_relatives(store.ring, store.index, ids, 1, false, firsts,
                   [&](size_t row, Reach reach, std::span<int64_t> distance) {
                     before[row] = reach.before;
                     after[row] = reach.after;
                     distance[0] = -reach.before;
                   });
  });
  return nb::make_tuple(to_array(firsts, NPY_INT64), to_array(before, NPY_INT64),
                        to_array(after, NPY_INT64));
}

// Returns the stored steps of each id's episode, end to end, and how many each episode has.
nb::tuple episode_steps(Store& store, nb::handle id_array, bool must_be_whole) {
  const auto ids = read_integers(id_array);
  const EpisodeSteps steps = with_lock(store, release_if(ids.size() > kManyIds), [&] {
    store.ring.require_stored(ids);
    for (const Id id : ids) {
      if (must_be_whole && !store.index.is_whole(store.ring.header(id))) {
        fail<NotStored>("the episode of id ", id, " isn't whole");
      }
    }
    return list_episode_steps(store.ring, store.index, ids, false, SIZE_MAX);
  });
  return nb::make_tuple(to_array(steps.ids, NPY_INT64), to_array(steps.lengths, NPY_INT64));
}

template <class Work>
auto with_selected(Selection& selection, Work work) {
  return with_lock(*selection.store, Gil::kKeep, [&] { return work(*selection.selected); });
}

void bind_selection(nb::module_& module) {
  using State = decltype(Selected::state);
  nb::class_<Selection>(module, "Selection")
      .def("__init__",
           [](Selection* self, std::shared_ptr<Store> store, nb::handle array, Random::State seed) {
             auto ids = read_integers(array);
             new (self) Selection{store, with_lock(*store, Gil::kKeep, [&] {
                                    return std::make_unique<Selected>(store->stored(),
                                                                      std::move(ids), seed);
                                  })};
           })
      .def("ids",
           [](Selection& self) {
             return to_array(
                 with_selected(self, [](Selected& one) { return one.candidates(false); }),
                 NPY_INT64);
           })
      .def("size",
           [](Selection& self) {
             return with_selected(self, [](Selected& one) { return one.count(false); });
           })
      .def_prop_rw(
          "state",
          [](Selection& self) {
            return with_selected(self, [](Selected& one) { return one.state; });
          },
          [](Selection& self, const State& state) {
            with_selected(self, [&](Selected& one) { one.state = state; });
          });
  nb::class_<SelectionDraw>(module, "SelectionDraw")
      .def(nb::init<std::shared_ptr<Selection>, size_t>());
}

}  // namespace

void bind_picks(nb::module_& module) {
  using namespace nb::literals;
  bind_selection(module);
  nb::class_<Choice>(module, "Choice").def("__init__", [](Choice* self, nb::handle ids) {
    new (self) Choice{read_integers(ids)};
  });
  nb::class_<Needs>(module, "Needs")
      .def("__init__", create_needs, "next_obs"_a, "full_sequence"_a.none(), "whole_episode"_a);
  module.def("pick_episodes", pick_episodes);
  module.def("can_draw", can_draw);
  module.def("shift", shift);
  module.def("locate", locate);
  module.def("episode_steps", episode_steps);
}

}  // namespace relive::binding
