// Restoring a store from a checkpoint.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "binding/converted_steps.hpp"
#include "binding/frame_compressor.hpp"
#include "checkpoint/restorer.hpp"

namespace relive::binding {
namespace {

// For each stream of a writer: its number, its number in the checkpoint or -1, and whether it is in
// an episode.
using KeptStreams = std::vector<std::tuple<size_t, int64_t, bool>>;

// A `Restorer` that takes Python's arrays, and holds the store's lock for each call.
class LockingRestorer {
 public:
  LockingRestorer(std::shared_ptr<Store> store, Id first_id, Slot first_slot)
      : store_(std::move(store)), restorer_(with_lock(*store_, Gil::kKeep, [&] {
          return Restorer(*store_, first_id, first_slot);
        })) {}

  void append(size_t count, nb::tuple arrays, nb::handle streams, nb::handle is_first,
              nb::handle ends, nb::handle priorities, nb::handle usage,
              FrameCompressor* compressor) {
    SavedSteps steps;
    read_converted_steps(store_->format, count, arrays, streams, steps);
    steps.is_first = bytes_of(is_first, count);
    steps.ends = bytes_of(ends, count);
    if (!usage.is_none()) steps.usage = read_integers(usage);
    if (!priorities.is_none()) {
      const auto packed = read_integers(priorities);
      steps.priorities.assign(packed.begin(), packed.end());
    }
    with_compressed_frames(compressor, *store_, nullptr, steps, [&] {
      return with_lock(*store_, Gil::kRelease, [&] {
        restorer_.append(steps);
        return true;
      });
    });
  }

  nb::object streams() {
    return to_array(with_lock(*store_, Gil::kKeep, [&] { return restorer_.streams(); }),
                    NPY_UINT32);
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

void bind_restorer(nb::module_& module) {
  nb::class_<ResumeState>(module, "ResumeState")
      .def(nb::init<>())
      .def_rw("first_id", &ResumeState::first_id)
      .def_rw("first_slot", &ResumeState::first_slot)
      .def_rw("steps", &ResumeState::steps)
      .def_rw("sampled", &ResumeState::sampled)
      .def_rw("breaks", &ResumeState::breaks)
      .def_rw("episodes", &ResumeState::episodes)
      .def_rw("stale_updates", &ResumeState::stale_updates)
      .def_rw("completed", &ResumeState::completed)
      .def_rw("copies", &ResumeState::copies)
      .def_rw("given_before", &ResumeState::given_before, nb::arg().none())
      .def_rw("random", &ResumeState::random)
      .def_rw("sampler_state", &ResumeState::sampler_state);

  using namespace nb::literals;
  nb::class_<LockingRestorer>(module, "Restorer")
      .def(nb::init<std::shared_ptr<Store>, Id, Slot>())
      .def("append", &LockingRestorer::append, "count"_a, "arrays"_a, "streams"_a, "is_first"_a,
           "ends"_a, "priorities"_a.none(), "usage"_a.none(), "compressor"_a.none() = nb::none())
      .def("streams", &LockingRestorer::streams)
      .def("finish", &LockingRestorer::finish);
}

}  // namespace relive::binding
