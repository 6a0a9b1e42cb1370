#include "binding/writer.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "binding/converted_steps.hpp"
#include "binding/item_reader.hpp"

namespace relive::binding {
namespace {

Id append_to(Streams& streams, FrameCompressor* compressor, NewSteps& steps, size_t bytes) {
  Store& store = streams.store();
  const Id first = with_compressed_frames(compressor, store, &streams, steps, [&] {
    return with_lock_to_write(store, release_if(bytes > kLongCopy), {.added = steps.count}, [&] {
      streams.require_open();
      return append(store, streams.table(), steps);
    });
  });
  streams.steps_written += steps.count;
  return first;
}

template <class T>
bool copy_into(std::vector<T>& target, const std::byte* values, size_t count) {
  if (!values) return false;
  target.resize(count);
  std::memcpy(target.data(), values, count * sizeof(T));
  return true;
}

bool read_streams(Method method, nb::handle value, InputReader& input, NewSteps& steps) {
  if (method != Method::kAddBatch && PyLong_CheckExact(value.ptr())) {
    int overflow;
    steps.streams.assign(1, PyLong_AsLongLongAndOverflow(value.ptr(), &overflow));
    return !overflow;
  }
  if (method != Method::kAddBatch) {
    return copy_into(steps.streams, input.read_integers(value, {}), 1);
  }
  if (!value.is_none()) {
    return copy_into(steps.streams, input.read_integers(value, steps.count), steps.count);
  }
  steps.streams.resize(steps.count);
  std::iota(steps.streams.begin(), steps.streams.end(), 0);
  return true;
}

bool read_priority(nb::handle value, InputReader& input, NewSteps& steps) {
  steps.priorities.clear();
  return value.is_none() ||
         copy_into(steps.priorities, input.read(value, {Number::kFloat64, steps.count}),
                   steps.count) ||
         copy_into(steps.priorities, input.read(value, {Number::kFloat64, {}}), 1);
}

// Reads one number that serves all the rows of a scalar extra, or returns null.
const std::byte* read_repeated(InputReader& input, nb::handle value, const ArrayType& type,
                               size_t rows) {
  if (!PyArray_CheckAnyScalar(value.ptr())) return nullptr;
  const std::byte* one = input.read(value, wanted_for(type, {}));
  if (!one) return nullptr;
  std::byte* all = input.allocate(rows * type.bytes);
  for (size_t row = 0; row < rows; ++row) std::memcpy(all + row * type.bytes, one, type.bytes);
  return all;
}

// Writes arrays that Python has converted, and returns the first id.
Id write(Streams& streams, size_t count, nb::tuple arrays, nb::handle numbers,
         nb::handle priorities, nb::handle breaks, FrameCompressor* compressor, nb::handle ends,
         bool are_copies) {
  NewSteps steps;
  steps.are_copies = are_copies;
  const size_t bytes = read_converted_steps(streams.store().format, count, arrays, numbers, steps);
  if (!priorities.is_none()) steps.priorities = read_floats(priorities);
  if (!breaks.is_none()) steps.breaks = bytes_of(breaks, count);
  std::vector<std::byte> own_ends;  // a copy, since they are checked before they are used
  if (!ends.is_none()) {
    own_ends.assign(bytes_of(ends, count), bytes_of(ends, count) + count);
    steps.ends = own_ends.data();
  }
  return append_to(streams, compressor, steps, bytes);
}

// nanobind's general dispatch would cost as much as the add itself, so these methods use
// CPython's calling convention directly.
template <Method method>
PyObject* try_write(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (!nb::inst_ready(self) || count != kArguments) fail("malformed call of a writer");
    return nb::inst_ptr<FastWriter>(self)->try_write(method, arguments).release().ptr();
  } catch (...) {
    set_python_error(std::current_exception());
    return nullptr;
  }
}

template <Method method>
PyMethodDef method_definition(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(&try_write<method>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef fast_methods[] = {method_definition<Method::kAdd>("try_add"),
                              method_definition<Method::kAddBatch>("try_add_batch"),
                              method_definition<Method::kExtend>("try_extend"),
                              method_definition<Method::kAddWhere>("try_add_where"),
                              {}};
PyType_Slot writer_slots[] = {{Py_tp_methods, fast_methods}, {}};

}  // namespace

// Lends the writer's working memory to one call, so that a write allocates nothing. A second thread
// that writes meanwhile gets new working memory.
class FastWriter::BorrowedScratch {
 public:
  explicit BorrowedScratch(std::unique_ptr<Scratch>& owner)
      : owner_(owner), scratch_(owner ? std::move(owner) : std::make_unique<Scratch>()) {}
  ~BorrowedScratch() {
    scratch_->input.clear();
    if (scratch_->steps.count * sizeof(int64_t) <= kLongCopy) owner_ = std::move(scratch_);
  }
  Scratch& operator*() const { return *scratch_; }

 private:
  std::unique_ptr<Scratch>& owner_;
  std::unique_ptr<Scratch> scratch_;
};

FastWriter::FastWriter(std::shared_ptr<Streams> streams, const TypeList& types, nb::tuple patterns,
                       std::shared_ptr<FrameCompressor> compressor)
    : streams_(std::move(streams)), compressor_(std::move(compressor)) {
  const RowFormat& format = streams_->store().format;
  const auto& columns = format.columns;
  if (types.size() != columns.size() + 2 || patterns.size() != kExtras + 1) {
    fail("the fields don't match the store's columns");
  }
  for (const auto& [dtype, shape] : types) {
    const size_t leaf = types_.size();
    if (const ItemField* items = format.item_field_of(leaf)) {
      forms_.push_back(dtype.is_none() ? Form::kText : Form::kRagged);
      const nb::object bytes =
          nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
      if (types_.emplace_back(dtype.is_none() ? bytes : dtype, shape).bytes != items->unit)
        fail("a field's size is off");
      continue;
    }
    forms_.push_back(Form::kFixed);
    const size_t bytes = types_.emplace_back(dtype, shape).bytes;
    if (bytes != (leaf < columns.size() ? format.value_bytes(leaf) : 1))
      fail("a field's size is off");
    step_bytes_ += bytes;
  }
  for (const nb::handle pattern : patterns) nestings_.emplace_back(pattern, types.size());
  for (size_t leaf = 0; leaf < types.size(); ++leaf) {
    if (std::ranges::none_of(nestings_, [&](const Nesting& one) { return one.has(leaf); })) {
      fail("a field is missing from the nesting");
    }
  }
}

nb::object FastWriter::try_write(Method method, PyObject* const* arguments) {
  if (streams_->steps_written >= streams_->pause_at) return nb::none();
  const bool has_items = !streams_->store().format.item_fields.empty();
  if (has_items && method == Method::kAddWhere) return nb::none();
  std::optional<size_t> rows;
  if (method != Method::kAdd) {
    rows = count_rows(arguments[kTerminatedFlag]);
    if (!rows) return nb::none();
  }
  const BorrowedScratch borrowed(scratch_);
  auto& [input, leaves, steps] = *borrowed;
  steps.count = rows.value_or(1);
  if (!read_values(arguments, rows, *borrowed) ||
      !(method == Method::kAddWhere ? select_rows(arguments[kStreams], *borrowed)
                                    : read_streams(method, arguments[kStreams], input, steps)) ||
      !read_priority(arguments[kPriority], input, steps)) {
    return nb::none();
  }
  const auto flags = leaves.end() - 2;
  steps.columns.assign(leaves.begin(), flags);
  steps.terminated = flags[0];
  steps.truncated = flags[1];
  size_t bytes = steps.count * step_bytes_;
  for (const auto& column : steps.items) {
    for (const Bytes item : column) bytes += item.size();
  }
  try {
    const Id first = append_to(*streams_, compressor_.get(), steps, bytes);
    return rows ? id_range(first, steps.count) : nb::int_(first);
  } catch (const RateLimited&) {
    return nb::none();  // the slow path waits
  } catch (const BufferFull&) {
    return nb::none();
  }
}

bool FastWriter::read_values(PyObject* const* arguments, std::optional<size_t> rows,
                             Scratch& scratch) const {
  auto& leaves = scratch.leaves;
  leaves.resize(types_.size());
  size_t argument = 0;
  const auto accept = [&](size_t leaf, nb::handle value) {
    if (forms_[leaf] != Form::kFixed) [[unlikely]]
      return accept_items(leaf, value, rows, scratch);
    const ArrayType& type = types_[leaf];
    leaves[leaf] = scratch.input.read(value, type, rows);
    if (!leaves[leaf] && rows && argument == kExtras && type.shape.empty()) {
      leaves[leaf] = read_repeated(scratch.input, value, type, *rows);
    }
    return leaves[leaf] != nullptr;
  };
  for (; argument <= kExtras; ++argument) {
    if (!nestings_[argument].match(arguments[argument], accept)) return false;
  }
  return true;
}

bool FastWriter::accept_items(size_t leaf, nb::handle value, std::optional<size_t> rows,
                              Scratch& scratch) const {
  scratch.leaves[leaf] = scratch.input.allocate(0);  // marks the leaf as read
  scratch.steps.items.resize(types_.size());
  const ArrayType* element = forms_[leaf] == Form::kText ? nullptr : &types_[leaf];
  return read_items(scratch.input, value, element, rows, scratch.steps.items[leaf]);
}

// Keeps only the rows that the mask selects, each on the stream of its row number. Returns false if
// the mask can't be read, or selects no row.
bool FastWriter::select_rows(nb::handle mask, Scratch& scratch) const {
  auto& [input, leaves, steps] = scratch;
  const std::byte* selected = input.read(mask, {Number::kBool, steps.count});
  if (!selected) return false;
  auto& rows = steps.streams;
  rows.resize(steps.count);
  size_t kept = 0;
  for (size_t row = 0; row < steps.count; ++row) {
    rows[kept] = static_cast<int64_t>(row);
    kept += selected[row] != std::byte{0};
  }
  if (kept == steps.count) return true;
  steps.count = kept;
  rows.resize(kept);
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const size_t bytes = types_[leaf].bytes;
    std::byte* out = input.allocate(kept * bytes);
    const std::byte* all = std::exchange(leaves[leaf], out);
    with_copier(bytes, [&](auto copy) {
      for (const int64_t row : rows) {
        copy(out, all + static_cast<size_t>(row) * bytes, bytes);
        out += bytes;
      }
    });
  }
  return kept > 0;
}

void bind_writer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<FastWriter>(module, "FastWriter", nb::type_slots(writer_slots))
      .def(nb::init<std::shared_ptr<Streams>, const FastWriter::TypeList&, nb::tuple,
                    std::shared_ptr<FrameCompressor>>(),
           "streams"_a, "types"_a, "patterns"_a, "compressor"_a.none() = nb::none());
  module.def("write", write, "streams"_a, "count"_a, "arrays"_a, "numbers"_a, "priorities"_a.none(),
             "breaks"_a.none() = nb::none(), "compressor"_a.none() = nb::none(),
             "ends"_a.none() = nb::none(), "are_copies"_a = false);
}

}  // namespace relive::binding
