#include "binding/reader.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding/locking.hpp"
#include "binding/picks.hpp"

namespace relive::binding {
namespace {

std::vector<Output> outputs_of(const Reader::OutputList& list) {
  std::vector<Output> outputs;
  for (const auto& [rows, kind, column, dtype, shape, offsets] : list) {
    outputs.push_back({rows, kind, column, offsets});
  }
  return outputs;
}

std::vector<Offsets> offsets_of(const Reader::OffsetList& list) {
  std::vector<Offsets> offsets;
  for (const auto& [timeline, values] : list) offsets.push_back({timeline, values});
  return offsets;
}

// `steps` is as `read_picks` takes it. `view` is a SequenceShape, a GoalRule or None.
nb::object read_for_python(Reader& reader, nb::handle steps, size_t n_step, double gamma,
                           double beta, nb::handle view) {
  Request request{read_picks(steps, reader.store()), n_step, gamma, beta, {}, {}};
  if (nb::isinstance<SequenceShape>(view)) {
    request.sequence = nb::cast<SequenceShape>(view);
  } else if (!view.is_none()) {
    request.goals = nb::cast<GoalRule>(view);
  }
  return reader.read(request);
}

}  // namespace

Reader::Reader(std::shared_ptr<Store> store, const OutputList& outputs, nb::handle pattern,
               const OffsetList& offsets, bool needs_next_obs)
    : query_(std::move(store), outputs_of(outputs), offsets_of(offsets), needs_next_obs),
      nesting_(pattern, outputs.size()) {
  for (const auto& [rows, kind, column, dtype, shape, list] : outputs) {
    const Output output{rows, kind, column, list};
    if (types_.emplace_back(dtype, shape).bytes != query_.entry_bytes(output)) {
      fail("an output's size is off");
    }
    const bool is_of_rows = kind < OutputKind::kFrameData && kind != OutputKind::kSubstituteRow &&
                            kind != OutputKind::kSubstituteStep;
    const bool is_an_end = rows == RowSet::kFirst || rows == RowSet::kLast;
    forms_.push_back({.is_item_data = kind == OutputKind::kItemData,
                      .per_step = is_an_end && is_of_rows,
                      .offsets = rows == RowSet::kOffset && is_of_rows ? query_.width(output) : 0});
  }
}

nb::object Reader::read(const Request& request) {
  const size_t width = request.sequence ? request.sequence->width() : 1;
  const size_t count = count_of(request.steps);
  const double work = static_cast<double>(count) * static_cast<double>(width) *
                      (static_cast<double>(query_.row_bytes()) +
                       static_cast<double>(request.n_step) * static_cast<double>(kCacheLine));
  std::vector<Result> results =
      with_lock(query_.store(),
                release_if(work > kLongCopy || std::holds_alternative<All>(request.steps) ||
                           last_item_bytes_ > kLongCopy),
                [&] { return query_.run(request); });

  std::vector<nb::object> arrays;
  arrays.reserve(results.size());
  last_item_bytes_ = 0;
  for (auto& [memory, entries] : results) {
    const size_t output = arrays.size();
    const auto [is_item_data, per_step, offsets] = forms_[output];
    if (is_item_data) last_item_bytes_ += entries;
    const size_t time = request.sequence && per_step ? width : offsets;
    const bool has_time = time > 0 && entries == count * time;
    const npy_intp leading[] = {static_cast<npy_intp>(has_time ? count : entries),
                                static_cast<npy_intp>(time)};
    arrays.push_back(wrap_array(std::move(memory), {leading, has_time ? 2u : 1u}, types_[output]));
  }
  return nesting_.build(arrays);
}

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
      .value("OFFSET", RowSet::kOffset);
  nb::enum_<Timeline>(module, "Timeline")
      .value("FROM_FIRST_STEP", Timeline::kFromFirstStep)
      .value("FROM_LAST_STEP", Timeline::kFromLastStep)
      .value("FROM_OBS", Timeline::kFromObs)
      .value("FROM_NEXT_OBS", Timeline::kFromNextObs);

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
      .value("ENDS", OutputKind::kEnds)
      .value("STREAM", OutputKind::kStream)
      .value("IS_PAD", OutputKind::kIsPad)
      .value("SUBSTITUTE_ROW", OutputKind::kSubstituteRow)
      .value("SUBSTITUTE_STEP", OutputKind::kSubstituteStep)
      .value("USES", OutputKind::kUses)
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
      .def(nb::init<std::shared_ptr<Store>, const Reader::OutputList&, nb::handle,
                    const Reader::OffsetList&, bool>(),
           "store"_a, "outputs"_a, "pattern"_a, "offsets"_a = nb::tuple(),
           "needs_next_obs"_a = false)
      .def("read", read_for_python, "steps"_a.none(), "n_step"_a, "gamma"_a, "beta"_a,
           "view"_a.none());
}

}  // namespace relive::binding
