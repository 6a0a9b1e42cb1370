#include "binding/torch.hpp"

#include <cstring>

#include "binding/locking.hpp"

namespace relive::binding {
namespace {

// These are kept for the life of the process, and guarded by the GIL.
nb::handle tensor_type, parameter_type, is_neg, to_dlpack;
const dlpack::ExchangeApi* exchange_api;  // null with an older torch

void look_up_torch() {
  const nb::object torch = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), "torch"));
  if (!torch.is_valid()) return;
  nb::object type = torch.attr("Tensor");
  const nb::object api = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (constexpr auto kName = "dlpack_exchange_api"; PyCapsule_IsValid(api.ptr(), kName)) {
    const auto* table = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(api.ptr(), kName));
    if (table->major == dlpack::kMajorVersion && table->describe) exchange_api = table;
  }
  is_neg = nb::object(type.attr("is_neg")).release();
  to_dlpack = nb::object(torch.attr("utils").attr("dlpack").attr("to_dlpack")).release();
  parameter_type = nb::object(torch.attr("nn").attr("Parameter")).release();
  tensor_type = type.release();
}

nb::object export_tensor(nb::handle tensor, dlpack::Tensor& out) {
  if (exchange_api)
    return exchange_api->describe(tensor.ptr(), &out) ? nb::object() : nb::borrow(tensor);
  nb::object capsule = call_unless_exiting(to_dlpack, tensor);
  const void* exported =
      capsule.is_valid() ? PyCapsule_GetPointer(capsule.ptr(), "dltensor") : nullptr;
  if (!exported) return {};
  std::memcpy(&out, exported, sizeof out);
  return capsule;
}

}  // namespace

bool is_tensor(nb::handle value) {
  const nb::handle type = value.type();
  if (!tensor_type.is_valid()) {
    const char* name = Py_TYPE(value.ptr())->tp_name;
    if (std::strcmp(name, "Tensor") == 0 || std::strcmp(name, "Parameter") == 0) look_up_torch();
  }
  return type.is(tensor_type) || type.is(parameter_type);
}

nb::object describe_tensor(nb::handle tensor, dlpack::Tensor& out) {
  nb::object owner = export_tensor(tensor, out);
  if (!owner.is_valid()) {
    forget_error();
    return owner;
  }
  const bool on_host = out.device_type == dlpack::kCpu || out.device_type == dlpack::kPinnedCpu;
  if (!on_host || !out.data) return {};
  if (out.code == dlpack::kBool) return owner;
  // A view such as `z.conj().imag` stands for the negative of its bytes, and DLPack doesn't say so.
  const nb::object is_negative = call_unless_exiting(is_neg, tensor);
  if (!is_negative.is_valid()) forget_error();
  return is_negative.ptr() == Py_False ? owner : nb::object();
}

}  // namespace relive::binding
