"""The kernel reads users' values itself. The model is its fallback, Python's conversion."""

import array
import inspect
import pickle
import subprocess
import sys
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from relive import _kernel
from relive._core.storage import NoFastPath
from relive.integrations._internal import try_add_where
from support.casts import DTYPES, EDGES

NUMBERS = st.sampled_from([0, 1]) | st.sampled_from([*EDGES, -0.0, np.inf, np.nan, 1e-46])
SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2)]


def transposed(values):
    return values.T.copy().T


def spaced(values):
    return np.stack([values] * 3, -1)[..., 1]


def backwards(values):
    return np.flip(np.flip(values).copy()) if values.ndim else values


def repeated(values):
    return np.broadcast_to(values[:1], values.shape) if values.ndim else values


def unaligned(values):
    return np.ndarray(values.shape, values.dtype, b"\0" + values.tobytes(), offset=1)


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def tensor(values):
    return torch.from_numpy(np.array(values))


def needing_grad(values):
    leaf = tensor(values)
    return leaf.requires_grad_().clone() if leaf.is_floating_point() else leaf


def negated_lazily(values):
    if values.dtype.char not in "fd":
        return tensor(values)
    return torch.complex(tensor(values * 0), -tensor(values)).conj().imag


def items_as(container):
    return lambda values: list(map(container, map(np.asarray, values))) if values.ndim else values


CONTAINERS = {
    "array": np.array,
    "scalar": lambda values: values[()],
    "list": np.ndarray.tolist,
    "list of arrays": items_as(np.array),
    "list of tensors": items_as(tensor),
    "unit axis": lambda values: values[..., None],
    "memoryview": lambda values: memoryview(transposed(values)),
    "jax": jnp.array,
    "bfloat16": lambda values: tensor(values).bfloat16(),
    "parameter": lambda values: torch.nn.Parameter(tensor(values), requires_grad=False),
    "spaced tensor": lambda values: torch.from_numpy(spaced(values)),
    "transposed tensor": lambda values: torch.from_numpy(transposed(values)),
    **{
        function.__name__: function
        for function in (
            *(transposed, spaced, backwards, repeated, unaligned, swapped),
            *(tensor, needing_grad, negated_lazily),
        )
    },
}


@st.composite
def values_of(draw, shape, numbers=NUMBERS):
    size = int(np.prod(shape))
    chosen = draw(st.lists(numbers, min_size=size, max_size=size))
    dtype, container = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(list(CONTAINERS)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whatever the cast makes of a number will do
        values = np.array([np.array(number).astype(dtype) for number in chosen]).reshape(shape)
        return CONTAINERS[container](values)


@contextmanager
def in_python(buffer):
    with (
        patch.object(buffer._writer, "fast_path", NoFastPath()),
        patch.multiple(_kernel, copy_ids=lambda _: None, copy_floats=lambda _: None),
    ):
        yield


def outcome(call, buffer):
    """What the call returned or raised, and every bit that is stored after it."""
    try:
        result = np.asarray(call(buffer)).tolist()
    except ValueError as error:
        result = type(error), str(error)
    stored = buffer.get(buffer.ids(), n_step=2, gamma=0.5)
    stored = {**stored, "priority": buffer.priorities(stored.id)}
    return result, buffer.stats(), {key: rows.tobytes() for key, rows in stored.items()}


def full_buffer(dtype="f4", shape=()):
    buffer = relive.Buffer(4, sampler=relive.Prioritized(), seed=0)
    zeros = np.zeros(6, bool)
    buffer.extend(*[zeros] * 6, state=np.zeros((6, *shape), dtype))
    return buffer


def assert_same_both_ways(call, *options):
    fast, slow = full_buffer(*options), full_buffer(*options)
    with in_python(slow):
        expected = outcome(call, slow)
    assert outcome(call, fast) == expected


def write(buffer, method, **changes):
    zero = False if method == "add" else [False] * 3
    step = dict.fromkeys(("obs", "action", "reward", "next_obs", "terminated", "truncated"), zero)
    return getattr(buffer, method)(**step | {"state": zero} | changes)


@pytest.mark.parametrize("method", ["add", "add_batch", "extend"])
@settings(max_examples=400)
@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=st.sampled_from(SHAPES))
def test_a_field_is_stored_or_refused_alike(method, data, dtype, shape):
    rows = () if method == "add" else (3,)
    given_shape = data.draw(st.sampled_from([shape] * 9 + SHAPES))
    numbers = data.draw(st.sampled_from([NUMBERS, st.integers(0, 1), st.integers(0, 100)]))
    state = data.draw(values_of(rows + given_shape, numbers))
    assert_same_both_ways(lambda buffer: write(buffer, method, state=state), dtype, shape)


@pytest.mark.parametrize("method", ["add", "add_batch", "extend"])
@pytest.mark.parametrize("name", ["reward", "terminated", "stream", "priority"])
@given(data=st.data())
def test_so_are_rewards_flags_streams_and_priorities(method, name, data):
    name = "streams" if (name, method) == ("stream", "add_batch") else name
    shape = () if method == "add" or name == "stream" else (3,)
    value = data.draw(values_of(shape, st.sampled_from([0, 1] * 6 + [2, -1, 0.5, np.nan, 1e39])))
    assert_same_both_ways(lambda buffer: write(buffer, method, **{name: value}))


