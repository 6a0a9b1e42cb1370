"""The manual's two loops, on real envs, against what `record` stores."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import relive
from relive.integrations.gymnasium import record
from relive.lockstep.torch import LockstepBuffer
from support.helpers import assert_same
from support.pages import program
from support.paths import ROOT


class AsOnADevice(gym.vector.VectorWrapper):
    """Gives tensors, reuses the observation's, and leaves a stale final one, as Isaac Lab does."""

    def __init__(self, envs):
        super().__init__(envs)
        self.obs, self.info = torch.from_numpy(envs.reset(seed=0)[0]), {}

    def step(self, action):
        obs, *rest, info = self.env.step(action.numpy())
        if "final_obs" in info:
            rows = [np.full(4, np.nan, "f4") if row is None else row for row in info["final_obs"]]
            self.info["final_obs"] = torch.from_numpy(np.stack(rows))
        return self.obs.copy_(torch.from_numpy(obs)), *map(torch.tensor, rest), self.info


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_the_loops_store_what_record_does(mode):
    source = program(ROOT / "docs/lockstep.md")
    loops = source[source.index("def collect_with_same") : source.index("import jax")]
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 15}
    envs, expected = gym.make_vec("CartPole-v1", 4, "sync", **options), relive.Buffer(150)
    schema = relive.Schema.from_spaces(envs.single_observation_space, envs.single_action_space)
    exec(loops, names := {"torch": torch, "buffer": LockstepBuffer(150, 4, schema)})

    envs, rng = AsOnADevice(record(envs, expected)), np.random.default_rng(0)
    obs, done = envs.obs, torch.zeros(4, dtype=torch.bool)
    for _ in range(100):
        given = envs, lambda obs: torch.from_numpy(rng.integers(2, size=4))
        if mode == "SameStep":
            obs = names["collect_with_same_step_reset"](*given, obs, "final_obs")
        else:
            obs, done = names["collect_with_next_step_reset"](*given, obs, done)

    rows = expected.get(expected.ids(), n_step=3, gamma=0.5)
    assert rows.terminated.any()
    assert rows.truncated.any()
    assert_same(names["buffer"].get(expected.ids(), n_step=3, gamma=0.5), rows)

    if mode == "SameStep":
        steps = (names["collect_with_same_step_reset"](*given, obs, "wrong") for _ in range(16))
        with pytest.raises(KeyError, match="wrong"):
            list(steps)
