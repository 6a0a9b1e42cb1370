// A step's chance halves with every `half_life` steps of age.
#pragma once

#include <cmath>
#include <numbers>

#include "samplers/sampler.hpp"

namespace relive {

class Recent final : public Sampler {
 public:
  Recent(const StoredSteps& steps, double half_life)
      : Sampler(steps), rate_(std::numbers::ln2 / half_life) {
    if (!(rate_ > 0 && std::isfinite(rate_))) fail("half_life is out of range");
  }

  void draw(Random& random, std::span<Id> ids, bool needs_next_obs) override {
    if (drawable_.allows_all(needs_next_obs)) return draw_up_to(ring_.head() - 1, random, ids);
    // Rejection goes on until it has cost about as much as listing the drawable steps.
    const size_t count = drawable_.count(needs_next_obs);
    const Id newest = drawable_.id_at_rank(count - 1, needs_next_obs);
    ids = draw_by_rejection(
        ids, count, [&](std::span<Id> part) { draw_up_to(newest, random, part); },
        [&](Id id) { return drawable_.allows(id, needs_next_obs); });
    if (!ids.empty()) draw_among(random, ids, candidates(needs_next_obs), needs_next_obs);
  }

 private:
  // Draws among the steps up to `newest`. A step's age is geometric: it is the integer part of an
  // exponential variable, whose range is limited to the stored steps.
  void draw_up_to(Id newest, Random& random, std::span<Id> ids) const {
    const auto size = static_cast<double>(newest + 1 - ring_.tail());
    const double covered = -std::expm1(-rate_ * size);
    for (Id& id : ids) {
      const double age = -std::log1p(-covered * random.fraction()) / rate_;
      id = newest - static_cast<Id>(std::min(age, size - 1));
    }
  }

  // The likeliest steps are too new to anchor a full sequence, so this proposes only steps up to
  // the newest anchor.
  void draw_rare_anchors(Random& random, std::span<Id> ids, const FullSequences& full) override {
    const Id newest = full.newest();
    ids = draw_by_rejection(
        ids, 8 * ids.size() + ring_.size() / 16,
        [&](std::span<Id> part) { draw_up_to(newest, random, part); },
        [&](Id id) { return is_drawable_anchor(id, full); });
    if (!ids.empty()) Sampler::draw_rare_anchors(random, ids, full);
  }

  void relative_probabilities(std::span<const Id> ids, bool, std::span<double> out) const override {
    for (size_t entry = 0; entry < ids.size(); ++entry) {
      out[entry] = std::exp(-rate_ * static_cast<double>(ids.back() - ids[entry]));
    }
  }

  double rate_;
};

}  // namespace relive
