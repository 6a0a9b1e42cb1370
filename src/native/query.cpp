#include "query.hpp"

#include <numeric>

#include "gather.hpp"

namespace relive {
namespace {

constexpr size_t kPlanBytesPerRow = 64;
constexpr size_t kMostRowsKept = size_t{1} << 16;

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
    return row && (reinterpret_cast<const Header*>(row)->flags & flag);
  });
}

}  // namespace

Query::Query(std::shared_ptr<Store> store, std::vector<Output> outputs)
    : store_(std::move(store)), outputs_(std::move(outputs)) {
  wanted_[static_cast<size_t>(Rows::kFirst)] = true;  // by the walk
  for (const Output& output : outputs_) {
    wanted_.at(static_cast<size_t>(output.rows)) = true;
    // Frame numbers stand for the stack that Python will make of them.
    const bool stands_for_stack = output.quantity == Quantity::kFrameNumbers;
    row_bytes_ += stands_for_stack ? channel_for(output).stack.bytes() : entry_bytes(output);
  }
}

size_t Query::entry_bytes(const Output& output) const {
  switch (output.quantity) {
    case Quantity::kColumn:
      if (store_->layout().compressed && store_->layout().channel_of(output.column)) {
        fail("the kernel can't decode frames");
      }
      return store_->layout().value_bytes(output.column);
    case Quantity::kFrameNumbers:
      return channel_for(output).stack.frames * sizeof(int64_t);
    case Quantity::kFrameData:
      return 1;
    case Quantity::kFrameSizes:
      return sizeof(int64_t);
    case Quantity::kReturn:
      return store_->layout().columns[0].bytes;
    case Quantity::kId:
    case Quantity::kSteps:
      return sizeof(int64_t);
    case Quantity::kDiscount:
    case Quantity::kWeight:
    case Quantity::kProbability:
      return sizeof(float);
    case Quantity::kTerminated:
    case Quantity::kTruncated:
    case Quantity::kIsFirst:
    case Quantity::kIsLast:
    case Quantity::kValid:
      return sizeof(bool);
  }
  fail("unknown quantity");
}

std::vector<Result> Query::run(const Request& request) {
  // A read that fails must not use up random numbers.
  Draws draws = store_->draws();
  pick(request, draws.random);
  choose_rows(request, draws.random);
  weigh(request);

  std::vector<Result> results;
  results.reserve(outputs_.size());
  plan_.tables.clear();
  bool has_goals = false;
  for (const Output& output : outputs_) {
    if (output.rows >= Rows::kGoal && !std::exchange(has_goals, true)) locate_goals();
    results.push_back(fill(output));
  }

  if (std::holds_alternative<Draw>(request.steps)) {
    draws.steps += std::ssize(plan_.first) - std::ranges::count(plan_.first, kPadding);
  }
  store_->set_draws(draws);
  if (plan_.first.size() + plan_.window_steps.size() > kMostRowsKept) plan_ = {};
  return results;
}

void Query::pick(const Request& request, Random& random) {
  const auto& sequence = request.sequence;
  if (sequence && (sequence->length == 0 || sequence->width() > kMaxSequence)) {
    fail("a sequence's length is out of range");
  }
  if (sequence && request.goals) fail("sequences take no hindsight goals");
  const auto require_room_for = [&](size_t count) {
    require_room(count);
    if (sequence) require_room(count * sequence->width());
  };
  if (const auto* draw = std::get_if<Draw>(&request.steps)) {
    if (draw->count == 0) fail("a draw needs at least one step");
    require_room_for(draw->count);
    store_->admit_draw();
    if (store_->ring().size() == 0) fail<NotEnoughData>("the buffer is empty");
    plan_.picked.resize(draw->count);
    if (sequence && !sequence->pad) {
      const FullSequences full(store_->ring(), store_->index(), *sequence);
      store_->sampler().draw_anchors(random, plan_.picked, full);
    } else {
      store_->sampler().draw(random, plan_.picked);
    }
  } else {
    const auto& ids = std::get<std::vector<Id>>(request.steps);
    require_room_for(ids.size());
    store_->require_stored(ids);
    plan_.picked = ids;
  }
}

