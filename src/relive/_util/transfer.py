"""Moves several arrays to or from an accelerator in one copy, since each copy has a fixed cost."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from relive._util.casting import Array, is_tensor, torch_compatible, widened
from relive._util.nests import Nest, leaves, replace_leaves

# The most that goes through one pinned block. torch rounds such a block up to a power of two, and
# keeps it for good.
RUN_BYTES = 16 << 20


def is_on_accelerator(value: Any) -> bool:
    return is_tensor(value) and not value.is_cpu


def upload(arrays: Sequence[Array], device: Any) -> list[Any]:
    """The arrays as tensors on a `torch.device`. On the CPU they share the arrays' memory.

    Elsewhere the arrays may be changed as soon as this returns, and nothing waits for the device.
    """
    import torch

    if device.type == "cpu":
        return [torch.from_numpy(torch_compatible(array)) for array in arrays]
    if not arrays:
        return []
    sizes = [array.nbytes for array in arrays]
    if sum(sizes) > RUN_BYTES:
        return [_upload_in_runs(array, device) for array in arrays]
    block = _block_of([array.ravel().view(np.uint8) for array in arrays], device)
    block = block.to(device, non_blocking=_may_queue(device))
    # Views of one block would share autograd's version counter, and `torch.save` refuses them.
    parts = torch.ops.aten.split_with_sizes_copy.default(block, sizes)
    return [from_bytes(part, a.dtype, a.shape) for part, a in zip(parts, arrays, strict=True)]


def _upload_in_runs(array: Array, device: Any) -> Any:
    """Takes no more memory on the device than the result's own."""
    import torch

    source = array.ravel().view(np.uint8)
    target = torch.empty(len(source), dtype=torch.uint8, device=device)
    for start in range(0, len(source), RUN_BYTES):
        run = slice(start, start + RUN_BYTES)
        target[run].copy_(_block_of([source[run]], device), non_blocking=_may_queue(device))
    return from_bytes(target, array.dtype, array.shape)


def _block_of(parts: Sequence[Array], device: Any) -> Any:
    """These bytes end to end, in a new tensor on the host from which the device can read."""
    import torch

    block = _staging((sum(map(len, parts)),), torch.uint8, device)
    np.concatenate(parts, out=block.numpy())
    return block


def _staging(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """An empty tensor on the host, from which to copy to the device. For CUDA it is pinned."""
    import torch

    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def _may_queue(device: Any) -> bool:
    """CUDA keeps a pinned block until its copy has run. MPS would read one that was freed."""
    return bool(device.type != "mps")


def to_device(tensor: Any, device: Any) -> Any:
    """As `tensor.to(device)`, but a copy from the host doesn't wait for the device.

    The tensor may be changed as soon as this returns.
    """
    import torch

    if not tensor.is_cpu or device.type == "cpu" or torch.compiler.is_compiling():
        return tensor.to(device)
    staged = _staging(tensor.shape, tensor.dtype, device).copy_(tensor)
    return staged.to(device, non_blocking=_may_queue(device))


def download(values: Sequence[Any]) -> list[Any]:
    """`values`, with each tensor of an accelerator as a NumPy array. It waits once for a device."""
    results = list(values)
    groups: dict[Any, list[int]] = {}
    for index, value in enumerate(values):
        if is_on_accelerator(value) and is_plain(value):
            groups.setdefault(value.device, []).append(index)
    for indices in groups.values():
        import torch

        tensors = [widened(values[index].detach()) for index in indices]
        data, start = torch.cat([to_bytes(tensor) for tensor in tensors]).cpu().numpy(), 0
        for index, tensor in zip(indices, tensors, strict=True):
            dtype = str(tensor.dtype).removeprefix("torch.")
            results[index] = np.ndarray(tuple(tensor.shape), dtype, data, start).copy()
            start += tensor.nbytes
    return results


def download_nest(nest: Nest) -> Nest:
    """`download`, for the leaves of a user's values."""
    try:
        given = list(leaves(nest))
    except RecursionError:  # the schema will say which value is nested too deep
        return nest
    return replace_leaves(nest, download(given)) if any(map(is_on_accelerator, given)) else nest


def viewed_in_numpy(value: Any) -> Any:
    """A tensor on the host as an array, so that `upload` takes it. Anything else stays as it is."""
    if not (is_tensor(value) and value.is_cpu and is_plain(value)) or value.requires_grad:
        return value
    return value if widened(value) is not value else value.numpy(force=True)


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense array of real numbers."""
    import torch

    return tensor.layout == torch.strided and not (
        tensor.is_complex() or tensor.is_quantized or tensor.is_nested
    )


def to_bytes(tensor: Any) -> Any:
    """A tensor's bytes along one axis."""
    import torch

    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    # An axis of size 1 counts as contiguous with any stride, which a view as bytes refuses.
    flat = tensor.resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def from_bytes(raw: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Views contiguous bytes as a tensor of this dtype and shape."""
    if not raw.numel():
        return raw.new_empty(shape, dtype=torch_dtype(dtype))
    return raw.view(-1).view(torch_dtype(dtype)).view(shape)


@cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    import torch

    return torch.from_numpy(np.empty(0, dtype)).dtype
