// The kernel's side of a writer: its stream table, and one call for each write.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "intake.hpp"
#include "nesting.hpp"

namespace relive::binding {
namespace {

using TypeList = std::vector<std::pair<nb::handle, std::vector<npy_intp>>>;

// obs, action, reward, next_obs, terminated, truncated and the dict of extras.
constexpr size_t kValueArguments = 7;
constexpr size_t kTerminatedArgument = 4;

enum class Form { kOneStep, kOnePerStream, kOneStream };

class Writer {
 public:
  // The leaves are the store's columns, then `terminated` and `truncated`. `patterns` has the
  // nesting of each value argument.
  Writer(std::shared_ptr<Store> store, const TypeList& types, nb::tuple patterns)
      : store_(std::move(store)) {
    const auto& columns = store_->layout().columns;
    if (types.size() != columns.size() + 2 || patterns.size() != kValueArguments) {
      fail("the fields don't match the store's columns");
    }
    for (const auto& [dtype, shape] : types) {
      const size_t leaf = types_.size();
      const size_t bytes = types_.emplace_back(dtype, shape).bytes;
      if (bytes != (leaf < columns.size() ? store_->layout().value_bytes(leaf) : 1))
        fail("a field's size is off");
      step_bytes_ += bytes;
    }
    for (const nb::handle pattern : patterns) nestings_.emplace_back(pattern, types.size());
  }

  // Nobody can continue this writer's episodes any more. Ctrl-C can't reach a destructor, so it
  // waits only some seconds for a stopped process. The episodes then end with this one.
  ~Writer() {
    release([waits = 0]() mutable {
      if (++waits > 60) fail("the lock is stuck");
    });
  }

  // Arguments: the values, the stream or streams, and the priority. Returns the id or ids, or
  // None if Python has to convert something first, or to wait for a rate limit.
  nb::object try_write(Form form, PyObject* const* arguments) {
    std::optional<size_t> rows;
    if (form != Form::kOneStep) {
      PyArrayObject* flags = plain_array(arguments[kTerminatedArgument]);
      if (!flags || PyArray_NDIM(flags) != 1 || PyArray_DIM(flags, 0) == 0) return nb::none();
      rows = static_cast<size_t>(PyArray_DIM(flags, 0));
    }
    Lease call(*this, rows.value_or(1));
    const auto accept = [&](size_t leaf, nb::handle value) {
      return (call->leaves[leaf] = call->intake.take(leaf, value, types_[leaf], rows)) != nullptr;
    };
    for (size_t index = 0; index < kValueArguments; ++index) {
      if (!nestings_[index].match(arguments[index], accept)) return nb::none();
    }
    if (!take_streams(form, arguments[kValueArguments], call->steps) ||
        !take_priority(arguments[kValueArguments + 1], call->steps)) {
      return nb::none();
    }
    if (std::ranges::count(call->leaves, nullptr) > 0) fail("a field is missing from the nesting");
    try {
      const Id first = append(*call);
      return rows ? id_range(first, *rows) : nb::int_(first);
    } catch (const HeldBack&) {
      return nb::none();
    }
  }

  // Writes arrays that Python has converted, and returns the first id. Steps from a checkpoint come
  // with `marks`, and their `priorities` are then entries.
  Id write(size_t count, nb::list leaves, nb::handle streams, nb::handle priorities,
           nb::handle marks) {
    if (leaves.size() != types_.size()) fail("expected ", types_.size(), " arrays");
    if (count > SIZE_MAX / step_bytes_) fail("too many steps");
    Lease call(*this, count);
    call->steps.frames.resize(types_.size());
    for (size_t leaf = 0; leaf < types_.size(); ++leaf) {
      const nb::object value = leaves[leaf];
      if (nb::isinstance<nb::tuple>(value) && store_->layout().channel_of(leaf)) {
        call->steps.frames[leaf] = call->intake.take_frames(nb::borrow<nb::tuple>(value));
      } else {
        call->leaves[leaf] = call->intake.take_converted(value, count * types_[leaf].bytes);
      }
    }
    call->steps.streams = read_integers(streams);
    if (!marks.is_none()) call->steps.marks = call->intake.take_converted(marks, count);
    if (!priorities.is_none() && marks.is_none()) {
      call->steps.priorities = read_floats(priorities);
    } else if (!priorities.is_none()) {
      const auto entries = read_integers(priorities);
      call->steps.entries.assign(entries.begin(), entries.end());
    }
    return append(*call);
  }

  void end_episodes(std::optional<size_t> stream) {
    changing(*store_, false, [&] { return store_->end_episodes(table(), stream), true; });
  }

  // For each stream in use: its number, its record, and whether it is in an episode.
  std::vector<std::tuple<size_t, uint32_t, bool>> streams() {
    return locked(*store_, false, [&] {
      std::vector<std::tuple<size_t, uint32_t, bool>> listed;
      for (size_t number = 0; number < table().size(); ++number) {
        if (const uint32_t stream = table()[number]) {
          listed.emplace_back(number, stream, store_->index().is_mid_episode(stream));
        }
      }
      return listed;
    });
  }

