"""What only `max_episodes` does. test_against_buffer.py compares its rows with a `Buffer`'s."""

import pickle

import numpy as np
import pytest

import relive
from support.helpers import assert_frequencies
from support.lockstep import SCALARS, both_fronts, counted_up, counting_step
from support.paths import DATA


@both_fronts
def test_a_step_takes_its_fields_once_and_twelve_bytes(front):
    schema = relive.Schema.from_example(np.zeros(17, np.float32), np.zeros(6, np.float32))
    nbytes = front(100_000, 8, schema, max_episodes=100).buffer.stats().nbytes
    assert nbytes // 100_000 == 4 * (17 + 6 + 1) + 12


@both_fronts
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_steps_that_are_evicted_early_leave_a_deep_tree_and_come_back_to_it(front, normalize):
    """Bursts of breaks evict thousands of steps at once, and then the ring fills again."""
    sampler, envs = relive.Prioritized(alpha=1, eps=0, normalize=normalize), 70
    ours = front(4203, envs, SCALARS, sampler=sampler, max_episodes=100)
    theirs, rng, clock = relive.Buffer(4203, sampler=sampler), np.random.default_rng(0), 0
    sizes = set()
    for time in range(260):
        clock += 1 + (time in (3, 50, 61, 62, 150, 170, 171, 235))
        ours.change("add_batch", **counting_step(clock, envs))
        added = theirs.add_batch(**counting_step(clock, envs))[-1] + 1
        sizes.add(size := int(ours.buffer.size))
        theirs.drop_before(added - size)
        # Some are evicted, and 400 are enough to have whole levels computed again.
        ids = rng.integers(max(added - 4203, 0), added, rng.choice([3, 400]))
        errors = rng.integers(1, 2000 - 7 * time, len(ids)).astype(np.float32)
        for _ in range(2):
            stored = np.resize(theirs.ids(), 4203)
            chances = ours.read("get", stored).probability
            np.testing.assert_allclose(chances, theirs.get(stored).probability, rtol=1e-5)
            drawn = ours.read("sample", 300, beta=np.array(1, np.float32))
            masses = theirs.priorities(drawn.id)
            least = (masses if normalize == "batch" else theirs.priorities(stored)).min()
            np.testing.assert_allclose(drawn.weight, least / masses, rtol=1e-5)
            ours.change("update_priorities", ids, errors)
            theirs.update_priorities(ids, errors)
    assert (min(sizes - {70, 140}) < 300, max(sizes)) == (True, 4203)
    ids = theirs.ids()
    blocks = np.bincount((ids - ids[0]) // 50, theirs.priorities(ids))
    assert_frequencies((ours.read("sample", 50_000).id - ids[0]) // 50, dict(enumerate(blocks)))


def with_three_breaks(front, **options):
    """The steps 2 to 7 are followed by an obs that is not their next_obs."""
    ours = counted_up(front, 20, 2, 0, **options)
    for time in (0, 1, 5, 9, 13):
        ours.change("add_batch", **counting_step(time, 2))
    return ours


@both_fronts
def test_the_oldest_steps_go_with_the_final_observation_that_is_replaced(front):
    ours = with_three_breaks(front, max_episodes=3)
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        stats = each.buffer.stats()
        assert (each.buffer.max_episodes, stats.size, stats.early_evictions) == (3, 5, 5)
        assert each.read("get", np.arange(5, 10)).next_obs.tolist() == [6, 10, 10, 14, 14]
        assert set(each.read("sample", 200).id) == set(range(5, 10))


@both_fronts
def test_a_conversion_keeps_the_newest_steps_whose_final_observations_fit(front):
    source = with_three_breaks(front).buffer
    ours = front(source.to_buffer(), 2, max_episodes=3)
    assert ours.buffer.stats().early_evictions == 5
    assert ours.read("get", np.arange(5, 10)).next_obs.tolist() == [6, 10, 10, 14, 14]
    with pytest.raises(relive.BufferFull, match="its steps need max_episodes=6"):
        front(source.to_buffer(when_full="raise"), 2, max_episodes=3)


@both_fronts
def test_a_row_that_is_left_out_for_its_reward_keeps_the_last_step_exact(front):
    ours = counted_up(front, 20, 2, 1, max_episodes=4)
    ours.change("add_batch", **counting_step(1, 2) | {"reward": np.float32([np.nan, 0])})
    ours.change("add_batch", **counting_step(2, 2))
    batch = ours.read("get", np.arange(5), n_step=3, gamma=1)
    assert (batch.next_obs.tolist(), batch.steps.tolist()) == ([1, 3, 3, 3, 3], [1, 3, 2, 1, 1])


@both_fronts
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"offsets": {"obs/x": [0]}}, ValueError, "'obs/x' is not one of .*obs, action"),
        ({"offsets": {"obs": []}}, ValueError, "has an empty list"),
        ({"offsets": {"obs": [0.5]}}, relive.SchemaError, "offsets: 'obs'"),
        ({"offsets": {"obs": [-1025]}}, ValueError, "reaches past a lockstep buffer's 1,024"),
        ({"offsets": {"next_obs": [0]}}, ValueError, "takes those of obs"),
        ({"offsets": {"reward": [0]}, "gamma": 0.5}, ValueError, "Leave gamma out"),
    ],
)
def test_bad_offsets_are_refused(front, options, kind, message):
    with pytest.raises(kind, match=message):
        counted_up(front, 6, 2, 1).read("sample", 2, **options)


@both_fronts
def test_the_offsets_of_a_row_that_does_not_exist_are_padding(front):
    batch = counted_up(front, 6, 2, 0, max_episodes=1).read(
        "sample", 1, offsets={"obs": [-1, 0, 1]}
    )
    assert (batch.obs.tolist(), batch.is_pad["obs"].tolist()) == ([[0] * 3], [[True] * 3])


@both_fronts
def test_the_first_pickles_still_open(front):
    """Each holds `with_three_breaks(front, max_episodes=9)`."""
    file = DATA / f"lockstep-{front.__name__[2:].lower()}-max-episodes.pkl"
    ours, twin = (with_three_breaks(front, max_episodes=9) for _ in range(2))
    ours.buffer = pickle.loads(file.read_bytes())
    for one in (ours, twin):
        one.change("add_batch", **counting_step(14, 2))
    batch = ours.read("get", np.arange(12), n_step=2, gamma=1)
    assert batch.next_obs[::2].tolist() == [2, 2, 6, 10, 15, 15]
    assert batch == twin.read("get", np.arange(12), n_step=2, gamma=1)
