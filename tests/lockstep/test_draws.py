import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.random import threefry_2x32

import relive
from relive.lockstep._jax_arrays import Keyed
from relive.lockstep._torch_arrays import SplitMix
from relive.lockstep._tree import FAN_OUT, descend
from support.helpers import assert_frequencies
from support.lockstep import SCALARS, InJax, InTorch, both_fronts, counted_up, counting_step


@both_fronts
@pytest.mark.parametrize("steps", [3, 47])
def test_uniform_draws_are_uniform(front, steps):
    ours, added = counted_up(front, 100, 7, steps), 7 * steps
    first, second = (ours.read("sample", 20_000) for _ in range(2))
    assert_frequencies(first.id, dict.fromkeys(range(max(added - 100, 0), added), 1))
    size = min(added, 100)
    assert_frequencies((first.id - second.id) % size, dict.fromkeys(range(size), 1))
    assert (first.weight == 1).all()
    assert (first.obs * 7 + first.action == first.id).all()


@both_fronts
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_prioritized_draws_follow_the_priorities(front, normalize):
    sampler = relive.Prioritized(alpha=0.5, beta=0.4, eps=0, normalize=normalize)
    ours, ids = counted_up(front, 600, 50, 29, sampler=sampler), np.arange(850, 1450)
    errors = np.random.default_rng(0).choice(np.float32([0, 1, -4, 25]), 600)
    errors[7] = 1e-16  # the least, and too rare to be drawn
    ours.change("update_priorities", ids, errors)
    masses = np.abs(errors) ** 0.5

    batch = ours.read("sample", 60_000, beta=np.array(0.7, np.float32))
    assert_frequencies(batch.id, dict(zip(ids, masses * (masses > 0.1), strict=True)))
    drawn, least = masses[batch.id - 850], 1 if normalize == "batch" else 1e-8
    np.testing.assert_allclose(batch.probability, drawn / masses.sum(), rtol=1e-5)
    np.testing.assert_allclose(batch.weight, (drawn / least) ** -0.7, rtol=1e-5)
    sequences = ours.read("sample_sequences", 50, 2)
    drawn = masses[sequences.anchor_id - 850]
    np.testing.assert_allclose(sequences.weight, (drawn / least) ** -0.4, rtol=1e-5)


def churn_in_torch(ours, rounds, ids, errors):
    for turn in range(rounds):
        ours.change("update_priorities", ids[turn], errors[turn])


def churn_in_jax(ours, rounds, ids, errors):
    ours.buffer, _ = jax.lax.scan(
        lambda buffer, entries: (buffer.update_priorities(*entries), None),
        ours.buffer,
        (jnp.asarray(ids), jnp.asarray(errors)),
        rounds,
    )


@pytest.mark.parametrize(("front", "churn"), [(InTorch, churn_in_torch), (InJax, churn_in_jax)])
def test_millions_of_updates_over_twelve_orders_of_magnitude_leave_no_trace(front, churn):
    rng, sampler = np.random.default_rng(0), relive.Prioritized(alpha=1, eps=0)
    ours = counted_up(front, 70_000, 5000, 4, sampler=sampler)  # most slots stay empty
    ids = rng.integers(20_000, size=(500, 4000), dtype=np.int32)
    churn(ours, 500, ids, np.float32(10 ** rng.uniform(-6, 6, ids.shape)))

    # Any residue of the large ones would now outweigh all that is left.
    errors, left = np.zeros(20_000, np.float32), {0: 1e-6, 4095: 2e-6, 4096: 3e-6, 19_999: 1e-6}
    errors[list(left)] = list(left.values())
    for part in np.arange(20_000).reshape(5, 4000):
        ours.change("update_priorities", part, errors[part])
    batch = ours.read("sample", 20_000)
    assert_frequencies(batch.id, left)
    np.testing.assert_allclose(batch.probability, errors[batch.id] / 7e-6, rtol=1e-5)


