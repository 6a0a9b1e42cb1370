"""A lockstep buffer and a `Buffer` get the same calls, and must hold the same rows."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from relive._util.nests import leaves, map_leaves
from support.helpers import assert_same, filled, varied_buffer
from support.lockstep import SCALARS, InJax, InTorch, both_fronts, counted_up, counting_step
from support.model import Model, stack
from support.paths import ROOT

OBS = {"joints": (np.zeros(2, np.float32), np.uint8(0)), "contact": False}
SCHEMA = relive.Schema.from_example(
    obs=OBS, action=np.int32(0), reward=[0.0, 0.0], cost=np.float16(0), next_mask=[False] * 2
)
ENVS = 5
ROUNDED = {"reward", "discount", "probability", "weight"}  # float32 here, and float64 in `Buffer`
SETUPS = {
    "uniform": {"capacity": 23},
    "prioritized": {"capacity": 37, "sampler": relive.Prioritized(0.7, eps=0)},
    "a step's room": {"capacity": ENVS, "sampler": relive.Prioritized(floor=1, normalize="buffer")},
    "flags alone": {"capacity": 12, "check_continuity": False},
    "stored once": {"capacity": 23, "max_episodes": 23, "sampler": relive.Recent(4)},
    "too few finals": {"capacity": 37, "max_episodes": 6, "sampler": relive.Prioritized(eps=0)},
    "fewer than envs": {"capacity": 12, "max_episodes": 2, "check_continuity": False},
}
OFFSETS = {"obs": [-3, 0, 2, 1], "obs/joints/0": [-1, 0], "action": range(-1, 3), "next_mask": [1]}


def assert_same_rows(ours, expected, id_limit):
    assert set(ours) == set(expected)
    for key, theirs in expected.items():
        if key in ROUNDED:
            assert ours[key].dtype == np.float32
            np.testing.assert_allclose(ours[key], theirs, rtol=1e-5, atol=1e-6, err_msg=key)
        elif key in ("id", "anchor_id", "steps"):
            assert ours[key].tolist() == np.where(theirs < 0, -1, theirs & id_limit - 1).tolist()
        else:
            assert_same(ours[key], theirs)


def starting_at(first_id, **options):
    """An empty buffer that has seen so many steps."""
    buffer = relive.Buffer(schema=SCHEMA, **options)
    buffer._core.storage.begin_restore(first_id, 0, {})
    return buffer


def as_bytes(nest):
    return [leaf.tobytes() for leaf in leaves(nest)]


class Pair:
    def __init__(self, front, setup, seed, first_id=0):
        self.rng, self.first_id = np.random.default_rng(seed), first_id
        self.once = {"max_episodes": setup.get("max_episodes")}
        self.theirs = starting_at(first_id, **{key: setup[key] for key in setup.keys() - self.once})
        if first_id:
            self.ours = front(self.theirs, ENVS, **self.once)
        else:
            self.ours = front(**setup, num_envs=ENVS, schema=SCHEMA)
        self.model = Model(setup["capacity"], setup.get("check_continuity", True))
        self.has_priorities, self.obs = self.theirs.sampler._has_priorities, self.observe()
        # The naive model of `max_episodes`.
        self.newest, self.finals, self.early_evictions = {}, [], 0

    def observe(self):
        # Zeros of both signs differ as bytes, and NaNs don't.
        joints = self.rng.choice(np.float32([0, -0.0, np.nan, 1]), (ENVS, 2))
        contact = self.rng.random(ENVS) < 0.5
        return {"joints": (joints, self.rng.integers(2, size=ENVS, dtype="u1")), "contact": contact}

    def add(self, odds):
        rng, next_obs = self.rng, self.observe()
        where = rng.random(ENVS) < odds

        def select(mask, new, old):
            return map_leaves(lambda a, b: np.where(mask, a.T, b.T).T, new, old)

        def reset_unflagged(old, new):
            return select(rng.random(ENVS) < 0.05, new, old)

        step = {
            "obs": map_leaves(reset_unflagged, self.obs, self.observe()),
            "action": rng.integers(-9, 9, ENVS, np.int32),
            "reward": rng.standard_normal((ENVS, 2), np.float32),
            "next_obs": next_obs,
            "terminated": rng.random(ENVS) < 0.1,
            "truncated": rng.random(ENVS) < 0.1,
            "cost": rng.random(ENVS).astype(np.float16),
            "next_mask": rng.random((ENVS, 2)) < 0.5,
        }
        self.obs = select(where, next_obs, self.obs)
        self.ours.change("add_batch", **step, where=where)
        envs = where.nonzero()[0]
        ids = self.theirs.add_batch(**map_leaves(lambda a: a[where], step), streams=envs)
        rows = [map_leaves(lambda a, env=env: a[env], step) for env in envs]
        for env, row in zip(envs, rows, strict=True):
            self.model.add(env, row)
        if self.once["max_episodes"] and len(ids):
            self.evict_early(zip(envs, ids, rows, strict=True))

    def evict_early(self, added):
        """A step whose next_obs isn't its successor's obs takes the next of so many places."""
        oldest = self.theirs.ids()[0]
        for env, id, row in added:
            previous, next_obs = self.newest.get(env, (-1, None))
            if previous >= oldest and as_bytes(row["obs"]) != next_obs:
                self.finals.append(previous)
            self.newest[env] = id, as_bytes(row["next_obs"])
        first = max([oldest, *(id + 1 for id in self.finals[: -self.once["max_episodes"]])])
        self.early_evictions += self.theirs.drop_before(first)
        self.model.tail = first - self.first_id

    def end_episodes(self):
        where = self.rng.random(ENVS) < 0.5
        self.ours.change("end_episode", where)
        for env in where.nonzero()[0]:
            self.theirs.end_episode(env)
        self.model.end_episodes(lambda env: where[env])

    def update(self):
        """With duplicates, evicted ids and padding."""
        ids = self.rng.integers(-1, len(self.model.steps), (2, 4))
        ids = np.where(ids < 0, -1, ids + self.first_id)
        errors = self.rng.choice(np.float32([0, -0.25, 0.5, 3, 40]), ids.shape)
        self.ours.change("update_priorities", self.as_ours(ids), errors)
        self.theirs.update_priorities(ids, errors)

    def as_ours(self, ids):
        return np.where(ids < 0, -1, ids & self.ours.id_limit - 1)

    def run(self, calls):
        # Some envs are so seldom stored that their last step is evicted in between.
        odds = self.rng.choice([0.1, 0.7, 1], ENVS)
        for choice in self.rng.random(calls):
            self.add(odds)
            if choice < 0.1:
                self.end_episodes()
            elif choice < 0.5 and self.has_priorities:
                self.update()
            self.compare_windows()

    def compare_windows(self):
        if len(self.theirs):
            ids = np.resize(self.theirs.ids(), self.theirs.capacity)
            ours = self.ours.read("get", self.as_ours(ids), n_step=4, gamma=0.9)
            assert_same_rows(ours, self.theirs.get(ids, n_step=4, gamma=0.9), self.ours.id_limit)
            if self.has_priorities:
                drawn = self.ours.read("sample", 50).id
                assert set(drawn) <= {*self.as_ours(ids), -1}
        assert int(self.ours.buffer.size) == len(self.theirs)

    def compare_offsets(self):
        ids = np.resize(self.theirs.ids(), (2, self.theirs.capacity))
        for options in (
            {"offsets": OFFSETS, "n_step": 2, "gamma": 0.5},
            {"offsets": {"obs/contact": [1], "reward": [2, -1], "terminated": [0, 1], "cost": [0]}},
        ):
            ours = self.ours.read("get", self.as_ours(ids), **options)
            assert_same_rows(ours, self.theirs.get(ids, **options), self.ours.id_limit)

    def compare_sequences(self, cross_episodes):
        options = {"burn_in": 2, "cross_episodes": cross_episodes, "gamma": 0.5}
        batch = self.ours.read("sample_sequences", 40, 3, **options)
        anchors = (batch.anchor_id.astype(int) - self.first_id) & self.ours.id_limit - 1
        if not batch.weight.any():
            assert not self.theirs.priorities(self.theirs.ids()).any()
            return
        runs = [self.model.sequence(anchor, 2, 3, cross_episodes) for anchor in anchors]
        rows = stack([stack([self.model.sequence_row(step, 0.5) for step in run]) for run in runs])
        rows["id"] = np.where(rows["valid"], rows["id"] + self.first_id, -1)
        assert_same_rows({key: batch[key] for key in rows}, rows, self.ours.id_limit)

    def compare_the_rest(self):
        ignored = {"nbytes": 0, "sampled": 0, "replay_ratio": 0}
        copy, expected = self.ours.buffer.to_buffer(), replace(self.theirs.stats(), **ignored)
        stats = replace(self.ours.buffer.stats(), **ignored)
        assert stats == replace(expected, early_evictions=self.early_evictions)
        assert replace(copy.stats(), **ignored) == expected
        ids = self.theirs.ids()
        assert_same_rows(*(b.get(ids, n_step=9, gamma=0.5) for b in (copy, self.theirs)), 2**63)
        assert_same(tuple(copy.episodes()), tuple(self.theirs.episodes()))
        counts = [buffer._core.storage.counts() for buffer in (copy, self.theirs)]
        assert counts[0]["completed"] == counts[1]["completed"]


@both_fronts
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_the_same_calls_give_the_same_rows(front, setup, seed):
    pair = Pair(front, setup, seed)
    while len(pair.model.steps) < 3 * setup["capacity"]:
        pair.run(8)
    pair.compare_offsets()
    pair.compare_sequences(cross_episodes=False)
    pair.compare_sequences(cross_episodes=True)
    pair.compare_the_rest()


@both_fronts
@pytest.mark.parametrize("first_id", [2**31 - 50, 2**32 - 50, 2**40 - 50])
@pytest.mark.parametrize("setup", ["uniform", "prioritized", "too few finals"])
def test_nothing_goes_wrong_where_32_bits_run_out(front, setup, first_id):
    pair = Pair(front, SETUPS[setup], 1, first_id)
    while len(pair.model.steps) < 150:
        pair.run(4)
        pair.compare_sequences(cross_episodes=True)
        pair.compare_the_rest()


def test_jax_with_64_bit_types_has_whole_ids():
    with jax.enable_x64():
        front = type("InJax64", (InJax,), {"id_limit": 2**63})
        pair = Pair(front, SETUPS["prioritized"], 2, 2**32 - 50)
        pair.run(40)
        pair.compare_sequences(cross_episodes=True)
        pair.compare_the_rest()


@both_fronts
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
@pytest.mark.parametrize("seed", range(3))
def test_either_kind_of_buffer_goes_on_from_the_other(front, setup, seed):
    pair = Pair(front, setup, seed)
    pair.run(12)
    # Any copy cuts the open episodes that end with no further step, so both sides are copies.
    pair.ours, pair.theirs = front(pair.theirs, ENVS, **pair.once), pair.ours.buffer.to_buffer()
    # A copy has the final observations that are in use, in the order of their steps.
    pair.finals = sorted(id for id in pair.finals if id >= pair.theirs.ids()[0])
    pair.early_evictions = 0
    pair.run(12)
    pair.compare_sequences(cross_episodes=True)
    pair.compare_the_rest()
    pair.theirs = pair.ours.buffer.to_buffer()
    pair.run(12)
    pair.compare_sequences(cross_episodes=False)


@both_fronts
@pytest.mark.parametrize("options", [{"eps": 0}, {"floor": 2}])
def test_new_steps_get_a_buffers_priorities_however_seldom_those_are_set(front, options):
    sampler, rng = relive.Prioritized(alpha=1, **options), np.random.default_rng(0)
    ours, theirs = front(21, 4, SCALARS, sampler=sampler), relive.Buffer(21, sampler=sampler)
    for time in range(400):
        step, where = counting_step(time, 4), rng.random(4) < 0.7
        ours.change("add_batch", **step, where=where)
        theirs.add_batch(**map_leaves(lambda a, w=where: a[w], step), streams=where.nonzero()[0])
        if rng.random() < 0.3:
            ids = np.resize(rng.choice(theirs.ids(), rng.choice([1, 2, 99])), 99)
            errors = np.full(99, rng.choice([0, 0, 0.25, 3]), np.float32)
            ours.change("update_priorities", ids, errors)
            theirs.update_priorities(ids, errors)
        copy, ids = ours.buffer.to_buffer(), theirs.ids()
        np.testing.assert_allclose(copy.priorities(ids), theirs.priorities(ids), rtol=1e-6)
        if rng.random() < 0.1:
            ours, theirs = front(theirs, 4), copy


@both_fronts
def test_one_zero_error_starves_no_new_step(front):
    ours = counted_up(front, 5000, 50, 2, sampler=relive.Prioritized(eps=0))
    ours.change("update_priorities", np.array([0]), np.float32([0]))
    ours.change("add_batch", **counting_step(2, 50))
    assert ours.buffer.to_buffer().priorities(np.arange(150)).tolist() == [0] + [1] * 149


@both_fronts
@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, {"frame_stack": None, "device": "cpu"}]
)
def test_a_buffer_of_stacked_frames_comes_back_whole(front, options):
    source, ids = varied_buffer(**options), varied_buffer().ids()
    copy = front(source, 3).buffer.to_buffer(**{"frame_stack": {"pixels": 3}} | options)
    rows = [buffer.get(ids, n_step=5, gamma=0.5).to_torch("cpu") for buffer in (copy, source)]
    assert_same_rows(*(map_leaves(np.asarray, dict(batch)) for batch in rows), 2**63)


@both_fronts
def test_the_episodes_of_other_writers_are_cut_and_never_continued(front):
    source = relive.Buffer(20)
    writer = source.writer()
    for time in range(3):
        writer.add_batch(**counting_step(time, 2))
    ours = front(source, 2)
    ours.change("add_batch", **counting_step(3, 2))
    assert ours.read("get", np.arange(8), n_step=9, gamma=1).steps.tolist() == [
        *(3, 3, 2, 2, 1, 1, 1, 1)
    ]
    copy = ours.buffer.to_buffer()
    assert (copy.num_episodes, copy.stats().episodes) == (0, 2)


@both_fronts
def test_a_conversion_may_change_the_capacity_and_the_sampler(front):
    ours = front(filled(30, sampler=relive.Recent(5)), 1, capacity=8, sampler=relive.Prioritized())
    assert set(ours.read("sample", 400).reward) == set(range(22, 30))
    copy = ours.buffer.to_buffer(capacity=3, sampler=relive.Uniform())
    assert copy.get(copy.ids(), n_step=2, gamma=1).reward.tolist() == [27 + 28, 28 + 29, 29]


@both_fronts
def test_an_empty_buffer_converts(front):
    empty = counted_up(front, 6, 2, 0, sampler=relive.Prioritized()).buffer.to_buffer()
    ours = front(empty, 2)
    ours.change("add_batch", **counting_step(0, 2))
    assert set(ours.read("sample", 50).id) == {0, 1}


@both_fronts
def test_a_pickle_draws_what_the_original_does(front):
    ours = counted_up(front, 21, 4, 13, sampler=relive.Prioritized())
    ours.change("update_priorities", np.arange(31, 52), np.arange(21, dtype=np.float32))
    ours.read("sample", 5)
    copy = pickle.loads(pickle.dumps(ours))
    assert copy.read("sample", 50, n_step=3, gamma=0.5) == ours.read(
        "sample", 50, n_step=3, gamma=0.5
    )


def test_a_torch_pickle_follows_map_location(tmp_path):
    torch.save(counted_up(InTorch, 9, 3, 4).buffer, tmp_path / "file")
    loaded = torch.load(tmp_path / "file", weights_only=False, map_location="meta")
    assert loaded.sample(2).obs.is_meta


def test_jax_buffers_are_pickled_when_stacked_or_on_the_host():
    buffers = [counted_up(InJax, 9, 3, steps).buffer for steps in (4, 5)]
    stacked = jax.device_get(jax.tree.map(lambda *arrays: jax.numpy.stack(arrays), *buffers))
    loaded = pickle.loads(pickle.dumps(stacked))
    batches = jax.vmap(lambda buffer: buffer.get([6, 11], n_step=3, gamma=1))(loaded)
    assert batches.reward.tolist() == [[7, 4], [12, 9]]


@both_fronts
def test_the_first_pickles_still_open(front):
    """Each holds `counted_up(front, 7, 3, 4)`, under priorities."""
    file = ROOT / f"tests/data/lockstep-{front.__name__[2:].lower()}.pkl"
    buffer = pickle.loads(file.read_bytes())
    assert (buffer.capacity, buffer.num_envs, buffer.sampler) == (7, 3, relive.Prioritized())
    batch = buffer.get(list(range(5, 12)), n_step=2, gamma=1)
    assert batch.reward.tolist() == [5, 7, 7, 7, 4, 4, 4]
    assert batch.action.tolist() == [2, 0, 1, 2, 0, 1, 2]
    ours = front(buffer.to_buffer(), 3)
    ours.change("add_batch", **counting_step(4, 3))
    assert ours.buffer.to_buffer().priorities(np.arange(8, 15)).tolist() == [1] * 7


@both_fronts
@pytest.mark.parametrize("shape", [(), (1, 1), (4, 1), (1, 4), (2, 2)])
def test_ids_give_the_axes_that_they_give_in_a_buffer(front, shape):
    ours, ids = counted_up(front, 9, 3, 4), np.full(shape, 5)
    assert ours.read("get", ids).obs.shape == ours.buffer.to_buffer().get(ids).obs.shape
    assert ours.read("get", ids).obs.shape == (shape or (1,))


def test_jax_takes_the_whole_ids_of_a_buffer():
    assert counted_up(InJax, 9, 3, 4).buffer.get([2**31 + 5]).id.tolist() == [5]


def test_a_torch_add_returns_the_ids():
    ours = counted_up(InTorch, 9, 3, 4)
    step = counting_step(4, 3) | {"where": np.array([True, False, True])}
    assert ours.call("add_batch", **step).tolist() == [12, -1, 13]
