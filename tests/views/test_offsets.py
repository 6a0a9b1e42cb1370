"""`offsets=`, `locate` and `shift`, on a buffer."""

import tracemalloc

import numpy as np
import pytest

import relive
from support.helpers import assert_frequencies, assert_same
from support.trails import Trails, nested_fields

T, F = True, False
AROUND = [-9, -2, -1, 0, 0, 1, 3, 2, 40]


def example(terminates=False, knows_end=True):
    """Steps 0 to 4, with observations 0 to 5, actions 10 to 14 and rewards 1 to 5."""
    buffer, t = relive.Buffer(9, seed=0), np.arange(5)
    flags = (t == 4) & terminates, (t == 4) & (not terminates)
    buffer.extend(t, t + 10, t + 1, t + 1 if knows_end else None, *flags)
    return buffer


@pytest.fixture(scope="module")
def trails():
    return Trails(relive.Buffer(60, seed=0), nested_fields)


def assert_row(batch, key, values, is_pad):
    assert (batch[key].tolist(), batch.is_pad[key].tolist()) == ([values], [is_pad])


@pytest.mark.parametrize(
    ("id", "key", "offsets", "values", "is_pad"),
    [
        (0, "action", [-1, 0, 1, 2], [10, 10, 11, 12], [T, F, F, F]),
        (3, "action", [-1, 0, 1, 2], [12, 13, 14, 14], [F, F, F, T]),
        (4, "obs", [-6, -3, 0, 1, 2], [0, 1, 4, 5, 5], [T, F, F, F, T]),
        (2, "action", [1], [13], [F]),
        (2, "obs", [-(2**63), 2**63 - 1], [0, 5], [T, T]),
        (2, "action", np.uint8([2, 0]), [14, 12], [F, F]),
        (2, "action", range(3, -4, -3), [14, 12, 10], [T, F, T]),
    ],
)
def test_worked_numbers(id, key, offsets, values, is_pad):
    assert_row(example().get(id, offsets={key: offsets}), key, values, is_pad)


def test_an_unknown_final_observation_is_padding():
    for terminates in (False, True):
        buffer = example(terminates, knows_end=False)
        batch = buffer.get(3, offsets={"obs": [0, 1, 2], "action": [0, 1, 2]})
        assert_row(batch, "obs", [3, 4, 4], [F, F, T])
        assert_row(batch, "action", [13, 14, 14], [F, F, T])


def test_next_obs_has_a_history_and_a_mask_of_its_own():
    batch = example().get(0, gamma=0.5, offsets={"obs": [-2, 0]})
    assert_row(batch, "obs", [0, 0], [T, F])
    assert_row(batch, "next_obs", [0, 1], [T, F])
    batch = example().get(4, gamma=0.5, offsets={"obs": [-2, -1, 0, 1]})
    assert_row(batch, "obs", [2, 3, 4, 5], [F, F, F, F])
    assert_row(batch, "next_obs", [3, 4, 5, 5], [F, F, F, T])


def test_worked_numbers_of_a_chunked_critic():
    batch = example(True).get([2, 3], n_step=3, gamma=0.5, offsets={"action": range(3)})
    assert (batch.reward.tolist(), batch.steps.tolist()) == ([6.25, 6.5], [3, 2])
    assert (batch.discount.tolist(), batch.next_obs.tolist()) == ([0, 0], [5, 5])
    assert batch.action.tolist() == [[12, 13, 14], [13, 14, 14]]


def test_worked_numbers_of_locate_and_shift():
    assert example().locate(3) == (0, 3, 1)
    assert [part.tolist() for part in example().shift(3, [-9, 1, 2])] == [[0, 4, 4], [T, F, T]]


def test_every_kind_of_key_in_interleaved_streams(trails):
    keys = "obs", "action", "reward", "cost", "next_mask"
    batch = trails.buffer.get(trails.buffer.ids(), offsets=dict.fromkeys(keys, AROUND))
    places = [trails.place_of[id] for id in batch.id]
    steps, is_pad = trails.shifted(places, AROUND)
    for key in keys[1:]:
        assert (batch[key] == steps + (key == "next_mask")).all()
        assert_same(batch.is_pad[key], is_pad)
    seen, is_pad = trails.shifted(places, AROUND, is_obs=True)
    assert_same(batch.obs["state"], np.float32(np.stack([seen, -seen], axis=-1)))
    assert_same(batch.obs["arm"], (np.int32(seen), {"grip": seen}))
    assert_same(batch.is_pad["obs"], is_pad)
    assert (tuple(batch.is_pad), "next_obs" in batch) == (keys, False)