@both_fronts
def test_no_random_number_reaches_an_empty_leaf(front):
    ours, rng = counted_up(front, 1, 1, 0), np.random.default_rng(0)
    leaves = np.float32(10 ** rng.uniform(-6, 6, FAN_OUT**2) * (rng.random(FAN_OUT**2) < 0.3))
    tree = ours.array(leaves), ours.array(leaves.reshape(-1, FAN_OUT).sum(1))
    edges = np.float32([0, 2**-24, 0.5, 1 - 2**-23, 1 - 2**-24])
    fractions = np.where(
        rng.random((2, 9999)) < 0.5, rng.choice(edges, (2, 9999)), rng.random(9999)
    )
    reached = descend(ours.buffer._xp, tree, ours.array(np.float32(fractions)))
    assert leaves[reached.tolist()].all()


@both_fronts
def test_priorities_stay_right_when_few_of_many_groups_change(front):
    """An add's run of slots wraps within a group, and the tree has four levels."""
    sampler, envs = relive.Prioritized(alpha=1, eps=0), 70
    ours, theirs = front(4203, envs, SCALARS, sampler=sampler), relive.Buffer(4203, sampler=sampler)
    rng = np.random.default_rng(0)
    for time in range(200):
        ours.change("add_batch", **counting_step(time, envs))
        ids = theirs.add_batch(**counting_step(time, envs))[:3]
        errors = rng.integers(1, 1000 - 4 * time, 3).astype(np.float32)  # the largest get evicted
        ours.change("update_priorities", ids, errors)
        theirs.update_priorities(ids, errors)
        expected = theirs.get(ids).probability
        np.testing.assert_allclose(ours.read("get", ids).probability, expected, rtol=1e-5)
    copy = ours.buffer.to_buffer()
    assert copy.priorities(copy.ids()).tolist() == theirs.priorities(theirs.ids()).tolist()


def test_the_seed_alone_decides_the_draws_in_torch():
    def draw(seed):
        return counted_up(InTorch, 90, 30, 3, seed=seed).read("sample", 20).id.tolist()

    before = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert draw(None) != draw(None)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_generator_is_splitmix64():
    def published(state):
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    start = 2**63 - 3  # the counter wraps too
    ours = SplitMix(torch.tensor(start))._next(6).numpy().view(np.uint64).tolist()
    assert ours == [published((start + n) * 0x9E3779B97F4A7C15 % 2**64) for n in range(6)]


def test_the_generator_in_jax_is_threefry():
    key = jax.random.key(7)
    counters = jnp.concatenate([jnp.zeros(5, jnp.uint32), jnp.arange(5, dtype=jnp.uint32)])
    published = threefry_2x32(jax.random.key_data(key), counters)
    assert jnp.concatenate(Keyed(key)._words(5)).tolist() == published.tolist()


@pytest.mark.parametrize(
    "make", [jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")], ids=["raw", "rbg"]
)
def test_jax_draws_from_any_kind_of_key(make):
    buffer = counted_up(InJax, 12, 3, 5).buffer
    first, second = (buffer.sample(key, 3000).id for key in jax.random.split(make(0)))
    assert_frequencies((first - second) % 12, dict.fromkeys(range(12), 1))
    with pytest.raises(ValueError, match=r"a draw takes one key, got an array of shape \(2,\)"):
        buffer.sample(jax.random.split(make(0)), 3)


@both_fronts
@pytest.mark.parametrize(("steps", "half_life"), [(3, 9), (47, 25), (47, 1e18)])
def test_recent_draws_halve_with_age(front, steps, half_life):
    ours, added = counted_up(front, 100, 7, steps, sampler=relive.Recent(half_life)), 7 * steps
    batch = ours.read("sample", 40_000)
    ages = range(min(added, 100))
    assert_frequencies(batch.id, {added - 1 - age: 2 ** (-age / half_life) for age in ages})
    assert (batch.weight == 1).all()
