// The store's own methods.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../episodes.hpp"
#include "common.hpp"

namespace relive::binding {
namespace {

using Pairs = std::vector<std::pair<size_t, size_t>>;

// Past this many ids, a call that visits each counts as long.
constexpr size_t kManyIds = 4096;

void create_layout(Layout* self, size_t row_bytes, const Pairs& columns, const Pairs& small_leaves,
                   const std::vector<std::array<size_t, 5>>& channels, bool compressed,
                   bool check_continuity) {
  new (self) Layout{row_bytes, {}, small_leaves, {}, compressed, check_continuity};
  for (const auto& [offset, bytes] : columns) self->columns.push_back({offset, bytes});
  for (const auto& [obs, next_obs, outer, frames, inner] : channels) {
    self->channels.push_back({obs, next_obs, {outer, frames, inner}});
  }
}

void create_store(Store* self, const std::map<std::string, int>& files, size_t capacity,
                  const Layout& layout, const SamplerFactory& sampler, const Random::State& seed,
                  std::optional<RateLimit> limit) {
  new (self) Store(files, capacity, layout, sampler, seed, limit);
}

nb::dict counts(Store& store) {
  const auto values = reporting(store, false, [&] {
    return std::to_array<std::pair<const char*, int64_t>>({
        {"size", static_cast<int64_t>(store.ring().size())},
        {"added", store.ring().head()},
        {"sampled", store.counts().sampled},
        {"episodes", store.index().episodes_ended()},
        {"breaks", store.counts().breaks},
        {"stale_updates", store.counts().stale_updates},
        {"repairs", store.counts().repairs},
        {"nbytes", static_cast<int64_t>(store.nbytes())},
    });
  });
  nb::dict result;
  for (const auto& [name, value] : values) result[name] = value;
  return result;
}

nb::bytes settle_dictionary(Store& store, nb::bytes offered) {
  const Piece piece(static_cast<const std::byte*>(offered.data()), offered.size());
  const auto settled =
      locked(store, false, [&] { return store.frames().settle_dictionary(piece); });
  return nb::bytes(settled.data(), settled.size());
}

nb::object stored_ids(Store& store) {
  const auto [tail, size] =
      locked(store, false, [&] { return std::pair(store.ring().tail(), store.ring().size()); });
  return id_range(tail, size);
}

bool mostly_breaks(Store& store) {
  return locked(store, false, [&] { return 2 * store.counts().breaks > store.ring().head(); });
}

size_t update(Store& store, nb::handle id_array,
              const std::vector<std::pair<size_t, nb::object>>& arrays) {
  const auto ids = read_integers(id_array);
  std::vector<ColumnValues> values;
  size_t total = 0;
  for (const auto& [column, array] : arrays) {
    const size_t bytes = ids.size() * store.layout().columns.at(column).bytes;
    values.push_back({column, bytes_of(array, bytes)});
    total += bytes;
  }
  return changing(store, total > kLongCopy, [&] { return store.update(ids, values); });
}

size_t update_priorities(Store& store, nb::handle id_array, nb::handle error_array) {
  const auto ids = read_integers(id_array);
  const auto errors = read_floats(error_array);
  return changing(store, ids.size() > kManyIds,
                  [&] { return store.update_priorities(ids, errors); });
}

nb::object priorities(Store& store, nb::handle id_array) {
  const auto ids = read_integers(id_array);
  return to_array(locked(store, ids.size() > kManyIds, [&] { return store.priorities(ids); }),
                  NPY_DOUBLE);
}

// All that draws change, so that those of a failed read can be taken back.
struct Bookmark {
  Draws draws;
  std::vector<int64_t> sampler_state;
  uint64_t turn;
};

Bookmark bookmark(Store& store) {
  return locked(store, false, [&] {
    return Bookmark{store.draws(), store.sampler().state(), store.claim_draws()};
  });
}

void rewind_to(Store& store, const Bookmark& mark) {
  locked(store, false, [&] {
    if (store.claim_draws() != mark.turn) return;  // that would repeat another thread's batch
    if (store.sampler().state() != mark.sampler_state)
      store.sampler().set_state(mark.sampler_state);
    store.set_draws(mark.draws);
  });
}

nb::object episode_ids(Store& store, Id member) {
  const EpisodeSteps steps = locked(store, false, [&] {
    store.require_stored({&member, 1});
    return list_episode_steps(store.ring(), store.index(), {&member, 1});
  });
  return to_array(steps.ids, NPY_INT64);
}

nb::tuple draw_episode_ids(Store& store, size_t count, bool replace) {
  const EpisodeSteps steps = reporting(store, count > kManyIds, [&] {
    store.admit_draw();
    Draws draws = store.draws();
    const auto starts = draw_episodes(store.index(), draws.random, count, replace);
    EpisodeSteps listed = list_episode_steps(store.ring(), store.index(), starts);
    draws.steps += std::ssize(listed.ids);
    store.set_draws(draws);
    return listed;
  });
  return nb::make_tuple(to_array(steps.ids, NPY_INT64), to_array(steps.lengths, NPY_INT64));
}

nb::tuple episode_table(Store& store) {
  const EpisodeTable table = reporting(store, true, [&] {
    return tabulate_episodes(store.ring(), store.index(), store.layout().reward_width());
  });
  return nb::make_tuple(to_array(table.first_ids, NPY_INT64), to_array(table.lengths, NPY_INT64),
                        to_array(table.returns, NPY_DOUBLE));
}

}  // namespace

void bind_store(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Bookmark>(module, "Bookmark");
  nb::class_<RateLimit>(module, "RateLimit").def(nb::init<double, size_t, double>());
  nb::class_<Layout>(module, "Layout")
      .def("__init__", create_layout, "row_bytes"_a, "columns"_a, "small_leaves"_a, "channels"_a,
           "compressed"_a, "check_continuity"_a);
  nb::class_<Store>(module, "Store")
      .def("__init__", create_store, "files"_a, "capacity"_a, "layout"_a, "sampler"_a, "seed"_a,
           "limit"_a.none() = nb::none())
      .def("files",
           [](Store& store) { return locked(store, false, [&] { return store.files(); }); })
      .def("settle_dictionary", settle_dictionary)
      .def("size",
           [](Store& store) { return locked(store, false, [&] { return store.ring().size(); }); })
      .def("frame_bytes",
           [](Store& store) {
             return locked(store, false, [&] { return store.frames().nbytes(); });
           })
      .def("oldest_id",
           [](Store& store) { return locked(store, false, [&] { return store.ring().tail(); }); })
      .def("counts", counts)
      .def("ids", stored_ids)
      .def("mostly_breaks", mostly_breaks)
      .def("whole_episodes",
           [](Store& store) {
             return reporting(store, false, [&] { return store.index().whole_count(); });
           })
      .def("episode_ids", episode_ids)
      .def("draw_episode_ids", draw_episode_ids)
      .def("episode_table", episode_table)
      .def("wait_for_save", [](Store& store) { changing(store, false, [] { return true; }); })
      .def("bookmark", bookmark)
      .def("rewind", rewind_to)
      .def("update", update)
      .def("update_priorities", update_priorities)
      .def("priorities", priorities)
      .def("drop_before",
           [](Store& store, Id id) {
             return changing(store, true, [&] { return store.drop_before(id); });
           })
      .def("clear", [](Store& store) { changing(store, true, [&] { return store.clear(); }); })
      .def("start_at", [](Store& store, Id id,
                          Slot slot) { locked(store, false, [&] { store.start_at(id, slot); }); })
      .def("progress",
           [](Store& store) { return locked(store, false, [&] { return store.progress(); }); })
      .def("set_progress",
           [](Store& store, Progress progress) {
             locked(store, false, [&] { store.set_progress(progress); });
           })
      .def("close", [](Store& store) {
        const WithoutGil released;
        store.close();
      });
}

}  // namespace relive::binding
