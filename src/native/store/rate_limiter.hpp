// Keeps draws and adds in step.
//
//   lead = samples_per_insert * (added - min_size) - sampled
//
// A call has to wait if its first step would take the lead past the tolerance. The size of the call
// doesn't matter: if it did, small calls would starve large ones, and short episodes would be drawn
// more often than long ones.
#pragma once

#include <iomanip>

#include "ring/ring.hpp"

namespace relive {

struct RateLimit {
  double samples_per_insert;
  size_t min_size;
  double tolerance;
};

class RateLimiter {
 public:
  RateLimiter(Allocator& allocator, const RateLimit& limit, const Ring& ring,
              const int64_t& sampled)
      : limit_(limit), ring_(ring), sampled_(sampled), offset_(allocator, "rate offset") {}

  // These two throw RateLimited if the call has to wait.
  void check_add() const {
    if (ring_.size() < limit_.min_size) return;
    if (lead() + limit_.samples_per_insert > limit_.tolerance)
      fail_limited("an add needs more draws");
  }

  void check_draw() const {
    if (ring_.size() < limit_.min_size) {
      fail<RateLimited>("a draw needs min_size=", limit_.min_size, " steps, and the buffer holds ",
                        ring_.size());
    }
    if (lead() - 1 < -limit_.tolerance) fail_limited("a draw needs more adds");
  }

  // Brings the lead within the tolerance after a load. The checkpoint may come from a run at
  // another rate, which the new run need not make up for.
  void reset_lead() {
    const double to_fill =
        static_cast<double>(limit_.min_size - std::min(limit_.min_size, ring_.size()));
    const double when_ready = lead() + limit_.samples_per_insert * to_fill;
    *offset_ += when_ready - std::clamp(when_ready, -limit_.tolerance, limit_.tolerance);
  }

 private:
  double lead() const {
    const auto past_minimum = static_cast<double>(ring_.head() - static_cast<Id>(limit_.min_size));
    return limit_.samples_per_insert * past_minimum - static_cast<double>(sampled_) - *offset_;
  }

  [[noreturn]] void fail_limited(const char* need) const {
    fail<RateLimited>(std::setprecision(12), need, " first. With ", ring_.head(),
                      " steps added and ", sampled_, " sampled, the lead is ", lead());
  }

  const RateLimit limit_;
  const Ring& ring_;
  const int64_t& sampled_;
  Record<double> offset_;  // how much of the lead `reset_lead` has forgiven
};

}  // namespace relive
