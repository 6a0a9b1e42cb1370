"""One casting rule, whatever holds the values and whichever way they come in."""

import array
import pickle
from collections import UserList, deque, namedtuple

import numpy as np
import pytest
import torch

import relive
from support.devices import DEVICE
from support.systems import shared

PLACES = [{}, shared({"shared": True}), {"device": DEVICE}]
PRECISE = [0.1, 1e9 + 1]


class Reading:
    def __array__(self, dtype=None, copy=None):
        return np.array(PRECISE, dtype)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "obs",
    [
        Reading(),
        [Reading()],
        array.array("d", PRECISE),
        memoryview(np.array(PRECISE)),
        deque([np.array(PRECISE)] * 2),
        UserList(np.array(PRECISE)),
        deque([torch.tensor(PRECISE, dtype=torch.float64, requires_grad=True)]),
    ],
    ids=lambda obs: type(obs).__name__,
)
def test_float64_keeps_its_dtype_in_any_container(obs, place):
    buffer = relive.Buffer(1, **place)
    for _ in range(3):
        buffer.add(obs, 0, 0.0, obs, True, False)
        assert buffer.sample(1).obs.reshape(-1)[:2].tolist() == PRECISE


@pytest.mark.parametrize("container", [list, deque, UserList])
def test_python_floats_are_float32_in_any_container(container):
    assert relive.Schema.from_example(container([0.5, 1]), 0).fields["obs"].dtype == np.float32


def write_with(method, buffer, value):
    if method == "update":
        buffer.update([0], state=[value])
    elif method == "add":
        buffer.add(0, 0, 0.0, 0, True, False, state=value)
    else:
        getattr(buffer, method)([0], [0], [0.0], [0], [True], [False], state=[value])
    return buffer.get(buffer.ids()[-1]).state[0].tolist()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("method", ["add", "add_batch", "extend", "update"])
@pytest.mark.parametrize("kind", [int, np.int32, np.uint64, torch.tensor])
@pytest.mark.parametrize("container", [list, deque])
def test_an_integer_among_floats_stays_exact_or_is_refused(container, kind, method, place):
    buffer = relive.Buffer(9, **place)
    write_with("add", buffer, np.zeros(2, np.float32))
    assert write_with(method, buffer, container([kind(2**24 + 2), 1e30])) == [
        2**24 + 2,
        np.float32(1e30),
    ]
    before = buffer.stats()
    with pytest.raises(relive.SchemaError, match=r"state: .*float32 can hold, got 16777217"):
        write_with(method, buffer, container([kind(2**24 + 1), 0.5]))
    assert buffer.stats() == before


@pytest.mark.parametrize("value", [[2**24 + 1, 0.5], [np.int64(2**53 + 1), np.float64(0.5)]])
def test_a_first_add_does_not_round_an_integer_either(value):
    with pytest.raises(relive.SchemaError, match=f"obs: .*can hold, got {value[0]}"):
        relive.Buffer(9).add(value, 0, 0.0, value, True, False)


State = namedtuple("State", "position speed")
Reversed = namedtuple("State", "speed position")


def add_state(buffer, state):
    buffer.add({"arm": state}, 0, 0.0, {"arm": state}, True, False, goal=state)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reloaded", [False, True])
def test_namedtuples_match_by_name(place, reloaded):
    buffer = relive.Buffer(4, **place)
    add_state(buffer, State(position=0.0, speed=0.0))
    if reloaded:
        buffer = pickle.loads(pickle.dumps(buffer))
    for state in (State(1.0, 2.0), Reversed(2.0, 1.0), (1.0, 2.0), Reversed(2.0, 1.0)):
        add_state(buffer, state)
    buffer.update([4], goal=Reversed(speed=[2.0], position=[1.0]))
    batch = buffer.get(buffer.ids())
    for members in (batch.obs["arm"], batch.next_obs["arm"], batch.goal):
        assert [member.tolist() for member in members] == [[1] * 4, [2] * 4]


def test_namedtuples_that_cannot_be_matched():
    one, other = relive.Buffer(4), relive.Buffer(4)
    add_state(one, State(1.0, 2.0))
    add_state(one, namedtuple("Pair", "x y")(1.0, 2.0))  # no name is in the wrong place
    with pytest.raises(relive.SchemaError, match=r"obs\['arm'\]: expected a namedtuple of"):
        add_state(one, namedtuple("Pair", "speed y")(1.0, 2.0))
    add_state(other, Reversed(2.0, 1.0))
    with pytest.raises(
        relive.SchemaError, match="a namedtuple and one with its names in a different order"
    ):
        relive.Mixture({"one": (one, 1), "other": (other, 1)})


def test_the_other_methods_word_for_streams_is_pointed_out():
    with pytest.raises(relive.SchemaError, match="stream: add_batch takes streams="):
        relive.Buffer(4).add_batch([0], [0], [0], [0], [0], [0], stream=1)
