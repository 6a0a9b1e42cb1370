// The values that steps had before an update. Any process may append them, and the saver takes
// them.
#pragma once

#include <cstring>

#include "memory/block_array.hpp"
#include "ring/ring.hpp"

namespace relive {

class Journal {
 public:
  Journal(Allocator& allocator, const char* name, size_t value_bytes, size_t max_entries)
      : value_bytes_(value_bytes),
        max_entries_(max_entries),
        per_block_(std::max<size_t>(kBlockBytes / entry_bytes(), 1)),
        state_(allocator, name),
        blocks_(allocator, name, per_block_ * entry_bytes(), blocks_for(max_entries)) {}

  size_t max_entries() const { return max_entries_; }
  size_t room() const { return state_->limit - std::min(state_->limit, state_->used); }
  // Empties the journal, and lets it take up to `limit` entries.
  void reset(size_t limit) { *state_ = {0, std::min(limit, max_entries_)}; }

  // After this, so many calls of `append` can't fail.
  void reserve(size_t count) { blocks_.commit(blocks_for(state_->used + count)); }
  // Appends a step's old value. The barriers make sure that the entry is complete before it counts,
  // and counts before the caller changes the step.
  void append(Id id, const void* value) {
    std::byte* target = entry(state_->used);
    std::memcpy(target, &id, sizeof id);
    std::memcpy(target + sizeof id, value, value_bytes_);
    compiler_barrier();
    ++state_->used;
    compiler_barrier();
  }

  // Calls `visit(id, value)` on each entry, oldest first.
  template <class Visit>
  void for_each(Visit visit) {
    reserve(0);  // commits the entries that other processes have appended
    for (size_t index = 0; index < state_->used; ++index) {
      Id id;
      std::memcpy(&id, entry(index), sizeof id);
      visit(id, std::span<const std::byte>(entry(index) + sizeof id, value_bytes_));
    }
  }

 private:
  static constexpr size_t kBlockBytes = size_t{64} << 10;
  struct State {
    size_t used, limit;
  };

  size_t entry_bytes() const { return sizeof(Id) + value_bytes_; }
  size_t blocks_for(size_t entries) const { return (entries + per_block_ - 1) / per_block_; }
  std::byte* entry(size_t index) const {
    return blocks_[index / per_block_] + index % per_block_ * entry_bytes();
  }

  const size_t value_bytes_, max_entries_, per_block_;
  Record<State> state_;
  BlockArray blocks_;
};

}  // namespace relive
