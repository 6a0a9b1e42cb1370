"""A save is the buffer at the call, whatever is done while it runs and whatever came before."""

import copy
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test

import relive
from relive._checkpoint.export import Export
from support.changes import has_priorities
from support.helpers import use_small_pieces
from support.machine import PLACEMENT, BufferMachine
from support.storage_machines import FrameMachine, OnDevice, WithItems
from support.systems import CAN_SHARE


class Saving(BufferMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        super().teardown()
        self.folder.cleanup()

    def saved_and_loaded(self, placement):
        self.buffer.save(path := Path(self.folder.name, "a"), incremental=True)
        return relive.Buffer.load(path, **placement)

    def change_at_random(self):
        rng, stream = self.rng, int(self.rng.integers(3))
        writer, event = int(rng.integers(2)), rng.choice(["go"] * 6 + ["jump", "terminated"])
        changes = [lambda: self.add(writer, stream, event, None, False)] * 4
        changes += [lambda: self.end_episode(writer, stream), lambda: self.replace_writer(True)]
        if self.model.stored:
            changes += [lambda: self.update(rng.choice(["cost", "reward", "action"]))] * 3
            flags = {str(rng.choice(["terminated", "truncated"])): rng.random() < 0.7}
            changes += [lambda: self.set_flags(stream, rng.choice(["last", "anywhere"]), flags)]
            changes += [lambda: self.drop(1, False), lambda: self.retire(1)]
            changes += [lambda: self.sample(2, 1, 1.0, False)]
            changes += [lambda: self.add_a_last_row(writer, stream, False, 1)]
            changes += [self.update_items] if isinstance(self, WithItems) else []
            if has_priorities(self):
                changes += [lambda: self.update_priorities(rng.integers(1, 9, 5).tolist())] * 2
        changes[rng.integers(len(changes))]()

    @rule(
        names=st.lists(st.sampled_from(["file", "a", "a", "a", "b"]), min_size=1, max_size=4),
        changes=st.sampled_from([0, 3, 10, 40]),
    )
    def save_while_changing(self, names, changes):
        for target in names:
            path, then = Path(self.folder.name, target), copy.deepcopy(self.model)
            future = self.buffer.save(path, wait=False, incremental=target != "file")
            for _ in range(changes):
                self.change_at_random()
            future.result()
            then.resume()
            then.end_episodes(lambda name, then=then: name[0] == 1 or not then.check_continuity)
            placement = {k: v for k, v in self.storage_options().items() if k in PLACEMENT and v}
            with relive.Buffer.load(path, **placement) as loaded:
                check = copy.copy(self)
                check.buffer, check.model = loaded, then
                check.holds_what_the_model_holds()
                check.lists_the_whole_episodes()


class Plain(Saving):
    pass


class Frames(Saving, FrameMachine):
    pass


class SharedCompressedOnDisk(Saving, FrameMachine):
    compress, on_disk, shared = True, True, CAN_SHARE


class Items(Saving, WithItems):
    pass


class Device(Saving, OnDevice):
    pass


@pytest.mark.parametrize(
    "machine",
    [Plain]
    + [
        pytest.param(m, marks=pytest.mark.slow)
        for m in (Frames, SharedCompressedOnDisk, Items, Device)
    ],
)
def test_saves_hold_what_the_model_held(machine, monkeypatch):
    use_small_pieces(monkeypatch, 400)
    state = Export.state  # every run asks for it, so the changes get ahead of the save
    monkeypatch.setattr(Export, "state", lambda *call: time.sleep(3e-4) or state(*call))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    examples = settings.default.max_examples // 4
    run_state_machine_as_test(machine, settings=settings(max_examples=examples))