@settings(max_examples=200)
@given(values_of((3,), st.sampled_from([2, 3, 4, 5, 0, -1, 6])), values_of((3,)))
def test_so_are_updates_of_priorities(ids, errors):
    assert_same_both_ways(lambda buffer: buffer.update_priorities(ids, errors))


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3).filter(any), max_size=6))
def test_a_masked_add_is_an_add_of_the_selected_rows(masks):
    masked, picked = (relive.Buffer(7, sampler=relive.Prioritized()) for _ in range(2))
    writers, ends = (masked.writer(), picked.writer()), np.arange(3) == 1
    for writer in writers:
        writer.add([0, 0], 0, 0.0, [0, 0], True, False, state=0.0)
    for time, mask in enumerate(map(np.array, masks)):
        obs, rows = torch.arange(6).view(2, 3).T + time, mask.nonzero()[0]
        step = obs, np.arange(3), np.arange(3.0), obs + 1, ends & (time == 2), ends * 0.0
        assert try_add_where(writers[0], step, {"state": obs[:, 0]}, mask)
        writers[1].add_batch(*(part[rows] for part in step), state=obs[rows, 0], streams=rows)
    assert outcome(len, masked) == outcome(len, picked)


USUAL = [
    *("array", "list", "list of arrays", "list of tensors", "memoryview", "jax", "bfloat16"),
    *("parameter", "spaced tensor", "transposed tensor", "transposed", "spaced", "backwards"),
    *("repeated", "unaligned", "tensor", "needing_grad"),
]


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f4", "f8"])
@pytest.mark.parametrize("container", USUAL)
def test_usual_values_never_reach_python(container, dtype):
    buffer = full_buffer("f4", (2,))
    state = CONTAINERS[container](np.array([[0, 1]] * 3, dtype))
    with patch.object(type(buffer._writer), "write", side_effect=AssertionError):
        ids = write(buffer, "add_batch", state=state)
    assert buffer.get(ids).state.tolist() == [[0, 1]] * 3


def test_python_arrays_and_scalar_tensors_stay_in_the_kernel_too():
    buffer = full_buffer("f4", (2,))
    with patch.object(type(buffer._writer), "write", side_effect=AssertionError):
        id = write(buffer, "add", state=array.array("d", [1, 2]), reward=torch.tensor(3))
    assert (buffer.get([id]).state.tolist(), buffer.get([id]).reward) == ([[1, 2]], 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, dtype=torch.complex64),
        lambda: torch.ones(2).to(torch.float8_e4m3fn),
        lambda: torch.nested.nested_tensor([torch.ones(()), torch.ones(())]),
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        lambda: torch._efficientzerotensor(2),
        lambda: np.ma.array([1.0, 2.0], mask=[True, False]),
        lambda: b"ab",
    ],
)
def test_values_whose_bytes_mean_something_else_are_left_to_python(make):
    state = make()
    assert_same_both_ways(lambda buffer: write(buffer, "add", state=state), "f4", (2,))


def test_a_torch_without_the_exchange_interface_is_read_through_capsules():
    code = """
import torch, relive
torch.Tensor.__dlpack_c_exchange_api__ = None
buffer, obs = relive.Buffer(2), torch.arange(12.0, requires_grad=True).view(3, 4)
buffer.add(obs[:, 0], 0, 0.0, obs[:, 1], False, False)
type(buffer._writer).write = None
for column in (1, 2):
    buffer.add(obs[:, column], 0, obs[0, column], obs[:, column + 1].double(), False, False)
batch = buffer.get([1], n_step=2, gamma=1)
print(batch.obs.tolist(), batch.reward.tolist(), batch.next_obs.tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == "[[1.0, 5.0, 9.0]] [3.0] [[3.0, 7.0, 11.0]]"


def test_add_is_called_and_inspected_like_any_method():
    buffer, state = full_buffer(), "".join(["sta", "te"])  # a keyword that isn't interned
    assert buffer.add(False, False, 1, False, truncated=False, terminated=True, **{state: 2}) == 6
    assert relive.Buffer.add(buffer, False, False, 1, False, False, False, state=2) == 7
    with pytest.raises(TypeError, match="multiple values for argument 'obs'"):
        buffer.add(False, False, 1, False, False, False, obs=False, state=2)
    with pytest.raises(TypeError, match=r"missing 1 required .* 'truncated'"):
        buffer.add(False, False, 1, False, False, state=2)
    with pytest.raises(TypeError, match="takes 7 positional arguments but 8"):
        buffer.add(False, False, 1, False, False, False, 0, state=2)
    assert inspect.isfunction(relive.Buffer.add)
    assert next(iter(inspect.signature(buffer.add).parameters)) == "obs"
    assert buffer.add.__doc__.startswith("Copies one step")
    assert pickle.loads(pickle.dumps(buffer.add))(*[False] * 6, state=2) == 8


def test_a_subclass_may_override_add():
    class Doubling(relive.Buffer):
        def add(self, obs, action, reward, *rest):
            return super().add(obs, action, 2 * reward, *rest)

    buffer = Doubling(2)
    for reward in range(3):
        buffer.add(0, 0, reward, 0, False, False)
    assert buffer.get([1, 2]).reward.tolist() == [2, 4]
