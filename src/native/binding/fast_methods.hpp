// The kernel's own versions of the methods that users call most. Each takes a call as CPython makes
// it, and returns None, having changed nothing, for a call that it leaves to the Python method.
#pragma once

#include "binding/python.hpp"

namespace relive::binding {

struct Call {
  nb::handle self;
  std::span<PyObject* const> positional, names;
  PyObject* const* named;  // a value for each name
};

// The keywords of nearly all calls are interned, so they can be compared with this by identity. It
// is kept for the life of the process.
inline nb::handle intern(const char* name) {
  return checked(PyUnicode_InternFromString(name)).release();
}

nb::object try_add(const Call& call);
nb::object try_add_batch(const Call& call);
nb::object try_extend(const Call& call);
nb::object try_sample(const Call& call);

// A `T` that is ready for use, or null if the value is anything else.
template <class T>
T* instance_of(nb::handle value) {
  static const nb::handle type = nb::type<T>();
  return value.type().is(type) && nb::inst_ready(value) ? nb::inst_ptr<T>(value) : nullptr;
}

}  // namespace relive::binding
