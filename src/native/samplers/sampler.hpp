// What a sampler is to the store: it hears of adds and evictions, and picks ids.
#pragma once

#include <span>

#include "../episode_index.hpp"
#include "../random.hpp"

namespace relive {

class Sampler {
 public:
  explicit Sampler(const Ring& ring) : ring_(ring) {}
  virtual ~Sampler() = default;

  // Fills `ids` with stored steps, or throws NotEnoughData. The ring is not empty.
  virtual void draw(Random& random, std::span<Id> ids) = 0;

  // Backs the memory for so many more steps, after which the next two can't fail.
  virtual void reserve(size_t /*steps*/) {}
  // `error` is the step's own `priority=`, or null.
  virtual void added(Slot /*slot*/, const double* /*error*/) {}
  virtual void evicted(Slot /*slot*/) {}

  virtual size_t nbytes() const { return 0; }

 protected:
  const Ring& ring_;
};

using SamplerFactory =
    std::function<std::unique_ptr<Sampler>(const Allocator&, const Ring&, const EpisodeIndex&)>;

}  // namespace relive
