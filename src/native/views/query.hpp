// A read: pick steps, let the views choose rows, and fill the arrays that were asked for.
// All of it happens under one hold of the lock, so a batch is never torn.
#pragma once

#include "memory/result_memory.hpp"
#include "store/store.hpp"
#include "views/frame_table.hpp"
#include "views/goals.hpp"
#include "views/long_windows.hpp"
#include "views/picking.hpp"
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
  kOffset,          // for each window, a step for each of a list of offsets
};

// What an output holds.
enum class OutputKind {
  kColumn,
  kId,
  kTerminated,
  kTruncated,
  kIsFirst,
  kIsLast,
  kEnds,    // as in `Steps::ends`
  kStream,  // its number in the episode index
  kValid,   // not padding
  kIsPad,   // of kOffset: whether the offset was clamped
  // One for each of the rows' `Substitutes`:
  kSubstituteRow,
  kSubstituteStep,
  // One for each window:
  kSteps,
  kStart,  // the index of its first step among the rows of kCovered
  kReturn,
  kDiscount,
  // One for each step picked:
  kWeight,
  kProbability,
  kUses,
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
  size_t column;   // for OutputKind::kColumn and the kinds that concern frames or items
  size_t offsets;  // for RowSet::kOffset: which of the query's lists
};

// What one read asks for.
struct Request {
  Picks steps;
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
  // If the read `needs_next_obs`, it treats absent steps as if they weren't stored.
  Query(std::shared_ptr<Store> store, std::vector<Output> outputs, std::vector<Offsets> offsets,
        bool needs_next_obs);
  Query(const Query&) = delete;

  Store& store() const { return *store_; }
  // The size of one entry of an output, and what all the outputs take for one window.
  size_t entry_bytes(const Output& output) const;
  size_t row_bytes() const { return row_bytes_; }
  // How many entries an output has for each window.
  size_t width(const Output& output) const;

  // One result for each output. The caller holds the store's lock.
  std::vector<Result> run(const Request& request);

 private:
  // What is read from one set of rows. Each list of offsets has a set, after those of RowSet.
  struct Plan {
    RowCopier copier;
    RowCopier other_sides;             // fills the `Substitutes`
    std::vector<size_t> columns = {};  // the numbers of the outputs that `copier` fills
    bool is_wanted = false, has_flags = false;
  };
  // The working memory of one set of rows.
  struct Found {
    std::vector<Id> ids;  // of a list of offsets
    std::vector<uint32_t> flags;
    std::vector<uint8_t> is_pad;
    Substitutes substitutes;
  };
  static constexpr size_t set_of(RowSet rows) { return static_cast<size_t>(rows); }
  size_t set_of(const Output& output) const;
  // The number of the array that takes a set's flags. A copier's targets are numbered with the
  // outputs first, and then one such array for each set.
  size_t flags_target(size_t set) const { return outputs_.size() + set; }

  void plan(const Output& output, size_t number);
  void draw_and_fill(const Request& request);
  void weigh(Picker& picker, double beta);
  void build_windows(const Request& request);
  void add_offsets();
  void add_goals(const Request& request, Random& random);
  void hide_absent_steps(bool were_drawn);
  void allocate_columns(size_t set, size_t count);
  void copy_columns(size_t set);
  void copy_substitutes(size_t set);
  void check_batch_size(size_t rows) const;
  std::span<const Id> ids_of(size_t set) const;
  const FrameField& frame_field_for(const Output& output) const;
  Result derive(const Output& output);
  template <class Visit>
  void for_each_reference(const Output& output, size_t count, Visit visit) const;
  Result fill_items(const Output& output);
  Result mark_opening_rows(const Output& output, Result flags) const;
  Result fill_from_table(const Output& output);

  std::shared_ptr<Store> store_;
  const std::vector<Output> outputs_;
  const std::vector<Offsets> offsets_;
  const bool needs_next_obs_;
  std::vector<Plan> plans_;
  RowCopier both_ends_;  // copies the columns of both kFirst and kLast, for one-step windows
  size_t row_bytes_ = 0, entries_per_row_ = 1;
  bool needs_windows_ = false, needs_weights_ = false;

  // Working memory, kept between runs under the store's lock.
  struct Scratch {
    std::vector<Result> results;
    std::vector<std::byte*> targets;
    std::vector<Id> picked, sequence_steps, window_steps, goals, relabelled, relabelled_goals;
    std::span<const Id> first;
    Windows windows;
    std::vector<Found> sets;
    bool has_opening_rows = false;
    size_t item_bytes = 0;
    std::vector<double> probabilities;
    std::vector<float> weights;
    std::vector<int64_t> uses;
    std::unordered_map<const FrameField*, FrameTable> tables;
  } scratch_;
};

}  // namespace relive
