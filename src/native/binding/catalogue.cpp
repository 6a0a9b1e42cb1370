// An archive's catalogue. Pieces go in and out as three arrays: scores, first ids and lengths.
#include "archive/catalogue.hpp"

#include "binding/arrays.hpp"

namespace relive::binding {
namespace {

using Pieces = std::vector<Catalogue::Piece>;

Pieces read_pieces(nb::handle score_array, nb::handle first_array, nb::handle length_array) {
  const auto scores = read_floats(score_array);
  const auto firsts = read_integers(first_array), lengths = read_integers(length_array);
  if (scores.size() != firsts.size() || scores.size() != lengths.size()) {
    fail("the arrays of the pieces differ in length");
  }
  Pieces pieces;
  for (size_t at = 0; at < scores.size(); ++at)
    pieces.push_back({scores[at], firsts[at], lengths[at]});
  return pieces;
}

nb::tuple to_arrays(const Pieces& pieces) {
  std::vector<double> scores;
  std::vector<int64_t> firsts, lengths;
  for (const auto [score, first, length] : pieces) {
    scores.push_back(score);
    firsts.push_back(first);
    lengths.push_back(length);
  }
  return nb::make_tuple(to_array(scores, NPY_DOUBLE), to_array(firsts, NPY_INT64),
                        to_array(lengths, NPY_INT64));
}

}  // namespace

void bind_catalogue(nb::module_& module) {
  nb::class_<Catalogue>(module, "Catalogue")
      .def(nb::init<>())
      .def_prop_ro("size", &Catalogue::size)
      .def_prop_ro("steps", &Catalogue::steps)
      .def_prop_ro("nbytes", &Catalogue::nbytes)
      .def("plan",
           [](const Catalogue& self, nb::handle scores, nb::handle firsts, nb::handle lengths,
              int64_t capacity) {
             const Catalogue::Plan plan = self.plan(read_pieces(scores, firsts, lengths), capacity);
             return nb::make_tuple(to_array(plan.admitted, NPY_INT64), plan.evicted);
           })
      // Evicts and inserts in one call, so that Ctrl-C can't come between the two.
      .def("replace_lowest",
           [](Catalogue& self, size_t count, nb::handle scores, nb::handle firsts,
              nb::handle lengths) {
             const Pieces newcomers = read_pieces(scores, firsts, lengths);
             const Pieces evicted = self.evict_lowest(count);
             self.insert(newcomers);
             return to_arrays(evicted);
           })
      .def("oldest",
           [](const Catalogue& self, int64_t steps) { return to_arrays(self.oldest(steps)); })
      .def("move_oldest", &Catalogue::move_oldest)
      .def("list", [](const Catalogue& self) { return to_arrays(self.list()); });
}

}  // namespace relive::binding
