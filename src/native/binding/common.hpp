// What every part of the binding needs: NumPy's C API, and the way to take a store's lock.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL relive_numpy_api
#ifndef RELIVE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

#include "../result_memory.hpp"
#include "../store.hpp"

namespace relive::binding {

namespace nb = nanobind;

// Raises the Python error that fits a C++ exception.
void set_python_error(const std::exception_ptr& exception) noexcept;

void bind_samplers(nb::module_& module);
void bind_store(nb::module_& module);
void bind_writer(nb::module_& module);
void bind_frames(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_mixing(nb::module_& module);
void bind_reader(nb::module_& module);

// Work on fewer bytes is over sooner than the GIL could be handed on and taken back.
inline constexpr size_t kLongCopy = size_t{256} << 10;

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() { restore(thread_); }
  WithoutGil(const WithoutGil&) = delete;

 private:
  // At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack, and C++
  // would abort the process for that. Park the thread instead, as Python 3.14 itself does.
  [[gnu::noinline]] static void restore(PyThreadState* thread) {
    struct ParkIfUnwound {
      bool unwound = true;
      ~ParkIfUnwound() {
        while (unwound) pause();
      }
    } guard;
    PyEval_RestoreThread(thread);
    guard.unwound = false;
  }

  PyThreadState* thread_;
};

inline void let_ctrl_c_through() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Runs `work`, which must not touch Python, under the store's lock. The lock is never waited for
// with the GIL held, and is given up before the GIL is asked for, so the two can't deadlock.
template <class Work, class Meanwhile = void (*)()>
auto locked(Store& store, bool is_long, Work work, Meanwhile while_waiting = let_ctrl_c_through) {
  const auto run = [&] {
    const std::lock_guard guard(store.lock(), std::adopt_lock);
    store.attend();
    return work();
  };
  if (!is_long && store.lock().try_lock()) return run();
  for (;; while_waiting()) {
    const WithoutGil released;
    if (store.lock().lock_soon()) return run();
  }
}

// `locked`, for letting go of something. If the store can't be used, there is nothing to tidy.
template <class Work, class Meanwhile>
void tidying(Store& store, Work work, Meanwhile while_waiting) {
  try {
    locked(store, false, work, while_waiting);
  } catch (const nb::python_error&) {
    throw;
  } catch (const std::exception&) {
  }
}

// `locked`, for a report, which must not count a dead process's episodes as open.
template <class Work>
auto reporting(Store& store, bool is_long, Work work) {
  return locked(store, is_long, [&] { return store.call_the_roll(), work(); });
}

inline void wait_a_moment() {
  {
    const WithoutGil released;
    usleep(200);
  }
  let_ctrl_c_through();
}

// `locked`, for work that changes the store and returns a value. It waits for a save to finish.
template <class Work>
auto changing(Store& store, bool is_long, Work work) {
  for (;; wait_a_moment()) {
    auto result = locked(store, is_long, [&]() -> std::optional<decltype(work())> {
      if (store.is_paused()) return std::nullopt;
      return work();
    });
    if (result) return *std::move(result);
  }
}

// The dtype and shape of one entry of an array.
struct EntryType {
  EntryType(nb::handle dtype, std::vector<npy_intp> entry_shape);

  PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

  nb::object dtype;
  std::vector<npy_intp> shape;
  size_t elements = 1;
  size_t bytes;
};

// `value` if it is a C-contiguous ndarray in this machine's byte order, else null.
inline PyArrayObject* plain_array(nb::handle value) {
  if (!PyArray_CheckExact(value.ptr())) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  return PyArray_ISCARRAY_RO(array) ? array : nullptr;
}

// The data of a plain array, which must have exactly so many bytes.
const std::byte* bytes_of(nb::handle value, size_t bytes);

// Copies of plain arrays, which another thread can't change once they have been checked.
std::vector<int64_t> read_integers(nb::handle value);
std::vector<double> read_floats(nb::handle value);

// An array of shape (*leading, *type.shape) that takes over `memory`.
nb::object wrap_array(ResultMemory memory, std::span<const npy_intp> leading,
                      const EntryType& type);

nb::object wrap_bytes(ResultMemory memory, size_t count);
nb::object new_vector(size_t count, int type_number);
nb::object id_range(Id first, size_t count);

template <class T>
nb::object to_array(const std::vector<T>& values, int type_number) {
  nb::object array = new_vector(values.size(), type_number);
  std::copy(values.begin(), values.end(), static_cast<T*>(PyArray_DATA(plain_array(array))));
  return array;
}

}  // namespace relive::binding
