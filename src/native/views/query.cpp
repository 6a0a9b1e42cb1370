#include "views/query.hpp"

#include <numeric>

namespace relive {
namespace {

constexpr size_t kScratchBytesPerRow = 64, kScratchBytesPerOffset = 32;
constexpr size_t kMaxCachedRows = size_t{1} << 16;

bool is_flag(OutputKind kind) {
  return kind >= OutputKind::kTerminated && kind <= OutputKind::kIsLast;
}

}  // namespace

Query::Query(std::shared_ptr<Store> store, std::vector<Output> outputs,
             std::vector<Offsets> offsets, bool needs_next_obs)
    : store_(std::move(store)),
      outputs_(std::move(outputs)),
      offsets_(std::move(offsets)),
      needs_next_obs_(needs_next_obs),
      both_ends_(store_->format, store_->frames) {
  for (size_t set = 0; set < set_of(RowSet::kOffset) + offsets_.size(); ++set) {
    const bool is_walked = set == set_of(RowSet::kFirst) || set == set_of(RowSet::kLast);
    plans_.push_back(
        {{store_->format, store_->frames, is_walked}, {store_->format, store_->frames, false}});
  }
  for (const Offsets& list : offsets_) {
    if (list.values.empty() || list.values.size() > kMaxSequence) fail("offsets are out of range");
    entries_per_row_ += list.values.size();
    row_bytes_ += list.values.size() * kScratchBytesPerOffset;
  }
  for (size_t number = 0; number < outputs_.size(); ++number) {
    const Output& output = outputs_[number];
    // Frame numbers count towards the batch's size as the stack that Python will make of them.
    const bool stands_for_stack = output.kind == OutputKind::kFrameNumbers;
    const size_t bytes =
        stands_for_stack ? frame_field_for(output).stack.bytes() : entry_bytes(output);
    row_bytes_ = std::min(row_bytes_ + bytes * width(output), kMaxBatchBytes << 20);
    plan(output, number);
  }
}

size_t Query::set_of(const Output& output) const {
  if (output.rows != RowSet::kOffset) return set_of(output.rows);
  if (output.offsets >= offsets_.size()) fail("there is no such list of offsets");
  return set_of(RowSet::kOffset) + output.offsets;
}

size_t Query::width(const Output& output) const {
  if (output.rows != RowSet::kOffset) return 1;
  return offsets_[set_of(output) - set_of(RowSet::kOffset)].values.size();
}

void Query::plan(const Output& output, size_t number) {
  const size_t set = set_of(output);
  Plan& plan = plans_.at(set);
  plan.is_wanted = true;
  const bool is_of_a_window =
      output.kind >= OutputKind::kSteps && output.kind <= OutputKind::kDiscount;
  needs_windows_ |= output.rows != RowSet::kAnchor || is_of_a_window;
  needs_weights_ |= output.kind == OutputKind::kWeight || output.kind == OutputKind::kProbability;
  const bool is_an_end = output.rows == RowSet::kFirst || output.rows == RowSet::kLast;
  if (output.kind == OutputKind::kColumn) {
    plan.columns.push_back(number);
    plan.copier.add_column(output.column, number);
    if (is_an_end) both_ends_.add_column(output.column, number);
    if (const auto other = store_->format.other_side(output.column)) {
      plan.other_sides.add_column(*other, number);
    }
  } else if (is_flag(output.kind) && !plan.has_flags) {
    plan.has_flags = true;
    plan.copier.add_flags(flags_target(set));
    if (is_an_end) both_ends_.add_flags(flags_target(set));
  }
}

std::vector<Result> Query::run(const Request& request) {
  const Store::SavedDrawState before = store_->begin_draws();
  try {
    draw_and_fill(request);
    std::vector<Result> results = std::move(scratch_.results);
    if (scratch_.first.size() * entries_per_row_ + scratch_.window_steps.size() > kMaxCachedRows) {
      scratch_ = {};
    }
    return results;
  } catch (...) {
    scratch_ = {};
    store_->undo_draws(before);
    throw;
  }
}

void Query::draw_and_fill(const Request& request) {
  std::optional<SequenceShape> sequence = request.sequence;
  check_batch_size(count_of(request.steps));
  if (sequence) {
    if (sequence->length == 0 || sequence->width() > kMaxSequence) {
      fail("a sequence's length is out of range");
    }
    if (request.goals || !offsets_.empty()) fail("sequences take neither goals nor offsets");
    check_batch_size(count_of(request.steps) * sequence->width());
    sequence->needs_next_obs = needs_next_obs_;
  }
  scratch_.results.resize(outputs_.size());
  scratch_.targets.resize(outputs_.size() + plans_.size());
  scratch_.sets.resize(plans_.size());
  scratch_.tables.clear();
  scratch_.item_bytes = 0;
  scratch_.has_opening_rows = sequence && sequence->opening_rows;
  Substitutes& openings = scratch_.sets[set_of(RowSet::kFirst)].substitutes;
  openings.clear();

  Picker picker(*store_, request.steps,
                {needs_next_obs_, sequence && !sequence->pad ? sequence : std::nullopt});
  picker.pick_steps(scratch_.picked, scratch_.uses);
  check_batch_size(scratch_.picked.size() * (sequence ? sequence->width() : 1));
  if (sequence) {
    expand_sequences(store_->ring, store_->index, *sequence, scratch_.picked,
                     scratch_.sequence_steps);
    if (sequence->opening_rows) {
      insert_opening_rows(store_->ring, *sequence, scratch_.sequence_steps, openings);
    }
  }
  scratch_.first = sequence ? scratch_.sequence_steps : scratch_.picked;
  if (needs_windows_) {
    build_windows(request);
    copy_substitutes(set_of(RowSet::kFirst));
    add_offsets();
    add_goals(request, picker.random());
  }
  copy_columns(set_of(RowSet::kAnchor));
  if (needs_weights_) weigh(picker, request.beta);
  if (needs_next_obs_ && store_->index.absent_steps()) hide_absent_steps(picker.is_a_draw());
  for (size_t number = 0; number < outputs_.size(); ++number) {
    const Output& output = outputs_[number];
    if (output.kind != OutputKind::kColumn) scratch_.results[number] = derive(output);
  }
  const auto padding = sequence ? std::ranges::count(scratch_.first, kPadding) : 0;
  picker.finish(std::ssize(scratch_.first) - padding);
}

void Query::build_windows(const Request& request) {
  const Ring& ring = store_->ring;
  const auto first = scratch_.first;
  const size_t firsts = set_of(RowSet::kFirst), lasts = set_of(RowSet::kLast);
  const WindowRule rule{request.n_step, request.gamma, store_->format.reward_width(),
                        kStops | (needs_next_obs_ ? kBeforeAbsent : 0u)};
  const bool overlap = rule.n_step > kLongWindow &&
                       sum_overlapping_windows(ring, store_->index, first, rule, scratch_.windows);
  if (overlap) {
    copy_columns(firsts);
    copy_columns(lasts);
  } else {
    allocate_columns(firsts, first.size());
    allocate_columns(lasts, first.size());
    both_ends_.point_at(scratch_.targets);
    walk_windows(ring, first, rule, {plans_[firsts].copier, plans_[lasts].copier, both_ends_},
                 scratch_.windows);
  }
  const size_t all = set_of(RowSet::kWindow), covered = set_of(RowSet::kCovered);
  if (plans_[all].is_wanted || (plans_[covered].is_wanted && !overlap)) {
    const auto& steps = scratch_.windows.steps;
    check_batch_size(static_cast<size_t>(std::reduce(steps.begin(), steps.end())));
    list_window_steps(ring, first, scratch_.windows, scratch_.window_steps);
  }
  copy_columns(all);
  copy_columns(covered);
}

void Query::add_offsets() {
  size_t set = set_of(RowSet::kOffset);
  for (const Offsets& offsets : offsets_) {
    Found& found = scratch_.sets[set];
    found.substitutes.clear();
    follow_offsets(store_->ring, store_->index, offsets,
                   offsets.starts_at_last() ? scratch_.windows.last : scratch_.first,
                   needs_next_obs_, found.ids, found.is_pad, found.substitutes);
    copy_columns(set);
    copy_substitutes(set++);
  }
}

void Query::add_goals(const Request& request, Random& random) {
  scratch_.goals.clear();
  if (request.goals) {
    draw_goals(store_->stored(), *request.goals, random, scratch_.first, scratch_.windows.last,
               scratch_.goals);
  }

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
    copy_columns(set_of(rows));
  }
}

