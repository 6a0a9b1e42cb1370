// A step's chance halves with every `half_life` steps of age.
#pragma once

#include <cmath>
#include <numbers>

#include "samplers/sampler.hpp"

namespace relive {

class Recent final : public Sampler {
 public:
  Recent(const Ring& ring, double half_life) : Sampler(ring), rate_(std::numbers::ln2 / half_life) {
    if (!(rate_ > 0 && std::isfinite(rate_))) fail("half_life is out of range");
  }

  // The whole part of an exponential variable, cut off at the oldest step, is geometric.
  void draw(Random& random, std::span<Id> ids) override {
    const auto size = static_cast<double>(ring_.size());
    const double covered = -std::expm1(-rate_ * size);
    for (Id& id : ids) {
      const double age = -std::log1p(-covered * random.fraction()) / rate_;
      id = ring_.head() - 1 - static_cast<Id>(std::min(age, size - 1));
    }
  }

 private:
  void relative_probabilities(std::span<const Id> ids, std::span<double> out) const override {
    for (size_t entry = 0; entry < ids.size(); ++entry) {
      out[entry] = std::exp(-rate_ * static_cast<double>(ids.back() - ids[entry]));
    }
  }

  double rate_;
};

}  // namespace relive
