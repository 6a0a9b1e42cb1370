// The kernel's side of a checkpoint.
#include "../snapshot.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "common.hpp"

namespace relive::binding {
namespace {

// Holds changes to a store back from its construction until `close`. Draws go on.
class PausedStore {
 public:
  explicit PausedStore(std::shared_ptr<Store> store)
      : store_(std::move(store)), snapshot_(*store_) {
    progress_ = changing(*store_, false, [&] {
      store_->call_the_roll();
      store_->pause();
      return store_->progress();
    });
  }
  ~PausedStore() { close(); }

  void close() {
    if (std::exchange(closed_, true)) return;
    tidying(
        *store_, [&] { store_->resume(); }, [] {});  // everyone's writes depend on this
  }

  const Progress& progress() const { return progress_; }

  nb::object column(size_t column, size_t first, size_t count) {
    ResultMemory values = read([&] { return snapshot_.column(column, {first, count}); });
    return wrap_bytes(std::move(values), count * store_->layout().columns[column].bytes);
  }
  nb::object flags(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.flags({first, count}); }), NPY_UINT8);
  }
  nb::object streams(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.streams({first, count}); }), NPY_UINT32);
  }
  nb::object priority_entries(size_t first, size_t count) {
    return to_array(read([&] { return snapshot_.priority_entries({first, count}); }), NPY_UINT64);
  }
  int64_t number_of(uint32_t stream) {
    return locked(*store_, false, [&] { return snapshot_.number_of(stream); });
  }

  // The next steps' frame numbers, the sizes of the new frames, and if wanted their bytes.
  nb::tuple frames(FramePass& pass, size_t steps, bool with_data) {
    std::vector<int64_t> sizes;
    ResultMemory data;
    size_t bytes = 0;
    const FramePass::Part part = read([&] {
      FramePass::Part next = pass.next(*store_, steps);
      for (const Frame frame : next.new_frames) sizes.push_back(frame.bytes);
      std::tie(data, bytes) =
          store_->frames().copy_out(with_data ? next.new_frames : std::span<Frame>());
      return next;
    });
    return nb::make_tuple(to_array(part.numbers, NPY_INT64), to_array(sizes, NPY_INT64),
                          wrap_bytes(std::move(data), bytes));
  }

 private:
  template <class Work>
  std::invoke_result_t<Work> read(Work work) {
    if (closed_) fail("the snapshot is closed");
    return locked(*store_, true, work);
  }

  std::shared_ptr<Store> store_;
  Snapshot snapshot_;
  Progress progress_;
  bool closed_ = false;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  nb::class_<Progress>(module, "Progress")
      .def(nb::init<>())
      .def_rw("first_id", &Progress::first_id)
      .def_rw("first_slot", &Progress::first_slot)
      .def_rw("steps", &Progress::steps)
      .def_rw("sampled", &Progress::sampled)
      .def_rw("breaks", &Progress::breaks)
      .def_rw("episodes", &Progress::episodes)
      .def_rw("stale_updates", &Progress::stale_updates)
      .def_rw("random", &Progress::random)
      .def_rw("sampler_state", &Progress::sampler_state);

  nb::class_<FramePass>(module, "FramePass").def(nb::init<size_t>());

  nb::class_<PausedStore>(module, "Snapshot")
      .def(nb::init<std::shared_ptr<Store>>())
      .def("close", &PausedStore::close)
      .def("progress", &PausedStore::progress, nb::rv_policy::copy)
      .def("column", &PausedStore::column)
      .def("flags", &PausedStore::flags)
      .def("streams", &PausedStore::streams)
      .def("priority_entries", &PausedStore::priority_entries)
      .def("number_of", &PausedStore::number_of)
      .def("frames", &PausedStore::frames);
}

}  // namespace relive::binding
