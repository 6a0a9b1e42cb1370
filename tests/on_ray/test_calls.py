"""Calls that come twice, late or refused, or that Ctrl-C stops.

Actors are slow to start, so these tests share a buffer. Each adds rewards of its own.
"""

import copy
import linecache
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import OrderedDict, UserDict, deque, namedtuple
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from remote_helpers import ask, spying, stopped, wait_until

import relive
from relive.integrations.ray import RemoteBuffer, ledger, saves, writer
from relive.integrations.ray.shard import shard_file
from relive.schema import STEP_KEYS
from support.helpers import add_run, assert_same

SAMPLER = relive.Prioritized(alpha=1, eps=0)
STATE = {"pair": (np.zeros(2), 0), "large": 0}
fresh_rewards = count(1)


@pytest.fixture(scope="module")
def shared():
    with RemoteBuffer(16, shards=2, sampler=SAMPLER, seed=0) as buffer:
        yield buffer


@pytest.fixture
def buffer(shared):
    """Both shards have wrapped, and hold whole episodes of two steps."""
    for stream in (0, 1) * 5:
        add(shared, 2, stream=stream, end="terminated", priority=1)
    shared.flush()
    return shared


def add(target, steps, **options):
    rewards = [next(fresh_rewards) for _ in range(steps)]
    add_run(target, rewards, state=STATE, **options)
    return rewards


def on_shards(buffer, question):
    return [ask(shard, question) for shard in buffer._cluster.shards]


def stored(buffer):
    parts = on_shards(buffer, lambda shard: shard._buffer.get(shard._buffer.ids()).reward.tolist())
    return sorted(parts[0] + parts[1])


def repeat(buffer, calls):
    for call in calls:
        buffer._cluster.results({call[0]: buffer._cluster.send(*call)})


@contextmanager
def at_line(number, act):
    """Calls `act` before that many lines of the handle's code. Gives a list that then has 1."""
    lines, acted = count(), []

    def trace(frame, event, _):
        if "integrations/ray" not in frame.f_code.co_filename:
            return None
        source = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and is_interruptible(*source) and next(lines) == number:
            acted.append(1)
            act()
        return trace

    sys.settrace(trace)
    try:
        yield acted
    finally:
        sys.settrace(None)


def is_interruptible(file, line):
    """A tracer also sees a `try`, and a `with` line just before `__exit__`.

    No real signal is handled at either, and an error raised there would leave a lock held.
    """
    return not linecache.getline(file, line).lstrip().startswith(("with ", "try:"))


def interrupt():
    raise KeyboardInterrupt


def each_line(work, act=interrupt, stride=1):
    """Runs `work()()` again and again, with `act` a little later each time."""
    for number in count(0, stride):
        call = work()
        try:
            with at_line(number, act) as acted:
                call()
        except KeyboardInterrupt:
            pass
        if not acted:
            assert number > 20
            return
        yield


def test_calls_that_come_again_after_later_ones_change_nothing(buffer):
    before = buffer.stats()
    with spying(buffer) as calls, buffer.writer() as other:
        add(other, 2)
        other.flush()
        add(other, 1, start=2)
    with spying(buffer) as more:
        batch = buffer.sample(64)
        assert buffer.update(batch.id, reward=np.full(64, -1)) == 64
        assert buffer.update_priorities(batch.id, np.zeros(64)) == 64
    buffer.update(batch.id, reward=np.full(64, -2))
    buffer.update_priorities(batch.id, np.ones(64))
    repeat(buffer, [call for call in calls + more if call[1] != "draw_part"][::-1])
    stats = buffer.stats()
    assert (stats.added, stats.sampled) == (before.added + 3, before.sampled + 64)
    assert set(buffer.sample(64).reward) == {-2}


def test_a_draw_that_ray_runs_twice_counts_once(buffer, monkeypatch):
    before, send = buffer.stats(), buffer._cluster.send
    with monkeypatch.context() as patch:
        patch.setattr(buffer._cluster, "send", lambda *call: (send(*call), send(*call))[1])
        add(buffer, 5)
        buffer.sample(10)
        steps = buffer.sample_sequences(10, 3).valid.sum()
        buffer.sample(10)
    stats = buffer.stats()
    assert (stats.added, stats.sampled) == (before.added + 5, before.sampled + 20 + steps)


