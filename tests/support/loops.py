"""Collection loops over real envs, right and wrong, and tasks that go on past their flags."""

import gymnasium as gym
import numpy as np


def random_policy(space, seed):
    space.seed(seed)
    return lambda obs: space.sample()


def constant_policy(space, seed):
    action = random_policy(space, seed)(None)
    return lambda obs: action


def sticky_policy(space, seed):
    """It keeps an action for ten steps, on average."""
    draw, rng = random_policy(space, seed), np.random.default_rng(seed)
    held = [draw(None)]

    def policy(obs):
        held[0] = draw(obs) if rng.random() < 0.1 else held[0]
        return held[0]

    return policy


def single_loop(writer, env, steps, policy=random_policy, seed=0):
    """Right, unless the env resets itself."""
    act, (obs, _) = policy(env.action_space, seed), env.reset(seed=seed)
    for _ in range(steps):
        action = act(obs)
        next_obs, reward, terminated, truncated, info = env.step(action)
        writer.add(obs, action, reward, next_obs, terminated, truncated)
        is_over = (terminated or truncated) and not info.get("goes_on")
        obs = env.reset()[0] if is_over else next_obs


def vector_loop(writer, make, mode, turns, policy=random_policy, seed=0, count=4, plain=False):
    """Handles the autoreset mode rightly. A `plain` loop stores whatever `step` returns."""
    envs = gym.vector.SyncVectorEnv([make] * count, autoreset_mode=mode)
    act, (obs, _) = policy(envs.action_space, seed), envs.reset(seed=seed * count)
    is_real = np.ones(count, bool)
    for _ in range(turns):
        action = act(obs)
        next_obs, reward, terminated, truncated, info = envs.step(action)
        final, is_over = next_obs.copy(), terminated | truncated
        if mode == "SameStep" and not plain:
            for row in np.flatnonzero(is_over):
                final[row] = info["final_obs"][row]
        step = obs, action, reward, final, terminated, truncated
        writer.add_batch(*(column[is_real] for column in step), streams=np.flatnonzero(is_real))
        if mode == "NextStep" and not plain:
            is_real = ~is_over
        if mode == "Disabled" and is_over.any():
            next_obs, _ = envs.reset(options={"reset_mask": is_over})
        obs = next_obs
    envs.close()


def make_env(name, limit=None):
    """A real env whose observation is one array."""
    options = {} if limit is None else {"max_episode_steps": limit}
    if name.startswith("MiniGrid"):
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(gym.make(name, **options))
    if name.startswith("ALE"):
        name, options = f"ale_py:{name}", options | {"obs_type": "grayscale"}
    env = gym.make(f"gymnasium_robotics:{name}" if name.startswith("Fetch") else name, **options)
    is_nested = isinstance(env.observation_space, gym.spaces.Dict | gym.spaces.Tuple)
    return gym.wrappers.FlattenObservation(env) if is_nested else env


class GoesOn(gym.Wrapper):
    """Sets a flag at each lost life and every `period` steps, and goes on without a reset."""

    def __init__(self, env, period=None, flag="truncated"):
        super().__init__(env)
        self.period, self.flag, self.time, self.lives = period, flag, 0, 0

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.time += 1
        is_due = self.period is not None and self.time % self.period == 0
        is_lost, self.lives = info.get("lives", 0) < self.lives, info.get("lives", 0)
        info["goes_on"] = not (terminated or truncated)
        terminated = terminated or is_lost or (is_due and self.flag == "terminated")
        return obs, reward, terminated, truncated or (is_due and self.flag == "truncated"), info


def continuing_tasks(rng, steps, period, delay):
    """Observations of tasks that are never reset. Whatever wraps does so `delay` after a flag."""
    time = np.arange(steps + 1) + period - delay
    clock, lap = time % period, time // period

    def drifting(memory):
        values = rng.normal(size=(steps + 1, 2))
        for t in range(steps):
            values[t + 1] += memory * values[t]
        return values

    def since_wrap(values):
        sums = values.cumsum()
        return sums - sums[np.maximum(np.arange(steps + 1) - clock, 0)]

    walk, noise = drifting(1.0), drifting(0.0)
    goal = 30 * rng.normal(size=(lap[-1] + 1, 2))[lap]
    grid = np.abs(rng.integers(-1, 2, steps + 1).cumsum() % 8 - 4)
    falls = np.maximum.accumulate(np.where(rng.random(steps + 1) < 0.3, np.arange(steps + 1), 0))
    today = since_wrap(rng.random(steps + 1))
    parts = {
        "a walk": [walk],
        "independent draws": [noise],
        "heavy tails": [rng.standard_cauchy(steps + 1).cumsum()],
        "a clock": [clock],
        "a noisy clock": [clock + 0.1 * noise[:, 0]],
        "a clock on a walk": [10 * clock + walk[:, 0]],
        "a clock and a walk": [clock, walk],
        "a clock and draws": [clock / period, noise],
        "a wave": [np.sin(2 * np.pi * time / period) + 0.01 * noise[:, 0]],
        "a goal": [goal],
        "a goal and a clock": [goal, clock],
        "a goal and a walk": [goal, walk, goal - walk],
        "a goal and draws": [goal, noise],
        "a moving goal and a grid": [goal + walk, grid],
        "a moving goal and a short memory": [goal + walk, drifting(0.5)],
        "a chain with falls": [np.arange(steps + 1) - falls],
        "a day's total and a clock": [today, clock],
        "a day's total and prices": [today, noise],
        "a day's total and a goal": [today, goal],
        "a day's total and a walk": [today, walk],
    }
    return {name: np.column_stack(columns) for name, columns in parts.items()}
