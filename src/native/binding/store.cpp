// A store's construction, its reports, and the changes other than adds.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/converted_steps.hpp"
#include "binding/locking.hpp"
#include "store/update.hpp"
#include "store/usage.hpp"
#include "views/episodes.hpp"

namespace relive::binding {
namespace {

using Pairs = std::vector<std::pair<size_t, size_t>>;

void create_row_format(RowFormat* self, size_t row_bytes, const Pairs& columns,
                       const Pairs& inline_observations,
                       const std::vector<std::array<size_t, 5>>& frame_fields, bool compressed,
                       bool check_continuity,
                       const std::vector<std::array<size_t, 3>>& item_fields) {
  std::vector<Column> all_columns;
  for (const auto& [offset, bytes] : columns) all_columns.push_back({offset, bytes});
  std::vector<FrameField> framed;
  for (const auto& [obs, next_obs, outer, frames, inner] : frame_fields) {
    framed.push_back({obs, next_obs, {outer, frames, inner}});
  }
  std::vector<ItemField> items;
  for (const auto& [obs, next_obs, unit] : item_fields) items.push_back({obs, next_obs, unit});
  new (self) RowFormat(row_bytes, all_columns, inline_observations, framed, compressed,
                       check_continuity, items);
}

nb::dict counts(Store& store) {
  const auto values = with_lock_to_report(store, Gil::kKeep, [&] {
    return std::to_array<std::pair<const char*, int64_t>>({
        {"size", static_cast<int64_t>(store.ring.size())},
        {"drawable", static_cast<int64_t>(store.drawable.count(false))},
        {"added", store.ring.head()},
        {"sampled", store.counters->sampled},
        {"episodes", store.index.episodes_ended()},
        {"completed", store.index.episodes_completed()},
        {"breaks", store.counters->breaks},
        {"stale_updates", store.counters->stale_updates},
        {"repairs", store.counters->repairs},
        {"nbytes", static_cast<int64_t>(store.nbytes())},
    });
  });
  nb::dict result;
  for (const auto& [name, value] : values) result[name] = value;
  return result;
}

Dictionary& dictionary_of(Store& store, size_t field) {
  if (field >= store.dictionaries.size()) fail("there is no dictionary ", field);
  return store.dictionaries[field];
}

nb::bytes dictionary(Store& store, size_t field) {
  const auto bytes =
      with_lock(store, Gil::kKeep, [&] { return dictionary_of(store, field).content(); });
  return nb::bytes(bytes.data(), bytes.size());
}

size_t dictionary_frames(Store& store, size_t field) {
  return with_lock(store, Gil::kKeep, [&] { return dictionary_of(store, field).frames(); });
}

void prepend_to_dictionary(Store& store, size_t field, nb::bytes frame) {
  const Bytes bytes = view_of(frame);
  with_lock(store, Gil::kKeep, [&] { dictionary_of(store, field).prepend(bytes); });
}

nb::object stored_ids(Store& store) {
  const auto [tail, size] =
      with_lock(store, Gil::kKeep, [&] { return std::pair(store.ring.tail(), store.ring.size()); });
  return id_range(tail, size);
}

bool mostly_breaks(Store& store) {
  return with_lock(store, Gil::kKeep, [&] { return store.has_mostly_breaks(); });
}

// A copy, since another thread may change the array between the check and the update.
std::vector<std::byte> read_flags(nb::handle array, size_t count) {
  if (array.is_none()) return {};
  const std::byte* flags = bytes_of(array, count);
  return {flags, flags + count};
}

// An item field's values are a tuple for `read_frames`.
size_t update(Store& store, nb::handle id_array,
              const std::vector<std::pair<size_t, nb::object>>& arrays, nb::handle terminated,
              nb::handle truncated) {
  const auto ids = read_integers(id_array);
  const FlagValues flags{read_flags(terminated, ids.size()), read_flags(truncated, ids.size())};
  std::vector<ColumnValues> values;
  Change change{.rows = ids.size()};
  size_t total = 0;
  for (const auto& [column, array] : arrays) {
    const size_t bytes = ids.size() * store.format.column_at(column).bytes;
    total += bytes;
    if (!store.format.item_field_of(column)) {
      values.push_back({column, bytes_of(array, bytes), {}});
      continue;
    }
    if (!nb::isinstance<nb::tuple>(array)) fail("expected a ragged field's items");
    values.push_back({column, nullptr, read_frames(nb::borrow<nb::tuple>(array))});
    for (const Bytes item : values.back().items) total += item.size();
    change.drops_before = kMaxId;  // no journal keeps old items, so a save must have read them all
  }
  return with_lock_to_write(store, release_if(total > kLongCopy), change,
                            [&] { return update_steps(store, ids, values, flags); });
}

size_t set_priorities(Store& store, nb::handle id_array, nb::handle error_array) {
  const auto ids = read_integers(id_array);
  const auto errors = read_floats(error_array);
  return with_lock_to_write(store, release_if(ids.size() > kManyIds), {.priorities = ids.size()},
                            [&] { return update_priorities(store, ids, errors); });
}

nb::object priorities(Store& store, nb::handle id_array) {
  const auto ids = read_integers(id_array);
  std::vector<double> values(ids.size());
  with_lock(store, release_if(ids.size() > kManyIds), [&] {
    const PrioritySampler& sampler = store.require_priorities();
    store.ring.require_stored(ids);
    std::ranges::transform(ids, values.begin(), [&](Id id) {
      return sampler.unpack(sampler.packed(store.ring.slot(id)));
    });
  });
  return to_array(values, NPY_DOUBLE);
}

struct SavedDrawState {
  Store::SavedDrawState state;
  uint64_t claim;
  uint64_t branch_key;
  std::shared_ptr<UseLog::Watch> uses;  // only under `max_uses`
};

SavedDrawState save_draw_state(Store& store) {
  return with_lock(store, Gil::kKeep, [&] {
    return SavedDrawState{store.begin_draws(), store.draws.claim(), store.draws.branch_key(),
                          store.drawable.max_uses() ? store.use_log.watch() : nullptr};
  });
}

void restore_draw_state(Store& store, const SavedDrawState& saved) {
  const auto restore = [&] {
    for (size_t draw = 0; saved.uses && draw < saved.uses->draws.size(); ++draw) {
      give_back_uses(store, std::exchange(*saved.uses->draws[draw], {}));
    }
    // After another thread's draw, going back would repeat its batch.
    if (store.draws.claim() == saved.claim) store.undo_draws(saved.state);
  };
  // The caller may be handling Ctrl-C, which must not have to wait long for a stopped process.
  with_lock_to_clean_up(store, restore, give_up_after(1));
}

nb::tuple episode_table(Store& store) {
  const EpisodeTable table = with_lock_to_report(store, Gil::kRelease, [&] {
    return tabulate_episodes(store.ring, store.index, store.format.reward_width());
  });
  return nb::make_tuple(to_array(table.first_ids, NPY_INT64), to_array(table.lengths, NPY_INT64),
                        to_array(table.returns, NPY_DOUBLE));
}

// Returns the two lists of `find_episode_ends`, and from the same moment `episodes_completed` and
// the head.
nb::tuple episode_ends(Store& store, nb::handle earlier_array, Id from, Id end) {
  const auto earlier = read_integers(earlier_array);
  const auto [ends, completed, head] = with_lock_to_report(store, Gil::kKeep, [&] {
    return std::tuple(find_episode_ends(store.ring, store.index, earlier, from, end),
                      store.index.episodes_completed(), store.ring.head());
  });
  return nb::make_tuple(to_array(ends.whole, NPY_INT64), to_array(ends.unsettled, NPY_INT64),
                        completed, head);
}

// A save copies the usage when it begins, so this need not wait for one.
size_t retire_steps(Store& store, nb::handle id_array) {
  const auto ids = read_integers(id_array);
  return with_lock_to_write(store, release_if(ids.size() > kManyIds), {},
                            [&] { return retire(store, ids); });
}

// The first of the ids that is below `oldest`, or hasn't been issued.
std::optional<Id> find_id_outside(Store& store, nb::handle id_array, Id oldest) {
  const Id head = with_lock(store, Gil::kKeep, [&] { return store.ring.head(); });
  for (const Id id : read_integers(id_array)) {
    if (id < oldest || id >= head) return id;
  }
  return std::nullopt;
}

// How many steps a draw may take, or how many episodes.
size_t count_drawable(Store& store, bool needs_next_obs, bool episodes) {
  return with_lock_to_report(store, Gil::kKeep, [&] {
    return episodes ? store.index.drawable_episodes(needs_next_obs)
                    : store.drawable.count(needs_next_obs);
  });
}

}  // namespace

void bind_store(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<SavedDrawState>(module, "SavedDrawState")
      .def_ro("branch_key", &SavedDrawState::branch_key);
  nb::class_<RateLimit>(module, "RateLimit").def(nb::init<double, size_t, double>());
  nb::enum_<WhenFull>(module, "WhenFull")
      .value("EVICT", WhenFull::kEvict)
      .value("RAISE", WhenFull::kRaise)
      .value("WAIT", WhenFull::kWait);
  nb::class_<Limits>(module, "Limits")
      .def(nb::init<std::optional<RateLimit>, WhenFull, uint32_t>(), "rate"_a.none(), "when_full"_a,
           "max_uses"_a);
  nb::class_<RowFormat>(module, "RowFormat")
      .def("__init__", create_row_format, "row_bytes"_a, "columns"_a, "inline_observations"_a,
           "frame_fields"_a, "compressed"_a, "check_continuity"_a, "item_fields"_a = nb::tuple());
  nb::class_<Store>(module, "Store")
      .def(nb::init<const FileDescriptors&, size_t, RowFormat, const SamplerFactory&,
                    const Random::State&, const Limits&>(),
           "files"_a, "capacity"_a, "row_format"_a, "sampler"_a, "seed"_a, "limits"_a = Limits{})
      .def("files",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] { return store.allocator.descriptors(); });
           })
      .def("dictionary", dictionary)
      .def("dictionary_frames", dictionary_frames)
      .def("prepend_to_dictionary", prepend_to_dictionary)
      .def("mark_as_copy",
           [](Store& store, uint64_t number) {
             with_lock(store, Gil::kKeep, [&] { store.processes.mark_as_copy(number); });
           })
      // A copy that hasn't drawn yet has the same random state as its siblings, but not their key.
      .def("number_a_copy",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] {
               return store.processes.copy_key + ++store.processes.lock.copies;
             });
           })
      .def("adopt",
           [](Store& store) {
             return with_lock(store, Gil::kKeep,
                              [&] { return std::exchange(store.processes.is_borrowed, false); });
           })
      .def("size",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] { return store.ring.size(); });
           })
      .def("frame_bytes",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] { return store.frames.nbytes(); });
           })
      .def("item_bytes",
           [](Store& store) {
             return with_lock(store, Gil::kKeep,
                              [&] { return store.items ? store.items->log.nbytes() : 0; });
           })
      .def("oldest_id",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] { return store.ring.tail(); });
           })
      .def("counts", counts)
      .def("ids", stored_ids)
      .def("mostly_breaks", mostly_breaks)
      .def("whole_episodes",
           [](Store& store) {
             return with_lock_to_report(store, Gil::kKeep,
                                        [&] { return store.index.whole_count(); });
           })
      .def("episode_ends", episode_ends)
      .def("retire", retire_steps)
      .def("find_id_outside", find_id_outside)
      .def("count_drawable", count_drawable)
      .def("episode_table", episode_table)
      .def("wait_for_save",
           [](Store& store) { with_lock_to_write(store, Gil::kKeep, {}, [] { return true; }); })
      .def("begin_epoch",
           [](Store& store) {
             return with_lock(store, Gil::kKeep, [&] { return store.rewrites.begin_epoch(); });
           })
      .def("save_draw_state", save_draw_state)
      .def("restore_draw_state", restore_draw_state)
      .def("update", update, "ids"_a, "values"_a, "terminated"_a.none() = nb::none(),
           "truncated"_a.none() = nb::none())
      .def("update_priorities", set_priorities)
      .def("priorities", priorities)
      .def("drop_before",
           [](Store& store, Id id) {
             return with_lock_to_write(store, Gil::kRelease, {.drops_before = id},
                                       [&] { return drop_before(store, id); });
           })
      .def("clear",
           [](Store& store) {
             with_lock_to_write(store, Gil::kRelease, {.drops_before = kMaxId},
                                [&] { return clear(store); });
           })
      .def("close", [](Store& store) {
        const WithoutGil released;
        store.close();
      });
}

}  // namespace relive::binding
