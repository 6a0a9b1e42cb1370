"""The n-step targets of joint steps, where agents leave, join and come back."""

import jax
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Discrete

import relive
from relive.integrations.pettingzoo import record
from support.arena import Arena


class Scripted(pettingzoo.ParallelEnv):
    """Each agent sees the time, and earns 1 for a move. Its script has a letter for each step.

    It moves on (m), dies (d), runs out of time (t), is away (-), or is away and then appears (+).
    """

    metadata, render_mode = {}, None
    observation_space = action_space = staticmethod(lambda agent: Discrete(99))

    def __init__(self, *scripts):
        self.scripts, self.possible_agents = scripts, list(range(len(scripts)))

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [a for a, s in enumerate(self.scripts) if s[0] in "mdt"]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        fates = {a: s[self.time] for a, s in enumerate(self.scripts) if s[self.time] != "-"}
        self.time += 1
        self.agents = [agent for agent, fate in fates.items() if fate in "m+"]
        rows = [(self.time, float(f != "+"), f == "d", f == "t", {}) for f in fates.values()]
        return [dict(zip(fates, column, strict=True)) for column in zip(*rows, strict=True)]


def play(env, episodes):
    for _ in range(episodes):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))


@pytest.mark.parametrize(
    ("script", "steps", "targets"),
    [
        ("mt---", [2, 1, 3, 2, 1], [1.5 + 0.25 * 8, 1 + 0.5 * 8, 0, 0, 0]),
        ("md---", [5, 4, 3, 2, 1], [1.5, 1, 0, 0, 0]),
        ("d-+mt", [3, 2, 1, 2, 1], [1, 0, 0, 1.5 + 0.25 * 8, 1 + 0.5 * 8]),
        ("t-+md", [1, 2, 1, 2, 1], [1 + 0.5 * 8, 0, 0, 1.5, 1]),
        ("-+mmd", [5, 4, 3, 2, 1], [0.4375, 0.875, 1.75, 1.5, 1]),
    ],
    ids=["times out", "dies", "dies and is back", "times out and is back", "joins late"],
)
def test_a_window_stops_only_where_it_would_give_a_wrong_target(script, steps, targets):
    play(record(Scripted(script, "mmmmt"), buffer := relive.Buffer(7)), 3)
    batch = buffer.sample_episodes(1, n_step=9, gamma=0.5)[0]
    assert batch.steps.tolist() == steps
    found = relive.td_target(batch, np.full((5, 2), 8.0))
    assert found[:, 0].tolist() == targets
    assert found[:, 1].tolist() == [2 - 2 * 0.5**k + 8 * 0.5**k for k in steps]
    assert (buffer.stats().episodes, buffer.stats().breaks) == (3, 0)


def test_an_agent_s_targets_are_those_of_its_own_stream():
    joint, own = relive.Buffer(300), {a: relive.Buffer(300) for a in Arena().possible_agents}
    play(record(Arena(), joint), 20)
    play(record(Arena(), own), 20)
    batch = joint.get(joint.ids(), n_step=4, gamma=0.5)
    targets = relive.td_target(batch, np.full(batch.reward.shape, 64.0))
    for column, buffer in enumerate(own.values()):
        rows = batch.alive[:, column].nonzero()[0]
        for id, row in enumerate(rows):
            alone = buffer.get(id, n_step=int(batch.steps[row]), gamma=0.5)
            assert targets[row, column] == relive.td_target(alone, [64.0]).item()


def test_a_reset_just_after_such_a_stop_ends_the_episode():
    env = record(Scripted("tm", "mt"), buffer := relive.Buffer(9))
    for _ in range(2):
        env.reset()
        env.step({0: 0, 1: 0})
    assert (buffer.episodes().length.tolist(), buffer.stats().breaks) == ([1], 0)


def test_many_such_stops_are_no_sign_of_a_collection_bug():
    play(record(Scripted("t+" * 20 + "t", "m" * 40 + "t"), buffer := relive.Buffer(999)), 15)
    assert buffer.episodes().length.tolist() == [41] * 15


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_td_target_ignores_the_value_of_an_agent_that_is_gone(library):
    play(record(Scripted("d-", "mt"), buffer := relive.Buffer(9)), 1)
    batch, values = buffer.get_sequences(0, 3, gamma=0.5), np.float32([[[np.nan, 8]] * 3])
    target = jax.jit(relive.td_target) if library == "jax" else relive.td_target
    if library != "numpy":
        batch = getattr(batch, f"to_{library}")()
    found = target(batch, torch.as_tensor(values) if library == "torch" else values)
    assert found.tolist() == [[[1, 5], [0, 5], [0, 0]]]
    with pytest.raises(ValueError, match="next_value: expected the reward's shape"):
        relive.td_target(batch, values[..., None])