void Query::choose_rows(const Request& request, Random& random) {
  const Ring& ring = store_->ring();
  if (request.sequence) {
    expand_sequences(ring, store_->index(), *request.sequence, plan_.picked, plan_.first);
  } else {
    plan_.first = plan_.picked;
  }
  point_at(Rows::kFirst);
  walk_windows(ring, plan_.first, plan_.rows[static_cast<size_t>(Rows::kFirst)], request.n_step,
               request.gamma, store_->layout().reward_width(), plan_.windows);
  if (wanted_[static_cast<size_t>(Rows::kWindow)]) {
    const auto& steps = plan_.windows.steps;
    require_room(static_cast<size_t>(std::reduce(steps.begin(), steps.end())));
    list_window_steps(ring, plan_.first, plan_.windows, plan_.window_steps);
  }
  for (const Rows rows : {Rows::kLast, Rows::kWindow, Rows::kAnchor}) point_at(rows);

  plan_.goal_places.clear();
  if (request.goals) {
    plan_.goal_places = draw_goals(ring, store_->index(), *request.goals, random, plan_.first);
  }
  // The goals' rows arrive while the outputs that don't need them are filled.
  for (const Output& output : outputs_) {
    if (output.rows != Rows::kGoal || output.quantity != Quantity::kColumn) continue;
    const auto [offset, bytes] = store_->layout().columns[output.column];
    for (const Place place : plan_.goal_places) {
      const std::byte* row = store_->index().likely_row(place);
      prefetch(row), prefetch(row + offset), prefetch(row + offset + bytes - 1);
    }
  }
}

void Query::locate_goals() {
  plan_.goals.resize(plan_.goal_places.size());
  store_->index().locate(plan_.goal_places, plan_.goals);

  const size_t entries = plan_.goals.empty() ? 0 : plan_.window_steps.size();
  plan_.relabelled.resize(entries);
  plan_.relabelled_goals.resize(entries);
  size_t kept = 0;
  for (size_t row = 0, entry = 0; entry < entries; ++row) {
    for (int64_t step = 0; step < plan_.windows.steps[row]; ++step) {
      plan_.relabelled[kept] = plan_.window_steps[entry++];
      plan_.relabelled_goals[kept] = plan_.goals[row];
      kept += plan_.goals[row] != kPadding;
    }
  }
  plan_.relabelled.resize(kept);
  plan_.relabelled_goals.resize(kept);
  for (const Rows rows : {Rows::kGoal, Rows::kRelabelled, Rows::kRelabelledGoal}) point_at(rows);
}

void Query::point_at(Rows rows) {
  const auto kind = static_cast<size_t>(rows);
  if (!wanted_[kind]) return;
  const auto ids = ids_of(rows);
  // In a plain one-step read, all kinds of row are the same.
  constexpr auto kFirst = static_cast<size_t>(Rows::kFirst);
  if (kind != kFirst && std::ranges::equal(ids, plan_.first)) {
    plan_.rows[kind] = plan_.rows[kFirst];
    return;
  }
  plan_.rows[kind].resize(ids.size());
  std::transform(ids.begin(), ids.end(), plan_.rows[kind].begin(), [&ring = store_->ring()](Id id) {
    return id == kPadding ? nullptr : ring.row(id);
  });
}

// Steps that the caller chose need no correction, so they weigh 1.
void Query::weigh(const Request& request) {
  plan_.weights.assign(plan_.picked.size(), 1);
  const PrioritySampler* sampler = store_->prioritized();
  if (!sampler) return;
  plan_.probabilities.resize(plan_.picked.size());
  sampler->probabilities(plan_.picked, plan_.probabilities);
  if (std::holds_alternative<Draw>(request.steps) && request.beta != 0) {
    sampler->weigh(plan_.probabilities, request.beta, plan_.weights);
  }
}

void Query::require_room(size_t rows) const {
  if (rows > kMaxBatchBytes / (row_bytes_ + kPlanBytesPerRow)) {
    fail("a batch of ", rows, " steps of ", row_bytes_, " bytes is past the limit of ",
         kMaxBatchBytes >> 30, " GiB");
  }
}

