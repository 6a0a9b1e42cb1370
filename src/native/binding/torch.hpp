// Reads torch tensors. The kernel never imports torch, and looks it up once it has seen a tensor.
#pragma once

#include "binding/dlpack.hpp"
#include "binding/python.hpp"

namespace relive::binding {

// Whether the value's type is exactly `torch.Tensor` or `Parameter`.
bool is_tensor(nb::handle value);

// Describes a value that `is_tensor` in `out`, and returns the object that keeps `out` valid.
// Returns null unless the tensor's values can be read straight from the host's memory.
nb::object describe_tensor(nb::handle tensor, dlpack::Tensor& out);

}  // namespace relive::binding