// A draw has left the absent steps out. But one may have been asked for by its id.
void Query::hide_absent_steps(bool were_drawn) {
  for (Found& found : scratch_.sets) {
    for (uint32_t& flags : found.flags) {
      if (flags & kBeforeAbsent) flags |= kIsLast | (flags & kTerminated ? 0u : kTruncated);
    }
  }
  const auto is_absent_step = [&](Id id) {
    return id != kPadding && is_absent(store_->ring.header(id).flags);
  };
  for (size_t row = 0; !were_drawn && needs_weights_ && row < scratch_.picked.size(); ++row) {
    if (is_absent_step(scratch_.picked[row])) scratch_.weights[row] = 0;
  }
  for (size_t row = 0; !were_drawn && needs_windows_ && row < scratch_.first.size(); ++row) {
    if (is_absent_step(scratch_.first[row])) scratch_.windows.discounts[row] = NAN;
  }
}

void Query::allocate_columns(size_t set, size_t count) {
  Plan& plan = plans_[set];
  for (const size_t number : plan.columns) {
    scratch_.results[number] = {allocate_result(count * entry_bytes(outputs_[number])), count};
    scratch_.targets[number] = scratch_.results[number].memory.get();
  }
  if (plan.has_flags) {
    auto& flags = scratch_.sets[set].flags;
    flags.resize(count);
    scratch_.targets[flags_target(set)] = reinterpret_cast<std::byte*>(flags.data());
  }
  plan.copier.point_at(scratch_.targets);
}

