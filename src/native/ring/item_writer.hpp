// Moves the ragged fields of steps into the item log, and references to them into the rows.
#pragma once

#include <utility>

#include "ring/item_log.hpp"
#include "ring/steps.hpp"

namespace relive {

// Each public method does for items what its namesake in `FrameWriter` does for frames. `log_step`
// matches `FrameWriter::log`.
class ItemWriter {
 public:
  ItemWriter(Allocator& allocator, const RowFormat& format, size_t capacity)
      : log(allocator),
        format_(format),
        max_age_(static_cast<Id>(capacity / 16)),
        logged_(format.columns.size()) {}

  void reserve(const Steps& steps) {
    size_t bytes = 0;
    for (const auto [obs, next_obs, unit] : format_.item_fields) {
      bytes += checked_bytes(steps.items.at(obs), steps.count, unit);
      if (next_obs != obs) bytes += checked_bytes(steps.items.at(next_obs), steps.count, unit);
    }
    log.reserve(bytes);
  }

  bool log_step(const Steps& steps, size_t row, Id id, const std::byte* previous) {
    bool continues = true;
    for (const auto [obs, next_obs, unit] : format_.item_fields) {
      const Bytes obs_item = steps.items[obs][row];
      const LogRef before = previous ? format_.refs_in(previous, next_obs)[0] : LogRef{};
      const bool follows = log.equals(before, obs_item);
      if (next_obs == obs) {
        logged_[obs] = store(obs_item, id, follows && may_repeat(before, id), before);
        continue;
      }
      continues &= follows;
      const LogRef own = logged_[obs] = store(obs_item, id, follows, before);
      const Bytes next_obs_item = steps.items[next_obs][row];
      logged_[next_obs] =
          store(next_obs_item, id, may_repeat(own, id) && log.equals(own, next_obs_item), own);
    }
    return continues;
  }

  void write_references(std::byte* row) const {
    for (const auto [obs, next_obs, unit] : format_.item_fields) {
      for (const size_t column : {obs, next_obs}) {
        std::memcpy(row + format_.columns[column].offset, &logged_[column], sizeof(LogRef));
      }
    }
  }

  void release(const std::byte* row) {
    for (const auto [obs, next_obs, unit] : format_.item_fields) {
      log.release(format_.refs_in(row, obs)[0]);
      if (next_obs != obs) log.release(format_.refs_in(row, next_obs)[0]);
    }
  }

  // Gives a stored step a new item. The log must have room for it.
  void replace(std::byte* row, size_t column, Bytes bytes, Id head) {
    const LogRef before = format_.refs_in(row, column)[0], after = log.append(bytes, head);
    std::memcpy(row + format_.columns[column].offset, &after, sizeof after);
    replaced_.push_back(before);
  }
  // Frees the old items. Until then a repair can still go back to them.
  void release_replaced() {
    for (const LogRef item : std::exchange(replaced_, {})) log.release(item);
  }

  static size_t checked_bytes(std::span<const Bytes> items, size_t count, size_t unit) {
    if (items.size() != count) fail("a ragged field lacks items");
    size_t bytes = 0;
    for (const Bytes item : items) {
      if (item.size() > kMaxItemBytes || item.size() % unit != 0) {
        fail("an item can't have ", item.size(), " bytes");
      }
      bytes += item.size();
    }
    return bytes;
  }

  ItemLog log;

 private:
  // Whether the step `id` may share an item that merely repeats. A small item that was shared for
  // ever would pin a whole page, so it is copied afresh once it is old.
  bool may_repeat(LogRef item, Id id) const {
    return item.bytes >= ItemLog::kPageBytes || log.age(item, id) <= max_age_ || log.is_open(item);
  }

  // Returns a reference to `equal` if `is_shared`, and otherwise to a new copy of `bytes`.
  LogRef store(Bytes bytes, Id id, bool is_shared, LogRef equal) {
    if (!is_shared) return log.append(bytes, id);
    log.hold(equal);
    return equal;
  }

  const RowFormat& format_;
  const Id max_age_;
  std::vector<LogRef> logged_;  // for each column
  std::vector<LogRef> replaced_;
};

}  // namespace relive
