"""Offline goal-conditioned Q-learning in a maze, from walks that go on past their goals.

Each walker heads for a goal, with many random steps, and gets a new goal when it arrives. Arriving
is a termination in mid-episode: nothing is bootstrapped past it, but the walk is still one episode.
Three tables of values learn from the same walks, and differ only in the goals that they are given.

python examples/maze_goals.py [--seeds 3] [--updates 2000]
"""

import argparse
from collections.abc import Callable

import numpy as np

import relive

MAZE = """
###########
#...#.....#
#.#.#.###.#
#.#.....#.#
#.#####.#.#
#...#...#.#
###.#.###.#
#...#.#...#
#.###.#.#.#
#.....#.#.#
###########
"""
CELLS = [(y, x) for y, row in enumerate(MAZE.split()) for x, mark in enumerate(row) if mark == "."]
MOVES = np.array(  # the cell that each of four actions leads to, from each cell
    [
        [
            CELLS.index(to if to in CELLS else (y, x))
            for to in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1))
        ]
        for y, x in CELLS
    ]
)
WALKS, LENGTH, RANDOM_STEPS = 32, 200, 0.3
GAMMA, BATCH_SIZE, TIME_LIMIT = 0.95, 256, 50

# Gives each row of a batch a goal, and the discount that goes with that goal.
GoalRule = Callable[
    [relive.Buffer, relive.Batch, np.random.Generator], tuple[np.ndarray, np.ndarray]
]


def walk(seed: int) -> relive.Buffer:
    """Records all walks at once, so consecutive ids belong to different episodes."""
    distance = np.where(np.eye(len(CELLS)), 0, np.inf)
    for _ in CELLS:
        distance = np.minimum(distance, 1 + distance[MOVES].min(axis=1))
    best_action = distance[MOVES].argmin(axis=1)  # by cell and goal

    rng, buffer = np.random.default_rng(seed), relive.Buffer(WALKS * LENGTH, seed=seed)
    cell = goal = rng.integers(len(CELLS), size=WALKS)
    reward, never, arrivals = np.full(WALKS, -1.0), np.zeros(WALKS, bool), []
    for step in range(1, LENGTH + 1):
        another = (cell + rng.integers(1, len(CELLS), WALKS)) % len(CELLS)
        goal = np.where(cell == goal, another, goal)
        strays = rng.random(WALKS) < RANDOM_STEPS
        action = np.where(strays, rng.integers(4, size=WALKS), best_action[cell, goal])
        after, out_of_time = MOVES[cell, action], np.full(WALKS, step == LENGTH)
        ids = buffer.add_batch(cell, action, reward, after, never, out_of_time, goal=goal)
        arrivals.extend(ids[after == goal])
        cell = after
    buffer.update(arrivals, terminated=True)  # given to add_batch, the flag would end the episode
    return buffer


def later_goals(
    buffer: relive.Buffer, batch: relive.Batch, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """OGBench's shares: 20% the cell just reached, 50% a later one of the walk, and 30% any."""
    kind = rng.choice(["reached", "later", "any"], BATCH_SIZE, p=[0.2, 0.5, 0.3])
    _, _, steps_left = buffer.locate(batch.id)
    # The remainder has the geometric distribution, cut off at the walk's end.
    ahead = (rng.geometric(1 - GAMMA, BATCH_SIZE) - 1) % (steps_left + 1)
    ids, _ = buffer.shift(batch.id, np.where(kind == "later", ahead, 0))
    ids = np.where(kind == "any", rng.choice(buffer.ids(), BATCH_SIZE), ids)
    goal = buffer.get(ids, fields=["next_obs"]).next_obs
    return goal, GAMMA * (batch.next_obs != goal)


def random_goals(
    buffer: relive.Buffer, batch: relive.Batch, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    goal = buffer.sample(BATCH_SIZE, fields=["next_obs"]).next_obs
    return goal, GAMMA * (batch.next_obs != goal)


def own_goals(
    buffer: relive.Buffer, batch: relive.Batch, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    return batch.goal, batch.discount  # which is 0 at an arrival


def train(rule: GoalRule, updates: int, seed: int) -> np.ndarray:
    """Returns the values by cell, goal and action.

    They begin at that of never arriving, so an action that the walks say nothing about is never
    preferred. The maze is deterministic, so a target can simply replace a value.
    """
    rng, buffer = np.random.default_rng([seed, 1]), walk(seed)
    q = np.full((len(CELLS), len(CELLS), 4), -1 / (1 - GAMMA))
    for _ in range(updates):
        batch = buffer.sample(BATCH_SIZE, gamma=GAMMA)
        goal, discount = rule(buffer, batch, rng)
        future = q[batch.next_obs, goal].max(axis=1)
        q[batch.obs, goal, batch.action] = batch.reward + discount * future
    return q


def success_rate(q: np.ndarray) -> float:
    """The share of all pairs of a start and another cell in which greedy play arrives."""
    policy = q.argmax(axis=2)
    cell, goal = np.nonzero(~np.eye(len(CELLS), dtype=bool))
    for _ in range(TIME_LIMIT):
        cell = np.where(cell == goal, cell, MOVES[cell, policy[cell, goal]])
    return float(np.mean(cell == goal))


def main() -> None:
    parser = argparse.ArgumentParser(description="Offline Q-learning with three kinds of goal.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=2000)
    options = parser.parse_args()

    rules = {"later goals": later_goals, "random goals": random_goals, "own goals": own_goals}
    for name, rule in rules.items():
        rates = [success_rate(train(rule, options.updates, seed)) for seed in range(options.seeds)]
        print(f"{name}: arrives in", ", ".join(f"{rate:.0%}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
