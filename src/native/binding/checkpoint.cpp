// Saving a store, and restoring one.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "binding/converted_steps.hpp"
#include "binding/frame_compressor.hpp"
#include "checkpoint/restorer.hpp"
#include "checkpoint/snapshot.hpp"

namespace relive::binding {
namespace {

// For each stream of a writer: its number, its number in the checkpoint or -1, and whether it is in
// an episode.
using KeptStreams = std::vector<std::tuple<size_t, int64_t, bool>>;

// Holds changes to a store back from its construction until `close`. Draws go on.
class PausedStore {
 public:
  explicit PausedStore(std::shared_ptr<Store> store)
      : store_(std::move(store)), snapshot_(*store_) {
    const auto try_begin = [&] {
      store_->reap_dead_processes();
      state_ = snapshot_.resume_state();
      return store_->save_gate.try_begin_save();
    };
    for (; !with_lock(*store_, Gil::kKeep, try_begin); check_interrupts()) sleep_a_moment();
  }
  ~PausedStore() { close(); }

  void close() {
    if (std::exchange(closed_, true)) return;
    const WithoutGil released;
    store_->end_save();
  }

  const ResumeState& resume_state() const { return state_; }

  nb::object column(size_t column, size_t first, size_t count) {
    ResultMemory values = read([&] { return snapshot_.column(column, {first, count}); });
    return wrap_bytes(std::move(values), count * store_->layout.columns[column].bytes);
  }
  nb::object flags(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.flags({first, count}); }), NPY_UINT8);
  }
  nb::object streams(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.streams({first, count}); }), NPY_UINT32);
  }
  nb::object packed_priorities(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.packed_priorities({first, count}); }), NPY_UINT64);
  }
  // Once `streams` has numbered them all.
  KeptStreams kept_streams(Streams& streams) {
    if (&streams.store() != store_.get()) fail("these are another store's streams");
    return read([&] {
      KeptStreams kept;
      const StreamTable& table = streams.table();
      for (size_t number = 0; number < table.size(); ++number) {
        if (const uint32_t stream = table[number]) {
          kept.emplace_back(number, snapshot_.number_of(stream),
                            store_->index.is_mid_episode(stream));
        }
      }
      return kept;
    });
  }

  // The next steps' frame numbers, the sizes of the new frames, and if wanted their bytes.
  nb::tuple frames(FrameExporter& exporter, size_t steps, bool with_data) {
    std::vector<int64_t> sizes;
    ResultMemory data;
    size_t bytes = 0;
    const FrameExporter::Part part = read([&] {
      FrameExporter::Part next = exporter.next(*store_, steps);
      for (const FrameRef frame : next.new_frames) sizes.push_back(frame.bytes);
      const auto wanted = with_data ? next.new_frames : std::span<FrameRef>();
      std::tie(data, bytes) = exporter.has_items(*store_) ? store_->items->log.copy_out(wanted)
                                                          : store_->frames.copy_out(wanted);
      return next;
    });
    return nb::make_tuple(to_array(part.numbers, NPY_INT64), to_array(sizes, NPY_INT64),
                          wrap_bytes(std::move(data), bytes));
  }

 private:
  template <class Work>
  std::invoke_result_t<Work> read(Work work) {
    if (closed_) fail("the snapshot is closed");
    return with_lock(*store_, Gil::kRelease, work);
  }

  std::shared_ptr<Store> store_;
  Snapshot snapshot_;
  ResumeState state_;
  bool closed_ = false;
};

class LockingRestorer {
 public:
  LockingRestorer(std::shared_ptr<Store> store, Id first_id, Slot first_slot)
      : store_(std::move(store)), restorer_(with_lock(*store_, Gil::kKeep, [&] {
          return Restorer(*store_, first_id, first_slot);
        })) {}

  void append(size_t count, nb::tuple arrays, nb::handle streams, nb::handle is_first,
              nb::handle is_last, nb::handle is_cut, nb::handle priorities,
              FrameCompressor* compressor) {
    SavedSteps steps;
    read_converted_steps(store_->layout, count, arrays, streams, steps);
    steps.is_first = bytes_of(is_first, count);
    steps.is_last = bytes_of(is_last, count);
    steps.is_cut = bytes_of(is_cut, count);
    if (!priorities.is_none()) {
      const auto packed = read_integers(priorities);
      steps.priorities.assign(packed.begin(), packed.end());
    }
    with_compressed_frames(compressor, *store_, nullptr, steps, [&] {
      return with_lock(*store_, Gil::kRelease, [&] { return restorer_.append(steps), true; });
    });
  }

  // Returns the streams of the buffer's own writer.
  std::unique_ptr<Streams> finish(const KeptStreams& streams, const ResumeState& state) {
    std::vector<KeptStream> kept;
    for (const auto& [number, old_number, mid_episode] : streams) {
      kept.push_back({number, static_cast<size_t>(old_number), mid_episode});
    }
    return std::make_unique<Streams>(store_, with_lock(*store_, Gil::kRelease, [&] {
                                       StreamTable table = restorer_.take_streams(kept);
                                       restorer_.restore_state(state);
                                       return table;
                                     }));
  }

 private:
  std::shared_ptr<Store> store_;
  Restorer restorer_;
};

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<ResumeState>(module, "ResumeState")
      .def(nb::init<>())
      .def_rw("first_id", &ResumeState::first_id)
      .def_rw("first_slot", &ResumeState::first_slot)
      .def_rw("steps", &ResumeState::steps)
      .def_rw("sampled", &ResumeState::sampled)
      .def_rw("breaks", &ResumeState::breaks)
      .def_rw("episodes", &ResumeState::episodes)
      .def_rw("stale_updates", &ResumeState::stale_updates)
      .def_rw("random", &ResumeState::random)
      .def_rw("sampler_state", &ResumeState::sampler_state);

  nb::class_<FrameExporter>(module, "FrameExporter").def(nb::init<size_t>());

  nb::class_<PausedStore>(module, "Snapshot")
      .def(nb::init<std::shared_ptr<Store>>())
      // With no Python code in these two, Ctrl-C can't leave the store paused.
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](PausedStore& self, nb::args) { self.close(); })
      .def("resume_state", &PausedStore::resume_state, nb::rv_policy::copy)
      .def("column", &PausedStore::column)
      .def("flags", &PausedStore::flags)
      .def("streams", &PausedStore::streams)
      .def("packed_priorities", &PausedStore::packed_priorities)
      .def("kept_streams", &PausedStore::kept_streams)
      .def("frames", &PausedStore::frames);

  using namespace nb::literals;
  nb::class_<LockingRestorer>(module, "Restorer")
      .def(nb::init<std::shared_ptr<Store>, Id, Slot>())
      .def("append", &LockingRestorer::append, "count"_a, "arrays"_a, "streams"_a, "is_first"_a,
           "is_last"_a, "is_cut"_a, "priorities"_a.none(), "compressor"_a.none() = nb::none())
      .def("finish", &LockingRestorer::finish);
}

}  // namespace relive::binding