@pytest.mark.parametrize("n_step", [1, 3, 200])
@pytest.mark.parametrize("transform", [None, np.sqrt])
def test_with_gamma_the_window_s_keys_are_as_always(trails, n_step, transform):
    ids, options = trails.buffer.ids(), {"gamma": 0.5, "reward_transform": transform}
    offsets = {"obs/arm": AROUND, "next_mask": AROUND}
    batch = trails.buffer.get(ids, n_step=n_step, **options, offsets=offsets)
    plain = trails.buffer.get(ids, n_step=n_step, **options)
    for key in plain.keys() - {"obs", "next_obs", "next_mask"}:
        assert_same(batch[key], plain[key])
    assert_same(batch.next_obs["state"], plain.next_obs["state"])
    seen, is_pad = trails.shifted(plain.next_obs["arm"][0], AROUND, is_obs=True)
    assert_same((batch.next_obs["arm"][0], batch.is_pad["next_obs/arm"]), (np.int32(seen), is_pad))
    steps, is_pad = trails.shifted(plain.next_mask - 1, AROUND)
    assert_same((batch.next_mask, batch.is_pad["next_mask"]), (steps + 1, is_pad))


def test_without_gamma_rewards_and_flags_are_those_of_single_steps(trails):
    buffer, ids = trails.buffer, trails.buffer.ids()
    keys = "reward", "terminated", "truncated"
    for transform in (None, np.sqrt):
        batch = buffer.get(ids, offsets=dict.fromkeys(keys, AROUND), reward_transform=transform)
        singles = buffer.get(buffer.shift(ids[:, None], AROUND)[0], reward_transform=transform)
        for key in keys:
            assert_same(batch[key], singles[key])
            assert batch[key].any()


def test_a_vector_reward_keeps_its_axis_last():
    buffer, t = relive.Buffer(9), np.arange(3)
    buffer.extend(t, t, np.c_[t, 10 * t], t + 1, t == 2, t < 0)
    for transform, sign in ((None, 1), (np.negative, -1)):
        batch = buffer.get([1, -1], offsets={"reward": [-1, 1, 2]}, reward_transform=transform)
        assert (sign * batch.reward).tolist() == [[[0, 0], [2, 20], [2, 20]], [[0, 0]] * 3]


def test_the_longest_path_wins_in_any_order(trails):
    offsets = {"obs": [0], "obs/arm": [-1, 0], "obs/arm/1/grip": [-2, -1, 0]}
    for given in (offsets, dict(reversed(offsets.items()))):
        batch = trails.buffer.sample(7, gamma=0.5, offsets=given)
        for obs in (batch.obs, batch.next_obs):
            shapes = obs["state"].shape, obs["arm"][0].shape, obs["arm"][1]["grip"].shape
            assert shapes == ((7, 1, 2), (7, 2), (7, 3))
        assert {key: mask.shape for key, mask in batch.is_pad.items()} == {
            prefix + key: (7, len(offsets[key])) for key in offsets for prefix in ("", "next_")
        }


def test_fields_and_offsets_fetch_only_what_they_name(trails):
    get = trails.buffer.get
    batch = get(80, fields=["cost"], offsets={"obs/state": [0, 1]})
    assert ({"action", "next_obs"} & batch.keys(), list(batch.obs)) == (set(), ["state"])
    batch = get(80, fields=["obs/state"], offsets={"obs": [0, 1]})
    assert (list(batch.obs), batch.obs["state"].shape) == (["state"], (1, 2, 2))
    batch = get(80, fields=["next_obs"], offsets={"action": [0]})
    assert_same(batch.next_obs, get(80).next_obs)
    batch = get(80, fields=["obs", "next_obs"], offsets={"obs": [-1, 0]})
    assert_same(batch.next_obs, get(80, gamma=1, offsets={"obs": [-1, 0]}).next_obs)
    assert get(80, offsets={}) == get(80)


