"""Tensors that claim to be on `cuda:0`, hold their values on the host, and obey CUDA's rules."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.pretend_cuda import streams

aten = torch.ops.aten

COPIES = {aten._to_copy.default, aten.copy_.default}
# These take indices from the host, which CUDA copies over with a wait.
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
NEED_VALUES = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=streams.DEVICE, **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return run(operator, *arguments, **options or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy(force=True)

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        streams.record_stream(self.held.untyped_storage(), stream)

    def __reduce_ex__(self, protocol):
        return _unpickled, (self.detach().cpu(),)

    def __getitem__(self, index):
        # torch would move a list to the device below the dispatcher, out of our reach.
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)

    def __repr__(self):
        return f"OnCuda({self.held})"


def run(operator, *arguments, **options):
    """Runs an operation that has a tensor on the pretend device, or makes one."""
    tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, torch.Tensor)]
    on_device = [one for one in tensors if isinstance(one, OnCuda)]
    on_host = [one for one in tensors if not isinstance(one, OnCuda)]
    if operator not in COPIES | INDEXING and any(one.ndim for one in on_host):
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
    goes_to_host = torch.device(options.get("device") or "cuda").type == "cpu"
    if "device" in options:
        options["device"] = "cpu"

    held_arguments, held_options = tree_map(_held, (arguments, options))
    result = operator(*held_arguments, **held_options)
    is_in_place = operator._schema.is_mutable and operator._schema.arguments[0].is_write
    if not operator.is_view:
        made = [] if goes_to_host else tree_leaves(result)
        written = _storages(on_device[:1] if is_in_place and not _is_host(arguments[0]) else made)
        streams.note_operation(operator, _storages(on_device), written)
    if _waits(operator, arguments, options, goes_to_host or bool(on_host)):
        streams.wait_for_device(operator)
    if is_in_place:
        return arguments[0]
    if goes_to_host:
        return result
    # A view is an inference tensor only if its base is.
    is_inference = on_device[0].is_inference() if operator.is_view else None
    with torch.inference_mode(torch.is_inference_mode_enabled() and is_inference is not False):
        return tree_map(lambda one: OnCuda(one) if isinstance(one, torch.Tensor) else one, result)


def _unpickled(values):
    """Goes back to the device, unless `map_location` has sent the values elsewhere."""
    return values.to("cuda") if values.is_cpu else values


def _waits(operator, arguments, options, crosses):
    if operator in COPIES:
        return crosses and not (options.get("non_blocking") or arguments[2:] == (True,))
    if operator in INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        return any(_is_host(index) or index.dtype == torch.bool for index in indices)
    return operator in NEED_VALUES


def _is_host(tensor):
    return not isinstance(tensor, OnCuda)


def _held(value):
    return value.held if isinstance(value, OnCuda) else value


def _storages(values):
    return [_held(one).untyped_storage() for one in values if isinstance(one, torch.Tensor)]
