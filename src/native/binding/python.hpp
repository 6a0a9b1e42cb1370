// nanobind and NumPy's C API, set up alike for every file of the binding.
#pragma once

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <span>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL relive_numpy_api
#ifndef RELIVE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

namespace relive::binding {

namespace nb = nanobind;

// Raises the Python error that fits a C++ exception.
void set_python_error(const std::exception_ptr& exception) noexcept;

// Takes over what a function of Python's C API returned, or throws its error.
inline nb::object checked(PyObject* created) {
  if (!created) throw nb::python_error();
  return nb::steal(created);
}

// Clears the error of a call that a slower path will make again. An error that isn't an
// `Exception`, such as Ctrl-C, is thrown instead.
inline void forget_error() {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
}

// Each adds one file's classes and functions to the module.
void bind_samplers(nb::module_& module);
void bind_store(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_compressor(nb::module_& module);
void bind_writer(nb::module_& module);
void prepare_add_calls();
void bind_fast_methods(nb::module_& module);
void bind_copies(nb::module_& module);
void bind_frames(nb::module_& module);
void bind_restorer(nb::module_& module);
void bind_catalogue(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_file_pieces(nb::module_& module);
void bind_mixing(nb::module_& module);
void bind_reader(nb::module_& module);
void bind_fast_reader(nb::module_& module);
void bind_picks(nb::module_& module);

inline bool is_list(nb::handle value) {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

inline std::span<const std::byte> view_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

}  // namespace relive::binding
