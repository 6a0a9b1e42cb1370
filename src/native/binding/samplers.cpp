// One function for each sampler. Each returns a factory, with which a store builds its sampler.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "binding/python.hpp"
#include "samplers/descent.hpp"
#include "samplers/oldest.hpp"
#include "samplers/per_episode.hpp"
#include "samplers/proportional.hpp"
#include "samplers/rank_based.hpp"
#include "samplers/recent.hpp"
#include "samplers/shuffled.hpp"
#include "samplers/uniform.hpp"

namespace relive::binding {

void bind_samplers(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<SamplerFactory>(module, "SamplerFactory");

  module.def(
      "uniform",
      [](bool replace) -> SamplerFactory {
        return [=](Allocator&, const StoredSteps& stored) -> std::unique_ptr<Sampler> {
          if (replace) return std::make_unique<Uniform>(stored);
          return std::make_unique<UniformWithoutReplacement>(stored);
        };
      },
      "replace"_a);

  module.def(
      "proportional",
      [](double alpha, double eps, double floor, bool normalize_by_buffer) -> SamplerFactory {
        return [=](Allocator& allocator, const StoredSteps& stored) {
          const PriorityRule rule{alpha, eps, floor, normalize_by_buffer};
          return std::make_unique<Proportional>(allocator, stored, rule);
        };
      },
      "alpha"_a, "eps"_a, "floor"_a, "normalize_by_buffer"_a);

  module.def(
      "per_episode",
      [](size_t steps) -> SamplerFactory {
        return [=](Allocator&, const StoredSteps& stored) {
          return std::make_unique<PerEpisode>(stored, steps);
        };
      },
      "steps"_a);

  module.def(
      "rank_based",
      [](double alpha, bool normalize_by_buffer) -> SamplerFactory {
        return [=](Allocator& allocator, const StoredSteps& stored) {
          // The floor is the smallest normal double, so an error of 0 ranks last, and p is never 0.
          const PriorityRule rule{alpha, 0, std::numeric_limits<double>::min(),
                                  normalize_by_buffer};
          return std::make_unique<RankBased>(allocator, stored, rule);
        };
      },
      "alpha"_a, "normalize_by_buffer"_a);

  module.def(
      "recent",
      [](double half_life) -> SamplerFactory {
        return [=](Allocator&, const StoredSteps& stored) {
          return std::make_unique<Recent>(stored, half_life);
        };
      },
      "half_life"_a);

  module.def("shuffled", []() -> SamplerFactory {
    return [](Allocator& allocator, const StoredSteps& stored) {
      return std::make_unique<Shuffled>(allocator, stored);
    };
  });

  module.def("oldest", []() -> SamplerFactory {
    return [](Allocator&, const StoredSteps& stored) { return std::make_unique<Oldest>(stored); };
  });

  // For the tests: no seed can be relied on to land exactly on an edge of the tree.
  module.def(
      "pick_child",
      [](const std::array<double, kFanOut>& masses, double offset) {
        return pick_child(masses.data(), offset);
      },
      "masses"_a, "offset"_a);
}

}  // namespace relive::binding
