"""Kills the writers, learners and creators of shared buffers at random moments.

python tests/support/kills.py 1000
"""

import copy
import itertools
import mmap
import multiprocessing
import random
import sys
import time

import numpy as np

import relive

CAPACITY, STREAMS, EPISODE, ROUNDS_PER_BUFFER = 300, 6, 7, 12
OPTIONS = [
    {"sampler": relive.Prioritized(normalize="buffer")},
    {"sampler": relive.RankPrioritized(), "frame_stack": 2},
    {"sampler": relive.Shuffled(), "frame_stack": 2, "compress": True},
    {"ragged": ["trail"]},
]
RUN = 10**7  # A step's code is RUN * its stream's own number + its place in that stream.
fork = multiprocessing.get_context("fork")
# The code of each id that was returned. On a busy machine the killer may stall for seconds, while
# the writers go on, so there is room for minutes of writing. Only the pages in use take memory.
receipt_pages = mmap.mmap(-1, 8 << 28)
receipts = np.frombuffer(receipt_pages, np.int64)


def steps_of(codes):
    def obs(codes):
        return np.repeat((codes[:, None] + [0, 1])[..., None], 40, axis=2)

    ended = codes % RUN % EPISODE == EPISODE - 1
    return obs(codes), codes, np.float32(codes % 1000), obs(codes + 1), ended, ended & False


def extras_of(buffer, codes):
    """A trail is as long as a page for one step in three."""
    extras = {"state": np.zeros((len(codes), 200), np.float32)}
    if buffer._core.settings.ragged:
        extras["trail"] = [np.full(code % 3 * 1500, code) for code in codes.tolist()]
        extras["label"] = [str(code // RUN) for code in codes.tolist()]
    return extras


def write(buffer, first_stream):
    codes = (first_stream + np.arange(STREAMS)) * RUN
    blocks = [codes + t for t in range(EPISODE * 3)]
    streams = np.tile(np.arange(STREAMS), len(blocks))
    for start in itertools.count(0, len(blocks)):
        codes = np.concatenate(blocks) + start
        extras = extras_of(buffer, codes)
        receipts[buffer.add_batch(*steps_of(codes), streams=streams, **extras)] = codes


def learn(buffer, seed):
    rng = np.random.default_rng(seed)
    while True:
        batch = buffer.sample(400, n_step=3, gamma=1)
        assert_whole(batch)
        buffer.update(batch.id, state=np.full((400, 200), rng.random(), np.float32))
        if "probability" in batch:
            buffer.update_priorities(batch.id, rng.random(400))
        if rng.random() < 0.1:
            copy.copy(buffer)  # holds the others back, which must not outlast this process


def rewrite(buffer, seed):
    """Spends nearly all its time in the middle of a row."""
    ids = np.full(2000, buffer.ids()[-1])
    state = np.random.default_rng(seed).random((2000, 1), np.float32).repeat(200, axis=1)
    while True:
        buffer.update(ids, state=state)


def create(pipe, options, first_stream):
    buffer = relive.Buffer(CAPACITY, shared=True, **options)
    with buffer.writer() as writer:  # or the break at the next add would make this stump whole
        add_one(buffer, writer, first_stream * RUN)
    pipe.send(buffer)
    write(buffer, first_stream + 1)


def add_one(buffer, writer, code):
    codes = np.array([code])
    receipts[writer.extend(*steps_of(codes), **extras_of(buffer, codes))] = code


def assert_whole(batch):
    obs, _, _, _, _, _ = steps_of(batch.action)
    _, _, _, next_obs, ended, _ = steps_of(batch.action + batch.steps - 1)
    assert (batch.obs == obs).all()
    assert (batch.next_obs == next_obs).all()
    assert (batch.terminated == ended).all()
    assert (batch.state == batch.state[:, :1]).all()
    if "trail" in batch:
        assert (batch.trail.values == batch.action.repeat(batch.action % 3 * 1500)).all()
        assert batch.label.tolist() == list(map(str, batch.action // RUN))
    offsets = np.arange(batch.steps.max())
    rewards = (batch.action[:, None] + offsets) % 1000 * (offsets < batch.steps[:, None])
    assert (batch.reward == rewards.sum(axis=1)).all()


def check(buffer):
    """All but this process are dead, so their unfinished episodes are cut."""
    ids, stats = buffer.ids(), buffer.stats()
    assert ids.tolist() == list(range(stats.added - len(ids), stats.added))
    assert len(ids) >= min(stats.added, CAPACITY - 1)  # an unfinished add may have evicted one
    lost = stats.added + np.flatnonzero(receipts[stats.added : stats.added + 10_000])
    assert not len(lost), f"ids {lost} were returned, but the buffer has {stats}"
    batch = buffer.get(ids, n_step=99, gamma=1)
    assert_whole(batch)
    returned = receipts[ids] > 0
    assert (batch.action[returned] == receipts[ids][returned]).all()

    episodes = {}
    for id, code in zip(ids.tolist(), batch.action.tolist(), strict=True):
        episodes.setdefault((code // RUN, code % RUN // EPISODE), []).append((id, code % RUN))
    whole = []
    for steps in episodes.values():
        members = [id for id, _ in steps]
        assert buffer.get_episode(members[-1], fields=()).id.tolist() == members
        assert batch.steps[np.array(members) - ids[0]].tolist() == list(range(len(steps), 0, -1))
        if len(steps) == EPISODE:
            whole.append(members[0])
    assert buffer.episodes().first_id.tolist() == whole

    afresh = copy.copy(buffer)
    if "probability" in batch:
        assert (batch.probability == afresh.get(ids).probability).all()
        assert abs(batch.probability.sum() - 1) < 1e-4
    assert set(buffer.sample(2 * CAPACITY).id) <= set(ids)
    # A writer may have died between reserving pages for its items and filling them.
    assert stats.nbytes < afresh.nbytes + 4 * 2**16 + 2**21 * ("trail" in batch), "blocks leak"


CASTS = [(write, write, learn), (write, write), (write, learn, learn), (rewrite,)]


def main(kills):
    rng, numbers, done, repairs = random.Random(0), itertools.count(1, STREAMS + 1), 0, 0
    for options in itertools.cycle(OPTIONS):
        receipt_pages.madvise(mmap.MADV_REMOVE)  # sets them all to zero
        mine, theirs = fork.Pipe()
        victims = [fork.Process(target=create, args=(theirs, options, next(numbers)))]
        victims[0].start()
        own_stream = next(numbers)
        with mine.recv() as buffer:
            for round in range(ROUNDS_PER_BUFFER):
                add_one(buffer, buffer, own_stream * RUN + round)
                for work in CASTS[round % len(CASTS)]:
                    victims.append(fork.Process(target=work, args=(buffer, next(numbers))))
                    victims[-1].start()
                time.sleep(0.02)
                for victim in rng.sample(victims, len(victims)):
                    time.sleep(rng.random() * 0.004)
                    victim.kill()
                for victim in victims:
                    victim.join()
                    assert victim.exitcode == -9
                done, victims = done + len(victims), []
                check(buffer)
            repairs += buffer.stats().repairs
        if done >= kills:
            print(f"{done} kills, {repairs} of them under the lock")
            return


if __name__ == "__main__":
    main(int(sys.argv[1]))
