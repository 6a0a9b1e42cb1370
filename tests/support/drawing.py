"""A wrapped buffer of known episodes, and a draw of each kind, for the tests of what is drawn."""

import time

import numpy as np

import relive

STORED = np.arange(40, 100)


def episodic(count=100, capacity=60, **options):
    """Step i has observation, action and reward i. Two streams take turns, in episodes of 5 steps.

    So the ids 10 k to 10 k + 9 hold two episodes, one of the even ids and one of the odd.
    """
    buffer = relive.Buffer(capacity, **{"seed": 0, "check_collection": False, **options})
    add_steps(buffer, count)
    return buffer


def add_steps(buffer, count, **extras):
    ids = buffer.stats().added + np.arange(count)
    obs, ends = np.float32(ids), ids % 10 >= 8
    buffer.add_batch(obs, ids, obs, obs + 2, ends, ends & False, streams=ids % 2, **extras)


def first_of(ids):
    return ids // 10 * 10 + ids % 2


def episode_of(id):
    return list(range(first_of(id), first_of(id) + 10, 2))


# The options of `sample` and `get`, or with a `length` of their sequence forms.
STEP_VIEWS = {
    "plain": {},
    "n-step": {"n_step": 3, "gamma": 0.5},
    "offsets": {"offsets": {"obs": [-1, 0], "action": range(3)}},
    "sequences": {"length": 3, "burn_in": 1},
    "arrival": {"length": 3, "align": "arrival"},
    "crossing": {"length": 7, "cross_episodes": True},
}


def draw(source, count, options):
    return (source.sample_sequences if "length" in options else source.sample)(count, **options)


def get(source, ids, options):
    return (source.get_sequences if "length" in options else source.get)(ids, **options)


def drawn_ids(batch):
    return batch["anchor_id" if "anchor_id" in batch else "id"]


def without(batch, *keys):
    return {key: batch[key] for key in batch if key not in keys}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