  // The id of each stream's newest step, or padding if none is stored.
  nb::object newest_ids(nb::handle streams) {
    std::vector<int64_t> ids = read_integers(streams);
    locked(*store_, false, [&] {
      for (int64_t& entry : ids) {
        const auto number = static_cast<size_t>(entry);
        const uint32_t stream = number < table().size() ? table()[number] : 0;
        entry = stream ? store_->index().newest_step(stream).value_or(kPadding) : kPadding;
      }
    });
    return to_array(ids, NPY_INT64);
  }

  void renumber(const std::vector<std::tuple<size_t, int64_t, bool>>& streams) {
    std::vector<KeptStream> kept;
    for (const auto& [number, old_number, mid_episode] : streams) {
      kept.push_back({number, static_cast<size_t>(old_number), mid_episode});
    }
    locked(*store_, true, [&] { store_->renumber_streams(table(), kept); });
  }

  void close() { release(let_ctrl_c_through); }

 private:
  struct Call {
    Intake intake;
    std::vector<const std::byte*> leaves;
    Steps steps;
  };

  // Lends the writer's working memory to one call, so that a write allocates nothing. A second
  // thread that comes in meanwhile makes its own.
  class Lease {
   public:
    Lease(Writer& writer, size_t count)
        : home_(writer.spare_), call_(home_ ? std::move(home_) : std::make_unique<Call>()) {
      call_->intake.start(writer.types_.size());
      call_->leaves.assign(writer.types_.size(), nullptr);
      call_->steps.count = count;
      call_->steps.priorities.clear();
      call_->steps.entries.clear();
      call_->steps.marks = nullptr;
    }
    ~Lease() {
      call_->intake.finish();
      call_->steps.frames.clear();
      if (call_->steps.count * sizeof(int64_t) <= kLongCopy) home_ = std::move(call_);
    }
    Call* operator->() const { return call_.get(); }
    Call& operator*() const { return *call_; }

   private:
    std::unique_ptr<Call>& home_;
    std::unique_ptr<Call> call_;
  };

  template <class Meanwhile>
  void release(Meanwhile while_waiting) {
    closed_ = true;
    tidying(
        *store_, [&] { store_->release_streams(table()); }, while_waiting);
  }

  // After a fork, the streams of a shared store are still the parent's.
  StreamTable& table() {
    if (std::exchange(arrival_, store_->arrival()) != store_->arrival()) table_.clear();
    return table_;
  }

  static bool is_vector(nb::handle value, int type_number, size_t count) {
    PyArrayObject* array = plain_array(value);
    return array && PyArray_TYPE(array) == type_number && PyArray_NDIM(array) == 1 &&
           static_cast<size_t>(PyArray_DIM(array, 0)) == count;
  }

  static bool take_streams(Form form, nb::handle value, Steps& steps) {
    if (form != Form::kOnePerStream) {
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

  static bool take_priority(nb::handle value, Steps& steps) {
    if (value.is_none()) return true;
    if (const auto priority = plain_float(value)) {
      steps.priorities.assign(1, *priority);
    } else if (is_vector(value, NPY_FLOAT, steps.count) ||
               is_vector(value, NPY_DOUBLE, steps.count)) {
      steps.priorities = read_floats(value);
    }
    return !steps.priorities.empty();
  }

  Id append(Call& call) {
    const auto flags = call.leaves.end() - 2;
    call.steps.columns.assign(call.leaves.begin(), flags);
    call.steps.terminated = flags[0];
    call.steps.truncated = flags[1];
    return changing(*store_, call.steps.count * step_bytes_ > kLongCopy, [&] {
      if (closed_) fail("the writer is closed");
      return store_->append(table(), call.steps);
    });
  }

  std::shared_ptr<Store> store_;
  std::vector<EntryType> types_;
  std::vector<Nesting> nestings_;
  size_t step_bytes_ = 0;
  std::unique_ptr<Call> spare_;  // guarded by the GIL
  StreamTable table_;            // guarded by the store's lock
  uint64_t arrival_ = 0;         // likewise
  std::atomic<bool> closed_ = false;
};

// nanobind's general dispatch would cost as much as the add itself, so these three methods use
// CPython's calling convention directly.
template <Form form>
PyObject* try_write(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (!nb::inst_ready(self) || count != kValueArguments + 2) fail("malformed call of a writer");
    return nb::inst_ptr<Writer>(self)->try_write(form, arguments).release().ptr();
  } catch (...) {
    set_python_error(std::current_exception());
    return nullptr;
  }
}

template <Form form>
PyMethodDef fast_method(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(&try_write<form>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef fast_methods[] = {fast_method<Form::kOneStep>("try_add"),
                              fast_method<Form::kOnePerStream>("try_add_batch"),
                              fast_method<Form::kOneStream>("try_extend"),
                              {}};
PyType_Slot writer_slots[] = {{Py_tp_methods, fast_methods}, {}};

}  // namespace

void bind_writer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Writer>(module, "Writer", nb::type_slots(writer_slots))
      .def(nb::init<std::shared_ptr<Store>, const TypeList&, nb::tuple>(), "store"_a, "types"_a,
           "patterns"_a)
      .def("write", &Writer::write, "count"_a, "leaves"_a, "streams"_a, "priorities"_a.none(),
           "marks"_a.none() = nb::none())
      .def("streams", &Writer::streams)
      .def("newest_ids", &Writer::newest_ids)
      .def("renumber", &Writer::renumber)
      .def("end_episodes", &Writer::end_episodes, "stream"_a.none())
      .def("close", &Writer::close);
}

}  // namespace relive::binding