def test_a_last_chunk_that_overtakes_the_one_before_brings_it_along(buffer, monkeypatch):
    monkeypatch.setattr(writer, "WAIT_PER_SHARD", -1)  # each add sends the step before it
    monkeypatch.setattr(writer.Sender, "send_if_due", lambda _: None)
    other, held = buffer.writer(), []
    with monkeypatch.context() as patch:
        patch.setattr(buffer._cluster, "send", lambda *call: held.append(call))
        rewards = add(other, 2)
        other.end_episode()
        del other
    assert len(held) == 3
    repeat(buffer, held[::-1])
    assert stored(buffer)[-2:] == rewards
    assert rewards in [episode.reward.tolist() for episode in buffer.sample_episodes(8)]


def test_any_mix_of_adds_keeps_its_streams_though_the_caller_reuses_its_arrays(buffer):
    def steps(*times):
        t, never = np.float32(times), np.zeros(len(times), bool)
        state = {"pair": (np.zeros((len(t), 2)), never), "large": never}
        return dict(zip(STEP_KEYS, (t, never, -t, t + 1, never, never), strict=True), state=state)

    streams = np.array([0, 1])
    with buffer.writer() as other:
        other.add_batch(**steps(10, 20), streams=streams)
        streams[:] = 1, 0
        other.add_batch(**steps(21, 11), streams=streams)
        other.extend(**steps(12, 13), stream=np.int64(0))
        other.extend(**steps(22, 23), stream=1)
        other.add_batch(**steps())
        other.add_batch(**steps(14, 24))
        other.add(15, 0, -15, 16, False, False, state=STATE)
        other.end_episode()
    episodes = [episode.obs.tolist() for episode in buffer.sample_episodes(4)]
    assert list(range(10, 16)) in episodes
    assert list(range(20, 25)) in episodes


def test_writers_that_have_gone_leave_nothing_behind(buffer):
    def kept(shard):
        return len(pickle.dumps((shard._ledger._last_chunks, shard._ledger._closed)))

    before = on_shards(buffer, kept)
    for _ in range(40):
        with buffer.writer() as other:
            add(other, 1)
    assert all(now <= then + 8 for now, then in zip(on_shards(buffer, kept), before, strict=True))


def test_the_ledger_knows_closed_writers_in_any_order_and_forgets_old_draws(monkeypatch):
    monkeypatch.setattr(ledger, "RECENT_CALLS", 10)
    book, closed = ledger.Ledger("key", relive.Stats()), set()
    for writer_id in np.random.default_rng(0).permutation(50).tolist():
        assert book.admit(writer_id, 99, is_last=True)
        closed.add(writer_id)
        assert {n for n in range(50) if not book.admit(n, len(closed), False)} == closed
        book.count_draw(writer_id, 2)
    assert (book._closed, book._last_chunks) == ([0, 50], {})
    assert (book.sampled, len(book._draws)) == (100, 10)


@pytest.mark.parametrize("ending", ["flush", "close"])
def test_ctrl_c_at_any_line_of_a_write_neither_loses_nor_repeats_a_step(
    buffer, monkeypatch, ending
):
    monkeypatch.setattr(writer, "CHUNK_ROWS", 1)
    state = {}

    def work():
        state.update(other=buffer.writer(), done=[], added=buffer.stats().added)

        def write():
            for stream in (0, 1, 0):
                state["done"] += add(state["other"], 1, stream=stream)
            getattr(state["other"], ending)()

        return write

    for _ in each_line(work, stride=7):
        state["other"].close()
        new = buffer.stats().added - state["added"]
        assert new - len(state["done"]) in (0, 1)  # the add that was stopped may go either way
        rewards = stored(buffer)
        assert len(set(rewards)) == 16
        assert set(state["done"]) <= set(rewards)


