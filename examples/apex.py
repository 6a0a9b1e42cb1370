"""Ape-X on CartPole-v1: actor processes and a learner, joined by one prioritized buffer.

python examples/apex.py [--ray] [--actors 2] [--seed 0]

Each actor explores at its own rate, and picks up the learner's weights from a file now and then.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import torch
from dqn_cartpole import GAMMA, SOLVED, Agent, evaluate
from local_ray import start_local_ray

import relive
from relive.integrations.gymnasium import record

CAPACITY, WARM_UP, BATCH, ENVS = 100_000, 2_000, 256, 4


def act(buffer, weights: Path, seed: int, epsilon: float) -> None:
    """Plays for as long as the learner keeps the weights there."""
    torch.set_num_threads(1)
    agent, envs = Agent(seed), record(gym.make_vec("CartPole-v1", ENVS), buffer)
    obs, _ = envs.reset(seed=seed)
    try:
        while True:
            agent.q.load_state_dict(torch.load(weights))
            for _ in range(50):
                obs, *_ = envs.step(agent.act(obs, epsilon))
                time.sleep(0.002)  # CartPole is so quick that it would starve the learner
    except FileNotFoundError:
        envs.close()


def publish(agent: Agent, weights: Path) -> None:
    torch.save(agent.q.state_dict(), new := weights.with_suffix(".new"))
    new.replace(weights)


def learn(buffer, agent: Agent, weights: Path, most_updates: int) -> None:
    while len(buffer) < WARM_UP:
        time.sleep(0.1)
    with buffer.batches(BATCH, n_step=3, gamma=GAMMA, device="cpu") as batches:
        for update in range(1, most_updates + 1):
            batch = next(batches)
            buffer.update_priorities(batch.id, agent.learn(batch))
            if update % 50 == 0:
                publish(agent, weights)
            if update % 250 == 0:
                score = evaluate(agent, seed=update)
                print(f"{update:,} updates: {score:.0f}", flush=True)
                if min(score, evaluate(agent, seed=update + 1)) >= SOLVED:
                    return


def in_shared_memory(jobs, **options):
    """Returns the buffer, and a function that waits for the actors."""
    buffer = relive.Buffer(CAPACITY, shared=True, **options)
    context = multiprocessing.get_context("spawn")
    actors = [context.Process(target=act, args=(buffer, *job)) for job in jobs]
    for actor in actors:
        actor.start()
    return buffer, lambda: [actor.join() for actor in actors]


def on_ray(jobs, **options):
    start_local_ray()  # on a cluster of your own, call ray.init() and put the weights on its disk
    import ray

    from relive.integrations.ray import RemoteBuffer

    buffer = RemoteBuffer(CAPACITY, shards=2, **options)
    actors = [ray.remote(num_cpus=0)(act).remote(buffer, *job) for job in jobs]
    return buffer, lambda: ray.get(actors)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train Ape-X on CartPole-v1.")
    parser.add_argument("--ray", action="store_true", help="use Ray, not shared memory")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-updates", type=int, default=50_000)
    options = parser.parse_args()
    torch.set_num_threads(1)

    env, agent, start = gym.make("CartPole-v1"), Agent(options.seed), time.perf_counter()
    schema = relive.Schema.from_spaces(env.observation_space, env.action_space)
    with tempfile.TemporaryDirectory() as folder:
        publish(agent, weights := Path(folder, "weights.pt"))
        epsilons = [0.5 ** (1 + 3 * n / max(options.actors - 1, 1)) for n in range(options.actors)]
        jobs = [(weights, 1000 * options.seed + n, epsilon) for n, epsilon in enumerate(epsilons)]
        launch = on_ray if options.ray else in_shared_memory
        buffer, join = launch(jobs, sampler=relive.Prioritized(), schema=schema, seed=options.seed)
        learn(buffer, agent, weights, options.max_updates)
        weights.unlink()
        join()
    print(
        f"Mean return {evaluate(agent, seed=options.seed + 1):.1f} over 20 fresh episodes, after "
        f"{buffer.stats().added:,} steps and {time.perf_counter() - start:.0f} s."
    )
    buffer.close()


if __name__ == "__main__":
    main()
