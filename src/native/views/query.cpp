#include "views/query.hpp"

#include <numeric>

#include "memory/gather.hpp"

namespace relive {
namespace {

constexpr size_t kScratchBytesPerRow = 64;
constexpr size_t kMaxCachedRows = size_t{1} << 16;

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

Result test_flag(std::span<const std::byte* const> rows, Flag flag) {
  return convert_each<bool>(rows, rows.size(), [flag](const std::byte* row) {
    return row && (header_of(row).flags & flag);
  });
}

}  // namespace

Query::Query(std::shared_ptr<Store> store, std::vector<Output> outputs)
    : store_(std::move(store)), outputs_(std::move(outputs)) {
  wanted_[static_cast<size_t>(RowSet::kFirst)] = true;  // by the walk
  for (const Output& output : outputs_) {
    wanted_.at(static_cast<size_t>(output.rows)) = true;
    // Frame numbers stand for the stack that Python will make of them.
    const bool stands_for_stack = output.kind == OutputKind::kFrameNumbers;
    row_bytes_ += stands_for_stack ? frame_field_for(output).stack.bytes() : entry_bytes(output);
  }
}

size_t Query::entry_bytes(const Output& output) const {
  switch (output.kind) {
    case OutputKind::kColumn:
      if (store_->layout.compressed && store_->layout.frame_field_of(output.column)) {
        fail("the kernel can't decode frames");
      }
      return store_->layout.value_bytes(output.column);
    case OutputKind::kFrameNumbers:
      return frame_field_for(output).stack.frames * sizeof(int64_t);
    case OutputKind::kFrameData:
      return 1;
    case OutputKind::kFrameSizes:
      return sizeof(int64_t);
    case OutputKind::kReturn:
      return store_->layout.columns[0].bytes;
    case OutputKind::kId:
    case OutputKind::kSteps:
    case OutputKind::kStart:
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
      return sizeof(bool);
  }
  fail("unknown kind of output");
}

std::vector<Result> Query::run(const Request& request) {
  const Store::SavedDrawState before = store_->begin_draws();
  try {
    return draw_and_fill(request);
  } catch (...) {
    scratch_ = {};
    store_->undo_draws(before);
    throw;
  }
}

std::vector<Result> Query::draw_and_fill(const Request& request) {
  DrawState::Position draws = store_->draws.position();
  pick(request, draws.random);
  choose_rows(request, draws.random);
  weigh(request);

  std::vector<Result> results;
  results.reserve(outputs_.size());
  scratch_.tables.clear();
  bool has_goals = false;
  for (const Output& output : outputs_) {
    if (output.rows >= RowSet::kGoal && !std::exchange(has_goals, true)) locate_goals();
    results.push_back(fill(output));
  }

  if (std::holds_alternative<Draw>(request.steps)) {
    draws.steps += std::ssize(scratch_.first) - std::ranges::count(scratch_.first, kPadding);
  }
  store_->draws.move_to(draws);
  if (scratch_.first.size() + scratch_.window_steps.size() > kMaxCachedRows) scratch_ = {};
  return results;
}

void Query::pick(const Request& request, Random& random) {
  const auto& sequence = request.sequence;
  if (sequence && (sequence->length == 0 || sequence->width() > kMaxSequence)) {
    fail("a sequence's length is out of range");
  }
  if (sequence && request.goals) fail("sequences take no hindsight goals");
  const auto check_size_of = [&](size_t count) {
    check_batch_size(count);
    if (sequence) check_batch_size(count * sequence->width());
  };
  if (const auto* draw = std::get_if<Draw>(&request.steps)) {
    if (draw->count == 0) fail("a draw needs at least one step");
    check_size_of(draw->count);
    if (store_->limiter) store_->limiter->check_draw();
    if (store_->ring.size() == 0) fail<NotEnoughData>("the buffer is empty");
    scratch_.picked.resize(draw->count);
    if (sequence && !sequence->pad) {
      const FullSequences full(store_->ring, store_->index, *sequence);
      store_->sampler->draw_anchors(random, scratch_.picked, full);
    } else {
      store_->sampler->draw(random, scratch_.picked);
    }
  } else {
    const auto& ids = std::get<std::vector<Id>>(request.steps);
    check_size_of(ids.size());
    store_->ring.require_stored(ids);
    scratch_.picked = ids;
  }
}

void Query::choose_rows(const Request& request, Random& random) {
  const Ring& ring = store_->ring;
  if (request.sequence) {
    expand_sequences(ring, store_->index, *request.sequence, scratch_.picked, scratch_.first);
  } else {
    scratch_.first = scratch_.picked;
  }
  find_rows(RowSet::kFirst);
  const size_t width = store_->layout.reward_width();
  const bool overlap = request.n_step > kLongWindow &&
                       sum_overlapping_windows(ring, store_->index, scratch_.first, request.n_step,
                                               request.gamma, width, scratch_.windows);
  if (!overlap) {
    walk_windows(ring, scratch_.first, scratch_.rows[static_cast<size_t>(RowSet::kFirst)],
                 request.n_step, request.gamma, width, scratch_.windows);
  }
  if (wanted_[static_cast<size_t>(RowSet::kWindow)] ||
      (wanted_[static_cast<size_t>(RowSet::kCovered)] && !overlap)) {
    const auto& steps = scratch_.windows.steps;
    check_batch_size(static_cast<size_t>(std::reduce(steps.begin(), steps.end())));
    list_window_steps(ring, scratch_.first, scratch_.windows, scratch_.window_steps);
  }
  for (const RowSet rows : {RowSet::kLast, RowSet::kWindow, RowSet::kCovered, RowSet::kAnchor})
    find_rows(rows);

  scratch_.goal_positions.clear();
  if (request.goals) {
    scratch_.goal_positions =
        draw_goals(ring, store_->index, *request.goals, random, scratch_.first);
  }
  // The goals' rows arrive while the outputs that don't need them are filled.
  for (const Output& output : outputs_) {
    if (output.rows != RowSet::kGoal || output.kind != OutputKind::kColumn) continue;
    const auto [offset, bytes] = store_->layout.columns[output.column];
    for (const StreamPosition position : scratch_.goal_positions) {
      const std::byte* row = store_->index.likely_row(position);
      prefetch(row), prefetch(row + offset), prefetch(row + offset + bytes - 1);
    }
  }
}

void Query::locate_goals() {
  scratch_.goals.resize(scratch_.goal_positions.size());
  store_->index.locate(scratch_.goal_positions, scratch_.goals);

  const size_t entries = scratch_.goals.empty() ? 0 : scratch_.window_steps.size();
  scratch_.relabelled.resize(entries);
  scratch_.relabelled_goals.resize(entries);
  size_t kept = 0;
  for (size_t row = 0, entry = 0; entry < entries; ++row) {
    for (int64_t step = 0; step < scratch_.windows.steps[row]; ++step) {
      scratch_.relabelled[kept] = scratch_.window_steps[entry++];
      scratch_.relabelled_goals[kept] = scratch_.goals[row];
      kept += scratch_.goals[row] != kPadding;
    }
  }
  scratch_.relabelled.resize(kept);
  scratch_.relabelled_goals.resize(kept);
  for (const RowSet rows : {RowSet::kGoal, RowSet::kRelabelled, RowSet::kRelabelledGoal})
    find_rows(rows);
}

void Query::find_rows(RowSet rows) {
  const auto set = static_cast<size_t>(rows);
  if (!wanted_[set]) return;
  const auto ids = ids_of(rows);
  // In a plain one-step read, all sets of rows are the same.
  constexpr auto kFirst = static_cast<size_t>(RowSet::kFirst);
  if (set != kFirst && std::ranges::equal(ids, scratch_.first)) {
    scratch_.rows[set] = scratch_.rows[kFirst];
    return;
  }
  scratch_.rows[set].resize(ids.size());
  std::transform(ids.begin(), ids.end(), scratch_.rows[set].begin(),
                 [&ring = store_->ring](Id id) { return id == kPadding ? nullptr : ring.row(id); });
}

// Steps that the caller chose need no correction, so they weigh 1.
void Query::weigh(const Request& request) {
  scratch_.weights.assign(scratch_.picked.size(), 1);
  const PrioritySampler* sampler = store_->prioritized;
  if (!sampler) return;
  scratch_.probabilities.resize(scratch_.picked.size());
  sampler->probabilities(scratch_.picked, scratch_.probabilities);
  if (std::holds_alternative<Draw>(request.steps) && request.beta != 0) {
    sampler->weigh(scratch_.probabilities, request.beta, scratch_.weights);
  }
}

void Query::check_batch_size(size_t rows) const {
  if (rows > kMaxBatchBytes / (row_bytes_ + kScratchBytesPerRow)) {
    fail("a batch of ", rows, " steps of ", row_bytes_, " bytes is past the limit of ",
         kMaxBatchBytes >> 30, " GiB");
  }
}

std::span<const Id> Query::ids_of(RowSet rows) const {
  switch (rows) {
    case RowSet::kAnchor:
      return scratch_.picked;
    case RowSet::kGoal:
      return scratch_.goals;
    case RowSet::kRelabelled:
      return scratch_.relabelled;
    case RowSet::kRelabelledGoal:
      return scratch_.relabelled_goals;
    case RowSet::kFirst:
      return scratch_.first;
    case RowSet::kLast:
      return scratch_.windows.last;
    case RowSet::kCovered:
      if (!scratch_.windows.shared_steps.empty()) return scratch_.windows.shared_steps;
      [[fallthrough]];
    case RowSet::kWindow:
      return scratch_.window_steps;
  }
  fail("unknown rows");
}

const FrameField& Query::frame_field_for(const Output& output) const {
  const FrameField* field = store_->layout.frame_field_of(output.column);
  if (!field) fail("column ", output.column, " has no frames");
  return *field;
}

Result Query::fill_column(const Output& output) const {
  const auto& rows = scratch_.rows[static_cast<size_t>(output.rows)];
  const Layout& layout = store_->layout;
  const Column column = layout.columns[output.column];
  Result result{allocate_result(rows.size() * entry_bytes(output)), rows.size()};
  const FrameField* field = layout.frame_field_of(output.column);
  if (!field) {
    gather(rows, column, result.memory.get());
    return result;
  }
  const StackShape& stack = field->stack;
  std::vector<Bytes> frames(stack.frames);
  std::byte* out = result.memory.get();
  for (const std::byte* row : rows) {
    if (row) {
      std::ranges::transform(layout.frames_in(row, output.column), frames.begin(),
                             [&](FrameRef frame) { return store_->frames.read(frame); });
      join_frames(stack, frames.data(), out);
    } else {
      std::memset(out, 0, stack.bytes());
    }
    out += stack.bytes();
  }
  return result;
}

Result Query::fill_from_table(const Output& output) {
  const FrameField& field = frame_field_for(output);
  FrameTable& table = scratch_.tables[&field];
  const auto& frames = table.frames();
  if (output.kind == OutputKind::kFrameSizes) {
    return convert_each<int64_t>(frames, frames.size(), [](FrameRef frame) { return frame.bytes; });
  }
  if (output.kind == OutputKind::kFrameData) {
    auto [data, bytes] = store_->frames.copy_out(frames);
    return {std::move(data), bytes};
  }
  const auto& rows = scratch_.rows[static_cast<size_t>(output.rows)];
  Result result{allocate_result(rows.size() * entry_bytes(output)), rows.size()};
  auto* out = reinterpret_cast<int64_t*>(result.memory.get());
  for (const std::byte* row : rows) {
    for (size_t index = 0; index < field.stack.frames; ++index) {
      *out++ = row ? table.number(store_->layout.frames_in(row, output.column)[index]) : kPadding;
    }
  }
  return result;
}

Result Query::fill(const Output& output) {
  const auto& rows = scratch_.rows[static_cast<size_t>(output.rows)];
  const Windows& windows = scratch_.windows;
  switch (output.kind) {
    case OutputKind::kColumn:
      return fill_column(output);
    case OutputKind::kFrameNumbers:
    case OutputKind::kFrameData:
    case OutputKind::kFrameSizes:
      return fill_from_table(output);
    case OutputKind::kId:
      return copy_as<Id>(ids_of(output.rows), rows.size());
    case OutputKind::kTerminated:
      return test_flag(rows, kTerminated);
    case OutputKind::kTruncated:
      return test_flag(rows, kTruncated);
    case OutputKind::kIsFirst:
      return test_flag(rows, kIsFirst);
    case OutputKind::kIsLast:
      return test_flag(rows, kIsLast);
    case OutputKind::kValid:
      return copy_as<bool>(rows, rows.size());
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
