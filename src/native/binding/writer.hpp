// The fast path of a write: one kernel call, which reads the user's values without converting them
// in Python first.
#pragma once

#include "binding/frame_compressor.hpp"
#include "binding/input_reader.hpp"
#include "binding/nesting.hpp"
#include "store/append.hpp"

namespace relive::binding {

// `kAddWhere` is `add_batch` of the rows that a mask selects, each on the stream of its number.
enum class Method { kAdd, kAddBatch, kExtend, kAddWhere };

// The arguments of a write, in their order. `kStreams` is the stream, the streams or the mask.
enum Argument : size_t {
  kObs,
  kAction,
  kReward,
  kNextObs,
  kTerminatedFlag,
  kTruncatedFlag,
  kExtras,
  kStreams,
  kPriority,
  kArguments
};

class FastWriter {
 public:
  using TypeList = std::vector<std::pair<nb::handle, std::vector<npy_intp>>>;

  // The leaves are the store's columns, then `terminated` and `truncated`. `patterns` has the
  // nesting of each argument up to the extras. A ragged field has the type of one element, and a
  // text has None for a dtype.
  FastWriter(std::shared_ptr<Streams> streams, const TypeList& types, nb::tuple patterns,
             std::shared_ptr<FrameCompressor> compressor);

  // Returns the id or ids, or None if Python has to convert something first, or to wait for a rate
  // limit.
  nb::object try_write(Method method, PyObject* const* arguments);

 private:
  struct Scratch {
    InputReader input;
    std::vector<const std::byte*> leaves;
    NewSteps steps;
  };
  class BorrowedScratch;

  bool read_values(PyObject* const* arguments, std::optional<size_t> rows, Scratch& scratch) const;
  bool accept_items(size_t leaf, nb::handle value, std::optional<size_t> rows,
                    Scratch& scratch) const;
  bool select_rows(nb::handle mask, Scratch& scratch) const;

  std::shared_ptr<Streams> streams_;
  std::shared_ptr<FrameCompressor> compressor_;
  std::vector<ArrayType> types_;
  enum class Form { kFixed, kRagged, kText };
  std::vector<Form> forms_;
  std::vector<Nesting> nestings_;
  size_t step_bytes_ = 0;
  std::unique_ptr<Scratch> scratch_;  // guarded by the GIL
};

}  // namespace relive::binding
