"""A resumed buffer keeps its options, and goes on as the unbroken one does."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import relive
from support.helpers import add_run, filled
from support.paths import DATA
from support.systems import CAN_SHARE, needs_fork, needs_sharing, shared

LIMIT = relive.RateLimit(samples_per_insert=2, min_size=4, tolerance=8, timeout=0)
OPTIONS = {"shared": CAN_SHARE, "limit": LIMIT, "when_full": "raise", "check_collection": False}
DEFAULTS = {"shared": False, "limit": None, "when_full": "evict", "check_collection": True}


@pytest.fixture(params=["file", "folder", "pickle", "deepcopy"])
def resumed(request, tmp_path):
    def resumed(buffer):
        if request.param in ("file", "folder"):
            buffer.save(tmp_path / "a", incremental=request.param == "folder")
            return relive.Buffer.load(tmp_path / "a")
        return (
            pickle.loads(pickle.dumps(buffer))
            if request.param == "pickle"
            else copy.deepcopy(buffer)
        )

    return resumed


def options_of(buffer):
    return {name: getattr(buffer._core.settings, name) for name in DEFAULTS}


def in_a_process(method, work, *arguments):
    (process := multiprocessing.get_context(method).Process(target=work, args=arguments)).start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("options", [OPTIONS, DEFAULTS])
def test_the_options_survive(resumed, options, steps):
    add_run(buffer := relive.Buffer(5, **options), [1] * steps)
    assert options_of(resumed(resumed(buffer))) == options


def test_a_resumed_buffer_waits_for_its_limit_and_refuses_to_evict(resumed):
    buffer = resumed(filled(3, 4, **OPTIONS))
    with pytest.raises(TimeoutError, match="draw"):
        buffer.sample(1)
    add_run(buffer, [3], start=3)
    assert buffer.sample(2).size == 2
    with pytest.raises(relive.BufferFull, match="would evict"):
        add_run(buffer, [4], start=4)
    assert len(resumed(buffer)) == 4


@needs_sharing
def test_a_resumed_shared_buffer_gets_its_actors_steps_and_the_original_does_not(resumed):
    buffer = resumed(original := filled(3, 9, shared=True))
    in_a_process("fork", add_run, buffer, [7, 7])
    assert (len(buffer), len(original)) == (5, 3)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("saved", "given"), [(OPTIONS, DEFAULTS), (DEFAULTS, OPTIONS)])
def test_each_option_can_be_overridden(tmp_path, saved, given, name, incremental):
    filled(4, **saved).save(tmp_path / "a", incremental=incremental)
    loaded = relive.Buffer.load(tmp_path / "a", **{name: given[name]})
    assert (len(loaded), options_of(loaded)) == (4, saved | {name: given[name]})


def test_overrides_that_a_saved_option_stands_in_the_way_of(tmp_path):
    filled(5, **OPTIONS).save(path := tmp_path / "a")
    assert options_of(relive.Buffer.load(path, device="cpu")) == OPTIONS | {"shared": False}
    assert options_of(relive.Buffer.load(path, scratch_dir=tmp_path)) == OPTIONS
    with pytest.raises(ValueError, match="Pass another limit=, or None"):
        relive.Buffer.load(path, capacity=2)
    assert relive.Buffer.load(path, capacity=2, limit=None).ids().tolist() == [3, 4]


def test_a_system_that_cannot_share_loads_a_private_buffer(tmp_path, monkeypatch):
    filled(5, **OPTIONS).save(tmp_path / "a")
    monkeypatch.setattr("relive._kernel.CAN_SHARE", False)
    assert options_of(relive.Buffer.load(tmp_path / "a")) == OPTIONS | {"shared": False}


@pytest.mark.parametrize(
    "name", ["version-1.relive", "folder-1-ragged", "release-0.1-6ed8fcf/shared-and-limited.relive"]
)
def test_a_checkpoint_that_lacks_the_options_gets_the_defaults(name):
    assert options_of(relive.Buffer.load(DATA / name)) == DEFAULTS


def draw(buffer, queue):
    queue.put(buffer.sample(16).id.tolist())


def drawn_by_workers(buffer, method):
    queue = multiprocessing.get_context(method).SimpleQueue()
    for _ in range(2):
        in_a_process(method, draw, buffer, queue)
    return [queue.get(), queue.get(), buffer.sample(16).id.tolist()]


@pytest.mark.parametrize("is_shared", [False, shared(True)])
@pytest.mark.parametrize(
    "method",
    [pytest.param("fork", marks=needs_fork), pytest.param("spawn", marks=pytest.mark.slow)],
)
def test_workers_draw_what_the_unbroken_runs_would(resumed, method, is_shared):
    unbroken = filled(1000, shared=is_shared)
    first, second = (drawn_by_workers(unbroken, method) for _ in range(2))
    buffer = filled(1000, shared=is_shared)  # only now, since a fork copies every buffer
    assert drawn_by_workers(buffer, method) == first
    assert drawn_by_workers(resumed(buffer), method) == second
    assert len({tuple(ids) for ids in first + second}) == 6


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sampler", [relive.Prioritized(), relive.Prioritized(eps=0)])
def test_new_steps_get_the_priorities_of_the_unbroken_run(resumed, sampler, seed, monkeypatch):
    """The ring is small and updates are rare, so the steps with given priorities come and go."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    unbroken, buffer = (relive.Buffer(6, sampler=sampler, seed=0) for _ in range(2))
    rng = np.random.default_rng(seed)
    for t in range(40):
        error, age, chance = rng.choice([0, 0.01, 1, 5]), rng.integers(min(t + 1, 6)), rng.random()
        for one in (unbroken, buffer):
            add_run(one, [0], start=t, priority=error if chance > 0.93 else None)
            if chance < 0.2:
                one.update_priorities([t - age], [error])
        ids = unbroken.ids()
        assert buffer.priorities(ids).tolist() == unbroken.priorities(ids).tolist()
        if unbroken.priorities(ids).any():
            assert buffer.sample(8) == unbroken.sample(8)
        buffer = resumed(buffer)
