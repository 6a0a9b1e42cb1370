from collections import OrderedDict, namedtuple

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensordict import TensorDict

import relive
from support.casts import DTYPES, EDGES
from support.helpers import assert_same


def stored(first, later=None):
    """What comes back of an action, in a buffer whose schema `first` has settled."""
    buffer = relive.Buffer(1)
    for action in (first,) if later is None else (first, later):
        buffer.add(0.0, action, 0, 0.0, False, False)
    return buffer.get(buffer.ids())[0].action


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.1, np.float32(0.1)),
        (16_777_217, np.int64(16_777_217)),
        (True, np.True_),
        ([[1, 2.5]], np.float32([[1, 2.5]])),
        (np.float64(0.1), np.float64(0.1)),
        ([np.array([0.1])], np.array([[0.1]])),
        (np.arange(6, dtype=">i2")[::-2], np.int16([5, 3, 1])),
        (np.asfortranarray(np.uint8([[1, 2], [3, 4]])), np.uint8([[1, 2], [3, 4]])),
        (np.broadcast_to(np.int8(3), 2), np.int8([3, 3])),
        (np.frombuffer(b"\0" + np.float64(2).tobytes(), offset=1), np.float64([2])),
        (np.zeros((2, 0)), np.zeros((2, 0))),
        (torch.tensor([1.5], requires_grad=True) * 2, np.float32([3])),
        ([torch.tensor(1.5, requires_grad=True)], np.float32([1.5])),
        (torch.tensor(131_072, dtype=torch.bfloat16), np.float32(131_072)),
        (torch.tensor([[1, 2]], dtype=torch.float16).T, np.float16([[1], [2]])),
        (jnp.arange(2), np.int32([0, 1])),
        (jnp.array([131_072], jnp.bfloat16), np.float32([131_072])),
        (namedtuple("Pair", "a b")(1, {2: 0.5}), (np.int64(1), {2: np.float32(0.5)})),
        (TensorDict({"a": torch.ones(2)}), {"a": np.float32([1, 1])}),
        ({"empty": {}}, {"empty": {}}),
    ],
)
def test_what_goes_in_comes_out(value, expected):
    assert_same(stored(value), expected)
    assert_same(stored(value, value), expected)


@given(arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, max_side=7)))
def test_every_dtype_and_size_comes_back_bit_for_bit(value):
    assert_same(stored(np.zeros_like(value), value), value)
    assert_same(stored(np.zeros_like(value), value[()]), value)


@pytest.mark.parametrize("target", DTYPES)
def test_a_cast_keeps_the_value_or_is_refused(target):
    """Scalars and arrays take different paths, which must all agree with Python's exact numbers."""
    with np.errstate(all="ignore"):
        typed = [np.array(edge).astype(dtype) for edge in [*EDGES, np.nan] for dtype in DTYPES]
        for value in [*EDGES, *typed, *(array[()] for array in typed)]:
            source, result = np.asarray(value), np.asarray(value).astype(target)
            if source.dtype.kind == result.dtype.kind == "f":
                allowed = np.isfinite(result) or not np.isfinite(source)
            else:
                allowed = source.item() == result.item()
            if allowed:
                assert_same(stored(np.zeros((), target), value), result)
            else:
                expected = "0 or 1" if target == "?" else f"values that {result.dtype} can hold"
                with pytest.raises(relive.SchemaError, match=f"action: expected {expected}"):
                    stored(np.zeros((), target), value)


def test_a_reward_is_float32_whatever_came_first():
    buffer = relive.Buffer(2)
    buffer.add(0.0, 0, 0, 0.0, 0, 0.0)
    buffer.add(0.0, 0, np.array([[0.75]]), 0.0, np.uint8(1), torch.tensor([0.0]))
    batch = buffer.get([0, 1])
    assert_same(batch.reward, np.float32([0, 0.75]))
    assert_same(batch.terminated, np.array([False, True]))


def example(rows=()):
    obs = {"image": np.ones((*rows, 10, 10), np.uint8), "arm": (np.ones((*rows, 3), np.float32),)}
    flags = np.zeros(rows, bool)
    return {
        "obs": obs,
        "action": np.ones((*rows, 1), np.float32),
        "reward": np.ones(rows, np.float32),
        "next_obs": obs,
        "terminated": flags,
        "truncated": flags,
        "tag": np.ones(rows, np.int64),
    }


def test_an_image_beside_floats_stays_bytes_and_keys_match_by_name():
    buffer, step = relive.Buffer(2), example()
    buffer.add(**step)
    buffer.add(**step | {"obs": OrderedDict(reversed(step["obs"].items()))})
    assert_same(buffer.get([0, 1]).obs, example((2,))["obs"])
    assert buffer.schema.fields["obs"]["image"].nbytes == 100


def with_obs(**parts):
    return lambda step: step.update(next_obs=step["obs"] | parts)


