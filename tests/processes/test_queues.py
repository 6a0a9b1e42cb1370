"""`when_full="wait"`, and use counts between processes."""

import itertools
import mmap
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import relive
from support.drawing import STORED, add_steps, episodic, wait_until
from support.helpers import run_python
from support.systems import needs_posix, needs_sharing

QUEUE = {"sampler": relive.Oldest(), "max_uses": 1, "when_full": "wait"}
SCHEMA = relive.Schema.from_example(obs=np.zeros(200, np.int64), action=0)
ADD, DRAW, RUN, MOST = 7, 5, 10**7, 1 << 20


def put(queue, codes):
    """Each step is an episode, and has its code in every field."""
    obs, ends = codes[:, None].repeat(200, 1), np.ones(len(codes), bool)
    return queue.extend(obs, codes, ends * 0.0, obs + 1, ends, ~ends)


def table(*shape):
    """Zeros that forked children share."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


@contextmanager
def running(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_queue_between_threads_hands_on_every_step_in_order(prefetch):
    queue = relive.Buffer(ADD + DRAW, check_collection=False, **QUEUE)
    with ThreadPoolExecutor(1) as pool, queue.batches(DRAW, prefetch=prefetch) as batches:
        adds = pool.map(lambda codes: put(queue, codes), np.arange(350).reshape(-1, ADD))
        drawn = [next(batches).action for _ in range(350 // DRAW)]
    assert np.concatenate(drawn).tolist() == np.concatenate(list(adds)).tolist() == [*range(350)]


def test_a_wait_that_times_out_says_why_and_changes_nothing():
    queue = relive.Buffer(10, timeout=0.01, **QUEUE)
    with pytest.raises(TimeoutError, match="the buffer is empty"):
        queue.sample(1)
    put(queue, np.arange(10))
    queue.sample(3)
    before = queue.stats()
    for call in lambda: put(queue, np.arange(4)), lambda: queue.sample(8):
        with pytest.raises(TimeoutError, match=r'waited 0.01 s under when_full="wait": \w'):
            call()
    assert queue.stats() == before
    queue.retire(3)
    put(queue, np.arange(10, 14))
    with pytest.raises(TimeoutError, match="when_full"):
        queue.add(np.zeros(200, int), 0, 0.0, np.zeros(200, int), False, False)
    assert queue.sample(10).action.tolist() == list(range(4, 14))


@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_an_add_larger_than_the_queue_is_refused_at_once(schema):
    queue = relive.Buffer(10, schema=schema, timeout=2, **QUEUE)
    with pytest.raises(ValueError, match="11 steps would wait for ever"):
        put(queue, np.arange(11))
    assert len(queue) == 0


def test_a_step_that_no_draw_takes_blocks_the_queue_until_it_is_retired():
    queue = relive.Buffer(2, timeout=0.01, **QUEUE)
    last_row = queue.add(0, 0, 0, None, False, True)
    queue.add(1, 0, 0, 2, False, False)
    assert queue.sample(1).obs == 1
    with pytest.raises(TimeoutError, match="when_full"):
        queue.add(2, 0, 0, 3, False, False)
    queue.retire(last_row)
    assert queue.add(2, 0, 0, 3, False, False) == 2


def test_a_copy_into_a_queue_waits_for_the_learner():
    queue = relive.Buffer(8, **QUEUE)
    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(queue.extend_from, episodic())
        drawn = [queue.sample(6).action for _ in range(10)]
    assert len(copying.result()) == 60
    assert np.concatenate(drawn).tolist() == STORED.tolist()


def test_episodes_pass_through_a_queue_whole():
    queue = episodic(0, 20, **QUEUE)
    with ThreadPoolExecutor(1) as pool:
        adds = pool.map(add_steps, [queue] * 10, [10] * 10)
        episodes = [queue.sample_episodes(1)[0] for _ in range(20)]
    assert len(list(adds)) == 10
    assert sorted(np.concatenate([episode.id for episode in episodes])) == list(range(100))


@needs_posix
def test_ctrl_c_and_close_end_any_wait():
    code = """
    import os, signal, threading, relive
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    options = dict(sampler=relive.Oldest(), max_uses=1, when_full="wait", timeout=None)
    empty, full, other = relive.Buffer(2, **options), relive.Buffer(2, **options), relive.Buffer(2)
    for buffer in full, full, other:
        buffer.add(0, 0, 0, 0, False, False)
    waits = [
        lambda: empty.sample(1),
        lambda: empty.draw_by(print).sample(1),
        lambda: full.sample(3),
        lambda: full.sample_episodes(1),
        lambda: full.select([0]).sample(2),
        lambda: next(full.batches(3)),
        lambda: relive.Mixture({"a": (full, 1), "b": (other, 1)}).sample(6),
        lambda: full.add(0, 0, 0, 0, False, False),
        lambda: full.extend_from(other),
    ]
    for wait in waits:
        try:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
        except KeyboardInterrupt:
            print(full.stats().drawable, full.stats().added)
    threading.Timer(0.05, full.close).start()
    try:
        full.sample(3)
    except ValueError as error:
        print(error)
    """
    assert run_python(code) == "2 2\n" * 9 + "the buffer is closed\n"


@needs_sharing
@pytest.mark.parametrize("sampler", [relive.Uniform(), relive.Prioritized(), relive.Shuffled()])
def test_max_uses_is_exact_across_processes(sampler):
    buffer = episodic(sampler=sampler, max_uses=20, shared=True)
    seen, barrier = table(3, 100), multiprocessing.get_context("fork").Barrier(3)

    def learn(number):
        barrier.wait(60)
        with suppress(relive.NotEnoughData), buffer.batches(4, prefetch=number) as batches:
            for batch in itertools.islice(batches, 50 if number == 2 else None):
                np.add.at(seen[number], batch.id, 1)

    with running(*(lambda number=number: learn(number) for number in range(3))) as processes:
        for process in processes:
            process.join(60)
            assert process.exitcode == 0
    handed_over = seen.sum(0)[STORED]
    assert buffer.get(STORED).uses.tolist() == handed_over.tolist()
    if left := 1200 - handed_over.sum():  # what the third gave back after the others had ended
        handed_over += np.bincount(buffer.sample(left).id, minlength=100)[STORED]
    assert handed_over.tolist() == [20] * 60


def produce(queue, number, returned):
    for start in itertools.count(0, ADD):
        codes = number * RUN + start + np.arange(ADD)
        returned[put(queue, codes)] = codes


def consume(queue, received):
    while True:
        take(queue, DRAW, received)


def take(queue, count, received):
    batch = queue.sample(count)
    assert (batch.obs == batch.action[:, None]).all()
    assert (batch.next_obs == batch.obs + 1).all()
    assert (np.diff(batch.id) > 0).all()
    assert not received[batch.id].any(), "drawn twice"
    received[batch.id] = batch.action


@needs_sharing
@pytest.mark.slow
@pytest.mark.parametrize("learners", [0, 2], ids=["actors die", "learners die too"])
def test_under_kills_no_step_is_lost_or_drawn_twice(learners):
    queue = relive.Buffer(500, schema=SCHEMA, shared=True, check_collection=False, **QUEUE)
    returned, received, rng = table(MOST), table(learners + 1, MOST), random.Random(0)
    for round in range(10):
        jobs = [lambda n=2 * round + n: produce(queue, n, returned) for n in (1, 2)]
        jobs += [lambda n=n: consume(queue, received[n + 1]) for n in range(learners)]
        with running(*jobs) as victims:
            for _ in range(20):
                take(queue, DRAW, received[0])
            for victim in rng.sample(victims, len(victims)):
                time.sleep(rng.random() * 0.002)
                victim.kill()
        assert [victim.exitcode for victim in victims] == [-9] * len(victims)
        if left := queue.stats().drawable:
            take(queue, left, received[0])

    added = queue.stats().added
    times, codes = (received[:, :added] > 0).sum(0), received[:, :added].sum(0)
    assert times.max() == 1
    assert (times == 0).sum() <= 10 * learners * DRAW  # a learner dies with one batch at most
    assert not returned[added:].any()
    is_known = (times == 1) & (returned[:added] > 0)
    assert (codes[is_known] == returned[:added][is_known]).all()
    for number in range(1, 21):
        places = codes[codes // RUN == number] % RUN
        assert (np.diff(places) > 0).all()
        assert learners or places.tolist() == list(range(len(places)))


@needs_sharing
def test_a_dead_peer_gives_a_timeout():
    queue = relive.Buffer(3 * ADD, schema=SCHEMA, shared=True, timeout=0.1, **QUEUE)

    def patiently(work, *arguments):
        while True:
            with suppress(TimeoutError):
                work(queue, *arguments)

    with running(lambda: patiently(produce, 1, table(MOST))):
        wait_until(lambda: len(queue) == 3 * ADD)
    queue.sample(2 * ADD)
    with pytest.raises(TimeoutError, match="when_full"):
        queue.sample(2 * ADD)
    with running(lambda: patiently(consume, table(MOST))):
        wait_until(lambda: queue.stats().drawable == ADD - DRAW)
    with pytest.raises(TimeoutError, match="when_full"):
        put(queue, np.arange(3 * ADD))


def test_batches_draws_nothing_ahead_that_adds_could_evict():
    queue = relive.Buffer(4, max_uses=1, sampler=relive.Oldest(), when_full="wait", timeout=0.05)
    for t in range(4):
        queue.add(t, 0, 0, t + 1, False, False)
    with relive.Mixture({"only": (queue, 1)}).batches(1) as batches:
        assert next(batches).obs == 0
        queue.add(4, 0, 0, 5, False, False)
        with pytest.raises(TimeoutError, match="would evict id 1"):
            queue.add(5, 0, 0, 6, False, False)
    assert queue.sample(4).obs.tolist() == [1, 2, 3, 4]


def test_a_queue_loses_nothing_when_another_member_of_its_mixture_fails():
    queue, replay = relive.Buffer(4, timeout=0.01, **QUEUE), relive.Buffer(4)
    for t in range(4):
        queue.add(t, 0, 0, t + 1, False, False)
    replay.add(0, 0, 0, 1, False, False)

    def fails_while_an_actor_adds(count, rng):
        with suppress(TimeoutError):
            queue.add(4, 0, 0, 5, False, False)
        raise relive.NotEnoughData("not yet")

    members = {"fresh": (queue, 1), "old": (replay.draw_by(fails_while_an_actor_adds), 1)}
    with pytest.raises(relive.NotEnoughData, match="not yet"):
        relive.Mixture(members).sample(4)
    assert queue.sample(4).obs.tolist() == [0, 1, 2, 3]


def test_a_mixture_of_two_queues_is_refused():
    one, other = (relive.Buffer(4, max_uses=1, when_full="wait") for _ in range(2))
    with pytest.raises(ValueError, match="only one queue"):
        relive.Mixture({"one": (one, 1), "other": (other, 1)})
