"""Memory and speed on real Atari frames under random play."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import cpprb
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

import relive
from benchmarks.bare import gathering
from benchmarks.data import Steps
from benchmarks.timing import at_most, lead_over, on_one_thread, race, resident_bytes, show
from relive.integrations.gymnasium import record

GAMES = "pong", "breakout", "seaquest", "ms_pacman"
SIZE = 20_000
BATCH = 32


def play(game: str) -> relive.Buffer:
    buffer, rng = relive.Buffer(SIZE, frame_stack=4), np.random.default_rng(0)
    envs = record(AtariVectorEnv(game, 1), buffer)
    envs.reset(seed=0)
    while len(buffer) < SIZE:
        envs.step(rng.integers(envs.single_action_space.n, size=1))
    return buffer


def chunks(source: relive.Buffer, rows: int = 100) -> Iterator[Steps]:
    for ids in source.ids().reshape(-1, rows):
        batch = source.get(ids)
        yield Steps(*(batch[name] for name in Steps._fields))


def copy_of(source: relive.Buffer, **options: Any) -> relive.Buffer:
    buffer = relive.Buffer(SIZE, frame_stack=4, **options)
    for chunk in chunks(source):
        buffer.extend(*chunk)
    return buffer


def sb3_step(step: Steps) -> tuple[Any, ...]:
    return step.obs, step.next_obs, step.action, step.reward, step.terminated, [{}]


def sb3_copy_of(source: relive.Buffer) -> ReplayBuffer:
    buffer = ReplayBuffer(
        SIZE, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18), "cpu"
    )
    for step in chunks(source, 1):
        buffer.add(*sb3_step(step))
    return buffer


def cpprb_copy_of(source: relive.Buffer) -> Any:
    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(SIZE, fields, next_of="obs", stack_compress="obs")
    for step in chunks(source, 1):
        obs, next_obs = (np.moveaxis(stack, 1, -1) for stack in (step.obs, step.next_obs))
        buffer.add(
            obs=obs, act=step.action, rew=step.reward, next_obs=next_obs, done=step.terminated
        )
        if step.terminated[0] or step.truncated[0]:
            buffer.on_episode_end()
    return buffer


def compare(game: str, raw: relive.Buffer) -> None:
    compressed, sb3, theirs = copy_of(raw, compress=True), sb3_copy_of(raw), cpprb_copy_of(raw)
    sizes = {"frame_stack=4": raw.nbytes / SIZE, "and compress=True": compressed.nbytes / SIZE}
    show(f"{game}: memory per step", sizes, "bytes")
    at_most("bytes, uncompressed", sizes["frame_stack=4"], 7400)
    at_most("bytes, compressed", sizes["and compress=True"], 700)

    buffers = {"relive": raw, "relive, compressed": compressed, "SB3": sb3, "cpprb": theirs}
    works = {name: lambda b=buffer: b.sample(BATCH) for name, buffer in buffers.items()}
    works["relive, one thread"] = on_one_thread(works["relive"])
    times = race(works | {"(a bare gather)": gathering(SIZE, 84 * 84, 2 * BATCH, run=4)})
    show(f"{game}: sample {BATCH}", times)
    lead_over(times, ["SB3"], 3.5)
    lead_over(times, ["cpprb"], 1)
    at_most("compressed time against SB3", times["relive, compressed"] / times["SB3"], 3)

    # An env has just written its observation, so the source is small enough to stay in the cache.
    recent = next(chunks(raw))
    steps = [recent.at(t) for t in range(32)]
    ours, for_codec, for_sb3 = (cycle(steps).__next__ for _ in range(3))
    target = copy_of(raw)
    times = race(
        {
            "relive": lambda: target.add(*ours()),
            "relive, compressed": lambda: compressed.add(*for_codec()),
            "SB3": lambda: sb3.add(*sb3_step(for_sb3())),
        }
    )
    show(f"{game}: add one step", times)
    lead_over(times, ["SB3"], 1)
    at_most("compressed time against SB3", times["relive, compressed"] / times["SB3"], 3)


def turnover(source: relive.Buffer) -> None:
    for options in ({}, {"compress": True}):
        buffer, sizes = copy_of(source, **options), []
        for _ in range(10):
            for chunk in chunks(source):
                buffer.extend(*chunk)
            sizes.append((buffer.nbytes, resident_bytes()))
        (first, first_resident), (last, last_resident) = sizes[0], sizes[-1]
        figures = {"nbytes after one turnover": first / 1e6, "after ten": last / 1e6}
        show(f"turnover with {options or 'no compression'}", figures, "MB")
        at_most("growth of the process, in MB", (last_resident - first_resident) / 1e6, 1)


def noisy_camera() -> None:
    """A smooth scene that drifts, under sensor noise with a deviation of 2 grey levels."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:84, :84]
    scenes = (128 + 60 * np.sin((x + t / 5) / 9) + 50 * np.cos(y / 13) for t in range(2001))
    frames = np.array([scene + rng.normal(0, 2, scene.shape) for scene in scenes]).astype(np.uint8)
    sizes, zeros = {}, np.zeros(2000)
    for compress in (False, True):
        buffer = relive.Buffer(2000, compress=compress)
        buffer.extend(frames[:-1], zeros, zeros, frames[1:], zeros, zeros)
        sizes[f"compress={compress}"] = buffer.nbytes / 2000
    show("a noisy camera of 84 x 84: memory per step", sizes, "bytes")


if __name__ == "__main__":
    for name in GAMES:
        played = play(name)
        compare(name, played)
    turnover(played)
    noisy_camera()