def test_a_long_window_of_the_state_copies_no_camera():
    buffer, t = relive.Buffer(50, seed=0), np.arange(70)
    obs = {"camera": np.zeros((70, 100, 100), np.uint8), "state": np.float32(t)}
    buffer.extend(obs, t, t, None, t == 69, t < 0)
    tracemalloc.start()
    try:
        batch = buffer.sample(8, offsets={"obs": [-1, 0], "obs/state": range(-499, 1)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (batch.obs["camera"].shape, batch.obs["state"].shape) == ((8, 2, 100, 100), (8, 500))
    assert peak < 2**20  # the cameras of that window would take 40 MB
    # The limit on a batch's size doesn't count them either: here they would take 21 GB.
    batch = buffer.sample(4, offsets={"obs/state": range(2**19)})
    assert batch.obs["camera"].shape == (4, 100, 100)


def test_steps_that_are_not_written_yet_are_padding_until_they_are():
    buffer = relive.Buffer(3)
    for t, actions in enumerate([[0, 0, 0], [0, 1, 1], [0, 1, 2]]):
        buffer.add(t, t, 0, t + 1, False, False)
        assert_row(
            buffer.get(0, offsets={"action": range(3)}), "action", actions, [F, t < 1, t < 2]
        )
    buffer.add(3, 3, 0, 4, False, False)
    assert_row(buffer.get(1, offsets={"obs": [-1, 3]}), "obs", [1, 4], [T, F])


def test_offsets_leave_the_draw_uniform(trails):
    drawn = trails.buffer.sample(3000, offsets={"action": range(-4, 16)}, fields=[]).id
    assert_frequencies(drawn, dict.fromkeys(trails.buffer.ids().tolist(), 1))


def test_locate_and_shift_in_interleaved_streams(trails):
    buffer, ids = trails.buffer, trails.buffer.ids()
    episodes = [trails.stored(trails.place_of[id]) for id in ids]
    expected = [(e[0], e.index(i), e[::-1].index(i)) for i, e in zip(ids, episodes, strict=True)]
    assert_same(buffer.locate(ids.reshape(6, 10)), tuple(np.transpose(expected).reshape(3, 6, 10)))
    shifted, is_pad = buffer.shift(ids[:, None], AROUND)
    expected = trails.shifted([trails.place_of[id] for id in ids], AROUND)
    assert_same((np.vectorize(trails.place_of.get)(shifted), is_pad), expected)


def test_shift_far_along_many_streams():
    buffer, streams, never = relive.Buffer(20_000), np.arange(7), np.zeros(7, bool)
    for t in range(4000):
        buffer.add_batch(streams + t, streams, streams, streams + t + 1, never, never)
    rng = np.random.default_rng(0)
    ids, offsets = rng.choice(buffer.ids(), 999), rng.integers(-3000, 3000, 999)
    first, last = 8000 + (ids - 8000) % 7, 27_993 + ids % 7
    expected = np.clip(ids + 7 * offsets, first, last)
    assert_same(buffer.shift(ids, offsets), (expected, expected != ids + 7 * offsets))
    assert_same(buffer.locate(ids), (first, (ids - first) // 7, (last - ids) // 7))


def test_the_padding_id_passes_through():
    buffer = example()
    assert np.array(buffer.locate([-1, 3])).tolist() == [[-1, 0], [0, 3], [0, 1]]
    for one in (buffer, relive.Buffer(9)):
        assert [part.tolist() for part in one.shift(-1, [0, 2])] == [[-1, -1], [T, T]]
        assert [part.shape for part in (*one.locate([]), *one.shift([], 1))] == [(0,)] * 5
    batch = buffer.get([[-1], [1]], gamma=0.5, offsets={"obs": [0, 1], "action": [0, 1]})
    assert (batch.action.tolist(), batch.weight.tolist()) == ([[[0, 0]], [[11, 12]]], [[0], [1]])
    assert not batch.next_obs[0].any()
    assert all(mask.tolist() == [[[T, T]], [[F, F]]] for mask in batch.is_pad.values())


@pytest.mark.parametrize(
    ("error", "cause", "options"),
    [
        (ValueError, "offsets: 'actions' is not one of obs, ", {"offsets": {"actions": [0]}}),
        (ValueError, "'obs/pose' is not one of .*obs/state", {"offsets": {"obs/pose": [0]}}),
        (ValueError, "'obs/arm/2' is not one of", {"offsets": {"obs/arm/2": [0]}}),
        (ValueError, "'id' is not one of", {"offsets": {"id": [0]}}),
        (ValueError, "fields: 'obs/pose' is not one of", {"fields": ["obs/pose"]}),
        (TypeError, "offsets: expected names", {"offsets": {0: [0]}}),
        (TypeError, "offsets must be a dict", {"offsets": range(3)}),
        (ValueError, "'action' has an empty list", {"offsets": {"action": []}}),
        (ValueError, "'action' has an empty list", {"offsets": {"action": range(0)}}),
        (ValueError, "'action': expected a list of integers", {"offsets": {"action": 16}}),
        (ValueError, "'action': expected a list of integers", {"offsets": {"action": [[0, 1]]}}),
        (Exception, "offsets: 'action'.* integer", {"offsets": {"action": [0, 0.1]}}),
        (Exception, "offsets: 'action'.* integer", {"offsets": {"action": [0, True]}}),
        (Exception, "offsets: 'action'.* integer", {"offsets": {"action": np.ones(2, bool)}}),
        (Exception, "offsets: 'action'", {"offsets": {"action": "01"}}),
        (Exception, "offsets: 'action'", {"offsets": {"action": None}}),
        (Exception, "offsets: 'action'", {"offsets": {"action": slice(0, 3)}}),
        (Exception, "offsets: 'action'", {"offsets": {"action": [2**63]}}),
        (Exception, "offsets: 'action'", {"offsets": {"action": range(2**70, 2**70 + 1)}}),
        (ValueError, "'action' has more than 1,048,576", {"offsets": {"action": range(2**70)}}),
        (ValueError, "past the limit of 16 GiB", {"offsets": {"obs": range(2**20)}}),
        (ValueError, "past the limit of 16 GiB", {"offsets": {"obs/state": range(2**20)}}),
        (ValueError, "next_obs takes those of obs", {"offsets": {"next_obs/state": [0]}}),
        (ValueError, "with gamma, 'reward' is", {"offsets": {"reward": [0]}, "gamma": 0.5}),
        (ValueError, "with gamma, 'truncated' is", {"offsets": {"truncated": [0]}, "gamma": 1}),
        (
            ValueError,
            "offsets can't go with hindsight",
            {"offsets": {"action": [0]}, "hindsight": relive.Hindsight(max)},
        ),
    ],
)
def test_bad_options_are_named_and_change_nothing(error, cause, options):
    buffer, twin = (Trails(relive.Buffer(9, seed=0), nested_fields, 12).buffer for _ in range(2))
    with pytest.raises(error, match=cause):
        buffer.sample(5000, **options)
    with pytest.raises(error, match=cause):
        buffer.get([11] * 5000, **options)
    assert (buffer.stats(), buffer.sample(9)) == (twin.stats(), twin.sample(9))


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer, ids: buffer.get(ids, offsets={"action": [0]}),
        lambda buffer, ids: buffer.locate(ids),
        lambda buffer, ids: buffer.shift(ids, 1),
    ],
)
def test_bad_ids_are_named(trails, call):
    for id in (29, 90, -2):
        with pytest.raises(KeyError, match=f"id {id} is not stored: the buffer holds ids 30 to 89"):
            call(trails.buffer, [30, id])
    with pytest.raises(KeyError, match="id 0 was never issued"):
        call(relive.Buffer(9), [0])
    with pytest.raises((TypeError, ValueError), match="ids"):
        call(trails.buffer, [30.5])


def test_bad_arguments_of_shift_are_named():
    with pytest.raises(relive.SchemaError, match=r"\(3,\) doesn't broadcast with the ids' \(2,\)"):
        example().shift([0, 1], [0, 1, 2])
    with pytest.raises((TypeError, ValueError), match="offsets"):
        example().shift([0, 1], 0.5)
    with pytest.raises(ValueError, match="past the limit of 16 GiB"):
        example().shift(np.zeros((10**5, 1), int), np.arange(10**5))


def test_an_extra_named_is_pad_is_refused_only_with_offsets():
    buffer = relive.Buffer(9)
    buffer.add(0, 0, 0, 1, False, False, is_pad=7)
    assert buffer.sample(1).is_pad.tolist() == [7]
    with pytest.raises(relive.SchemaError, match="is_pad: with offsets"):
        buffer.sample(1, offsets={"obs": [0]})
