import copy
import math
import pickle
from operator import methodcaller

import jax
import numpy as np
import pytest
import torch

import relive
from relive.lockstep import jax as in_jax
from relive.lockstep.torch import LockstepBuffer
from support.helpers import assert_same, filled, run_python
from support.lockstep import SCALARS, InJax, InTorch, both_fronts, counted_up, counting_step

PRIORITIZED = relive.Prioritized(alpha=1, eps=0)


@both_fronts
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros(4, "f4")}, r"obs: expected shape \(3,\), got \(4,\)"),
        ({"next_obs": np.zeros((3, 2), "f4")}, r"next_obs: expected shape \(3,\), got \(3, 2\)"),
        ({"reward": 1.0}, r"reward: expected shape \(3,\), got \(\)"),
        ({"action": np.zeros(3, "f4")}, r"action: expected .*int32, got .*float32"),
        ({"action": [0.5, 0, 0]}, r"action: expected values that int32 can hold, got 0.5"),
        ({"obs": np.zeros(3, "c8")}, r"obs: expected .*float32, got .*complex64"),
        ({"obs": {"a": np.zeros(3, "f4")}}, "obs: expected .*, got {'a'"),
        ({"truncated": np.zeros(2, bool)}, "truncated: expected shape"),
        ({"where": np.arange(3)}, "where: expected a bool for each env, got .*int"),
        ({"where": [0, 1, 1]}, "where: expected a bool for each env, got .*int"),
        ({"where": np.ones(2, bool)}, "where: expected shape"),
        ({"log_prob": np.zeros(3, "f4")}, "log_prob: unknown field"),
    ],
)
def test_a_wrong_shape_or_dtype_is_refused_at_once(front, change, message):
    ours = counted_up(front, 6, 3, 2)
    before = ours.read("get", np.arange(6))
    with pytest.raises(relive.SchemaError, match=message):
        ours.change("add_batch", **counting_step(2, 3) | change)
    assert ours.read("get", np.arange(6)) == before


@both_fronts
def test_values_are_taken_in_the_types_that_envs_give(front):
    ours = counted_up(front, 6, 3, 0)
    ours.change(
        "add_batch",
        np.float16([1, 2, 3]),
        np.uint8([4, 5, 6]),
        np.int32([[7], [8], [9]]),
        [2.0, 3, 4],
        np.float32([0, 1, 0]),
        np.int32([0, 0, 1]),
        [True] * 3,
    )
    rows = ours.read("get", [0, 1, 2])
    assert_same((rows.obs, rows.next_obs), (np.float32([1, 2, 3]), np.float32([2, 3, 4])))
    assert_same((rows.action, rows.reward), (np.int32([4, 5, 6]), np.float32([7, 8, 9])))
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])
    ours.buffer.check()


@both_fronts
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "f2"])
def test_every_dtype_is_stored_exactly(front, dtype):
    values = np.array([[0, 1], [255, -1]]).astype(dtype)
    ours = front(4, 2, relive.Schema.from_example(values[0], 0))
    for obs, next_obs in [(values, values[::-1].copy()), (values[::-1].copy(), values)]:
        ours.change("add_batch", obs, [0, 0], [0, 0], next_obs, [0, 0], [0, 0])
    rows = ours.read("get", [0, 1], n_step=2, gamma=1)
    assert_same((rows.obs, rows.next_obs), (values, values))


@both_fronts
@pytest.mark.parametrize("check_continuity", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"reward": np.float32([1, np.nan, 1])},
        {"reward": np.float32([1, -np.inf, 1])},
        {"terminated": np.float32([0, 0.5, 0])},
        {"truncated": np.int32([0, 2, 0])},
        {"action": np.uint32([0, 2**31, 0])},
        {"reward": np.int32([0, 2**24 + 1, 0])},
        {"reward": np.int32([0, 2**31 - 1, 0])},
    ],
)
def test_a_bad_row_is_left_out_and_no_window_bridges_it(front, change, check_continuity):
    ours = counted_up(front, 20, 3, 1, check_continuity=check_continuity)
    ours.change("add_batch", **counting_step(1, 3) | change, where=np.array([False] * 3))
    ours.buffer.check()  # a row that isn't wanted may hold anything
    ours.change("add_batch", **counting_step(1, 3) | change)
    ours.change("add_batch", **counting_step(2, 3))
    assert ours.read("get", np.arange(8), n_step=3, gamma=1).steps.tolist() == [
        *(3, 1, 3, 2, 2, 1, 1, 1)
    ]
    with pytest.raises(relive.SchemaError, match=r"rows left out, for a reward .*: 1\."):
        ours.buffer.check()
    assert (ours.buffer.stats().added, ours.buffer.stats().episodes) == (8, 1)


