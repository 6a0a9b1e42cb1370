"""RateLimit and batches()."""

import gc
import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relive
from relive import RateLimit
from support.devices import DEVICE
from support.helpers import add_run, filled, run_python, unless_refused


def extend(buffer, count):
    return buffer.extend(*[np.zeros(count, np.float32)] * 6)


@given(
    st.sampled_from([0.5, 1, 3]),
    st.lists(st.tuples(st.booleans(), st.integers(1, 4)), min_size=60, max_size=60),
)
def test_calls_are_held_back_exactly_as_the_formula_says(ratio, calls):
    buffer = relive.Buffer(8, limit=RateLimit(ratio, 5, tolerance=7, timeout=0))
    added = sampled = 0
    for is_add, count in calls:
        lead = ratio * (added - 5) - sampled
        if is_add:
            allowed = added < 5 or lead + ratio <= 7
            added += count * allowed
        else:
            allowed = added >= 5 and lead - 1 >= -7
            sampled += count * allowed
        cause = "an add needs more draws" if is_add else "a draw needs more adds"
        if not is_add and added < 5:
            cause = "a draw needs min_size=5 steps" if added else "the buffer is empty"
        with nullcontext() if allowed else pytest.raises(TimeoutError, match=cause):
            extend(buffer, count) if is_add else buffer.sample(count)
        stats = buffer.stats()
        assert (stats.added, stats.sampled) == (added, sampled)


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}, {"shared": True}], ids=str)
def test_a_writer_and_a_learner_keep_the_ratio(options):
    schema = relive.Schema.from_example(0.0, 0)
    buffer = relive.Buffer(100, schema=schema, limit=RateLimit(4, 50, 32), **options)
    kind = multiprocessing.get_context("fork").Process if "shared" in options else threading.Thread
    writer = kind(target=add_run, args=(buffer, [1] * 450), daemon=True)
    writer.start()
    for _ in range(100):
        buffer.sample(16)
        stats = buffer.stats()
        assert -32 - 15 <= 4 * (stats.added - 50) - stats.sampled <= 32
    writer.join(30)
    assert buffer.stats().added == 450


@pytest.mark.parametrize(
    "draw",
    [
        lambda buffer: buffer.sample(2),
        lambda buffer: buffer.sample(2, reward_transform=np.sign),
        lambda buffer: buffer.sample_sequences(1, 2, pad=False),
        lambda buffer: buffer.sample_episodes(1),
        lambda buffer: relive.Mixture({"only": (buffer, 1)}).sample(2),
    ],
)
def test_every_kind_of_draw_waits_for_the_first_steps(draw):
    buffer = relive.Buffer(10, limit=RateLimit(1, 2, 10))
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(draw, buffer)
        time.sleep(0.05)
        assert not drawing.done()
        add_run(buffer, [1, 1], end="terminated")
        drawing.result()
    assert buffer.stats().sampled == 2


def test_a_timeout_gives_the_counts_and_get_is_never_held_back():
    buffer = filled(12, limit=RateLimit(2, 10, 4, timeout=0.01))
    with pytest.raises(TimeoutError, match=r"add needs more draws .* 12 steps added and 0 sampled"):
        add_run(buffer, [1])
    buffer.sample(8)
    with pytest.raises(TimeoutError, match=r"draw needs more adds.* 8 sampled"):
        buffer.sample(1)
    assert buffer.get(buffer.ids()).size == 12
    buffer.clear()
    with pytest.raises(TimeoutError, match="min_size=10 steps, and the buffer holds 0"):
        buffer.sample(1)
    assert len(extend(buffer, 10)) == 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RateLimit(8, 10, 4), "tolerance must be at least 4.5"),
        (lambda: RateLimit(0.1, 10, 0.5), "tolerance must be at least 0.55"),
        (lambda: RateLimit(0, 10, 4), "samples_per_insert .* from 1e-12 to"),
        (lambda: RateLimit(1, 0, 4), "min_size must be at least 1"),
        (lambda: RateLimit(1, 1, 4, timeout=-1), "timeout .* 0 or more"),
        (lambda: relive.Buffer(9, limit=RateLimit(1, 10, 4)), "more than the capacity"),
    ],
)
def test_what_must_deadlock_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_limit_has_no_say_in_which_episodes_are_drawn():
    buffer, rng = (
        relive.Buffer(500, limit=RateLimit(1, 1, 5, timeout=0), seed=0),
        np.random.default_rng(0),
    )
    drawn_long = expected = variance = 0
    for _ in range(1500):
        with unless_refused(TimeoutError, "an add needs more draws"):
            extend(buffer, rng.choice([2, 40]))
            buffer.end_episode()
        with unless_refused(TimeoutError, "a draw needs more adds"):
            drawn_long += buffer.sample_episodes(1)[0].size == 40
            share = np.mean(buffer.episodes().length == 40)
            expected, variance = expected + share, variance + share * (1 - share)
    assert variance > 100
    assert (drawn_long - expected) ** 2 / variance < 10.8  # chi-square, at p = 0.001


