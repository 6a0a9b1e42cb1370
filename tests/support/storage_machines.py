"""The state machine, for observations with frames and for a device."""

import tempfile

import numpy as np
import torch

from relive._util.nests import leaves, map_leaves
from support.devices import DEVICE
from support.machine import BufferMachine


class FrameMachine(BufferMachine):
    """Observations with a stack that is padded in several ways, and now and then isn't a stack."""

    axis, compress, on_disk, shared = 0, False, False, False

    def storage_options(self):
        return {
            "frame_stack": {"pixels": 3},
            "stack_axis": self.axis,
            "compress": self.compress,
            "scratch_dir": tempfile.gettempdir() if self.on_disk else None,
            "shared": self.shared,
        }

    def new_obs(self, previous):
        rng = self.rng
        frame = rng.integers(0, 255, (1, 2, 1500), np.uint8) * (rng.random() < 0.8)
        if previous is not None and rng.random() < 0.9:
            older = np.moveaxis(previous["pixels"], self.axis, 0)[1:]
        else:
            older = np.repeat(frame * rng.choice(np.uint8([0, 1, 2])), 2, axis=0)
        pixels = np.ascontiguousarray(np.moveaxis(np.concatenate([older, frame]), 0, self.axis))
        large = np.full(300, rng.integers(2), np.float32)
        return super().new_obs(previous) | {"pixels": pixels, "large": large}


class OnDevice(BufferMachine):
    """Every other step is given as tensors on the device."""

    def storage_options(self):
        return {"device": DEVICE}

    def given(self, values):
        if self.rng.random() < 0.5:
            return values
        return map_leaves(lambda value: torch.as_tensor(value, device=DEVICE), values)

    def read(self, batch):
        assert {tensor.device.type for tensor in leaves(dict(batch))} == {DEVICE}
        return map_leaves(lambda tensor: tensor.numpy(force=True), dict(batch))
