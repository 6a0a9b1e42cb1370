"""Starts the actors. Ray chooses the nodes, but would wait for ever for memory that none has."""

from typing import Any

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Ray spreads actors over its nodes only if they reserve something.
TOKEN_BYTES = 1 << 20
# Memory may be about to come free, as when another buffer has just been closed.
SECONDS_TO_FIND_ROOM = 3.0
SECONDS_TO_START = 60.0

_OPTIONS = {
    "num_cpus": 0,  # with one each, the actors could keep a small cluster's tasks from running
    "max_restarts": -1,
    "max_task_retries": 10,
}


def start_here(kind: type, name: str, *arguments: Any) -> Any:
    """Starts an actor that stays on this node."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(kind).options(name=name, scheduling_strategy=here, **_OPTIONS)
    return actor.remote(*arguments)


def start_anywhere(kind: type, name: str, memory: int, *arguments: Any) -> Any:
    """Starts an actor that reserves `memory` bytes, and goes elsewhere if its node is lost.

    Its `ping` method gets a thread of its own.
    """
    options = {"name": name, "memory": memory + TOKEN_BYTES, "scheduling_strategy": "SPREAD"}
    return (
        ray.remote(concurrency_groups={"ping": 1})(kind)
        .options(**options, **_OPTIONS)
        .remote(*arguments)
    )


def has_room(actors: int, memory: int) -> bool:
    """Whether Ray could place so many more actors now.

    The group only asks the question. Actors inside it would keep their memory reserved after a
    buffer is dropped, since a group isn't freed with its last handle.
    """
    group = placement_group([{"memory": memory + TOKEN_BYTES}] * actors)
    try:
        return bool(group.wait(SECONDS_TO_FIND_ROOM))
    finally:
        remove_placement_group(group)


def choose_memory(shards: int, sizes: list[int]) -> int:
    """The first of these sizes for which all the shards have room."""
    for size in sizes:
        if not size or has_room(shards, size):
            return size
    raise MemoryError(
        f"{shards} shard(s) can't be placed: {describe_room(sizes[-1])}. Lower the capacity, use "
        "more shards or nodes, or pass frame_stack=, compress= or scratch_dir="
    )


def wait_for_start(shards: list[Any], memory: int) -> None:
    """Waits for the shards. Raises if another job has taken the room that was found for them."""
    waiting = [shard.ping.remote() for shard in shards]
    while waiting := ray.wait(waiting, num_returns=len(waiting), timeout=SECONDS_TO_START)[1]:
        choose_memory(1, [memory or 1])


def describe_room(memory: int) -> str:
    free = ray.available_resources().get("memory", 0)
    return (
        f"a shard needs {(memory + TOKEN_BYTES) / 1e9:,.3g} GB of Ray's memory resource on one "
        f"node, and the nodes have {free / 1e9:,.3g} GB free in all"
    )
