"""Pickles that released versions wrote open whole. Only the public API may be used to tell.

Literal draws are those that the pickled object would have made next.
"""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import relive
from relive.io import Report
from support import releases as release
from support.goals import reached, sparse, walk
from support.helpers import add_run, assert_same, varied_buffer
from support.releases import unpickled


@pytest.fixture(params=["as released", "pickled again"])
def load(request, commit):
    """What has been migrated must also survive today's pickling."""

    def as_released(name):
        return unpickled(release.FOLDERS[commit], name)

    if request.param == "as released":
        return as_released
    return lambda name: pickle.loads(pickle.dumps(as_released(name)))


def everything(buffer):
    return buffer.get(buffer.ids(), n_step=3, gamma=0.5)


@pytest.mark.parametrize("name", ["buffer", "buffer-compressed"])
def test_a_wrapped_buffer_with_priorities_and_frames(load, name):
    buffer, twin = load(name), release.drawn_from(varied_buffer(compress=name != "buffer"))
    assert type(buffer) is relive.Buffer
    assert (buffer.capacity, buffer.sampler, buffer.schema) == (30, twin.sampler, twin.schema)
    assert buffer.ids().tolist() == list(range(17, 47))
    assert buffer.priorities([20, 33, 46]) == pytest.approx([0.25, 8, 2], abs=1e-5)
    assert_same(everything(buffer), everything(twin))
    counts = dataclasses.replace(buffer.stats(), nbytes=0)
    assert counts == relive.Stats(30, 47, 4, 4 / 47, episodes=13, breaks=3, drawable=30)
    assert buffer.sample(8).id.tolist() == [44, 28, 20, 32, 36, 41, 33, 22]

    last = buffer.get(46)[0]  # its episode is open
    for one in (buffer, twin):
        step = last.next_obs, 47, [1, 1], last.obs, True, False
        assert one.add(*step, stream=46 * 46 % 7 % 3, state=[0, 0]) == 47
    assert buffer.get(46, n_step=3, gamma=1).reward.tolist() == [[47, 1.5]]
    assert_same(everything(buffer), everything(twin))


def test_an_empty_buffer_keeps_its_options(load):
    buffer = load("buffer-empty")
    assert (len(buffer), buffer.capacity, buffer.schema) == (0, 5, None)
    assert buffer.sampler == relive.Recent(2)
    with pytest.raises(relive.NotEnoughData, match="the buffer is empty"):  # a limit isn't saved
        buffer.sample(1)
    with pytest.raises(ValueError, match=r"axis -1 of obs.* doesn't divide .*2"):
        copy.deepcopy(buffer).add(np.zeros((2, 3)), 0, 0, np.zeros((2, 3)), False, False)
    for t in range(7):
        buffer.add([[t, t + 1]], 0, t, [[t + 1, t + 2]], False, False)
    assert buffer.sample(8).id.tolist() == [6, 6, 6, 3, 5, 3, 6, 3]
    buffer.add([[50, 51]], 0, 0, [[51, 52]], False, False)
    assert buffer.stats().breaks == 0  # check_continuity is off


NEXT_DRAWS = {
    "uniform": [8, 10, 6, 12, 10, 4, 15, 15],
    "distinct": [11, 7, 6, 12, 9, 4, 14, 15],
    "prioritized": [6, 12, 7, 7, 13, 14, 8, 11],
    "rank": [7, 13, 15, 6, 8, 8, 10, 9],
    "per-episode": [9, 9, 10, 10, 11, 13, 9, 7],
    "recent": [13, 12, 14, 10, 12, 15, 6, 6],
    "shuffled": [11, 15, 6, 10, 8, 5, 13, 7],  # the rest of a pass
}


@pytest.mark.parametrize("name", NEXT_DRAWS)
def test_each_sampler_alone_and_in_a_buffer(load, name):
    sampler, expected = load("samplers")[name], release.SAMPLERS[name]
    assert (type(sampler), sampler, hash(sampler)) == (type(expected), expected, hash(expected))
    buffer = load("buffers-by-sampler")[name]
    assert buffer.sampler == expected
    batch = buffer.sample(8)
    assert batch.id.tolist() == batch.reward.tolist() == NEXT_DRAWS[name]
    assert batch == release.buffer_with(sampler).sample(8)
    assert add_run(buffer, [16], start=16, end="terminated") == [16]
    assert buffer.get_episode(14).reward.tolist() == [14, 15, 16]


def test_batches(load):
    batches = load("batches")
    assert {type(batch) for batch in batches.values()} == {relive.Batch}
    windows, sequences, nested = batches["n-step"], batches["sequences"], batches["nested"]
    assert (windows.size, windows.id.tolist(), windows.steps.tolist()) == (3, [4, 8, 11], [2, 2, 3])
    assert windows.reward.tolist() == [6.5, 12.5, 20.25]
    assert windows["discount"].tolist() == [0, 0.25, 0]
    assert windows[1:].next_obs.tolist() == [10, 14]
    assert sequences.id.tolist() == [[-1, 14, 15, -1], [-1, 6, 7, 8], [7, 8, 9, -1]]
    assert sequences[:2, 1:].reward.tolist() == [[14, 15, 0], [6, 7, 8]]
    assert sequences[:2, 1:].anchor_id.tolist() == [14, 6]
    assert (nested.obs["pixels"].shape, nested.action.tolist()) == ((2, 3, 400), [20, 33])
    for name, twin in release.batches().items():
        for key, values in batches[name].items():
            if key in ("weight", "probability"):  # their last bit is up to the machine's `pow`
                assert values == pytest.approx(twin[key])
            else:
                assert_same(values, twin[key])