FAULTS = [
    (r"action: expected shape .*got \(\)", lambda s: s.update(action=1.0)),
    (r"action: expected shape", lambda s: s.update(action=s["action"][None])),
    (r"action: expected shape", lambda s: s.update(action=s["action"][..., 0])),
    (r"next_obs\['image'\]: expected shape", with_obs(image=np.ones(10, np.uint8))),
    (r"next_obs\['arm'\]: expected a tuple of 1", with_obs(arm=np.ones(3))),
    (r"next_obs\['leg'\]: unknown field", with_obs(leg=1)),
    (r"next_obs\['arm'\]: missing", lambda s: s.update(next_obs={"image": s["obs"]["image"]})),
    (r"obs: expected a dict", lambda s: s.update(obs=np.ones(3))),
    (r"tag: missing field", lambda s: s.pop("tag")),
    (r"later: unknown field", lambda s: s.update(later=s["tag"])),
    (r"tag: expected values that int64 can hold, got 0.5", lambda s: s.update(tag=s["tag"] / 2)),
    (r"tag: expected bools, integers or floats", lambda s: s.update(tag="text")),
    (r"tag: expected bools, integers or floats", lambda s: s.update(tag=None)),
    (r"tag: expected bools, integers or floats", lambda s: s.update(tag=2**70)),
    (
        r"tag: .* float64 can hold, got 1152921504606846977",
        lambda s: s.update(tag=[2**60 + 1, 1.0]),
    ),
    (r"tag: expected numbers in a regular shape", lambda s: s.update(tag=[[1], [1, 2]])),
    (r"tag: .*mask", lambda s: s.update(tag=np.ma.masked_array(s["tag"], True))),
    (r"reward: expected finite", lambda s: s.update(reward=s["reward"] * np.nan)),
    (r"reward: expected finite", lambda s: s.update(reward=s["reward"] * np.inf)),
    (r"reward: expected shape", lambda s: s.update(reward=np.ones((2, 2)))),
    (r"truncated: expected 0 or 1, got 2", lambda s: s.update(truncated=s["tag"] * 2)),
]


@pytest.mark.parametrize(("message", "spoil"), FAULTS)
@pytest.mark.parametrize(("method", "rows"), [("add", ()), ("add_batch", (2,)), ("extend", (2,))])
def test_a_refused_write_names_the_field_and_changes_nothing(message, spoil, method, rows):
    buffer = relive.Buffer(3)
    buffer.extend(**example((4,)))
    before = buffer.get(buffer.ids(), n_step=9, gamma=1), buffer.stats()
    step = example(rows)
    spoil(step)
    with pytest.raises(relive.SchemaError, match=message):
        getattr(buffer, method)(**step)
    assert (buffer.get(buffer.ids(), n_step=9, gamma=1), buffer.stats()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streams": [0]}, r"streams: expected shape \(2,\), got \(1,\)"),
        ({"streams": [0, -1]}, "stream: expected a number from 0 to .* got -1"),
        ({"streams": [0, 10**9]}, "stream: expected a number from 0 to .* got 1000000000"),
        ({"streams": [0.5, 1]}, "streams: expected integers, got float64"),
        ({"streams": [True, False]}, "streams: expected integers, got bool"),
        ({"priority": [1, 2, 3]}, r"priority: expected a scalar or shape \(2,\)"),
        ({"stream": 1}, "stream: add_batch takes streams="),
    ],
)
def test_bad_streams_and_priorities_are_refused(options, message):
    buffer = relive.Buffer(3, sampler=relive.Prioritized())
    for _ in range(2):  # as the first write, and as a later one
        with pytest.raises(relive.SchemaError, match=message):
            buffer.add_batch(**example((2,)), **options)
        buffer.add(**example())
    assert len(buffer) == 2


def test_a_refused_first_add_does_not_settle_the_schema():
    buffer = relive.Buffer(3)
    with pytest.raises(relive.SchemaError, match="reward: expected finite values"):
        buffer.add([1.0, 2.0], 0, np.nan, [1.0, 2.0], False, False)
    assert buffer.schema is None
    assert buffer.add(1, 0, 0, 1, False, False) == 0


def test_a_write_of_no_rows_does_nothing():
    buffer = relive.Buffer(3)
    assert buffer.add_batch([], [], [], [], [], []).size == 0
    assert buffer.schema is None
    with pytest.raises(relive.SchemaError, match="reward: expected no rows"):
        buffer.add_batch([1], [1], [1], [1], [], [])
    with pytest.raises(relive.SchemaError, match=r"expects a leading axis of rows.* Use add"):
        buffer.add_batch(**example())


@pytest.mark.parametrize("name", ["weight", "id", "discount", "valid", "streams", "next_obs"])
def test_reserved_names_are_refused(name):
    with pytest.raises(relive.SchemaError, match=f"{name}: an extra can't take this name"):
        relive.Schema.from_example(obs=0, action=0, **{name: 0})


def test_absurd_schemas_are_refused():
    endless = {}
    endless["again"] = endless
    with pytest.raises(relive.SchemaError, match=r"action: nested more than \d+ deep"):
        stored(endless)
    with pytest.raises(relive.SchemaError, match="past the limit"):
        stored(np.broadcast_to(0.0, (10**6, 10**6)))
    with pytest.raises(relive.SchemaError, match="keys of type str or int"):
        stored({(1, 2): 0})


def test_a_schema_from_spaces_equals_one_from_an_example():
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4), np.uint8),
        rest=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([[2, 3]])]),
    )
    action_space = spaces.Discrete(3, start=-1)
    schema = relive.Schema.from_spaces(
        observation_space, action_space, reward=[0, 0], mask=spaces.MultiBinary(3), value=0.0
    )
    example = {"obs": observation_space.sample(), "action": 0, "reward": np.zeros(2)}
    assert schema == relive.Schema.from_example(**example, value=1.5, mask=np.int8([0, 0, 1]))
    assert schema != relive.Schema.from_example(**example)
    assert schema.extras == ("mask", "value")
    assert relive.Buffer(1, schema=schema).schema == schema
    assert "'image': uint8[4, 4]" in repr(schema)
