"""A whole training loop in which replay is a real share: a small network, and many envs.

It is double DQN on CartPole, prioritized and 3-step. The peer is cpprb, which adds the fastest of
the libraries with priorities. Its own n-step option serves one env, so the windows are made for it
in NumPy, for all envs at once.
"""

import statistics
import time
from collections import deque
from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
import torch

import relive
from benchmarks.timing import show
from examples.dqn_cartpole import GAMMA, Agent, evaluate
from relive.integrations.gymnasium import record

ENVS, WIDTH, BATCH, N_STEP, CAPACITY = 64, 64, 256, 3, 1_000_000
UPDATES, WARM_UP, EXPLORE, TURN = 10_000, 50, 2_000, 500  # in steps of all envs
SEEDS = range(5)


class OnRelive:
    def __init__(self, seed: int) -> None:
        self.buffer = relive.Buffer(CAPACITY, sampler=relive.Prioritized(0.6), seed=seed)
        self.envs = record(gym.make_vec("CartPole-v1", ENVS), self.buffer)
        self.obs, _ = self.envs.reset(seed=seed)

    def step(self, action: Any) -> None:
        self.obs, *_ = self.envs.step(action)

    def learn(self, agent: Agent, beta: float) -> None:
        batch = self.buffer.sample(BATCH, n_step=N_STEP, gamma=GAMMA, beta=beta).to_torch()
        self.buffer.update_priorities(batch.id, agent.learn(batch))


class Rows(dict[str, torch.Tensor]):
    """Read by key or by attribute, as the agent reads a `Batch`."""

    __getattr__ = dict.__getitem__


class OnCpprb:
    def __init__(self, seed: int) -> None:
        fields = {"obs": {"shape": 4}, "action": {"dtype": np.int64}, "next_obs": {"shape": 4}}
        fields |= {"reward": {}, "discount": {}}
        self.buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields, alpha=0.6)
        self.envs = gym.make_vec("CartPole-v1", ENVS)
        self.obs, _ = self.envs.reset(seed=seed)
        self.resetting = np.zeros(ENVS, bool)
        self.window: deque[tuple[Any, ...]] = deque(maxlen=N_STEP)

    def step(self, action: Any) -> None:
        next_obs, reward, terminated, truncated, _ = self.envs.step(action)
        done = terminated | truncated
        self.window.append((~self.resetting, self.obs, action, reward, next_obs, terminated, done))
        self.obs, self.resetting = next_obs, done
        if len(self.window) == N_STEP:
            self._add_oldest()

    def _add_oldest(self) -> None:
        (real, obs, action, total, last, dead, ended), *later = self.window
        discount = np.full(ENVS, GAMMA)
        for *_, reward, next_obs, terminated, done in later:
            going = ~ended
            total = total + going * discount * reward
            last = np.where(going[:, None], next_obs, last)
            discount = np.where(going, discount * GAMMA, discount)
            dead, ended = dead | going & terminated, ended | done
        step = {"obs": obs, "action": action, "reward": total, "next_obs": last}
        step["discount"] = discount * ~dead
        self.buffer.add(**{name: values[real] for name, values in step.items()})

    def learn(self, agent: Agent, beta: float) -> None:
        rows = self.buffer.sample(BATCH, beta)
        arrays = {name: rows[name][:, 0] for name in ("action", "reward", "discount")}
        arrays |= {"obs": rows["obs"], "next_obs": rows["next_obs"], "weight": rows["weights"]}
        batch: Any = Rows({name: torch.from_numpy(a) for name, a in arrays.items()})
        self.buffer.update_priorities(rows["indexes"], agent.learn(batch).detach().abs().numpy())


class Run:
    """One agent's training, which goes on a turn at a time so that runs can be interleaved."""

    def __init__(self, replay: type[OnRelive | OnCpprb], seed: int) -> None:
        self.replay, self.agent = replay(seed), Agent(seed, WIDTH)
        self.seconds = 0.0
        self.returns: list[float] = []

    def take_turn(self, first: int) -> None:
        start = time.perf_counter()
        for step in range(first, first + TURN):
            self.replay.step(self.agent.act(self.replay.obs, max(0.05, 1 - step / EXPLORE)))
            if step >= WARM_UP:
                self.replay.learn(self.agent, beta=0.4 + 0.6 * step / UPDATES)
        self.seconds += time.perf_counter() - start
        self.returns.append(evaluate(self.agent, seed=first))


def main() -> None:
    runs = {
        name: [Run(replay, seed) for seed in SEEDS]
        for name, replay in {"relive": OnRelive, "cpprb": OnCpprb}.items()
    }
    for first in range(0, UPDATES, TURN):
        for pair in zip(*runs.values(), strict=True):
            for run in pair:
                run.take_turn(first)
    seconds = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
    show(f"training on {UPDATES * ENVS:,} steps of {ENVS} CartPoles", seconds, "s")
    for name, each in runs.items():
        late = [round(statistics.mean(run.returns[len(run.returns) // 2 :])) for run in each]
        best = [round(max(run.returns)) for run in each]
        print(f"  {name}'s returns by seed: {late} over the second half, and {best} at best")


if __name__ == "__main__":
    main()
