// A read: pick steps, let the views choose rows, and fill the arrays that were asked for.
// All of it happens under one hold of the lock, so a batch is never torn.
#pragma once

#include <array>
#include <variant>

#include "memory/result_memory.hpp"
#include "store/store.hpp"
#include "views/frame_table.hpp"
#include "views/goals.hpp"
#include "views/long_windows.hpp"
#include "views/sequences.hpp"
#include "views/windows.hpp"

namespace relive {

// The rows that an output is taken from.
enum class RowSet {
  kFirst,           // the first step of each window. In a sequence, every step is a window
  kLast,            // the last step of each window
  kWindow,          // every step of every window, end to end
  kCovered,         // kWindow or, where long windows overlap much, each of their steps once
  kAnchor,          // the steps picked: in a sequence, those that the rest are built around
  kGoal,            // the steps that give hindsight goals
  kRelabelled,      // the part of kWindow whose windows have a new goal
  kRelabelledGoal,  // for each step of kRelabelled, the step that gives its goal
  kOpening,         // for each opening row of a sequence, the step that follows it
};
inline constexpr size_t kRowSets = 9;

// What an output holds.
enum class OutputKind {
  kColumn,
  kId,
  kTerminated,
  kTruncated,
  kIsFirst,
  kIsLast,
  kValid,       // not padding
  kOpeningRow,  // for each opening row, its index among the rows of kFirst
  // One for each window:
  kSteps,
  kStart,  // the index of its first step among the rows of kCovered
  kReturn,
  kDiscount,
  // One for each step picked:
  kWeight,
  kProbability,
  // A frame field's column as numbers in a table of distinct frames:
  kFrameNumbers,
  // The frames of that table, as far as the earlier outputs have filled it:
  kFrameData,
  kFrameSizes,
  // An item field's column: the rows' bytes end to end, and where each row begins, in units:
  kItemData,
  kItemOffsets,
};

// One array of the result.
struct Output {
  RowSet rows;
  OutputKind kind;
  size_t column;  // for OutputKind::kColumn and the kinds that concern frames or items
};

// Asks the sampler for so many steps.
struct Draw {
  size_t count;
};

// What one read asks for. `steps` are either drawn, or given by their ids.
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
  size_t count;  // along the first axis
};

// A prepared read. Its outputs are fixed, and it can run any number of requests.
class Query {
 public:
  Query(std::shared_ptr<Store> store, std::vector<Output> outputs);
  Query(const Query&) = delete;

  Store& store() const { return *store_; }
  // The size of one entry of an output, and the total of those sizes over all the outputs.
  size_t entry_bytes(const Output& output) const;
  size_t row_bytes() const { return row_bytes_; }

  // One result for each output. The caller holds the store's lock.
  std::vector<Result> run(const Request& request);

 private:
  void plan(const Output& output, size_t number);
  void draw_and_fill(const Request& request);
  void pick(const Request& request, Random& random);
  void weigh(const Request& request);
  void build_windows(const Request& request);
  void build_sequences(const SequenceShape& shape, bool were_drawn);
  void add_goals(const Request& request, Random& random);
  void allocate_columns(RowSet rows, size_t count);
  void copy_columns(RowSet rows);
  void check_batch_size(size_t rows) const;
  std::span<const Id> ids_of(RowSet rows) const;
  const FrameField& frame_field_for(const Output& output) const;
  Result derive(const Output& output);
  void fill_opening_rows();
  template <class Visit>
  void for_each_reference(const Output& output, size_t count, Visit visit) const;
  Result fill_items(const Output& output);
  Result mark_opening_rows(const Output& output, Result flags) const;
  Result fill_from_table(const Output& output);

  // What is read from one set of rows.
  struct Plan {
    RowCopier copier;
    std::vector<size_t> columns = {};  // the numbers of the outputs that `copier` fills
    bool is_wanted = false, has_flags = false;
  };
  Plan& plan_of(RowSet rows) { return plans_.at(static_cast<size_t>(rows)); }
  // The number of the array that takes a row set's flags. A copier's targets are numbered with the
  // outputs first, and then one such array for each row set.
  size_t flags_target(RowSet rows) const { return outputs_.size() + static_cast<size_t>(rows); }

  std::shared_ptr<Store> store_;
  std::vector<Output> outputs_;
  std::vector<Plan> plans_;
  RowCopier both_ends_;  // copies the columns of both kFirst and kLast, for one-step windows
  // Fills each opening row's `next_obs` with the `obs` of the step that follows the row.
  RowCopier opening_copier_;
  size_t row_bytes_ = 0;

  // Working memory, kept between runs under the store's lock.
  struct Scratch {
    std::vector<Result> results;
    std::vector<std::byte*> targets;
    std::vector<Id> picked, sequence_steps, window_steps, goals, relabelled, relabelled_goals;
    std::span<const Id> first;
    Windows windows;
    OpeningRows openings;
    bool has_opening_rows = false;
    size_t item_bytes = 0;
    std::vector<double> probabilities;
    std::vector<float> weights;
    std::unordered_map<const FrameField*, FrameTable> tables;
    std::array<std::vector<uint32_t>, kRowSets> flags;
  } scratch_;
};

}  // namespace relive
