"""DQN on gymnax's Breakout-MinAtar, prioritized and 3-step, with the whole loop in one `scan`.

python examples/lockstep_dqn.py [--seed 0]
"""

import argparse
import time
from functools import partial
from itertools import pairwise
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import relive
from relive.lockstep.jax import LockstepBuffer

ENVS, BATCH, LAYERS = 32, 128, (400, 128, 3)
ENV, _ = gymnax.make("Breakout-MinAtar")
OPTIMIZER = optax.adam(1e-3)


def new_network(key: jax.Array) -> Any:
    shapes, initialize = list(pairwise(LAYERS)), jax.nn.initializers.he_uniform()
    keys = jax.random.split(key, len(shapes))
    return [(initialize(k, s) / 4, jnp.zeros(s[1])) for k, s in zip(keys, shapes, strict=True)]


def q_values(network: Any, obs: jax.Array) -> jax.Array:
    (weights, bias), (out_weights, out_bias) = network
    return jax.nn.relu(obs.reshape(len(obs), -1) @ weights + bias) @ out_weights + out_bias


def play(key: jax.Array, network: Any, obs: jax.Array, states: Any, epsilon: Any) -> Any:
    """Returns the actions, and what the envs answer."""
    explore_key, action_key, step_key = jax.random.split(key, 3)
    explore = jax.random.bernoulli(explore_key, epsilon, (len(obs),))
    at_random = jax.random.randint(action_key, (len(obs),), 0, LAYERS[-1])
    action = jnp.where(explore, at_random, q_values(network, obs).argmax(1))
    return action, jax.vmap(ENV.step)(jax.random.split(step_key, len(obs)), states, action)


def loss_and_errors(network: Any, target: Any, batch: relive.Batch) -> tuple[jax.Array, jax.Array]:
    rows, best = jnp.arange(batch.size), q_values(network, batch.next_obs).argmax(1)
    expected = relive.td_target(batch, q_values(target, batch.next_obs)[rows, best])
    errors = expected - q_values(network, batch.obs)[rows, batch.action]
    return (batch.weight * optax.huber_loss(errors)).mean(), errors


@partial(jax.jit, static_argnames="steps")
def train(key: jax.Array, steps: int) -> tuple[Any, LockstepBuffer]:
    def turn(carry: Any, step: jax.Array) -> tuple[Any, None]:
        buffer, obs, states, network, target, moments = carry
        play_key, draw_key = jax.random.split(jax.random.fold_in(loop_key, step))
        epsilon = jnp.maximum(0.05, 1 - 4 * step / steps)
        action, answer = play(play_key, network, obs, states, epsilon)
        next_obs, states, reward, terminated, truncated, info = answer
        # The screen is 0s and 1s, and as bools it takes a quarter of the memory.
        before, after = obs > 0, info["final_observation"] > 0
        buffer = buffer.add_batch(before, action, reward, after, terminated, truncated)

        batch = buffer.sample(draw_key, BATCH, n_step=3, gamma=0.99, beta=0.4 + 0.6 * step / steps)
        gradients, errors = jax.grad(loss_and_errors, has_aux=True)(network, target, batch)
        changes, moments = OPTIMIZER.update(gradients, moments)
        network = optax.apply_updates(network, changes)
        target = optax.incremental_update(network, target, 0.01)
        buffer = buffer.update_priorities(batch.id, errors)
        return (buffer, next_obs, states, network, target, moments), None

    network_key, reset_key, loop_key = jax.random.split(key, 3)
    obs, states = jax.vmap(ENV.reset)(jax.random.split(reset_key, ENVS))
    schema = relive.Schema.from_example(obs=np.zeros(obs.shape[1:], bool), action=0)
    # Each screen is stored once. Even random play lasts over 5 steps an episode.
    buffer = LockstepBuffer(
        100_000, ENVS, schema, sampler=relive.Prioritized(), max_episodes=20_000
    )
    network = new_network(network_key)
    start = buffer, obs, states, network, network, OPTIMIZER.init(network)
    (buffer, _, _, network, _, _), _ = jax.lax.scan(turn, start, jnp.arange(steps))
    return network, buffer


@jax.jit
def evaluate(key: jax.Array, network: Any, epsilon: float) -> jax.Array:
    """The mean return of 256 episodes."""

    def turn(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        obs, states, running = carry
        _, (obs, states, reward, terminated, truncated, _) = play(
            key, network, obs, states, epsilon
        )
        return (obs, states, running & ~(terminated | truncated)), (reward * running).mean()

    reset_key, loop_key = jax.random.split(key)
    start = *jax.vmap(ENV.reset)(jax.random.split(reset_key, 256)), jnp.ones(256, bool)
    keys = jax.random.split(loop_key, ENV.default_params.max_steps_in_episode)
    return jax.lax.scan(turn, start, keys)[1].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DQN on Breakout-MinAtar, in one scan.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000, help="of all envs")
    options = parser.parse_args()

    start = time.perf_counter()
    train_key, test_key = jax.random.split(jax.random.key(options.seed))
    network, buffer = train(train_key, options.steps)
    buffer.check()
    print(
        f"Mean return {evaluate(test_key, network, 0.01):.1f}, where random play gets "
        f"{evaluate(test_key, network, 1.0):.1f}, after {buffer.stats().added:,} steps and "
        f"{time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