@both_fronts
@pytest.mark.parametrize(
    "call",
    [*map(methodcaller, ("check", "stats", "to_buffer")), pickle.dumps, copy.copy, copy.deepcopy],
)
def test_every_call_that_waits_reports_each_fault_once(front, call):
    ours = counted_up(front, 20, 3, 1, sampler=PRIORITIZED)
    for time, bad in [(1, 2), (2, 1)]:
        rewards = np.float32([np.nan] * bad + [1] * (3 - bad))
        ours.change("add_batch", **counting_step(time, 3) | {"reward": rewards})
        ours.change("update_priorities", np.array([0]), np.float32([np.nan]))
        with pytest.raises(relive.SchemaError, match=rf"can't hold: {bad}\..*too large: 1\."):
            call(ours.buffer)
        call(ours.buffer)
        ours.buffer.check()
    assert len(pickle.loads(pickle.dumps(ours.buffer)).to_buffer()) == 6


@pytest.mark.parametrize("move", [jax.device_get, jax.device_put])
def test_stacked_jax_buffers_report_together_and_once(move):
    step = counting_step(0, 3) | {"reward": np.float32([np.nan, 1, 1])}
    add = jax.jit(jax.vmap(lambda buffer: buffer.add_batch(**jax.device_put(step))))
    stacked = move(add(jax.vmap(lambda: in_jax.LockstepBuffer(9, 3, SCALARS), axis_size=2)()))
    with pytest.raises(relive.SchemaError, match="can't hold: 2"):
        pickle.dumps(stacked)
    assert pickle.loads(pickle.dumps(stacked)).stats().added == 4
    with pytest.raises(relive.SchemaError, match="can't hold: 2"):
        add(stacked).check()


def test_a_float_that_overflows_its_field_is_a_bad_row():
    ours = counted_up(InTorch, 6, 3, 0)
    ours.change("add_batch", **counting_step(0, 3) | {"obs": np.array([np.inf, 1e300, 0.1])})
    assert_same(ours.read("get", [0, 1]).obs, np.float32([np.inf, 0.1]))


@both_fronts
def test_bad_entries_of_an_update_are_left_out(front):
    ours = counted_up(front, 6, 3, 3, sampler=PRIORITIZED)
    ids = np.array([3, 3, 4, 5, 6, 9, -2, -1, 0])
    errors = np.float32([2, np.nan, np.inf, 1e35, 3, 1, 1, np.nan, 1])
    ours.change("update_priorities", ids, errors)
    np.testing.assert_allclose(
        ours.read("get", np.arange(3, 9)).probability, np.array([2, 1, 1, 3, 1, 1]) / 9, rtol=1e-6
    )
    with pytest.raises(ValueError, match=r"NaN or too large: 3\..* never issued: 2\."):
        ours.buffer.check()
    assert ours.buffer.stats().stale_updates == 1


@both_fronts
def test_an_update_may_be_empty(front):
    ours = counted_up(front, 6, 3, 1, sampler=PRIORITIZED)
    ours.change("update_priorities", np.zeros(0, "i4"), np.zeros(0, "f4"))
    assert ours.buffer.to_buffer().priorities([0, 1, 2]).tolist() == [1, 1, 1]


def assert_blank(batch, rows=slice(None)):
    for key, values in batch.items():
        assert (values[rows] == (-1 if key in ("id", "anchor_id") else 0)).all(), key


@both_fronts
@pytest.mark.parametrize(
    ("sampler", "steps"), [(relive.Uniform(), 0), *[(PRIORITIZED, 0), (PRIORITIZED, 2)]]
)
def test_rows_that_cannot_be_drawn_are_blank(front, sampler, steps):
    ours = counted_up(front, 6, 3, steps, sampler=sampler)
    ours.change("add_batch", **counting_step(9, 3), where=np.zeros(3, bool))
    if steps:
        ours.change("update_priorities", np.arange(6), np.zeros(6, "f4"))
    assert_blank(ours.read("sample", 4, n_step=2, gamma=0.5))
    assert_blank(ours.read("sample_sequences", 3, 2, burn_in=1, gamma=0.5))
    if front is InTorch:
        with pytest.raises(relive.NotEnoughData, match="no step could be drawn: 7"):
            ours.buffer.check()


