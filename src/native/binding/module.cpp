// The module relive._kernel, and the translation of its errors.
#define RELIVE_IMPORTS_NUMPY
#include <system_error>

#include "binding/python.hpp"
#include "platform/sharing.hpp"
#include "platform/thread.hpp"
#include "processes/processes.hpp"
#include "ring/dictionary.hpp"
#include "ring/row_format.hpp"

namespace relive::binding {
namespace {

// The classes of relive.errors, kept for the life of the process.
nb::handle buffer_full, changed_copy, rate_limited, not_enough_data, not_stored, schema_error,
    undrawable;

void set_system_error(const std::system_error& error) {
  if (error.code() == std::errc::not_enough_memory)
    return PyErr_SetString(PyExc_MemoryError, error.what());
  const nb::object details = nb::steal(Py_BuildValue("(is)", error.code().value(), error.what()));
  if (details.is_valid()) PyErr_SetObject(PyExc_OSError, details.ptr());
}

}  // namespace

void set_python_error(const std::exception_ptr& exception) noexcept {
  if (!exception) platform::sleep_forever();  // no C++ exception: see `parking_at_exit`
  try {
    std::rethrow_exception(exception);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const NotEnoughData& error) {
    PyErr_SetString(not_enough_data.ptr(), error.what());
  } catch (const BufferFull& error) {
    PyErr_SetString(buffer_full.ptr(), error.what());
  } catch (const ChangedCopy& error) {
    PyErr_SetString(changed_copy.ptr(), error.what());
  } catch (const RateLimited& error) {
    PyErr_SetString(rate_limited.ptr(), error.what());
  } catch (const InvalidValue& error) {
    PyErr_SetString(schema_error.ptr(), error.what());
  } catch (const Undrawable& error) {
    PyErr_SetString(undrawable.ptr(), error.what());
  } catch (const NotStored& error) {
    PyErr_SetString(not_stored.ptr(), error.what());
  } catch (const std::system_error& error) {
    set_system_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::logic_error& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

NB_MODULE(_kernel, module) {
  if (_import_array() < 0) throw nb::python_error();
  // A daemon thread may rightly hold a buffer at exit.
  nb::set_leak_warnings(false);

  const nb::module_ errors = nb::module_::import_("relive.errors");
  buffer_full = nb::object(errors.attr("BufferFull")).release();
  changed_copy = nb::object(errors.attr("ChangedCopy")).release();
  not_enough_data = nb::object(errors.attr("NotEnoughData")).release();
  rate_limited = nb::object(errors.attr("RateLimited")).release();
  undrawable = nb::object(errors.attr("Undrawable")).release();
  not_stored = nb::object(errors.attr("NotStored")).release();
  schema_error = nb::object(errors.attr("SchemaError")).release();
  nb::register_exception_translator(
      [](const std::exception_ptr& exception, void*) { set_python_error(exception); });

  module.def("create_shared_file", platform::create_shared_file);
  module.attr("CHANGED_COPY") = kChangedCopy;
  module.attr("CAN_SHARE") = platform::kCanShare;
  module.attr("IS_LAST") = uint32_t{kIsLast};
  module.attr("IS_CUT") = uint32_t{kCut};
  module.attr("LACKS_NEXT_OBS") = uint32_t{kNoNextObs};
  module.attr("IS_RETIRED") = kEndsRetired;
  module.attr("HEADER_BYTES") = sizeof(Header);
  module.attr("FRAME_REFERENCE_BYTES") = sizeof(LogRef);
  module.attr("MAX_BATCH_BYTES") = kMaxBatchBytes;
  module.attr("MAX_DICTIONARY_FRAMES") = Dictionary::kMaxFrames;
  module.attr("MAX_CAPACITY") = kMaxCapacity;
  module.attr("MAX_ITEM_BYTES") = kMaxItemBytes;
  module.attr("MAX_ROW_BYTES") = kMaxRowBytes;
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.attr("MAX_SEQUENCE") = kMaxSequence;
  module.attr("MAX_DEPTH") = kMaxDepth;

  bind_samplers(module);
  bind_store(module);
  bind_streams(module);
  bind_compressor(module);
  bind_writer(module);
  prepare_add_calls();
  bind_fast_methods(module);
  bind_copies(module);
  bind_frames(module);
  bind_restorer(module);
  bind_snapshot(module);
  bind_file_pieces(module);
  bind_catalogue(module);
  bind_mixing(module);
  bind_reader(module);
  bind_fast_reader(module);
  bind_picks(module);
}

}  // namespace relive::binding
