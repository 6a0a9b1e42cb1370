"""A subclass that was written for SB3's buffers works on the adapters, or is told why it can't."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.utils import set_random_seed

import relive
from relive.integrations.sb3 import DictReplayBuffer, HerReplayBuffer, ReplayBuffer
from support.sb3_buffers import CHOICE, GOALS, LINE, filled, hindsight


def derived_from(base, **methods):
    return type("Mine", (base,), methods)


def distinct_rows(samples):
    parts = [part for value in samples[:5] for part in torch.utils._pytree.tree_leaves(value)]
    return {part.dtype for part in parts}, torch.hstack(parts).unique(dim=0).tolist()


HOOKS = {
    "to_torch": lambda self, array, copy=True: torch.tensor(array, dtype=torch.float64),
    "_normalize_obs": staticmethod(
        lambda obs, env=None: torch.utils._pytree.tree_map(lambda rows: rows[:, :1] * 2, obs)
    ),
    "_normalize_reward": staticmethod(lambda reward, env=None: np.sign(reward[:, :1] - 9)),
    "_maybe_cast_dtype": staticmethod(lambda dtype: np.float16),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("obs", "bases"),
    [
        (LINE, (ReplayBuffer, stock.ReplayBuffer)),
        (CHOICE, (ReplayBuffer, stock.ReplayBuffer)),
        (GOALS, (DictReplayBuffer, stock.DictReplayBuffer)),
    ],
)
def test_a_hook_does_what_it_does_in_the_stock_class(hook, obs, bases):
    set_random_seed(0)
    kinds = (derived_from(base, **{hook: HOOKS[hook]}) for base in bases)
    ours, theirs = (filled(kind(10, obs, LINE, "cpu", 2), range(7)) for kind in kinds)
    assert distinct_rows(ours.sample(300)) == distinct_rows(theirs.sample(300))


@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize("obs", [LINE, spaces.Dict({"a/b": LINE, "c": CHOICE})])
def test_an_override_that_indexes_the_arrays_reads_only_its_rows(obs, steps, monkeypatch):
    """SB3's own `_get_samples` is such a method."""
    theirs = stock.ReplayBuffer if obs is LINE else stock.DictReplayBuffer
    ours = derived_from(ReplayBuffer, _get_samples=theirs._get_samples)
    monkeypatch.delattr("relive.integrations.sb3.arrays.StockArrays._whole_array")
    set_random_seed(0)
    buffers = (filled(kind(10, obs, CHOICE, "cpu", 2), range(steps)) for kind in (ours, theirs))
    ours, theirs = (distinct_rows(buffer.sample(300)) for buffer in buffers)
    assert ours == theirs


ROWS = np.array([[4, 0], [-3, 1]])


@pytest.mark.parametrize("steps", [3, 7])
@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "dones"])
@pytest.mark.parametrize(
    "use",
    [
        lambda array: array[ROWS],
        lambda array: array[ROWS, -1],
        lambda array: array[ROWS.astype(np.int8), [0, 1], ...],
        lambda array: array[2, 1],
        lambda array: array[1:4, 0],
        lambda array: array[np.arange(5) > 2],
        lambda array: 1 - array,
        lambda array: array.sum(0) + np.mean(array),
        lambda array: np.zeros((len(array), *array.shape), array.dtype),
    ],
)
def test_in_an_override_the_arrays_act_as_the_stock_ones(use, name, steps):
    def read(self, batch_inds, env=None):
        return use(getattr(self, name))

    kinds = (derived_from(base, _get_samples=read) for base in (ReplayBuffer, stock.ReplayBuffer))
    buffers = [filled(kind(10, LINE, CHOICE, "cpu", 2), range(steps)) for kind in kinds]
    np.testing.assert_array_equal(*(buffer.sample(1) for buffer in buffers), strict=True)
    assert type(getattr(buffers[0], name)) is np.ndarray