@both_fronts
def test_the_rows_of_ids_that_are_not_stored_are_blank(front):
    ours = counted_up(front, 6, 3, 3, sampler=PRIORITIZED)
    batch = ours.read("get", np.array([3, 2, 9, -1, -7, 2**31 - 1]), n_step=2, gamma=0.5)
    assert (batch.id[0], batch.steps[0], batch.weight[0]) == (3, 2, 1)
    assert_blank(batch, slice(1, None))
    if front is InTorch:
        with pytest.raises(KeyError, match="an id that isn't stored: 5"):
            ours.buffer.check()


@both_fronts
@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        ((2, 3, SCALARS), {}, ValueError, "at least num_envs"),
        ((2**28 + 1, 3, SCALARS), {}, ValueError, "capacity must be at most 268,435,456"),
        ((6, 0, SCALARS), {}, ValueError, "num_envs must be at least 1"),
        ((6, 3, {"obs": 0}), {}, TypeError, "Schema.from_example"),
        ((6, 3, relive.Schema.from_example(0, 0, where=0)), {}, ValueError, "named 'where'"),
        ((6, 3, SCALARS), {"sampler": relive.Oldest()}, ValueError, r"Buffer\(device=...\) takes"),
        ((6, 3, SCALARS), {"sampler": relive.Uniform(False)}, ValueError, "replace=False"),
        ((6, 3, SCALARS), {"sampler": relive.RankPrioritized()}, ValueError, "or Prioritized"),
        ((6, 3, SCALARS), {"max_episodes": 0}, ValueError, "max_episodes must be at least 1"),
        ((6, 3, SCALARS), {"frame_stack": 4}, TypeError, "'frame_stack'.*relive.Buffer has it"),
        ((relive.Buffer(5), 3), {}, relive.NotEnoughData, "no schema yet"),
        ((filled(5, sampler=relive.Shuffled()), 3), {}, ValueError, "takes sampler=Uniform"),
    ],
)
def test_what_it_cannot_be_is_refused_with_the_alternative(
    front, arguments, options, kind, message
):
    with pytest.raises(kind, match=message):
        front(*arguments, **options)


@both_fronts
@pytest.mark.parametrize(
    ("method", "arguments", "options", "kind", "message"),
    [
        ("sample", (0,), {}, ValueError, "batch_size must be at least 1"),
        ("sample", (2**40,), {}, ValueError, "past the limit of 16 GiB"),
        ("sample_sequences", (2**20, 2**15), {}, ValueError, "past the limit of 16 GiB"),
        ("sample", (4,), {"n_step": 3}, ValueError, "pass gamma="),
        ("sample", (4,), {"gamma": 1.5}, ValueError, "gamma must be .* from 0 to 1"),
        ("sample", (4,), {"gamma": np.ones(4)}, TypeError, "gamma must be a number"),
        ("sample", (4,), {"beta": 0.5}, ValueError, "needs a sampler with priorities"),
        ("sample", (4,), {"hindsight": 1}, TypeError, "relive.Buffer has it"),
        ("sample_sequences", (4, 2), {"pad": False}, TypeError, "batch.valid"),
        ("get", (np.zeros(2),), {}, relive.SchemaError, "ids: expected integers"),
        ("update_priorities", ([0], [1]), {}, ValueError, "needs a sampler with priorities"),
        ("add_batch", (), counting_step(0, 3) | {"streams": [0]}, TypeError, "`where=` leaves"),
        ("add_batch", (), counting_step(0, 3) | {"priority": 1}, TypeError, "update_priorities"),
    ],
)
def test_so_is_what_it_cannot_do(front, method, arguments, options, kind, message):
    ours = counted_up(front, 6, 3, 1)
    with pytest.raises(kind, match=message):
        (ours.read if method.startswith("sample") else ours.call)(method, *arguments, **options)


