// An archive's sampler: uniform over the steps of whole episodes. The archive marks the episodes
// that it evicts as cut, so they are no longer drawn.
#pragma once

#include "samplers/sampler.hpp"

namespace relive {

class Kept final : public Sampler {
 public:
  Kept(const Ring& ring, const EpisodeIndex& index) : Sampler(ring), index_(index) {}

  // Draws by rejection, which is quick because the archive makes sure that most steps are kept.
  void draw(Random& random, std::span<Id> ids) override {
    if (index_.whole_count() == 0) fail<NotEnoughData>("the archive is empty");
    const Ring::RowLookup rows = ring_.row_lookup();
    while (!ids.empty()) {
      for (Id& id : ids) {
        id = ring_.tail() + static_cast<Id>(random.below(ring_.size()));
        prefetch(rows[id]);
      }
      size_t kept = 0;
      for (const Id id : ids) {
        ids[kept] = id;
        kept += index_.is_whole(header_of(rows[id]));
      }
      ids = ids.subspan(kept);
    }
  }

  bool counts(Id id) const override { return index_.is_whole(ring_.header(id)); }

 private:
  void relative_probabilities(std::span<const Id> ids, std::span<double> out) const override {
    std::ranges::transform(ids, out.begin(), [&](Id id) { return counts(id); });
  }

  const EpisodeIndex& index_;
};

}  // namespace relive
