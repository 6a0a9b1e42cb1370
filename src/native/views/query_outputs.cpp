// A query's outputs: their sizes, and the making of those that aren't plain copies of a column.
#include <numeric>

#include "views/query.hpp"

namespace relive {
namespace {

template <class T, class Source, class Convert>
Result convert_each(const Source& source, size_t count, Convert convert) {
  Result result{allocate_result(source.size() * sizeof(T)), count};
  std::transform(source.begin(), source.end(), reinterpret_cast<T*>(result.memory.get()), convert);
  return result;
}

template <class T, class Source>
Result copy_as(const Source& source, size_t count) {
  return convert_each<T>(source, count, [](auto value) { return static_cast<T>(value); });
}

Result test_flag(std::span<const uint32_t> flags, Flag flag) {
  return convert_each<bool>(flags, flags.size(),
                            [flag](uint32_t set) { return (set & flag) != 0; });
}

}  // namespace

size_t Query::entry_bytes(const Output& output) const {
  switch (output.kind) {
    case OutputKind::kColumn:
      if (store_->format.compressed && store_->format.frame_field_of(output.column)) {
        fail("the kernel can't decode frames");
      }
      if (store_->format.item_field_of(output.column)) fail("a ragged field is no plain column");
      return store_->format.value_bytes(output.column);
    case OutputKind::kFrameNumbers:
      return frame_field_for(output).stack.frames * sizeof(int64_t);
    case OutputKind::kFrameData:
    case OutputKind::kItemData:
      return 1;
    case OutputKind::kFrameSizes:
    case OutputKind::kItemOffsets:
      return sizeof(int64_t);
    case OutputKind::kReturn:
      return store_->format.columns[0].bytes;
    case OutputKind::kId:
    case OutputKind::kSteps:
    case OutputKind::kStart:
    case OutputKind::kSubstituteRow:
    case OutputKind::kSubstituteStep:
    case OutputKind::kStream:
    case OutputKind::kUses:
      return sizeof(int64_t);
    case OutputKind::kDiscount:
    case OutputKind::kWeight:
    case OutputKind::kProbability:
      return sizeof(float);
    case OutputKind::kTerminated:
    case OutputKind::kTruncated:
    case OutputKind::kIsFirst:
    case OutputKind::kIsLast:
    case OutputKind::kValid:
    case OutputKind::kIsPad:
    case OutputKind::kEnds:
      return sizeof(bool);
  }
  fail("unknown kind of output");
}

const FrameField& Query::frame_field_for(const Output& output) const {
  const FrameField* field = store_->format.frame_field_of(output.column);
  if (!field) fail("column ", output.column, " has no frames");
  return *field;
}

// Calls `visit(entry, reference)` on the `count` references of each row that isn't padding, and
// then on those of the substitutes.
template <class Visit>
void Query::for_each_reference(const Output& output, size_t count, Visit visit) const {
  const auto visit_row = [&](size_t row, Id id, size_t column) {
    size_t entry = row * count;
    for (const LogRef reference : store_->format.refs_in(store_->ring.row(id), column)) {
      visit(entry++, reference);
    }
  };
  const auto ids = ids_of(set_of(output));
  for (size_t row = 0; row < ids.size(); ++row) {
    if (ids[row] != kPadding) visit_row(row, ids[row], output.column);
  }
  const auto& [rows, steps] = scratch_.sets[set_of(output)].substitutes;
  const auto other = store_->format.other_side(output.column);
  for (size_t entry = 0; other && entry < rows.size(); ++entry) {
    visit_row(static_cast<size_t>(rows[entry]), steps[entry], *other);
  }
}

Result Query::fill_items(const Output& output) {
  const ItemField* field = store_->format.item_field_of(output.column);
  if (!field) fail("column ", output.column, " has no items");
  std::vector<LogRef> items(ids_of(set_of(output)).size());
  for_each_reference(output, 1, [&](size_t row, LogRef item) { items[row] = item; });
  if (output.kind == OutputKind::kItemOffsets) {
    std::vector<int64_t> offsets{0};
    const auto unit = static_cast<uint32_t>(std::min(field->unit, kMaxItemBytes));
    for (const LogRef item : items) offsets.push_back(offsets.back() + item.bytes / unit);
    return copy_as<int64_t>(offsets, offsets.size());
  }
  for (const LogRef item : items) scratch_.item_bytes += item.bytes;
  if (scratch_.item_bytes > kMaxBatchBytes) {
    fail("a batch with ", scratch_.item_bytes, " bytes of ragged fields is past the limit of ",
         kMaxBatchBytes >> 30, " GiB");
  }
  auto [data, bytes] = store_->items->log.copy_out(items);
  return {std::move(data), bytes};
}

Result Query::fill_from_table(const Output& output) {
  const FrameField& field = frame_field_for(output);
  FrameTable& table = scratch_.tables[&field];
  const auto& frames = table.frames();
  if (output.kind == OutputKind::kFrameSizes) {
    return convert_each<int64_t>(frames, frames.size(), [](LogRef frame) { return frame.bytes; });
  }
  if (output.kind == OutputKind::kFrameData) {
    auto [data, bytes] = store_->frames.copy_out(frames);
    return {std::move(data), bytes};
  }
  const auto ids = ids_of(set_of(output));
  Result result{allocate_result(ids.size() * entry_bytes(output)), ids.size()};
  auto* out = reinterpret_cast<int64_t*>(result.memory.get());
  std::fill_n(out, ids.size() * field.stack.frames, kPadding);
  for_each_reference(output, field.stack.frames,
                     [&](size_t entry, LogRef frame) { out[entry] = table.number(frame); });
  return result;
}

// Corrects a kValid or kIsFirst output for opening rows. An opening row is valid, and is its
// episode's first row in place of the step that follows it.
Result Query::mark_opening_rows(const Output& output, Result flags) const {
  if (!scratch_.has_opening_rows || output.rows != RowSet::kFirst) return flags;
  bool* const marks = reinterpret_cast<bool*>(flags.memory.get());
  if (output.kind == OutputKind::kIsFirst) std::fill_n(marks, flags.count, false);
  for (const int64_t row : scratch_.sets[set_of(output)].substitutes.rows) marks[row] = true;
  return flags;
}

// Computes an output that isn't a plain copy of a column.
Result Query::derive(const Output& output) {
  const auto ids = ids_of(set_of(output));
  const Found& found = scratch_.sets[set_of(output)];
  const auto& flags = found.flags;
  const Windows& windows = scratch_.windows;
  switch (output.kind) {
    case OutputKind::kColumn:
      break;
    case OutputKind::kFrameNumbers:
    case OutputKind::kFrameData:
    case OutputKind::kFrameSizes:
      return fill_from_table(output);
    case OutputKind::kItemData:
    case OutputKind::kItemOffsets:
      return fill_items(output);
    case OutputKind::kId:
      return copy_as<Id>(ids, ids.size());
    case OutputKind::kTerminated:
      return test_flag(flags, kTerminated);
    case OutputKind::kTruncated:
      return test_flag(flags, kTruncated);
    case OutputKind::kIsFirst:
      return mark_opening_rows(output, test_flag(flags, kIsFirst));
    case OutputKind::kIsLast:
      return test_flag(flags, kIsLast);
    case OutputKind::kValid:
      return mark_opening_rows(
          output, convert_each<bool>(ids, ids.size(), [](Id id) { return id != kPadding; }));
    case OutputKind::kEnds:
      return convert_each<uint8_t>(ids, ids.size(), [&](Id id) {
        if (id == kPadding) return uint8_t{0};
        const uint32_t end = store_->ring.header(id).flags & (kIsLast | kCut | kNoNextObs);
        return static_cast<uint8_t>(end | (store_->drawable.was_retired(id) ? kEndsRetired : 0));
      });
    case OutputKind::kStream:
      return convert_each<int64_t>(ids, ids.size(), [&](Id id) {
        return id == kPadding ? 0 : int64_t{store_->ring.header(id).stream};
      });
    case OutputKind::kIsPad:
      return copy_as<bool>(found.is_pad, found.is_pad.size());
    case OutputKind::kSubstituteRow:
      return copy_as<int64_t>(found.substitutes.rows, found.substitutes.rows.size());
    case OutputKind::kSubstituteStep:
      return copy_as<Id>(found.substitutes.steps, found.substitutes.steps.size());
    case OutputKind::kUses:
      return copy_as<int64_t>(scratch_.uses, scratch_.uses.size());
    case OutputKind::kSteps:
      return copy_as<int64_t>(windows.steps, windows.steps.size());
    case OutputKind::kStart: {
      if (!windows.shared_steps.empty())
        return copy_as<int64_t>(windows.starts, windows.starts.size());
      std::vector<int64_t> starts(windows.steps.size());
      std::exclusive_scan(windows.steps.begin(), windows.steps.end(), starts.begin(), int64_t{0});
      return copy_as<int64_t>(starts, starts.size());
    }
    case OutputKind::kReturn:
      return copy_as<float>(windows.returns, windows.steps.size());
    case OutputKind::kDiscount:
      return copy_as<float>(windows.discounts, windows.discounts.size());
    case OutputKind::kWeight:
      return copy_as<float>(scratch_.weights, scratch_.weights.size());
    case OutputKind::kProbability:
      return copy_as<float>(scratch_.probabilities, scratch_.probabilities.size());
  }
  fail("unknown kind of output");
}

}  // namespace relive