@both_fronts
def test_errors_must_have_the_shape_of_the_ids(front):
    ours = counted_up(front, 6, 3, 1, sampler=PRIORITIZED)
    with pytest.raises(relive.SchemaError, match=r"the ids' shape \(3,\), got \(3, 3\)"):
        ours.change("update_priorities", np.arange(3), np.ones((3, 3), "f4"))


def test_jax_refuses_integers_that_32_bits_cannot_hold():
    source = relive.Buffer(3)
    source.add(2**40, 0, 0.0, 0, False, False)
    with pytest.raises(relive.SchemaError, match="obs: expected values that int32 can hold"):
        InJax(source, 1)


@both_fronts
@pytest.mark.parametrize("base", [relive.Uniform, relive.Prioritized])
def test_a_samplers_subclass_is_refused(front, base):
    with pytest.raises(TypeError, match="Mine derives from a sampler"):
        front(6, 3, SCALARS, sampler=type("Mine", (base,), {})())


NOW = 1_798_721_847.125
WITH_A_FLOAT = relive.Schema.from_example(obs=0.0, action=np.int32(0), extra=0.0)


def stored_extras(front, values):
    ours = front(9, len(values), WITH_A_FLOAT)
    ours.change("add_batch", **counting_step(0, len(values)), extra=values)
    return ours.read("get", np.arange(len(values))).extra.tolist()


@both_fronts
def test_a_python_float_in_an_extra_keeps_its_precision(front):
    with jax.enable_x64():
        assert stored_extras(front, [NOW, -0.7]) == [NOW, -0.7]


def test_32_bit_jax_rounds_a_small_extra_and_refuses_a_timestamp():
    small = [-0.7, math.log(0.3), -math.inf, 9999.123, 2.0**40]
    assert stored_extras(InJax, small) == np.float32(small).tolist()
    source = relive.Buffer(3)
    source.add(0.0, 0, 0.0, 0.0, False, False, extra=NOW)
    for call in (lambda: stored_extras(InJax, [0.0, NOW]), lambda: InJax(source, 1)):
        with pytest.raises(relive.SchemaError, match=rf"extra: .* turn {NOW} .*jax_enable_x64"):
            call()


def test_a_torch_buffer_keeps_no_graph_and_works_in_and_out_of_inference_mode():
    with torch.inference_mode():
        buffer = LockstepBuffer(6, 3, SCALARS, sampler=PRIORITIZED)
        buffer.add_batch(**counting_step(0, 3))
    obs = torch.ones(3, requires_grad=True)
    buffer.add_batch(**counting_step(1, 3) | {"obs": obs * 1, "reward": obs * 2})
    buffer.update_priorities(torch.arange(3), obs * 3)
    assert not any(array.requires_grad for array in buffer.sample(9).values())


@pytest.mark.parametrize(("front", "other"), [("torch", "jax"), ("jax", "torch")])
def test_neither_front_imports_the_other_library(front, other):
    code = f"import sys, relive.lockstep.{front}; print({other!r} in sys.modules)"
    assert run_python(code) == "False\n"


def test_leaves_of_another_capacity_and_a_wait_under_jit_are_named():
    small, large = (in_jax.LockstepBuffer(capacity, 3, SCALARS) for capacity in (9, 12))
    mixed = jax.tree.unflatten(jax.tree.structure(large), jax.tree.leaves(small))
    for call in (lambda: mixed.sample(jax.random.key(0), 4), mixed.end_episode):
        with pytest.raises(ValueError, match="another capacity, num_envs or max_episodes"):
            call()
    for call in (lambda one: one.check(), lambda one: one.to_buffer()):
        with pytest.raises(TypeError, match="make it outside jit"):
            jax.jit(call)(small)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_one_changing_array_as_obs_and_next_obs_is_reported(library):
    kind = LockstepBuffer if library == "torch" else in_jax.LockstepBuffer
    buffer, never = kind(20, 2, relive.Schema.from_example(0.0, 0)), np.zeros(2, bool)
    for value in (1, 1, 1, 2):  # a bandit's one observation may stay as it is
        buffer.check()
        obs = np.full(2, value, np.float32)
        added = buffer.add_batch(obs, [0, 0], [1, 1], obs, never, never)
        buffer = added if library == "jax" else buffer
    with pytest.raises(relive.SchemaError, match=r"both obs and next_obs.*: 2\. Take a copy"):
        buffer.check()
