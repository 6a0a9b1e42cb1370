"""The state machine, for observations with frames and for a device."""

import tempfile

import numpy as np
import torch
from hypothesis.stateful import precondition, rule

import relive
from relive._util.nests import leaves, map_leaves
from support.changes import has_steps
from support.devices import DEVICE
from support.machine import BufferMachine
from support.model import Item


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


class WithItems(BufferMachine):
    """Ragged fields and text, which are often repeated, sometimes empty, and now and then long."""

    RAGGED = ("obs/points", "tokens")

    def storage_options(self):
        return super().storage_options() | {"ragged": self.RAGGED}

    def new_item(self, *shape, dtype):
        length = self.rng.choice([0, 1, 2, 5, 700, 9000], p=[0.2, 0.2, 0.2, 0.2, 0.15, 0.05])
        return self.rng.integers(0, 2, (length, *shape)).astype(dtype).view(Item)

    def new_obs(self, previous):
        points, text = (
            self.new_item(3, dtype=np.float32),
            ["", "a\0", "🗝️", "go" * 9000][self.rng.integers(4)],
        )
        obs = {"points": points, "mission": text}
        for key in obs if previous else ():
            obs[key] = previous[key] if self.rng.random() < 0.5 else obs[key]
        return super().new_obs(previous) | obs

    def next_step(self, writer, stream, event):
        extras = {
            "tokens": self.new_item(dtype=np.int16),
            "next_note": "ab"[: self.rng.integers(3)],
        }
        return super().next_step(writer, stream, event) | extras

    @precondition(has_steps)
    @rule()
    def update_items(self):
        ids = self.some_ids(3)
        tokens = [self.new_item(dtype=np.int16) for _ in ids]
        notes = ["xyz"[: self.rng.integers(4)] for _ in ids]
        applied = self.buffer.update(ids, tokens=list(map(np.asarray, tokens)), next_note=notes)
        assert applied == self.model.update(ids, "tokens", tokens)
        self.model.update(
            ids[ids >= self.model.tail],
            "next_note",
            np.array(notes, object)[ids >= self.model.tail],
        )

    def given(self, values):
        """Half the time in the forms that the kernel reads by itself."""

        def plain(leaf):
            if isinstance(leaf, relive.Ragged) or getattr(leaf, "dtype", None) == object:  # noqa: E721
                return list(leaf)
            return np.asarray(leaf) if isinstance(leaf, Item) else leaf

        return map_leaves(plain, values) if self.rng.random() < 0.5 else values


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