def test_a_nested_schema(load):
    schema, twin = load("schema"), release.nested_schema()
    assert (type(schema), schema, hash(schema)) == (relive.Schema, twin, hash(twin))
    assert schema.extras == ("state",)
    field = schema.fields["next_obs"]["joints"][0]
    assert (field.path, field.name) == (("next_obs", "joints", 0), "next_obs['joints'][0]")
    assert (field.shape, field.dtype, field.nbytes) == ((2,), np.float16, 4)
    buffer = relive.Buffer(2, schema=schema)
    obs = {"pixels": [[1, 2, 3]] * 2, "joints": ([4, 5], 6), 7: False}
    buffer.add(obs, 8, [9, 10], obs, False, False, state={"h": [1] * 4})
    assert_same(buffer.get(0).obs["joints"], (np.float16([[4, 5]]), np.int64([6])))
    with pytest.raises(relive.SchemaError, match="action: expected values that int8 can hold"):
        buffer.add(obs, 300, [9, 10], obs, False, False, state={"h": [1] * 4})


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        ("mixture", [[4, 9, 5, 18, 14, 10], [1, 12, 14, 16, 6, 18]]),
        ("mixture-with-an-empty-member", [[6, 13, 7, 27, 21, 15], [1, 18, 21, 24, 9, 27]]),
    ],
)
def test_a_mixture_draws_on_and_routes_updates(load, commit, name, draws):
    mixture, members = load(name)
    assert type(mixture) is relive.Mixture
    assert "'online': 75%, 'demos': 25%" in repr(mixture)
    batch = mixture.sample(6)
    with mixture.batches(6) as batches:
        ids = np.stack([batch.id, next(batches).id])
    assert (ids - {"2353e20": 0, "6ed8fcf": 2**30}[commit]).tolist() == draws
    assert batch.source.tolist() == [0, 1, 1, 0, 0, 0]
    assert batch.local_id.tolist() == batch.reward.tolist() == [2, 4, 2, 9, 7, 5]

    assert mixture.update_priorities(batch.id, [10, 20, 30, 40, 50, 60]) == 4
    assert members["online"].priorities([2, 9, 7, 5, 3]).tolist() == [10, 40, 50, 60, 1]
    assert mixture.update(batch.id[:2], reward=[-1, -2]) == 2
    assert members["online"].get([2, 4]).reward.tolist() == [-1, 4]
    assert members["demos"].get([2, 4]).reward.tolist() == [2, -2]
    assert mixture.sample_sequences(8, 2, beta=1).source.sum() == 2


def test_a_mixture_still_checks_a_member_that_was_empty(load):
    mixture, members = load("mixture-with-an-empty-member")
    members["later"].add([0.0, 0.0], 0, 0, [0.0, 0.0], False, False)
    with pytest.raises(relive.SchemaError, match="obs: members 'demos' and 'later' differ"):
        mixture.sample(4)


def test_hindsights(load):
    hindsights = load("hindsights")
    assert hindsights == release.hindsights()
    by_keys, by_slices = hindsights["keys"], hindsights["slices"]
    assert (by_keys.reward_fn, by_keys.strategy, by_keys.ratio) == (sparse, "episode", 0.5)
    batch = walk(relive.Buffer(9, seed=0)).get([1] * 200, hindsight=by_keys)
    assert set(batch.obs["desired_goal"][:, 0]) == {1, 2, 3, 9}
    assert by_slices.terminated_fn is reached
    batch = walk(relive.Buffer(9), flat=True).get([0, 1, 2], hindsight=by_slices)
    assert batch.obs.tolist() == [[7, 0, 3], [7, 1, 3], [7, 2, 3]]
    assert (batch.reward.tolist(), batch.terminated.tolist()) == ([-1, -1, 0], [False, False, True])


def test_a_rate_limit(load):
    limit = load("rate-limit")
    assert limit == relive.RateLimit(samples_per_insert=2, min_size=3, tolerance=4, timeout=0.01)
    buffer = relive.Buffer(9, limit=limit)
    with pytest.raises(TimeoutError, match="add needs more draws"):
        add_run(buffer, range(9))
    assert len(buffer) == 5


def test_stats(load):
    stats = load("stats")
    assert type(stats) is relive.Stats
    assert (stats.size, stats.added, stats.sampled, stats.replay_ratio) == (1, 2, 3, 1.5)
    assert (stats.episodes, stats.breaks, stats.stale_updates) == (4, 5, 6)
    assert (stats.nbytes, stats.repairs) == (7, 8)


def test_a_table_of_episodes(load):
    table = load("episodes")
    assert type(table) is type(relive.Buffer(1).episodes())
    expected = np.int64([6, 10]), np.int64([4, 4]), np.float64([30, 46])
    assert_same(table, expected)
    assert_same((table.first_id, table.length, table.total_reward), expected)


def test_a_report(load, commit):
    report = load("report")
    assert (type(report), report.steps, report.episodes) == (Report, 5, 3)
    assert report.dropped == {
        "timeout rows, whose next observation isn't in the data": 1,
        "the last row, whose next observation isn't in the data": 1,
    }
    assert report.notes[1:] == ("not imported: 'odd'",)
    second_line = {"2353e20": "dropped 1: timeout rows", "6ed8fcf": "layout: d4rl"}[commit]
    assert str(report).startswith(f"5 steps in 3 episodes\n{second_line}")


def test_errors(load):
    expected = [
        (KeyError, "id 5 is not stored"),
        (AttributeError, "this batch has no 'discount'"),
        (relive.SchemaError, "obs: expected shape ()"),
        (relive.NotEnoughData, "no episode has ended"),
    ]
    for error, (kind, start) in zip(load("errors"), expected, strict=True):
        assert isinstance(error, kind)
        assert isinstance(error, relive.ReliveError)
        assert str(error).startswith(start)