void Query::copy_columns(size_t set) {
  const RowCopier& copier = plans_[set].copier;
  if (copier.empty()) return;
  allocate_columns(set, ids_of(set).size());
  copier.copy_rows(store_->ring, ids_of(set));
}

void Query::copy_substitutes(size_t set) {
  const auto& [rows, steps] = scratch_.sets[set].substitutes;
  RowCopier& copier = plans_[set].other_sides;
  if (rows.empty() || copier.empty()) return;
  copier.point_at(scratch_.targets);
  for (const Id step : steps) copier.prefetch_row(store_->ring.row(step));
  for (size_t entry = 0; entry < rows.size(); ++entry) {
    const std::byte* row = store_->ring.row(steps[entry]);
    copier.copy_group({&row, 1}, static_cast<size_t>(rows[entry]));
  }
}

// Steps that the caller chose need no correction, so they weigh 1. Padding weighs 0.
void Query::weigh(Picker& picker, double beta) {
  const std::vector<Id>& picked = scratch_.picked;
  auto& probabilities = scratch_.probabilities;
  scratch_.weights.resize(picked.size());
  std::ranges::transform(picked, scratch_.weights.begin(),
                         [](Id id) { return id == kPadding ? 0.0f : 1.0f; });
  const PrioritySampler* sampler = store_->prioritized;
  if (!sampler) return;
  probabilities.assign(picked.size(), 0);
  if (!picker.is_a_draw() && std::ranges::count(picked, kPadding) > 0) {
    std::vector<Id> steps = picked;
    std::erase(steps, kPadding);
    std::vector<double> of_steps(steps.size());
    sampler->probabilities(steps, needs_next_obs_, of_steps);
    for (size_t row = 0, step = 0; row < picked.size(); ++row) {
      if (picked[row] != kPadding) probabilities[row] = of_steps[step++];
    }
    return;
  }
  picker.before_the_draw([&] {
    sampler->probabilities(picked, needs_next_obs_, probabilities);
    if (picker.is_by_the_sampler() && beta != 0) {
      sampler->weigh(probabilities, needs_next_obs_, beta, scratch_.weights);
    }
  });
}

void Query::check_batch_size(size_t rows) const {
  if (rows > kMaxBatchBytes / (row_bytes_ + kScratchBytesPerRow)) {
    fail("a batch of ", rows, " steps of ", row_bytes_, " bytes is past the limit of ",
         kMaxBatchBytes >> 30, " GiB");
  }
}

std::span<const Id> Query::ids_of(size_t set) const {
  switch (static_cast<RowSet>(std::min(set, set_of(RowSet::kOffset)))) {
    case RowSet::kAnchor:
      return scratch_.picked;
    case RowSet::kGoal:
      return scratch_.goals;
    case RowSet::kRelabelled:
      return scratch_.relabelled;
    case RowSet::kRelabelledGoal:
      return scratch_.relabelled_goals;
    case RowSet::kOffset:
      return scratch_.sets[set].ids;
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

}  // namespace relive
