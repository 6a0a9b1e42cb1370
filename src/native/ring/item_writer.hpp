// Moves the ragged fields of steps into the item log, and references to them into the rows.
#pragma once

#include "ring/item_log.hpp"
#include "ring/steps.hpp"

namespace relive {

// Its methods are those of `FrameWriter`.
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
      bytes += checked_bytes(steps, obs, unit);
      if (next_obs != obs) bytes += checked_bytes(steps, next_obs, unit);
    }
    log.reserve(bytes);
  }

  bool log_step(const Steps& steps, size_t row, Id id, const std::byte* previous) {
    bool continues = true;
    for (const auto [obs, next_obs, unit] : format_.item_fields) {
      const Bytes first = steps.items[obs][row];
      const LogRef before = previous ? format_.refs_in(previous, next_obs)[0] : LogRef{};
      const bool follows = log.equals(before, first);
      if (next_obs == obs) {
        logged_[obs] = store(first, id, follows && may_repeat(before, id), before);
        continue;
      }
      continues &= follows;
      const LogRef own = logged_[obs] = store(first, id, follows, before);
      const Bytes second = steps.items[next_obs][row];
      logged_[next_obs] = store(second, id, may_repeat(own, id) && log.equals(own, second), own);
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

  ItemLog log;

 private:
  static size_t checked_bytes(const Steps& steps, size_t column, size_t unit) {
    if (steps.items.at(column).size() != steps.count) fail("a ragged field lacks items");
    size_t bytes = 0;
    for (const Bytes item : steps.items[column]) {
      if (item.size() > kMaxItemBytes || item.size() % unit != 0) {
        fail("an item can't have ", item.size(), " bytes");
      }
      bytes += item.size();
    }
    return bytes;
  }

  // A small item that went on being shared would pin a whole page, so now and then it is copied.
  bool may_repeat(LogRef item, Id id) const {
    return item.bytes >= ItemLog::kPageBytes || log.age(item, id) <= max_age_ || log.is_open(item);
  }

  LogRef store(Bytes bytes, Id id, bool is_shared, LogRef equal) {
    if (!is_shared) return log.append(bytes, id);
    log.hold(equal);
    return equal;
  }

  const RowFormat& format_;
  const Id max_age_;
  std::vector<LogRef> logged_;  // for each column
};

}  // namespace relive
