// Reading a store for a checkpoint.
#include "checkpoint/snapshot.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "binding/arrays.hpp"
#include "binding/streams.hpp"

namespace relive::binding {
namespace {

using Columns = std::vector<size_t>;

nb::list to_list(Snapshot::Members members) {
  nb::list arrays;
  for (auto& [memory, bytes] : members) arrays.append(wrap_bytes(std::move(memory), bytes));
  return arrays;
}

// A `Snapshot` that holds the store's lock for each call, and the save gate from its construction
// until `close`.
class LockingSnapshot {
 public:
  LockingSnapshot(std::shared_ptr<Store> store, Streams* own, const std::vector<uint32_t>& names,
                  uint32_t name_count, bool pauses, bool begins_epoch)
      : store_(std::move(store)) {
    if (own && &own->store() != store_.get()) fail("these are another store's streams");
    const auto try_begin = [&] {
      store_->reap_dead_processes();
      if (!store_->save_gate.may_begin()) return false;
      pauses_ = pauses || store_->save_gate.is_saving();
      snapshot_.emplace(*store_, own ? own->table() : StreamTable(), StreamNames{names, name_count},
                        pauses_);
      if (begins_epoch) epoch = store_->rewrites.begin_epoch();
      store_->save_gate.begin(pauses_);
      return true;
    };
    while (!with_lock(*store_, Gil::kKeep, try_begin)) {
      sleep_a_moment();
      check_interrupts();
    }
  }
  ~LockingSnapshot() { close(); }

  void close() {
    if (std::exchange(closed_, true)) return;
    const WithoutGil released;
    store_->end_save(pauses_);
  }

  ResumeState resume_state() const { return snapshot_->resume_state(); }
  nb::object open_steps() const { return to_array(snapshot_->open_steps(), NPY_INT64); }
  std::pair<std::vector<uint32_t>, uint32_t> names() {
    const StreamNames names = read(Gil::kKeep, [&] { return snapshot_->names(); });
    return {names.of_stream, names.count};
  }
  nb::object kept_streams() {
    std::vector<int64_t> table;
    for (const KeptStream kept : read(Gil::kKeep, [&] { return snapshot_->kept_streams(); })) {
      table.insert(table.end(),
                   {static_cast<int64_t>(kept.number),
                    static_cast<int64_t>(kept.number_in_checkpoint), kept.mid_episode});
    }
    return to_array(table, NPY_INT64);
  }

  nb::tuple steps(Id first, Id end, size_t max_bytes, const Columns& columns,
                  LogExporter* exporter) {
    auto [count, members] = read(gil_for_long_read(), [&] {
      return snapshot_->steps({first, end}, max_bytes, columns, exporter);
    });
    return nb::make_tuple(count, to_list(std::move(members)));
  }
  void measure(Id first, Id end, LogExporter& exporter) {
    read(gil_for_long_read(), [&] { snapshot_->measure({first, end}, exporter); });
  }
  nb::list totals(const LogExporter& exporter) {
    nb::list all;
    for (const auto [entries, bytes] :
         read(Gil::kKeep, [&] { return exporter.totals(store_->format); })) {
      all.append(nb::make_tuple(entries, bytes));
    }
    return all;
  }
  nb::list rows(nb::handle id_array, const Columns& columns) {
    const auto ids = read_integers(id_array);
    return to_list(read(gil_for_long_read(), [&] { return snapshot_->rows(ids, columns); }));
  }
  bool has_marks() const { return snapshot_->has_marks(); }
  // The rest keep the GIL: they are short, and getting it back from a busy thread takes
  // milliseconds.
  nb::list priorities(Id first, Id end) {
    return to_list(read(Gil::kKeep, [&] { return snapshot_->priorities({first, end}); }));
  }
  nb::list marks(Id first, Id end) {
    return to_list(read(Gil::kKeep, [&] { return snapshot_->marks({first, end}); }));
  }
  Id oldest_new_item(Rewrites::Epoch since) {
    return read(Gil::kKeep, [&] { return store_->rewrites.oldest_new_item(since); });
  }
  nb::object rewritten(Id first, Id end, Rewrites::Epoch since) {
    return to_array(read(Gil::kKeep, [&] { return snapshot_->rewritten({first, end}, since); }),
                    NPY_INT64);
  }
  void release_before(Id id) {
    read(Gil::kKeep, [&] { snapshot_->release_before(id); });
  }

  Rewrites::Epoch epoch = 0;  // the epoch that this snapshot began, or 0

 private:
  // Every long read but the first lets others have the lock before it.
  Gil gil_for_long_read() {
    return std::exchange(has_read_, true) ? Gil::kReleaseAndYield : Gil::kRelease;
  }

  template <class Work>
  std::invoke_result_t<Work> read(Gil gil, Work work) {
    if (closed_) fail("the snapshot is closed");
    return with_lock(*store_, gil, work);
  }

  std::shared_ptr<Store> store_;
  std::optional<Snapshot> snapshot_;
  bool pauses_ = false, closed_ = false, has_read_ = false;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<LogExporter>(module, "LogExporter").def(nb::init<>()).def(nb::init<LogExporter>());

  nb::class_<LockingSnapshot>(module, "Snapshot")
      .def(nb::init<std::shared_ptr<Store>, Streams*, const std::vector<uint32_t>&, uint32_t, bool,
                    bool>(),
           "store"_a, "own"_a.none(), "names"_a, "name_count"_a, "pauses"_a, "begins_epoch"_a)
      // These two run no Python code, so Ctrl-C can't keep `close` from ending the save.
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](LockingSnapshot& self, nb::args) { self.close(); })
      .def_ro("epoch", &LockingSnapshot::epoch)
      .def("resume_state", &LockingSnapshot::resume_state)
      .def("open_steps", &LockingSnapshot::open_steps)
      .def("names", &LockingSnapshot::names)
      .def("kept_streams", &LockingSnapshot::kept_streams)
      .def("steps", &LockingSnapshot::steps, "first"_a, "end"_a, "max_bytes"_a, "columns"_a,
           "logs"_a.none())
      .def("measure", &LockingSnapshot::measure)
      .def("totals", &LockingSnapshot::totals)
      .def("rows", &LockingSnapshot::rows)
      .def("priorities", &LockingSnapshot::priorities)
      .def_prop_ro("has_marks", &LockingSnapshot::has_marks)
      .def("marks", &LockingSnapshot::marks)
      .def("oldest_new_item", &LockingSnapshot::oldest_new_item)
      .def("rewritten", &LockingSnapshot::rewritten)
      .def("release_before", &LockingSnapshot::release_before);
}

}  // namespace relive::binding