class Doubled(ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=2 * samples.rewards)


def test_an_override_keeps_the_draws_uniform_and_their_priorities_in_step():
    buffer = filled(Doubled(10, LINE, CHOICE, "cpu", 2, seed=0), range(7))
    _, counts = buffer.sample(2000).rewards.unique(return_counts=True)
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 1e-3
    buffer = filled(Doubled(10, LINE, CHOICE, "cpu", 2, sampler=relive.Prioritized()), range(7))
    samples, _, ids = buffer.sample_weighted(50)
    assert samples.rewards[:, 0].tolist() == (2 * buffer.buffer.get(ids).reward).tolist()


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ({"_get_samples": stock.ReplayBuffer._get_samples}, {}, "chooses steps itself"),
        (
            {"_get_samples": stock.ReplayBuffer._get_samples},
            {"n_steps": 2, "gamma": 0.5},
            "n_steps is 2, but Mine._get_samples returns no discounts",
        ),
        ({"sample": lambda self: None}, {}, "Mine overrides sample, which a draw with weights"),
    ],
)
def test_an_override_that_would_spoil_a_draw_is_refused(methods, options, message):
    buffer = derived_from(ReplayBuffer, **methods)(10, LINE, CHOICE, "cpu", 2, **options)
    with pytest.raises(TypeError, match=message):
        filled(buffer, range(3)).sample_weighted(4)


def test_a_base_that_the_adapter_would_hide_is_refused_when_the_class_is_made():
    class Noisy(stock.ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return "noise"

    with pytest.raises(TypeError, match=r"Noisy\._get_samples would be skipped.* Put Noisy before"):
        type("Both", (ReplayBuffer, Noisy), {})
    assert (
        filled(type("Both", (Noisy, ReplayBuffer), {})(4, LINE, CHOICE), [0]).sample(1) == "noise"
    )


@pytest.mark.parametrize("name", ["_compute_episode_length", "_get_samples"])
def test_a_hook_that_hindsight_never_calls_is_refused_when_the_class_is_made(name):
    with pytest.raises(
        TypeError, match=f"Mine overrides {name}, which relive's buffer never calls"
    ):
        derived_from(HerReplayBuffer, **{name: lambda self: None})


def first_goals(self, batch_indices, env_indices):
    starts = self.ep_start[batch_indices, env_indices]
    lengths = self.ep_length[batch_indices, env_indices]
    return self.next_observations["achieved_goal"][starts, env_indices] + lengths[:, None]


@pytest.mark.parametrize("steps", [5, 23])
@pytest.mark.parametrize(
    "methods",
    [{"_sample_goals": first_goals}, {"_get_real_samples": sb3.HerReplayBuffer._get_real_samples}],
)
def test_a_strategy_of_ones_own_relabels_as_in_the_stock_class(methods, steps):
    set_random_seed(0)
    kinds = (derived_from(base, **methods) for base in (HerReplayBuffer, sb3.HerReplayBuffer))
    ours, theirs = (filled(hindsight(kind), range(steps)).sample(3000) for kind in kinds)
    assert distinct_rows(ours) == distinct_rows(theirs)
    assert stats.chisquare(ours.actions.unique(return_counts=True)[1]).pvalue > 1e-3


def test_a_strategy_of_ones_own_is_refused_where_it_would_go_wrong():
    kind = derived_from(HerReplayBuffer, _sample_goals=first_goals)
    with pytest.raises(TypeError, match="_sample_goals, which relabels single steps"):
        filled(hindsight(kind, n_steps=2, gamma=0.5), range(9)).sample(4)
    with pytest.raises(relive.NotEnoughData, match="no episode has ended yet"):
        filled(hindsight(kind), [0]).sample(4)
    (copied := hindsight(kind)).extend_from(filled(hindsight(n_envs=1), range(9)))
    with pytest.raises(ValueError, match="came from another number of envs"):
        copied.sample(4)
