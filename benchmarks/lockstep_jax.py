"""The JAX lockstep buffer against Flashbax, inside `lax.scan` with the buffer donated."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

import relive
from benchmarks.data import SHAPES, Shape, Steps, make_steps
from benchmarks.timing import Work, at_least, at_most, race, show
from relive.lockstep.jax import LockstepBuffer

SIZE, ENVS, TURNS = 1_000_000, 2048, 20
MAX_EPISODES = 60_000  # every env's episode ends once in TURNS steps

Turn = Callable[[Any, Steps, jax.Array], tuple[Any, Any]]


class Loop:
    """Calls of `turn` in a scan. Each batch is the next carry, so that none is optimised away."""

    def __init__(self, buffer: Any, steps: Steps, turn: Turn, size: int = SIZE) -> None:
        keys = jax.random.split(jax.random.key(0), TURNS)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(turn, buffer, steps.at(0), keys[0])[1])

        @partial(jax.jit, donate_argnums=0)
        def run(carry: Any, steps: Steps, keys: jax.Array) -> Any:
            def body(carry: Any, inputs: Any) -> tuple[Any, None]:
                return jax.lax.optimization_barrier(turn(carry[0], *inputs)), None

            return jax.lax.scan(body, carry, (steps, keys))[0]

        self.carry, self.run = (buffer, blank), lambda carry: run(carry, steps, keys)
        self.nbytes = sum(array.nbytes for array in jax.tree.leaves(buffer))
        for _ in range(size // (TURNS * ENVS) + 1):
            self()

    def __call__(self) -> None:
        self.carry = jax.block_until_ready(self.run(self.carry))


def new_buffer(steps: Steps, prioritized: bool, size: int = SIZE, **options: Any) -> LockstepBuffer:
    schema = relive.Schema.from_example(steps.obs[0, 0], steps.action[0, 0])
    sampler = relive.Prioritized() if prioritized else relive.Uniform()
    return LockstepBuffer(size, ENVS, schema, sampler=sampler, **options)


def ours(steps: Steps, prioritized: bool, batch_size: int, n_step: int = 1, **options: Any) -> Loop:
    def turn(buffer: LockstepBuffer, step: Steps, key: jax.Array) -> tuple[Any, Any]:
        buffer = buffer.add_batch(*step)
        batch = buffer.sample(key, batch_size, n_step=n_step, gamma=0.99)
        return buffer.update_priorities(batch.id, batch.reward) if prioritized else buffer, batch

    return Loop(new_buffer(steps, prioritized, **options), steps, turn)


def theirs(steps: Steps, prioritized: bool, batch_size: int) -> Loop:
    """It has no n-step draw, and reads the next observation from the following row."""
    make = flashbax.make_flat_buffer
    if prioritized:
        make = partial(flashbax.make_prioritised_flat_buffer, device=jax.default_backend())
    flat = make(SIZE, ENVS, batch_size, add_batch_size=ENVS)

    def fields(step: Steps) -> tuple[Any, ...]:
        return step.obs, step.action, step.reward, step.terminated, step.truncated

    def turn(state: Any, step: Steps, key: jax.Array) -> tuple[Any, Any]:
        state = flat.add(state, fields(step))
        batch = flat.sample(state, key)
        if prioritized:
            state = flat.set_priorities(state, batch.indices, batch.experience.first[2])
        return state, batch

    return Loop(flat.init(fields(steps.at((0, 0)))), steps, turn)


def per_turn(loops: dict[str, Work]) -> dict[str, float]:
    return {name: time / TURNS for name, time in race(loops).items()}


def steps_of(shape: Shape) -> Steps:
    return Steps(*map(jnp.asarray, make_steps(TURNS, ENVS, shape=shape)))


def compare(shape: Shape, prioritized: bool, batch_size: int) -> None:
    given = steps_of(shape), prioritized, batch_size
    loops = {"relive": ours(*given), "max_episodes": ours(*given, max_episodes=MAX_EPISODES)}
    if shape == SHAPES[0]:
        loops["relive, 3-step"] = ours(*given, n_step=3)
    loops["Flashbax"] = theirs(*given)
    times = per_turn(dict(loops))
    draw = "prioritized draw and update" if prioritized else "draw"
    show(f"{jax.default_backend()}, {shape}: {ENVS:,} envs + a {draw} of {batch_size:,}", times)
    at_least("speed against Flashbax", times["Flashbax"] / times["relive"], 1 + prioritized / 2)
    at_most("time with max_episodes", times["max_episodes"] / times["relive"], 1.15)
    if (shape, batch_size) == (SHAPES[0], 256):
        show("memory per step", {name: loop.nbytes / SIZE for name, loop in loops.items()}, "bytes")


def main() -> None:
    # On a GPU, compiling takes nearly all the time.
    shapes = SHAPES[:2] if jax.default_backend() == "cpu" else SHAPES[:1]
    for setting in product(shapes, (False, True), (256, 16_384)):
        compare(*setting)

    def add(buffer: LockstepBuffer, step: Steps, key: jax.Array) -> tuple[Any, Any]:
        return buffer.add_batch(*step), None

    steps, sizes = steps_of(SHAPES[0]), (SIZE, 10 * SIZE)
    times = per_turn({f"{n:,}": Loop(new_buffer(steps, True, n), steps, add, n) for n in sizes})
    show("a prioritized add by capacity", times)
    at_most("ten times the capacity", max(times.values()) / min(times.values()), 1.5)


if __name__ == "__main__":
    main()