def test_a_load_does_not_owe_the_draws_of_the_past(tmp_path):
    filled(1000).save(tmp_path / "file")
    buffer = relive.Buffer.load(tmp_path / "file", limit=RateLimit(2, 10, 8, timeout=0))
    buffer.sample(16)
    with pytest.raises(TimeoutError, match="a draw needs more adds"):
        buffer.sample(1)
    assert len(extend(buffer, 8)) == 8


def test_ctrl_c_and_close_end_a_wait():
    code = """
    import os, signal, threading, relive
    buffer = relive.Buffer(10, limit=relive.RateLimit(1, 5, 5, timeout=None))
    buffer.add(0, 0, 0, 0, False, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    threading.Timer(1, buffer.close).start()
    for wait in (lambda: next(buffer.batches(1)), lambda: buffer.sample(1)):
        try:
            wait()
        except (KeyboardInterrupt, ValueError) as error:
            print(repr(error))
    """
    assert run_python(code) == "KeyboardInterrupt()\nValueError('the buffer is closed')\n"


def feeding_threads():
    return [thread for thread in threading.enumerate() if thread.name == "relive batches"]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_are_those_of_sample_and_options_may_be_functions(prefetch):
    buffer, twin = (filled(50, 30, sampler=relive.Prioritized()) for _ in range(2))
    for one in (buffer, twin):
        one.update_priorities(one.ids(), one.ids())
    betas = itertools.cycle([0.2, 0.9])
    options = {"n_step": 2, "gamma": 0.5, "reward_transform": np.sqrt}
    with buffer.batches(8, prefetch=prefetch, beta=lambda: next(betas), **options) as batches:
        for beta in [0.2, 0.9] * 3:
            assert next(batches) == twin.sample(8, beta=beta, **options)
        eventually(lambda: buffer.stats().sampled == 8 * (6 + prefetch))
        time.sleep(0.02)
    assert buffer.stats().sampled == 8 * (6 + prefetch)
    assert (list(batches), feeding_threads()) == ([], [])


def test_batches_may_be_opened_early_and_left_waiting():
    buffer = relive.Buffer(99, limit=RateLimit(1, 10, 2, timeout=0.2))
    with buffer.batches(4, prefetch=2) as batches:
        extend(buffer, 10)
        assert not feeding_threads()
        next(batches)
        time.sleep(0.4)  # the thread is held back for longer than the timeout, but nobody waits
        extend(buffer, 3)
        next(batches)
        with pytest.raises(TimeoutError, match=r"waited 0.2 s .* a draw needs more adds"):
            next(batches)


def test_batches_serve_sequences_mixtures_and_devices():
    mixture = relive.Mixture({"a": (filled(9), 1), "b": (filled(9), 1)})
    with mixture.batches(4, length=3, device=DEVICE, fields=iter(["obs"])) as batches:
        for batch in itertools.islice(batches, 3):
            assert isinstance(batch.obs, torch.Tensor)
            assert (batch.obs.shape, batch.obs.device.type) == ((4, 3), DEVICE)
            assert batch.source.sum() == 2


def test_an_error_reaches_the_consumer_in_its_turn_and_closes():
    gammas = iter([0.5, 0.5, 7])
    batches = filled(9).batches(2, gamma=lambda: next(gammas))
    assert [next(batches).size for _ in range(2)] == [2, 2]
    with pytest.raises(ValueError, match=r"gamma .* from 0 to 1, got 7"):
        next(batches)
    assert (list(batches), feeding_threads()) == ([], [])
    with pytest.raises(RuntimeError, match="an option's function raised StopIteration"):
        next(filled(9).batches(2, gamma=lambda: next(gammas)))
    with pytest.raises(relive.NotEnoughData, match="the buffer is empty"):
        next(relive.Buffer(9).batches(2))
    with pytest.raises(TypeError, match="unexpected keyword argument 'gama'"):
        filled(9).batches(2, gama=1)


def test_closing_or_dropping_batches_ends_a_thread_that_is_held_back():
    buffer = relive.Buffer(9, limit=RateLimit(1, 5, 5, timeout=None))
    batches = buffer.batches(1)
    with ThreadPoolExecutor() as pool:
        consuming = pool.submit(list, batches)
        time.sleep(0.02)
        batches.close()
        assert consuming.result(30) == []
    extend(buffer, 5)
    next(buffer.batches(9))
    gc.collect()
    eventually(lambda: not feeding_threads())


def test_the_interpreter_exits_with_batches_open():
    code = """
    import relive
    buffer = relive.Buffer(9)
    buffer.add(0, 0, 0, 0, False, False)
    batches = buffer.batches(100_000, prefetch=50)
    print(next(batches).size)
    """
    assert run_python(code) == "100000\n"
