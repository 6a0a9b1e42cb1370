#include "views/query.hpp"

#include <numeric>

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

Result test_flag(std::span<const uint32_t> flags, Flag flag) {
  return convert_each<bool>(flags, flags.size(),
                            [flag](uint32_t set) { return (set & flag) != 0; });
}

bool is_flag(OutputKind kind) {
  return kind >= OutputKind::kTerminated && kind <= OutputKind::kIsLast;
}

}  // namespace

Query::Query(std::shared_ptr<Store> store, std::vector<Output> outputs)
    : store_(std::move(store)),
      outputs_(std::move(outputs)),
      plans_(kRowSets, {RowCopier(store_->format, store_->frames)}),
      both_ends_(store_->format, store_->frames),
      opening_copier_(store_->format, store_->frames) {
  for (size_t number = 0; number < outputs_.size(); ++number) {
    const Output& output = outputs_[number];
    // Frame numbers count towards the batch's size as the stack that Python will make of them.
    const bool stands_for_stack = output.kind == OutputKind::kFrameNumbers;
    row_bytes_ += stands_for_stack ? frame_field_for(output).stack.bytes() : entry_bytes(output);
    plan(output, number);
  }
}

void Query::plan(const Output& output, size_t number) {
  Plan& plan = plan_of(output.rows);
  plan.is_wanted = true;
  const bool is_an_end = output.rows == RowSet::kFirst || output.rows == RowSet::kLast;
  if (output.kind == OutputKind::kColumn) {
    plan.columns.push_back(number);
    plan.copier.add_column(output.column, number);
    if (is_an_end) both_ends_.add_column(output.column, number);
    const auto obs = store_->format.obs_before(output.column);
    if (obs && output.rows == RowSet::kFirst) opening_copier_.add_column(*obs, number);
  } else if (is_flag(output.kind) && !plan.has_flags) {
    plan.has_flags = true;
    plan.copier.add_flags(flags_target(output.rows));
    if (is_an_end) both_ends_.add_flags(flags_target(output.rows));
  }
}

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
    case OutputKind::kOpeningRow:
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
    draw_and_fill(request);
    std::vector<Result> results = std::move(scratch_.results);
    if (scratch_.first.size() + scratch_.window_steps.size() > kMaxCachedRows) scratch_ = {};
    return results;
  } catch (...) {
    scratch_ = {};
    store_->undo_draws(before);
    throw;
  }
}

