#include "binding/streams.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "binding/arrays.hpp"

namespace relive::binding {

// Ctrl-C can't reach a destructor, so it waits only some seconds for a stopped process that holds
// the lock. If it gives up, the episodes end when this process does.
Streams::~Streams() { release(give_up_after(3)); }

void Streams::release(const std::function<void()>& while_waiting) {
  closed_ = true;
  with_lock_to_clean_up(*store_, [&] { release_streams(*store_, table()); }, while_waiting);
}

void Streams::end_episodes(std::optional<size_t> number) {
  with_lock_to_write(*store_, Gil::kKeep, {}, [&] {
    relive::end_episodes(*store_, table(), number);
    return true;
  });
}

nb::object Streams::newest_ids(nb::handle numbers) {
  std::vector<int64_t> ids = read_integers(numbers);
  with_lock(*store_, Gil::kKeep, [&] {
    for (int64_t& entry : ids) {
      const uint32_t stream = find_stream(table(), static_cast<size_t>(entry));
      entry = stream ? store_->index.newest_step(stream).value_or(kPadding) : kPadding;
    }
  });
  return to_array(ids, NPY_INT64);
}

void bind_streams(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Streams>(module, "Streams")
      .def(nb::init<std::shared_ptr<Store>>())
      .def("end_episodes", &Streams::end_episodes, "number"_a.none())
      .def("newest_ids", &Streams::newest_ids)
      .def_ro("steps_written", &Streams::steps_written)
      .def_rw("pause_at", &Streams::pause_at)
      .def("close", &Streams::close);
}

}  // namespace relive::binding
