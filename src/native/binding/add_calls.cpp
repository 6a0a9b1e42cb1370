// Sorts the arguments of `add`, `add_batch` and `extend`, and hands them to
// `self._writer.fast_path`.
#include "binding/fast_methods.hpp"
#include "binding/writer.hpp"

namespace relive::binding {
namespace {

// All these objects are kept for the life of the process.
nb::handle add_keywords[kArguments], streams_keyword, writer_name, fast_path_name;
nb::handle no_extras, stream_zero;

// Puts a call's arguments into `bound` in the order of `Argument`. Returns false if there are too
// many, or one is missing. Other keywords go into a dict, which `extras` owns.
bool bind_arguments(Method method, const Call& call, PyObject* (&bound)[kArguments],
                    nb::object& extras) {
  if (call.positional.size() > kExtras) return false;
  for (size_t argument = 0; argument < kExtras; ++argument) {
    bound[argument] = argument < call.positional.size() ? call.positional[argument] : nullptr;
  }
  bound[kExtras] = no_extras.ptr();
  bound[kStreams] = method == Method::kAddBatch ? Py_None : stream_zero.ptr();
  bound[kPriority] = Py_None;
  for (size_t index = 0; index < call.names.size(); ++index) {
    const nb::handle name = call.names[index];
    const auto is_called = [&](size_t argument) {
      const bool is_plural = argument == kStreams && method == Method::kAddBatch;
      return name.is(is_plural ? streams_keyword : add_keywords[argument]);
    };
    size_t argument = call.positional.size();
    while (argument < kArguments && !is_called(argument)) ++argument;
    if (argument < kArguments) {
      bound[argument] = call.named[index];
      continue;
    }
    // A keyword that is misplaced or not interned lands here too, and then matches no field.
    if (!extras.is_valid()) {
      extras = nb::dict();
      bound[kExtras] = extras.ptr();
    }
    if (PyDict_SetItem(extras.ptr(), name.ptr(), call.named[index])) throw nb::python_error();
  }
  return call.positional.size() == kExtras || std::ranges::count(bound, nullptr) == 0;
}

nb::object try_to_write(Method method, const Call& call) {
  PyObject* bound[kArguments];
  nb::object extras;
  if (!bind_arguments(method, call, bound, extras)) return nb::none();
  const nb::object fast_path = nb::getattr(nb::getattr(call.self, writer_name), fast_path_name);
  auto* writer = instance_of<FastWriter>(fast_path);
  return writer ? writer->try_write(method, bound) : nb::none();
}

}  // namespace

nb::object try_add(const Call& call) { return try_to_write(Method::kAdd, call); }
nb::object try_add_batch(const Call& call) { return try_to_write(Method::kAddBatch, call); }
nb::object try_extend(const Call& call) { return try_to_write(Method::kExtend, call); }

void prepare_add_calls() {
  size_t argument = 0;
  for (const char* name : {"obs", "action", "reward", "next_obs", "terminated", "truncated"}) {
    add_keywords[argument++] = intern(name);
  }
  add_keywords[kStreams] = intern("stream");
  add_keywords[kPriority] = intern("priority");
  streams_keyword = intern("streams");
  writer_name = intern("_writer");
  fast_path_name = intern("fast_path");
  no_extras = nb::dict().release();
  stream_zero = nb::int_(0).release();
}

}  // namespace relive::binding
