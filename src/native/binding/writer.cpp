// One kernel call for each write, straight from the user's values where they allow it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "binding/converted_steps.hpp"
#include "binding/frame_compressor.hpp"
#include "binding/input_reader.hpp"
#include "binding/nesting.hpp"
#include "store/append.hpp"

namespace relive::binding {
namespace {

using TypeList = std::vector<std::pair<nb::handle, std::vector<npy_intp>>>;

// obs, action, reward, next_obs, terminated, truncated and the dict of extras.
constexpr size_t kValueArguments = 7;
constexpr size_t kTerminatedArgument = 4;

enum class Method { kAdd, kAddBatch, kExtend };

Id append_to(Streams& streams, FrameCompressor* compressor, NewSteps& steps, size_t bytes) {
  Store& store = streams.store();
  const Id first = with_compressed_frames(compressor, store, &streams, steps, [&] {
    return with_lock_to_write(store, release_if(bytes > kLongCopy), [&] {
      streams.require_open();
      return append(store, streams.table(), steps);
    });
  });
  streams.steps_written += steps.count;
  return first;
}

class FastWriter {
 public:
  // The leaves are the store's columns, then `terminated` and `truncated`. `patterns` has the
  // nesting of each value argument.
  FastWriter(std::shared_ptr<Streams> streams, const TypeList& types, nb::tuple patterns,
             std::shared_ptr<FrameCompressor> compressor)
      : streams_(std::move(streams)), compressor_(std::move(compressor)) {
    const Layout& layout = streams_->store().layout;
    const auto& columns = layout.columns;
    if (types.size() != columns.size() + 2 || patterns.size() != kValueArguments) {
      fail("the fields don't match the store's columns");
    }
    for (const auto& [dtype, shape] : types) {
      const size_t leaf = types_.size();
      const size_t bytes = types_.emplace_back(dtype, shape).bytes;
      if (bytes != (leaf < columns.size() ? layout.value_bytes(leaf) : 1))
        fail("a field's size is off");
      step_bytes_ += bytes;
    }
    for (const nb::handle pattern : patterns) nestings_.emplace_back(pattern, types.size());
  }

  // Arguments: the values, the stream or streams, and the priority. Returns the id or ids, or
  // None if Python has to convert something first, or to wait for a rate limit.
  nb::object try_write(Method method, PyObject* const* arguments) {
    if (streams_->steps_written >= streams_->pause_at) return nb::none();
    std::optional<size_t> rows;
    if (method != Method::kAdd) {
      PyArrayObject* flags = plain_array(arguments[kTerminatedArgument]);
      if (!flags || PyArray_NDIM(flags) != 1 || PyArray_DIM(flags, 0) == 0) return nb::none();
      rows = static_cast<size_t>(PyArray_DIM(flags, 0));
    }
    BorrowedScratch scratch(*this, rows.value_or(1));
    const auto accept = [&](size_t leaf, nb::handle value) {
      return (scratch->leaves[leaf] = scratch->input.read(leaf, value, types_[leaf], rows)) !=
             nullptr;
    };
    for (size_t index = 0; index < kValueArguments; ++index) {
      if (!nestings_[index].match(arguments[index], accept)) return nb::none();
    }
    if (!read_streams(method, arguments[kValueArguments], scratch->steps) ||
        !read_priority(arguments[kValueArguments + 1], scratch->steps)) {
      return nb::none();
    }
    if (std::ranges::count(scratch->leaves, nullptr) > 0)
      fail("a field is missing from the nesting");
    const auto flags = scratch->leaves.end() - 2;
    scratch->steps.columns.assign(scratch->leaves.begin(), flags);
    scratch->steps.terminated = flags[0];
    scratch->steps.truncated = flags[1];
    try {
      const Id first = append_to(*streams_, compressor_.get(), scratch->steps,
                                 scratch->steps.count * step_bytes_);
      return rows ? id_range(first, *rows) : nb::int_(first);
    } catch (const RateLimited&) {
      return nb::none();
    }
  }

 private:
  struct Scratch {
    InputReader input;
    std::vector<const std::byte*> leaves;
    NewSteps steps;
  };

