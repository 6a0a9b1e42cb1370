"""Collect a random policy's experience from a Gymnasium env."""

import argparse
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

from relive._checkpoint.destination import replace_checkpoint
from relive._checkpoint.saving import write_to
from relive._util import arguments
from relive._util.progress import progress
from relive.buffer import Buffer
from relive.cli.sources import declare_check
from relive.cli.text import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", help="an id such as CartPole-v1, or module:id to import a module first"
    )
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--output", required=True, metavar="FILE")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--compress", action="store_true", help="compress images, losslessly")
    declare_check(parser)


def run(options: argparse.Namespace) -> None:
    from relive.integrations.gymnasium import record
    from relive.integrations.gymnasium.host import gym

    steps = arguments.integer("--steps", options.steps)
    buffer = Buffer(
        steps,
        seed=options.seed,
        compress=options.compress,
        check_collection=not options.no_check_collection,
        when_full="raise",  # it is full once recorded, and a later add mustn't evict these steps
    )
    name = f"ale_py:{options.env}" if options.env.startswith("ALE/") else options.env

    def collect(env: Any, file: BinaryIO) -> None:
        env.action_space.seed(options.seed)
        env.reset(seed=options.seed)
        with progress("recording", steps) as advance:
            for _ in range(steps):
                _, _, terminated, truncated, _ = env.step(env.action_space.sample())
                if terminated or truncated:
                    env.reset()
                advance(1)
        write_to(buffer._core, file)

    with closing(record(gym.make(name), buffer)) as env:
        # The file is opened before `collect` is called, so a bad path fails at once.
        replace_checkpoint(options.output, partial(collect, env))
    print(f"{printable(options.output)}: {steps:,} steps, {buffer.num_episodes:,} whole episodes")
