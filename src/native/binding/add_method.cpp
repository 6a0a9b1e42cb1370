// `add`, `add_batch` and `extend` without a Python frame, which would cost more than the add.
//
// `with_fast_path(function)` is a method that tries `self._writer.fast_path` with the call's
// arguments, and calls `function` if that declines. Looked up on the class, it gives the plain
// `function`. So code that inspects the class, as Ray does for an actor, finds an ordinary method.
#include "binding/writer.hpp"

namespace relive::binding {
namespace {

struct AddMethod {
  PyObject_HEAD vectorcallfunc call;
  PyObject* function;
  PyObject* attributes;  // its name, docstring and so on
  Method method;
};

// The names are interned, as the keywords of nearly all calls are, so they can be compared by
// identity. All these objects are kept for the life of the process.
nb::handle keywords[kArguments], streams_keyword, writer_name, fast_path_name;
nb::handle no_extras, stream_zero;

// Puts a call's arguments, without `self`, into `bound` in the order of `Argument`. Returns false
// if there are too many, or one is missing. Other keywords go into a dict, which `extras` owns.
bool bind_arguments(Method method, std::span<PyObject* const> positional, PyObject* names,
                    PyObject* (&bound)[kArguments], nb::object& extras) {
  if (positional.size() > kExtras) return false;
  std::ranges::copy(positional, bound);
  bound[kExtras] = no_extras.ptr();
  bound[kStreams] = method == Method::kAddBatch ? Py_None : stream_zero.ptr();
  bound[kPriority] = Py_None;
  for (Py_ssize_t index = 0; names && index < PyTuple_GET_SIZE(names); ++index) {
    const nb::handle name = PyTuple_GET_ITEM(names, index);
    PyObject* value = positional.data()[std::ssize(positional) + index];
    const auto is_called = [&](size_t argument) {
      const bool is_plural = argument == kStreams && method == Method::kAddBatch;
      return name.is(is_plural ? streams_keyword : keywords[argument]);
    };
    size_t argument = positional.size();
    while (argument < kArguments && !is_called(argument)) ++argument;
    if (argument < kArguments) {
      bound[argument] = value;
      continue;
    }
    // A keyword that is misplaced or not interned lands here too, and then matches no field.
    if (!extras.is_valid()) {
      extras = nb::dict();
      bound[kExtras] = extras.ptr();
    }
    if (PyDict_SetItem(extras.ptr(), name.ptr(), value)) throw nb::python_error();
  }
  return std::ranges::count(bound, nullptr) == 0;
}

nb::object try_fast_path(Method method, std::span<PyObject* const> arguments, PyObject* names) {
  PyObject* bound[kArguments] = {};
  nb::object extras;
  if (arguments.empty() || !bind_arguments(method, arguments.subspan(1), names, bound, extras)) {
    return nb::none();
  }
  const nb::object writer = nb::getattr(nb::getattr(arguments[0], writer_name), fast_path_name);
  static const nb::handle writer_type = nb::type<FastWriter>();
  if (!writer.type().is(writer_type) || !nb::inst_ready(writer)) return nb::none();
  return nb::inst_ptr<FastWriter>(writer)->try_write(method, bound);
}

AddMethod& as_method(PyObject* self) { return *reinterpret_cast<AddMethod*>(self); }

PyObject* call(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  try {
    const std::span given(arguments, static_cast<size_t>(PyVectorcall_NARGS(count)));
    nb::object result = try_fast_path(as_method(self).method, given, names);
    if (!result.is_none()) return result.release().ptr();
  } catch (...) {
    set_python_error(std::current_exception());
    return nullptr;
  }
  return PyObject_Vectorcall(as_method(self).function, arguments, count, names);
}

PyObject* get(PyObject* self, PyObject* instance, PyObject*) {
  if (!instance || instance == Py_None) return Py_NewRef(as_method(self).function);
  return PyMethod_New(self, instance);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_method(self).function);
  Py_VISIT(as_method(self).attributes);
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(as_method(self).function);
  Py_XDECREF(as_method(self).attributes);
  type->tp_free(self);
  Py_DECREF(type);
}

nb::handle create_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(AddMethod, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(AddMethod, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(get)},
                         {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {}};
  // As a method descriptor, it is called without a bound method being made first.
  constexpr unsigned kFlags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                              Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                              Py_TPFLAGS_DISALLOW_INSTANTIATION;
  PyType_Spec spec{"relive._kernel.AddMethod", sizeof(AddMethod), 0, kFlags, slots};
  return checked(PyType_FromSpec(&spec)).release();
}

nb::object wrap(nb::handle type, nb::handle function) {
  const nb::str name(function.attr("__name__"));
  constexpr const char* kNames[] = {"add", "add_batch", "extend"};  // in the order of `Method`
  const auto found = std::ranges::find(kNames, std::string_view(name.c_str()));
  if (found == std::end(kNames)) fail("there is no fast path for ", name.c_str());
  nb::object self = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  as_method(self.ptr()).call = call;
  as_method(self.ptr()).function = function.inc_ref().ptr();
  as_method(self.ptr()).method = static_cast<Method>(found - kNames);
  return nb::module_::import_("functools").attr("update_wrapper")(self, function);
}

}  // namespace

void bind_add_method(nb::module_& module) {
  const auto intern = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release();
  };
  size_t argument = 0;
  for (const char* name : {"obs", "action", "reward", "next_obs", "terminated", "truncated"}) {
    keywords[argument++] = intern(name);
  }
  keywords[kStreams] = intern("stream");
  keywords[kPriority] = intern("priority");
  streams_keyword = intern("streams");
  writer_name = intern("_writer");
  fast_path_name = intern("fast_path");
  no_extras = nb::dict().release();
  stream_zero = nb::int_(0).release();
  module.def("with_fast_path",
             [type = create_type()](nb::handle function) { return wrap(type, function); });
}

}  // namespace relive::binding
