// The ways to take a store's lock from Python.
//
// The lock is never waited for with the GIL held, and is given up before the GIL is asked for, so
// the two can't deadlock.
#pragma once

#include <mutex>

#include "binding/python.hpp"
#include "store/store.hpp"

namespace relive::binding {

// Work on fewer bytes, or fewer ids, is over sooner than the GIL could be handed on and taken back.
inline constexpr size_t kLongCopy = size_t{256} << 10;
inline constexpr size_t kManyIds = 4096;

// What to do with the GIL while working under the lock. `kKeep` releases it only if the lock is
// busy. The lock isn't fair, so `kReleaseAndYield` also sleeps first, which lets others have the
// lock between the pieces of a long job.
enum class Gil { kKeep, kRelease, kReleaseAndYield };

inline Gil release_if(bool is_long) { return is_long ? Gil::kRelease : Gil::kKeep; }

// Runs `work`, which may ask for the GIL. At exit, Python ends a daemon thread that asks for the
// GIL by unwinding its stack, and C++ would abort the process for that. This parks the thread
// instead, as Python 3.14 itself does.
template <class Work>
[[gnu::noinline]] void parking_at_exit(Work work) {
  struct ParkIfUnwound {
    bool unwound = true;
    ~ParkIfUnwound() {
      if (unwound) platform::sleep_forever();
    }
  } guard;
  work();
  guard.unwound = false;
}

// Calls a Python function, which may give up the GIL. A null result means that an error is set.
template <class... Handles>
nb::object call_unless_exiting(nb::handle function, const Handles&... arguments) {
  PyObject* const all[] = {arguments.ptr()..., nullptr};
  PyObject* result;
  parking_at_exit(
      [&] { result = PyObject_Vectorcall(function.ptr(), all, sizeof...(Handles), nullptr); });
  return nb::steal(result);
}

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    parking_at_exit([this] { PyEval_RestoreThread(thread_); });
  }
  WithoutGil(const WithoutGil&) = delete;

 private:
  PyThreadState* thread_;
};

// Throws, to end a wait, after Ctrl-C or once a prefetching thread's batches are no longer wanted.
inline void check_interrupts() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  const nb::object check = nb::module_::import_("relive._util.waiting").attr("raise_if_cancelled");
  if (!call_unless_exiting(check).is_valid()) throw nb::python_error();
}

inline void sleep_a_moment() {
  const WithoutGil released;
  platform::sleep_for(std::chrono::microseconds(200));
}

// Runs `work`, which must not touch Python, under the lock. `while_waiting` is called with the GIL
// now and then, while another process has the lock.
template <class Work, class Callback = void (*)()>
auto with_lock(Store& store, Gil gil, Work work, Callback while_waiting = check_interrupts) {
  Lock& lock = store.processes.lock;
  const auto run = [&] {
    const std::lock_guard guard(lock, std::adopt_lock);
    store.ensure_usable();
    return work();
  };
  if (gil == Gil::kKeep && lock.try_lock()) return run();
  for (;; while_waiting()) {
    const WithoutGil released;
    if (gil == Gil::kReleaseAndYield) platform::sleep_for(std::chrono::microseconds(50));
    if (lock.try_lock_patiently()) return run();
  }
}

// `with_lock` for work that changes the store. It first waits until any save admits the `change`.
// `work` must return a value.
template <class Work>
auto with_lock_to_write(Store& store, Gil gil, const Change& change, Work work) {
  for (;; check_interrupts()) {
    auto result = with_lock(store, gil, [&]() -> std::optional<decltype(work())> {
      if (store.processes.is_borrowed) [[unlikely]]
        fail<ChangedCopy>(kChangedCopy);
      if (store.save_gate.must_wait(change)) return std::nullopt;
      return work();
    });
    if (result) return *std::move(result);
    sleep_a_moment();
  }
}

// `with_lock` for a report, which must not count a dead process's episodes as open.
template <class Work>
auto with_lock_to_report(Store& store, Gil gil, Work work) {
  return with_lock(store, gil, [&] {
    store.reap_dead_processes();
    return work();
  });
}

// A `while_waiting` that throws after some seconds. It is for waits that Ctrl-C can't end, or that
// come after Ctrl-C.
inline auto give_up_after(int seconds) {
  return [end = platform::coarse_time() + std::chrono::seconds(seconds)] {
    if (platform::coarse_time() > end) fail("the lock is stuck");
  };
}

// `with_lock` for a clean-up, which throws only Python's errors. If the store can't be used, there
// is nothing to clean up.
template <class Work, class Callback>
void with_lock_to_clean_up(Store& store, Work work, Callback while_waiting) {
  try {
    with_lock(store, Gil::kKeep, work, while_waiting);
  } catch (const nb::python_error&) {
    throw;
  } catch (const std::exception&) {
  }
}

}  // namespace relive::binding