void Query::draw_and_fill(const Request& request) {
  scratch_.results.resize(outputs_.size());
  scratch_.targets.resize(outputs_.size() + kRowSets);
  scratch_.tables.clear();
  scratch_.item_bytes = 0;
  scratch_.openings.rows.clear();
  scratch_.openings.steps.clear();

  DrawState::Position draws = store_->draws.position();
  pick(request, draws.random);
  scratch_.has_opening_rows = request.sequence && request.sequence->opening_rows;
  if (request.sequence)
    build_sequences(*request.sequence, std::holds_alternative<Draw>(request.steps));
  build_windows(request);
  fill_opening_rows();
  copy_columns(RowSet::kAnchor);
  copy_columns(RowSet::kOpening);
  add_goals(request, draws.random);
  weigh(request);
  for (size_t number = 0; number < outputs_.size(); ++number) {
    const Output& output = outputs_[number];
    if (output.kind != OutputKind::kColumn) scratch_.results[number] = derive(output);
  }

  if (std::holds_alternative<Draw>(request.steps)) {
    draws.steps += std::ssize(scratch_.first);
    if (request.sequence) draws.steps -= std::ranges::count(scratch_.first, kPadding);
  }
  store_->draws.move_to(draws);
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

void Query::build_sequences(const SequenceShape& shape, bool were_drawn) {
  const Ring& ring = store_->ring;
  if (!shape.pad && !were_drawn) FullSequences(ring, store_->index, shape).require(scratch_.picked);
  expand_sequences(ring, store_->index, shape, scratch_.picked, scratch_.sequence_steps);
  if (shape.opening_rows)
    insert_opening_rows(ring, shape, scratch_.sequence_steps, scratch_.openings);
}

void Query::build_windows(const Request& request) {
  const Ring& ring = store_->ring;
  const auto first = scratch_.first = request.sequence ? scratch_.sequence_steps : scratch_.picked;
  const WindowRule rule{request.n_step, request.gamma, store_->format.reward_width()};
  const bool overlap = rule.n_step > kLongWindow &&
                       sum_overlapping_windows(ring, store_->index, first, rule, scratch_.windows);
  if (overlap) {
    copy_columns(RowSet::kFirst);
    copy_columns(RowSet::kLast);
  } else {
    allocate_columns(RowSet::kFirst, first.size());
    allocate_columns(RowSet::kLast, first.size());
    both_ends_.point_at(scratch_.targets);
    walk_windows(ring, first, rule,
                 {plan_of(RowSet::kFirst).copier, plan_of(RowSet::kLast).copier, both_ends_},
                 scratch_.windows);
  }
  if (plan_of(RowSet::kWindow).is_wanted || (plan_of(RowSet::kCovered).is_wanted && !overlap)) {
    const auto& steps = scratch_.windows.steps;
    check_batch_size(static_cast<size_t>(std::reduce(steps.begin(), steps.end())));
    list_window_steps(ring, first, scratch_.windows, scratch_.window_steps);
  }
  copy_columns(RowSet::kWindow);
  copy_columns(RowSet::kCovered);
}

void Query::fill_opening_rows() {
  const auto& [rows, steps] = scratch_.openings;
  if (rows.empty()) return;
  opening_copier_.point_at(scratch_.targets);
  for (const Id step : steps) opening_copier_.prefetch_row(store_->ring.row(step));
  for (size_t opening = 0; opening < rows.size(); ++opening) {
    const std::byte* row = store_->ring.row(steps[opening]);
    opening_copier_.copy_group({&row, 1}, static_cast<size_t>(rows[opening]));
  }
}

void Query::add_goals(const Request& request, Random& random) {
  std::vector<StreamPosition> positions;
  if (request.goals) {
    positions = draw_goals(store_->ring, store_->index, *store_->sampler, *request.goals, random,
                           scratch_.first);
  }
  const RowCopier& of_goals = plan_of(RowSet::kGoal).copier;
  for (const StreamPosition at : positions) {
    if (at.stream) of_goals.prefetch_row(store_->index.likely_row(at));
  }
  scratch_.goals.resize(positions.size());
  store_->index.locate(positions, scratch_.goals);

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
  for (const RowSet rows : {RowSet::kGoal, RowSet::kRelabelled, RowSet::kRelabelledGoal}) {
    copy_columns(rows);
  }
}

void Query::allocate_columns(RowSet rows, size_t count) {
  Plan& plan = plan_of(rows);
  for (const size_t number : plan.columns) {
    scratch_.results[number] = {allocate_result(count * entry_bytes(outputs_[number])), count};
    scratch_.targets[number] = scratch_.results[number].memory.get();
  }
  if (plan.has_flags) {
    auto& flags = scratch_.flags[static_cast<size_t>(rows)];
    flags.resize(count);
    scratch_.targets[flags_target(rows)] = reinterpret_cast<std::byte*>(flags.data());
  }
  plan.copier.point_at(scratch_.targets);
}

void Query::copy_columns(RowSet rows) {
  const RowCopier& copier = plan_of(rows).copier;
  if (copier.empty()) return;
  allocate_columns(rows, ids_of(rows).size());
  copier.copy_rows(store_->ring, ids_of(rows));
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
    case RowSet::kOpening:
      return scratch_.openings.steps;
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
  const FrameField* field = store_->format.frame_field_of(output.column);
  if (!field) fail("column ", output.column, " has no frames");
  return *field;
}

// Calls `visit(entry, reference)` on the `count` references of each row that isn't padding. For a
// column of `next_obs`, an opening row has the references of the following step's `obs`.
template <class Visit>
void Query::for_each_reference(const Output& output, size_t count, Visit visit) const {
  const auto visit_row = [&](size_t row, Id id, size_t column) {
    size_t entry = row * count;
    for (const LogRef reference : store_->format.refs_in(store_->ring.row(id), column)) {
      visit(entry++, reference);
    }
  };
  const auto ids = ids_of(output.rows);
  for (size_t row = 0; row < ids.size(); ++row) {
    if (ids[row] != kPadding) visit_row(row, ids[row], output.column);
  }
  const auto& [rows, steps] = scratch_.openings;
  const auto obs = store_->format.obs_before(output.column);
  if (!obs || output.rows != RowSet::kFirst) return;
  for (size_t opening = 0; opening < rows.size(); ++opening) {
    visit_row(static_cast<size_t>(rows[opening]), steps[opening], *obs);
  }
}

Result Query::fill_items(const Output& output) {
  const ItemField* field = store_->format.item_field_of(output.column);
  if (!field) fail("column ", output.column, " has no items");
  std::vector<LogRef> items(ids_of(output.rows).size());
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
  const auto ids = ids_of(output.rows);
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
  for (const int64_t row : scratch_.openings.rows) marks[row] = true;
  return flags;
}

// Computes an output that isn't a plain copy of a column.
Result Query::derive(const Output& output) {
  const auto ids = ids_of(output.rows);
  const auto& flags = scratch_.flags[static_cast<size_t>(output.rows)];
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
    case OutputKind::kOpeningRow:
      return copy_as<int64_t>(scratch_.openings.rows, scratch_.openings.rows.size());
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