std::span<const Id> Query::ids_of(Rows rows) const {
  switch (rows) {
    case Rows::kAnchor:
      return plan_.picked;
    case Rows::kGoal:
      return plan_.goals;
    case Rows::kRelabelled:
      return plan_.relabelled;
    case Rows::kRelabelledGoal:
      return plan_.relabelled_goals;
    case Rows::kFirst:
      return plan_.first;
    case Rows::kLast:
      return plan_.windows.last;
    case Rows::kWindow:
      return plan_.window_steps;
  }
  fail("unknown rows");
}

const Channel& Query::channel_for(const Output& output) const {
  const Channel* channel = store_->layout().channel_of(output.column);
  if (!channel) fail("column ", output.column, " has no frames");
  return *channel;
}

Result Query::fill_column(const Output& output) const {
  const auto& rows = plan_.rows[static_cast<size_t>(output.rows)];
  const Layout& layout = store_->layout();
  const Column column = layout.columns[output.column];
  Result result{allocate_result(rows.size() * entry_bytes(output)), rows.size()};
  const Channel* channel = layout.channel_of(output.column);
  if (!channel) {
    gather(rows, column, result.memory.get());
    return result;
  }
  const Stack& stack = channel->stack;
  std::vector<Piece> pieces(stack.frames);
  std::byte* out = result.memory.get();
  for (const std::byte* row : rows) {
    if (row) {
      std::ranges::transform(layout.frames_in(row, output.column), pieces.begin(),
                             [&](Frame frame) { return store_->frames().read(frame); });
      join_frames(stack, pieces.data(), out);
    } else {
      std::memset(out, 0, stack.bytes());
    }
    out += stack.bytes();
  }
  return result;
}

Result Query::fill_from_table(const Output& output) {
  const Channel& channel = channel_for(output);
  FrameTable& table = plan_.tables[&channel];
  const auto& frames = table.frames();
  if (output.quantity == Quantity::kFrameSizes) {
    return convert_each<int64_t>(frames, frames.size(), [](Frame frame) { return frame.bytes; });
  }
  if (output.quantity == Quantity::kFrameData) {
    auto [data, bytes] = store_->frames().copy_out(frames);
    return {std::move(data), bytes};
  }
  const auto& rows = plan_.rows[static_cast<size_t>(output.rows)];
  Result result{allocate_result(rows.size() * entry_bytes(output)), rows.size()};
  auto* out = reinterpret_cast<int64_t*>(result.memory.get());
  for (const std::byte* row : rows) {
    for (size_t index = 0; index < channel.stack.frames; ++index) {
      *out++ = row ? table.number(store_->layout().frames_in(row, output.column)[index]) : kPadding;
    }
  }
  return result;
}

Result Query::fill(const Output& output) {
  const auto& rows = plan_.rows[static_cast<size_t>(output.rows)];
  const Windows& windows = plan_.windows;
  switch (output.quantity) {
    case Quantity::kColumn:
      return fill_column(output);
    case Quantity::kFrameNumbers:
    case Quantity::kFrameData:
    case Quantity::kFrameSizes:
      return fill_from_table(output);
    case Quantity::kId:
      return copy_as<Id>(ids_of(output.rows), rows.size());
    case Quantity::kTerminated:
      return test_flag(rows, kTerminated);
    case Quantity::kTruncated:
      return test_flag(rows, kTruncated);
    case Quantity::kIsFirst:
      return test_flag(rows, kFirst);
    case Quantity::kIsLast:
      return test_flag(rows, kLast);
    case Quantity::kValid:
      return copy_as<bool>(rows, rows.size());
    case Quantity::kSteps:
      return copy_as<int64_t>(windows.steps, windows.steps.size());
    case Quantity::kReturn:
      return copy_as<float>(windows.returns, windows.steps.size());
    case Quantity::kDiscount:
      return copy_as<float>(windows.discounts, windows.discounts.size());
    case Quantity::kWeight:
      return copy_as<float>(plan_.weights, plan_.weights.size());
    case Quantity::kProbability:
      return copy_as<float>(plan_.probabilities, plan_.probabilities.size());
  }
  fail("unknown quantity");
}

}  // namespace relive
