"""Every sampler, view and storage, fresh and reloaded, against the naive model."""

import re
import tempfile

import pytest

import relive
from support.devices import DEVICE
from support.paths import ROOT
from support.storage_machines import FrameMachine, OnDevice, WithItems

SAMPLERS = {
    "Uniform": relive.Uniform(),
    "Distinct": relive.Uniform(replace=False),
    "Prioritized": relive.Prioritized(),
    "RankPrioritized": relive.RankPrioritized(),
    "PerEpisode": relive.PerEpisode(2),
    "Recent": relive.Recent(9),
    "Shuffled": relive.Shuffled(),
    "Oldest": relive.Oldest(),
}
VIEWS = {
    "n-step": lambda machine: machine.sample(6, 3, 0.5, clip=True),
    "offsets": lambda machine: machine.sample_with_offsets([-2, 0, 3], None),
    "n-step offsets": lambda machine: machine.sample_with_offsets([-2, 0, 3], 3),
    "sequences": lambda machine: machine.sample_sequences(4, 2, 3, True, pad=True),
    "full sequences": lambda machine: machine.sample_sequences(2, 1, 2, False, pad=False),
    "n-step sequences": lambda machine: machine.sample_sequences(
        2, 1, 2, True, True, ("departure", 3), clip=True
    ),
    "arrival rows": lambda machine: machine.sample_sequences(4, 2, 4, True, True, ("arrival", 1)),
    "full arrival rows": lambda machine: machine.sample_sequences(
        2, 0, 3, False, False, ("arrival", 1)
    ),
    "padded episodes": lambda machine: machine.sample_padded_episodes(2, None, 2),
    "episodes": lambda machine: machine.sample_episodes(2, replace=False),
    "hindsight": lambda machine: machine.sample_with_hindsight("future", True, 3, clip=False),
}
PLACES = {
    "memory": {},
    "`scratch_dir`": {"scratch_dir": tempfile.gettempdir()},
    "`shared`": {"shared": True},
    "`shared` and `scratch_dir`": {"shared": True, "scratch_dir": tempfile.gettempdir()},
    "`device`": {"device": DEVICE},
}
FRAMES = {
    "whole": {},
    "`frame_stack`": {"frame_stack": {"pixels": 3}},
    "`compress`": {"compress": True},
    "both": {"frame_stack": {"pixels": 3}, "compress": True},
    "both, and `ragged`": {
        "frame_stack": {"pixels": 3},
        "compress": True,
        "ragged": WithItems.RAGGED,
    },
    "`ragged`": {"ragged": WithItems.RAGGED},
}
EVENTS = ["go", "go", "go", "terminated", "go", "go", "go", "truncated", "go", "go", "jump"]


def documented(place, frames):
    page = (ROOT / "docs/combinations.md").read_text()
    cells = re.search(rf"^\| {place} \|(.*)\|$", page, re.MULTILINE)[1].split("|")
    return dict(zip(FRAMES, map(str.strip, cells), strict=True))[frames]


@pytest.mark.parametrize("reloaded", [False, True], ids=["fresh", "reloaded"])
@pytest.mark.parametrize("frames", FRAMES)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_view_is_right_or_the_combination_is_refused(sampler, place, frames, reloaded):
    options = PLACES[place] | FRAMES[frames]
    if documented(place, frames) == "refused":
        with pytest.raises(ValueError, match="host's memory, so it can't go with device"):
            relive.Buffer(9, sampler=SAMPLERS[sampler], **options)
        return

    class Machine(
        *[OnDevice] * ("device" in options), *[WithItems] * ("ragged" in options), FrameMachine
    ):
        def storage_options(self):
            return options

    machine = Machine()
    machine.start(
        29, SAMPLERS[sampler], True, (), seed=0, laps=0, max_uses=99 if reloaded else None
    )
    rows = [(row % 3, EVENTS[(row // 3 + row % 3) % 11], row % 5 + 0.5) for row in range(72)]
    machine.add_batch(0, rows[:50], True, list)
    machine.add_a_last_row(1, 0, terminated=False, before=2)
    machine.retire(1)
    if reloaded:
        machine.resume_from_a_checkpoint(pickled=False)
    machine.add_batch(0, rows[50:], False, list)
    machine.set_flags(1, "newest", {"terminated": True})
    for name, check in VIEWS.items():
        before = machine.buffer.stats().sampled
        check(machine)
        assert machine.buffer.stats().sampled > before, f"nothing was drawn for {name}"
    machine.holds_what_the_model_holds()
    machine.teardown()
