// A read: pick steps, let the views choose rows, and fill the arrays that were asked for.
// All of it happens under one hold of the lock, so a batch is never torn.
#pragma once

#include <array>
#include <variant>

#include "episodes.hpp"
#include "frame_table.hpp"
#include "result_memory.hpp"
#include "store.hpp"
#include "windows.hpp"

namespace relive {

// The rows that an output is taken from.
enum class Rows {
  kFirst,           // the first step of each window
  kLast,            // its last step
  kWindow,          // every step of every window, end to end
  kAnchor,          // the steps picked: in a sequence, those that the rest are built around
  kGoal,            // the steps that give hindsight goals
  kRelabelled,      // the part of kWindow whose windows have a new goal
  kRelabelledGoal,  // for each of those, the step that gives that goal
};
inline constexpr size_t kRowKinds = 7;

enum class Quantity {
  kColumn,
  kId,
  kTerminated,
  kTruncated,
  kIsFirst,
  kIsLast,
  kValid,  // not padding
  // One for each window:
  kSteps,
  kReturn,
  kDiscount,
  // One for each step picked:
  kWeight,
  kProbability,
  // A channel's column as numbers in a table of distinct frames:
  kFrameNumbers,
  // That table, as far as the outputs before have filled it:
  kFrameData,
  kFrameSizes,
};

struct Output {
  Rows rows;
  Quantity quantity;
  size_t column;  // for Quantity::kColumn and the frame quantities
};

struct Draw {
  size_t count;
};

struct Request {
  std::variant<Draw, std::vector<Id>> steps;
  size_t n_step;
  double gamma;
  double beta;
  std::optional<SequenceShape> sequence;
  std::optional<GoalRule> goals;
};

struct Result {
  ResultMemory memory;
  size_t count;  // of entries
};

class Query {
 public:
  Query(std::shared_ptr<Store> store, std::vector<Output> outputs);

  Store& store() const { return *store_; }
  // The size of one entry of an output, and of one of each.
  size_t entry_bytes(const Output& output) const;
  size_t row_bytes() const { return row_bytes_; }

  // One result for each output. The caller holds the store's lock.
  std::vector<Result> run(const Request& request);

 private:
  void pick(const Request& request, Random& random);
  void weigh(const Request& request);
  void choose_rows(const Request& request, Random& random);
  void locate_goals();
  void point_at(Rows rows);
  void require_room(size_t rows) const;
  std::span<const Id> ids_of(Rows rows) const;
  const Channel& channel_for(const Output& output) const;
  Result fill(const Output& output);
  Result fill_column(const Output& output) const;
  Result fill_from_table(const Output& output);

  std::shared_ptr<Store> store_;
  std::vector<Output> outputs_;
  std::array<bool, kRowKinds> wanted_{};
  size_t row_bytes_ = 0;

  // Working memory, kept between runs under the store's lock.
  struct Plan {
    std::vector<Id> picked, first, window_steps, goals, relabelled, relabelled_goals;
    std::vector<Place> goal_places;
    Windows windows;
    std::vector<double> probabilities;
    std::vector<float> weights;
    std::unordered_map<const Channel*, FrameTable> tables;
    std::array<std::vector<const std::byte*>, kRowKinds> rows;
  } plan_;
};

}  // namespace relive