def test_a_signal_handler_may_flush_at_any_line_of_a_write(buffer, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_ROWS", 1)
    with buffer.writer() as other:
        add(other, 1)
        added = buffer.stats().added + 1
        for _ in each_line(lambda: lambda: (add(other, 3), other.flush()), other.flush, stride=5):
            assert buffer.stats().added == (added := added + 3)


def test_ctrl_c_at_any_line_of_an_update_leaves_it_whole_or_undone(buffer):
    ids = np.unique(buffer.sample(64).id)
    buffer.update(ids, reward=np.zeros(16))
    values = count(1)

    def work():
        rewards = np.full(16, -next(values))
        return lambda: buffer.update(ids, reward=rewards)

    for _ in each_line(work, stride=2):
        assert len(set(buffer.sample(32).reward)) == 1


@pytest.mark.parametrize("signal_saves", [False, True])
def test_a_signal_at_any_line_of_a_save_leaves_a_save_to_come_back_from(
    buffer, tmp_path, signal_saves
):
    save = partial(buffer.save, tmp_path)
    save()
    for _ in each_line(lambda: save, save if signal_saves else interrupt, stride=5):
        known = ask(buffer._cluster.directory, lambda directory: directory._record.checkpoint)
        for folder in (known, saves.newest(tmp_path)[0]):
            assert [len(relive.Buffer.load(shard_file(folder, n))) for n in (0, 1)] == [8, 8]
        assert not saves.turn._is_owned()
    assert len(list(tmp_path.iterdir())) == 1


def test_a_save_whose_number_is_taken_meanwhile_takes_the_next(buffer, tmp_path, monkeypatch):
    def save_first(path, target):
        monkeypatch.undo()
        buffer.save(tmp_path)
        path.rename(target)

    monkeypatch.setattr(Path, "rename", save_first)
    buffer.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000000001-2-shards"]


def test_a_folder_that_a_shard_does_not_see_is_named(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: None)
    with pytest.raises(FileNotFoundError, match=r"every node must see .* as the same folder"):
        buffer.save(tmp_path)


def test_real_ctrl_c_frees_a_caller_from_a_stopped_shard(buffer, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    monkeypatch.setattr(writer, "WAIT_PER_SHARD", 1000)
    before, other, wait = buffer.stats(), buffer.writer(), buffer._cluster.wait
    add(other, 1, stream=0), add(other, 1, stream=1)

    def wait_and_press(shard, pending):
        if shard == 1:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        return wait(shard, pending)

    with stopped(buffer, 1), monkeypatch.context() as patch:
        patch.setattr(buffer._cluster, "wait", wait_and_press)
        for call in (lambda: buffer.sample(8), other.flush, other.close):
            with pytest.raises(KeyboardInterrupt, match=r"^$"):
                call()
    other.close()
    stats = buffer.stats()
    assert (stats.added, stats.sampled) == (before.added + 2, before.sampled)


def test_a_failed_draw_changes_neither_the_counts_nor_the_random_state(buffer):
    def random_state():
        shards = on_shards(buffer, lambda shard: copy.deepcopy(shard._buffer).sample(99).id)
        return [ids.tolist() for ids in shards], buffer._sharded_sampler.rng.bit_generator.state

    newest = stored(buffer)[-2:]

    def fails_on_one_shard(rewards):
        if np.isin(rewards, newest).any():
            raise ArithmeticError("on purpose")
        return rewards

    before = random_state(), buffer.stats().sampled
    with pytest.raises(ArithmeticError, match="on purpose"):
        buffer.sample(64, reward_transform=fails_on_one_shard)
    with pytest.raises(relive.NotEnoughData, match=r"9 distinct episodes: .* holds 8 whole ones"):
        buffer.sample_episodes(9)
    with pytest.raises(ValueError, match="n_step=2 needs a discount"):
        buffer.sample(8, n_step=2)
    assert (random_state(), buffer.stats().sampled) == before


def test_an_oversized_draw_reaches_no_shard(buffer):
    with spying(buffer) as calls:
        for draw in (
            lambda: buffer.sample(2 * 10**8),
            lambda: buffer.sample_sequences(10**4, 10**4, burn_in=10**4),
            lambda: buffer.sample_episodes(2 * 10**8, replace=True),
        ):
            with pytest.raises(ValueError, match=r"200,000,000 steps is past the limit of 16 GiB"):
                draw()
    assert not calls


def test_copies_never_draw_alike_and_their_draws_count(buffer):
    before = buffer.stats().sampled
    copies = [buffer, copy.copy(buffer), copy.deepcopy(buffer), ray.get(ray.put(buffer))]
    assert len({one.sample(32).id.tobytes() for one in copies}) == 4
    copies[2].close()
    del copies
    wait_until(lambda: buffer.stats().sampled == before + 4 * 32)


def test_a_fork_is_refused_and_leaves_the_parent_s_steps_alone(buffer, monkeypatch):
    rewards = add(buffer, 1)
    with monkeypatch.context() as patch, spying(buffer) as calls:
        patch.setattr(buffer._cluster, "_process", os.getpid() + 1)
        for call in (lambda: buffer.sample(1), lambda: add(buffer, 1), buffer.flush):
            with pytest.raises(RuntimeError, match="Ray doesn't survive a fork"):
                call()
        buffer._writer.__del__()
    assert not calls
    buffer.flush()
    assert stored(buffer)[-1:] == rewards


Pair = namedtuple("Pair", "vector number")
FINE = np.array([[0.1, 1e-60], [1, 2]])


@pytest.mark.parametrize(
    "values",
    [
        {"state": OrderedDict(large=[2**62 + 1, 3], pair=(FINE, [1, 2.0]))},
        {"state": UserDict(large=deque([1, 2]), pair=Pair(deque(FINE), torch.ones(2, 1)))},
        {"state": {"large": [True, 2], "pair": (torch.ones(2, 2).bfloat16(), (1, 2))}},
        {"reward": (0.1, 2)},
        {"reward": torch.ones(2, requires_grad=True)},
        {"state": {"large": [2**53 + 1, 2.0], "pair": (FINE, [1, 2])}},
        {"state": {"large": [1, 2.5], "pair": (FINE, [1, 2])}},
        {"state": {"large": [1, 2], "pair": [FINE, [1, 2]]}},
        {"state": {"large": [1, 2]}},
        {"reward": [1e300, 1]},
        {"reward": [np.nan, 1]},
        {"obs": [1, 2]},
        {},
    ],
)
def test_update_casts_and_refuses_as_a_local_buffer_does(buffer, values):
    def outcome(target):
        batch = target.sample(64)
        ids = np.unique(batch.id)[:2]
        target.update(ids, reward=[0, 0])
        try:
            target.update(ids, **values)
        except (relive.SchemaError, TypeError) as error:
            return repr(error)
        batch = target.sample(64)
        return batch[np.array([batch.id.tolist().index(id) for id in ids])]

    local = relive.Buffer(2, sampler=SAMPLER)
    add(local, 2)
    actual, expected = outcome(buffer), outcome(local)
    if isinstance(expected, str):
        assert actual == expected
    else:
        assert_same((actual.reward, actual.state), (expected.reward, expected.state))


def add_breaks(buffer, steps):
    """No step continues the one before. Returns the rewards."""
    return [add(buffer, 1, start=2 * t, stream=t % 2)[0] for t in range(steps)]


def test_a_shard_s_warning_reaches_the_caller_once():
    with RemoteBuffer(16, shards=2, check_collection=False) as buffer:
        add_breaks(buffer, 600)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(3):
                buffer.sample(8, n_step=2, gamma=1)
    assert [(one.category, one.filename) for one in said] == [(relive.ReliveWarning, __file__)]
    assert "most steps begin a new episode" in str(said[0].message)


def test_a_shard_s_refusals_reach_the_caller_and_lose_no_stored_step():
    with RemoteBuffer(2000, shards=2) as buffer:
        rewards = add_breaks(buffer, 600)
        for _ in range(2):
            with pytest.raises(relive.SchemaError, match="nearly every stored step begins a new"):
                buffer.sample(8, n_step=2, gamma=1)
        assert (stored(buffer), buffer.stats().sampled) == (rewards, 0)

        step = buffer.sample(1)[np.zeros(300, int)]
        obs = (step.obs.T + np.arange(300, dtype=step.obs.dtype)).T
        buffer.extend(obs, step.action, step.reward, obs, *np.zeros((2, 300)), state=step.state)
        with pytest.raises(relive.SchemaError, match="obs and next_obs are equal in each step"):
            buffer.flush()
        assert stored(buffer) == rewards
