// A prepared read, whose results come back as nested NumPy arrays.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding/locking.hpp"
#include "binding/nesting.hpp"
#include "views/query.hpp"

namespace relive::binding {
namespace {

using OutputList =
    std::vector<std::tuple<RowSet, OutputKind, size_t, nb::handle, std::vector<npy_intp>>>;

std::vector<Output> outputs_of(const OutputList& list) {
  std::vector<Output> outputs;
  for (const auto& [rows, kind, column, dtype, shape] : list) {
    outputs.push_back({rows, kind, column});
  }
  return outputs;
}

class Reader {
 public:
  Reader(std::shared_ptr<Store> store, const OutputList& outputs, nb::handle pattern)
      : query_(std::move(store), outputs_of(outputs)), nesting_(pattern, outputs.size()) {
    for (const auto& [rows, kind, column, dtype, shape] : outputs) {
      if (types_.emplace_back(dtype, shape).bytes != query_.entry_bytes({rows, kind, column})) {
        fail("an output's size is off");
      }
      const bool is_an_end = rows == RowSet::kFirst || rows == RowSet::kLast;
      is_item_data_.push_back(kind == OutputKind::kItemData);
      per_step_.push_back(is_an_end && kind < OutputKind::kFrameData);
    }
  }

  // `steps` is a number to draw, or an array of ids. `view` is a SequenceShape, a GoalRule or None.
  nb::object read(nb::handle steps, size_t n_step, double gamma, double beta, nb::handle view) {
    Request request{Draw{}, n_step, gamma, beta, {}, {}};
    if (nb::isinstance<SequenceShape>(view)) {
      request.sequence = nb::cast<SequenceShape>(view);
    } else if (!view.is_none()) {
      request.goals = nb::cast<GoalRule>(view);
    }
    const size_t width = request.sequence ? request.sequence->width() : 1;
    size_t count;
    if (nb::try_cast(steps, count, false)) {
      request.steps = Draw{count};
    } else {
      count = request.steps.emplace<std::vector<Id>>(read_integers(steps)).size();
    }
    const double work = static_cast<double>(count) * static_cast<double>(width) *
                        (static_cast<double>(query_.row_bytes()) +
                         static_cast<double>(n_step) * static_cast<double>(kCacheLine));
    std::vector<Result> results =
        with_lock(query_.store(), release_if(work > kLongCopy || last_item_bytes_ > kLongCopy),
                  [&] { return query_.run(request); });

    std::vector<nb::object> arrays;
    arrays.reserve(results.size());
    last_item_bytes_ = 0;
    for (auto& [memory, entries] : results) {
      const size_t output = arrays.size();
      if (is_item_data_[output]) last_item_bytes_ += entries;
      const bool in_sequences = request.sequence && entries == count * width && per_step_[output];
      const npy_intp leading[] = {static_cast<npy_intp>(in_sequences ? count : entries),
                                  static_cast<npy_intp>(width)};
      arrays.push_back(
          wrap_array(std::move(memory), {leading, in_sequences ? 2u : 1u}, types_[output]));
    }
    return nesting_.build(arrays);
  }

 private:
  Query query_;
  Nesting nesting_;
  std::vector<ArrayType> types_;
  std::vector<bool> is_item_data_;
  // The size of the last read's ragged fields, which is the best guess at the next read's.
  size_t last_item_bytes_ = 0;
  std::vector<bool> per_step_;  // whether an output has an entry for each step of a sequence
};

}  // namespace

void bind_reader(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<RowSet>(module, "RowSet")
      .value("FIRST", RowSet::kFirst)
      .value("LAST", RowSet::kLast)
      .value("WINDOW", RowSet::kWindow)
      .value("COVERED", RowSet::kCovered)
      .value("ANCHOR", RowSet::kAnchor)
      .value("GOAL", RowSet::kGoal)
      .value("RELABELLED", RowSet::kRelabelled)
      .value("RELABELLED_GOAL", RowSet::kRelabelledGoal)
      .value("OPENING", RowSet::kOpening);

  nb::enum_<GoalStrategy>(module, "GoalStrategy")
      .value("future", GoalStrategy::kFuture)
      .value("final", GoalStrategy::kFinal)
      .value("episode", GoalStrategy::kEpisode)
      .value("random", GoalStrategy::kRandom);
  nb::class_<GoalRule>(module, "GoalRule").def(nb::init<GoalStrategy, double>());
  nb::class_<SequenceShape>(module, "SequenceShape")
      .def(nb::init<uint32_t, uint32_t, bool, bool, bool>())
      .def_prop_ro("width", &SequenceShape::width);

  nb::enum_<OutputKind>(module, "OutputKind")
      .value("COLUMN", OutputKind::kColumn)
      .value("ID", OutputKind::kId)
      .value("TERMINATED", OutputKind::kTerminated)
      .value("TRUNCATED", OutputKind::kTruncated)
      .value("IS_FIRST", OutputKind::kIsFirst)
      .value("IS_LAST", OutputKind::kIsLast)
      .value("VALID", OutputKind::kValid)
      .value("OPENING_ROW", OutputKind::kOpeningRow)
      .value("STEPS", OutputKind::kSteps)
      .value("START", OutputKind::kStart)
      .value("RETURN", OutputKind::kReturn)
      .value("DISCOUNT", OutputKind::kDiscount)
      .value("WEIGHT", OutputKind::kWeight)
      .value("PROBABILITY", OutputKind::kProbability)
      .value("FRAME_NUMBERS", OutputKind::kFrameNumbers)
      .value("FRAME_DATA", OutputKind::kFrameData)
      .value("FRAME_SIZES", OutputKind::kFrameSizes)
      .value("ITEM_DATA", OutputKind::kItemData)
      .value("ITEM_OFFSETS", OutputKind::kItemOffsets);

  module.attr("LONG_WINDOW") = kLongWindow;
  module.def("discounted_sums", [](nb::handle rewards, size_t width, nb::handle starts,
                                   nb::handle steps, double gamma) {
    return to_array(discounted_sums(read_floats(rewards), width, read_integers(starts),
                                    read_integers(steps), gamma),
                    NPY_DOUBLE);
  });

  nb::class_<Reader>(module, "Reader")
      .def(nb::init<std::shared_ptr<Store>, const OutputList&, nb::handle>(), "store"_a,
           "outputs"_a, "pattern"_a)
      .def("read", &Reader::read, "steps"_a, "n_step"_a, "gamma"_a, "beta"_a, "view"_a.none());
}

}  // namespace relive::binding
