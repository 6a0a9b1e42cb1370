"""Real Atari frames in a prioritized, 3-step buffer: what they cost in memory and in time.

python examples/atari_replay.py [--game breakout] [--steps 20000] [--no-compress]
"""

import argparse
import time

import numpy as np
import psutil
from ale_py.vector_env import AtariVectorEnv
from tqdm import tqdm

import relive
from relive.integrations.gymnasium import record

ENVS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description="Fill a buffer with Atari frames by random play.")
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--compress", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    buffer = relive.Buffer(
        options.steps,
        sampler=relive.Prioritized(),
        frame_stack=4,
        compress=options.compress,
        seed=0,
    )
    envs = record(AtariVectorEnv(options.game, ENVS), buffer)
    envs.reset(seed=0)
    rng, process = np.random.default_rng(0), psutil.Process()

    resident, start = process.memory_info().rss, time.perf_counter()
    with tqdm(total=options.steps, unit="step", disable=None) as progress:
        while len(buffer) < options.steps:
            envs.step(rng.integers(envs.single_action_space.n, size=ENVS))
            progress.update(len(buffer) - progress.n)
    seconds, growth = time.perf_counter() - start, process.memory_info().rss - resident

    start, draws = time.perf_counter(), 1000
    for _ in range(draws):
        batch = buffer.sample(32, n_step=3, gamma=0.99)
        buffer.update_priorities(batch.id, rng.exponential(size=32))  # your TD errors go here
    microseconds = (time.perf_counter() - start) / draws * 1e6

    steps, held = len(buffer), buffer.nbytes
    whole = steps * (batch.obs[0].nbytes + batch.next_obs[0].nbytes)
    print(f"{steps:,} steps of {options.game}, at {steps / seconds:,.0f} a second with the game")
    print(f"buffer.nbytes: {held / 1e6:,.1f} MB, or {held / steps:,.0f} bytes a step")
    print(f"the process grew by {growth / 1e6:,.1f} MB; whole stacks take {whole / 1e6:,.0f} MB")
    print(f"a batch of 32, with its priority update: {microseconds:,.0f} microseconds")


if __name__ == "__main__":
    main()