  // Lends the writer's working memory to one call, so that a write allocates nothing. A second
  // thread that comes in meanwhile makes its own.
  class BorrowedScratch {
   public:
    BorrowedScratch(FastWriter& writer, size_t count)
        : owner_(writer.scratch_),
          scratch_(owner_ ? std::move(owner_) : std::make_unique<Scratch>()) {
      scratch_->input.start(writer.types_.size());
      scratch_->leaves.assign(writer.types_.size(), nullptr);
      scratch_->steps.count = count;
      scratch_->steps.priorities.clear();
    }
    ~BorrowedScratch() {
      scratch_->input.finish();
      if (scratch_->steps.count * sizeof(int64_t) <= kLongCopy) owner_ = std::move(scratch_);
    }
    Scratch* operator->() const { return scratch_.get(); }

   private:
    std::unique_ptr<Scratch>& owner_;
    std::unique_ptr<Scratch> scratch_;
  };

  static bool is_vector(nb::handle value, int type_number, size_t count) {
    PyArrayObject* array = plain_array(value);
    return array && PyArray_TYPE(array) == type_number && PyArray_NDIM(array) == 1 &&
           static_cast<size_t>(PyArray_DIM(array, 0)) == count;
  }

  static bool read_streams(Method method, nb::handle value, NewSteps& steps) {
    if (method != Method::kAddBatch) {
      const auto stream = plain_integer(value);
      if (stream) steps.streams.assign(1, *stream);
      return stream.has_value();
    }
    if (value.is_none()) {
      steps.streams.resize(steps.count);
      std::iota(steps.streams.begin(), steps.streams.end(), 0);
      return true;
    }
    if (!is_vector(value, NPY_INT64, steps.count)) return false;
    steps.streams = read_integers(value);
    return true;
  }

  static bool read_priority(nb::handle value, NewSteps& steps) {
    if (value.is_none()) return true;
    if (const auto priority = plain_float(value)) {
      steps.priorities.assign(1, *priority);
    } else if (is_vector(value, NPY_FLOAT, steps.count) ||
               is_vector(value, NPY_DOUBLE, steps.count)) {
      steps.priorities = read_floats(value);
    }
    return !steps.priorities.empty();
  }

  std::shared_ptr<Streams> streams_;
  std::shared_ptr<FrameCompressor> compressor_;
  std::vector<ArrayType> types_;
  std::vector<Nesting> nestings_;
  size_t step_bytes_ = 0;
  std::unique_ptr<Scratch> scratch_;  // guarded by the GIL
};

// Writes arrays that Python has converted, and returns the first id.
Id write(Streams& streams, size_t count, nb::tuple arrays, nb::handle numbers,
         nb::handle priorities, nb::handle breaks, FrameCompressor* compressor) {
  NewSteps steps;
  const size_t bytes = read_converted_steps(streams.store().layout, count, arrays, numbers, steps);
  if (!priorities.is_none()) steps.priorities = read_floats(priorities);
  if (!breaks.is_none()) steps.breaks = bytes_of(breaks, count);
  return append_to(streams, compressor, steps, bytes);
}

// nanobind's general dispatch would cost as much as the add itself, so these three methods use
// CPython's calling convention directly.
template <Method method>
PyObject* try_write(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (!nb::inst_ready(self) || count != kValueArguments + 2) fail("malformed call of a writer");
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
                              {}};
PyType_Slot writer_slots[] = {{Py_tp_methods, fast_methods}, {}};

}  // namespace

void bind_writer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<FastWriter>(module, "FastWriter", nb::type_slots(writer_slots))
      .def(nb::init<std::shared_ptr<Streams>, const TypeList&, nb::tuple,
                    std::shared_ptr<FrameCompressor>>(),
           "streams"_a, "types"_a, "patterns"_a, "compressor"_a.none() = nb::none());
  module.def("write", write, "streams"_a, "count"_a, "arrays"_a, "numbers"_a, "priorities"_a.none(),
             "breaks"_a.none() = nb::none(), "compressor"_a.none() = nb::none());
}

}  // namespace relive::binding
