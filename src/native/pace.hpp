// Keeps draws and adds in step.
//
//   lead = samples_per_insert * (added - min_size) - sampled
//
// A call that would take the lead past the tolerance, either way, is held back.
#pragma once

#include <iomanip>

#include "ring.hpp"

namespace relive {

struct RateLimit {
  double samples_per_insert;
  size_t min_size;
  double tolerance;
};

class Pace {
 public:
  Pace(Allocator& allocate, const RateLimit& limit, const Ring& ring, const int64_t& sampled)
      : limit_(limit), ring_(ring), sampled_(sampled), forgiven_(allocate, "pace") {}

  void admit_add(size_t steps) const {
    if (ring_.size() < limit_.min_size) return;
    const double change = limit_.samples_per_insert * static_cast<double>(steps);
    require_fit("an add", steps, change);
    if (lead() + change > limit_.tolerance) hold_back("an add", steps, "draws");
  }

  void admit_draw(size_t steps) const {
    const auto change = static_cast<double>(steps);
    require_fit("a draw", steps, change);
    if (ring_.size() < limit_.min_size) {
      fail<HeldBack>("a draw needs min_size=", limit_.min_size, " steps, and the buffer holds ",
                     ring_.size());
    }
    if (lead() - change < -limit_.tolerance) hold_back("a draw", steps, "adds");
  }

  // A checkpoint may come from a run at another pace, which this one need not make up for.
  void forgive_the_past() {
    const double to_fill =
        static_cast<double>(limit_.min_size - std::min(limit_.min_size, ring_.size()));
    const double when_ready = lead() + limit_.samples_per_insert * to_fill;
    *forgiven_ += when_ready - std::clamp(when_ready, -limit_.tolerance, limit_.tolerance);
  }

 private:
  double lead() const {
    const auto past_minimum = static_cast<double>(ring_.head() - static_cast<Id>(limit_.min_size));
    return limit_.samples_per_insert * past_minimum - static_cast<double>(sampled_) - *forgiven_;
  }

  void require_fit(const char* call, size_t steps, double change) const {
    if (change > 2 * limit_.tolerance) {
      fail(std::setprecision(12), call, " of ", steps,
           " steps would wait for ever: it moves the balance by ", change,
           " samples, and the limit's tolerance allows ", 2 * limit_.tolerance, " from end to end");
    }
  }

  [[noreturn]] void hold_back(const char* call, size_t steps, const char* others) const {
    fail<HeldBack>(std::setprecision(12), call, " of ", steps, " steps needs more ", others,
                   " first. With ", ring_.head(), " steps added and ", sampled_,
                   " sampled, adds lead by ", lead(), " samples");
  }

  const RateLimit limit_;
  const Ring& ring_;
  const int64_t& sampled_;
  Record<double> forgiven_;
};

}  // namespace relive
