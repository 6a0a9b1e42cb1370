// What the kernel knows of torch. It is looked up once a tensor has been seen, and never imported.
#pragma once

#include "binding/dlpack.hpp"
#include "binding/python.hpp"

namespace relive::binding {

// Whether it is exactly a `torch.Tensor` or a `Parameter`.
bool is_tensor(nb::handle value);

// For a value that `is_tensor`. Returns what keeps `out` valid, or null if the tensor's values
// don't lie in the host's memory as they are.
nb::object describe_tensor(nb::handle tensor, dlpack::Tensor& out);

}  // namespace relive::binding
