"""Copies of a lockstep buffer: by pickles, by conversions, and in other processes."""

import copy
import itertools
import multiprocessing
import pickle

import jax
import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import relive
from relive.lockstep import jax as in_jax
from relive.lockstep import torch as in_torch
from support.lockstep import SCALARS, InJax, InTorch, both_fronts, counted_up, counting_step
from support.systems import needs_fork


class NamedInTorch(in_torch.LockstepBuffer):
    def __init__(self, name):
        super().__init__(9, 3, SCALARS)
        self.name = name


class NamedInJax(in_jax.LockstepBuffer):
    def __init__(self, name):
        super().__init__(9, 3, SCALARS)
        self.name = name


@pytest.mark.parametrize("kind", [NamedInTorch, NamedInJax])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_a_copy_of_a_subclass_keeps_its_attributes(kind, clone):
    result = clone(kind("walker"))
    assert (type(result), result.name) == (kind, "walker")


def test_a_jax_subclass_survives_changes_and_transformations():
    def add(buffer):
        return buffer.add_batch(**counting_step(0, 3)).end_episode()

    for name in ("walker", "runner"):
        result = jax.jit(add)(add(NamedInJax(name)))
        assert (type(result), result.name, result.size) == (NamedInJax, name, 6)
    stacked = pickle.loads(pickle.dumps(jax.tree.map(lambda array: array[None], result)))
    assert (type(stacked), stacked.name) == (NamedInJax, "runner")


def test_jax_leaves_that_lack_the_later_counts_still_open():
    ours = counted_up(InJax, 20, 3, 1, sampler=relive.Prioritized(eps=0))
    ours.change("update_priorities", np.array([1]), np.float32([5]))
    (*leaves, counts, carries), structure = jax.tree.flatten(jax.device_get(ours.buffer))
    leaves[-3] = leaves[-3].view(np.int32)  # the newest next_obs were held as bits
    loaded = jax.tree.unflatten(structure, [*leaves, counts[:10], carries[:10]])
    result = jax.device_put(loaded).add_batch(**counting_step(1, 3)).to_buffer()
    assert result.priorities(result.ids()).tolist() == [1, 5, 1, 5, 5, 5]
    assert result.stats().breaks == 0


@both_fronts
def test_an_open_episode_that_a_copy_never_continues_is_cut(front):
    ours = front(counted_up(front, 30, 3, 2).buffer.to_buffer(), 3)
    ours.change("end_episode", np.array([True, False, False]))
    ours.change("add_batch", **counting_step(2, 3) | {"obs": np.float32([0, 0, 2])})
    assert ours.buffer.to_buffer().num_episodes == 0
    ours.change("end_episode")
    assert ours.buffer.to_buffer().num_episodes == 3
    assert ours.read("get", np.arange(3), n_step=9, gamma=1).steps.tolist() == [2, 2, 3]


@both_fronts
def test_a_copy_of_a_buffer_that_may_not_evict_takes_adds_only_with_a_capacity(front):
    source = counted_up(front, 6, 3, 2).buffer.to_buffer(when_full="raise")
    ours = pickle.loads(pickle.dumps(front(source, 3)))
    with pytest.raises(relive.BufferFull, match="pass capacity= to from_buffer"):
        ours.change("add_batch", **counting_step(2, 3))
    assert set(ours.read("sample", 200).id) == set(range(6))
    front(source, 3, capacity=6).change("add_batch", **counting_step(2, 3))


def test_an_archive_gets_each_episode_of_a_torch_buffer_once_and_counts_those_missed():
    ours, archive = counted_up(InTorch, 12, 2, 1), relive.Archive(1000)

    def play(steps):
        for time in range(steps):
            ours.change("add_batch", **counting_step(time, 2) | {"truncated": [time % 2] * 2})

    assert archive.collect(ours.buffer.to_buffer()) == 0
    for _ in range(5):
        ours = pickle.loads(pickle.dumps(ours))  # the open episodes are cut, and aren't missed
        play(5)
        assert [archive.collect(ours.buffer.to_buffer()) for _ in range(2)] == [4, 0]
    ours = pickle.loads(pickle.dumps(ours))
    play(10)
    with pytest.raises(relive.ReliveError, match="missed 4 episode"):
        archive.collect(ours.buffer.to_buffer())


def draw_and_change(buffer, results):
    drawn = buffer.sample(20).id.tolist()
    for change in (buffer.end_episode, lambda: buffer.add_batch(**counting_step(3, 3))):
        with pytest.raises(relive.ReliveError, match=r"call adopt\(\) first"):
            change()
    buffer.adopt()
    buffer.add_batch(**counting_step(3, 3))
    results.put((drawn, int(buffer.size)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_copy_in_another_process_draws_its_own_batches_and_changes_only_once_adopted(method):
    buffer = counted_up(InTorch, 30, 3, 3, device="cpu").buffer
    context = multiprocessing.get_context(method)
    results, drawn = context.SimpleQueue(), []
    for _ in range(2):
        process = context.Process(target=draw_and_change, args=(buffer, results))
        process.start()
        process.join()
        assert process.exitcode == 0
        drawn.append(results.get())
    buffer.end_episode()
    assert [size for _, size in drawn] == [12, 12]
    assert drawn[0][0] != drawn[1][0] != buffer.sample(20).id.tolist()


class InterruptAt(TorchDispatchMode):
    def __init__(self, operation):
        super().__init__()
        self.left = operation

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.add_batch(**counting_step(4, 3)),
        lambda buffer: buffer.add_batch(**counting_step(9, 3)),  # three breaks
        lambda buffer: buffer.update_priorities([6, 7], [3.0, 4.0]),
        lambda buffer: buffer.end_episode(),
    ],
)
@pytest.mark.parametrize("max_episodes", [None, 2])
def test_ctrl_c_leaves_a_torch_change_whole_or_not_begun(change, max_episodes):
    def contents(buffer):
        result = buffer.to_buffer()
        ids, rows = result.ids(), result.get(result.ids(), n_step=9, gamma=1)
        drawable = buffer.get(ids).probability.tolist()
        return rows, result.priorities(ids).tolist(), drawable, result.stats().episodes

    def new():
        options = {"sampler": relive.Prioritized(), "max_episodes": max_episodes}
        return counted_up(InTorch, 8, 3, 4, **options).buffer

    change(changed := new())
    allowed = contents(new()), contents(changed)
    for operation in itertools.count():
        buffer = new()
        try:
            with InterruptAt(operation):
                change(buffer)
            break
        except KeyboardInterrupt:
            assert contents(buffer) in allowed
    assert operation > 10
