"""The kernel answers a plain `sample` by itself. The model is the method's own body."""

import copy
import inspect
import pickle
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive

in_python = relive.Buffer.sample  # on the class, it is the plain function


def wrapped(**options):
    buffer, at = relive.Buffer(20, seed=0, **options), np.arange(33.0)
    obs, next_obs = ({"at": at + shift, "pair": (at + shift, -at - shift)} for shift in (0, 1))
    priority = at if "sampler" in options and options["sampler"]._has_priorities else None
    buffer.extend(obs, at, at, next_obs, at % 9 == 8, at % 7 == 6, priority=priority, cost=at)
    buffer.sample(1)  # the first draw prepares the fast path
    return buffer


def outcome(call):
    try:
        batch = call()
    except (TypeError, ValueError, relive.NotEnoughData) as error:
        return type(error), str(error)
    return type(batch), list(batch), batch


COUNTS = st.sampled_from([1, 2, 3, 7, 25]) | st.sampled_from([0, -1, True, 2.0, np.int64(2), 2**70])
FRACTIONS = st.sampled_from([0.0, 0.5, 1.0]) | st.sampled_from([None, 1, -0.1, 1.5, np.nan, "1"])
KEYWORDS = {
    "n_step": COUNTS,
    "gamma": FRACTIONS,
    "beta": FRACTIONS,
    "hindsight": st.none(),
    "fields": st.sampled_from([None, ("obs",)]),
}
OPTIONS = [
    {},
    {"sampler": relive.Prioritized()},
    {"sampler": relive.RankPrioritized()},
    {"sampler": relive.Shuffled()},
    {"sampler": relive.Uniform(replace=False)},
    {"max_uses": 2},
]


@settings(max_examples=150)
@given(
    options=st.sampled_from(OPTIONS),
    calls=st.lists(st.tuples(COUNTS, st.fixed_dictionaries({}, optional=KEYWORDS)), max_size=8),
)
def test_it_draws_or_refuses_as_python_does(options, calls):
    fast, plain = wrapped(**options), wrapped(**options)
    for size, keywords in [*calls, (3, {"n_step": 3, "gamma": 0.5})]:
        drawn = outcome(lambda: fast.sample(size, **keywords))  # noqa: B023
        assert drawn == outcome(lambda: in_python(plain, size, **keywords))  # noqa: B023
    assert fast.stats() == plain.stats()


def test_usual_calls_never_reach_python():
    buffer = wrapped(sampler=relive.Prioritized())
    with patch("relive.source.windows_view", side_effect=AssertionError("reached")):
        assert buffer.sample(4).size == 4
        assert buffer.sample(batch_size=4, n_step=3, gamma=0.9, beta=1.0, fields=None).size == 4
        with pytest.raises(AssertionError, match="reached"):
            buffer.sample(4, fields=["obs"])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, "missing 1 required"),
        ((4, 3), {}, "takes 2 positional"),
        ((4,), {"batch_size": 4}, "multiple values"),
        ((4,), {"gama": None}, "unexpected keyword argument 'gama'"),
    ],
)
def test_a_malformed_call_gets_pythons_error(arguments, keywords, message):
    with pytest.raises(TypeError, match=message):
        wrapped().sample(*arguments, **keywords)


def test_it_is_inspected_and_overridden_like_any_method():
    class Halving(relive.Buffer):
        def sample(self, batch_size, **options):
            return super().sample(batch_size // 2, **options)

    buffer = Halving(2)
    buffer.add(0, 0, 0, 0, False, False)
    assert [buffer.sample(8, gamma=0.5).size for _ in range(2)] == [4, 4]
    assert inspect.signature(wrapped().sample).parameters["n_step"].default == 1
    assert wrapped().sample.__doc__.startswith("Draws steps with the sampler")


@pytest.mark.parametrize("copy_of", [copy.copy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_draws_from_its_own_steps(copy_of):
    original = wrapped()
    twin, expected = copy_of(original), original.sample(5)
    original.close()
    assert twin.sample(5) == expected
    with pytest.raises(ValueError, match="closed"):
        original.sample(5)


def test_windows_over_breaks_are_refused_after_plain_draws_too():
    buffer, at = relive.Buffer(400), np.arange(300.0)
    buffer.extend(at, at, at, at + 0.5, at < 0, at < 0)
    assert buffer.sample(2).size == buffer.sample(2, gamma=0.5).size == 2
    with pytest.raises(relive.SchemaError, match="steps that continue one another"):
        buffer.sample(2, n_step=2, gamma=0.5)
