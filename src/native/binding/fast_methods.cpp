// Methods with no Python frame before them, which would cost more than an add or a small draw.
//
// `with_fast_path(function)` is a method that tries the kernel's version of `function`, and calls
// `function` if that declines. Looked up on the class, it gives the plain `function`. So code that
// inspects the class, as Ray does for an actor, finds an ordinary method.
#include "binding/fast_methods.hpp"

#include <map>

#include "base/errors.hpp"

namespace relive::binding {
namespace {

using FastPath = nb::object (*)(const Call&);

struct FastMethod {
  PyObject_HEAD vectorcallfunc call;
  PyObject* function;
  PyObject* attributes;  // its name, docstring and so on
  FastPath fast_path;
};

FastMethod& as_method(PyObject* self) { return *reinterpret_cast<FastMethod*>(self); }

PyObject* call(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  const std::span given(arguments, static_cast<size_t>(PyVectorcall_NARGS(count)));
  if (!given.empty()) {
    Call parts{given[0], given.subspan(1), {}, arguments + given.size()};
    if (names) parts.names = {PySequence_Fast_ITEMS(names), nb::borrow<nb::tuple>(names).size()};
    try {
      nb::object result = as_method(self).fast_path(parts);
      if (!result.is_none()) return result.release().ptr();
    } catch (...) {
      set_python_error(std::current_exception());
      return nullptr;
    }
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
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(FastMethod, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(FastMethod, attributes), READONLY, nullptr},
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
  PyType_Spec spec{"relive._kernel.FastMethod", sizeof(FastMethod), 0, kFlags, slots};
  return checked(PyType_FromSpec(&spec)).release();
}

nb::object wrap(nb::handle type, nb::handle function) {
  const nb::str name(function.attr("__name__"));
  const std::map<std::string_view, FastPath> fast_paths{{"add", try_add},
                                                        {"add_batch", try_add_batch},
                                                        {"extend", try_extend},
                                                        {"sample", try_sample}};
  if (!fast_paths.contains(name.c_str())) fail("there is no fast path for ", name.c_str());
  nb::object self = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  as_method(self.ptr()).call = call;
  as_method(self.ptr()).function = function.inc_ref().ptr();
  as_method(self.ptr()).fast_path = fast_paths.at(name.c_str());
  return nb::module_::import_("functools").attr("update_wrapper")(self, function);
}

}  // namespace

void bind_fast_methods(nb::module_& module) {
  module.def("with_fast_path",
             [type = create_type()](nb::handle function) { return wrap(type, function); });
}

}  // namespace relive::binding
