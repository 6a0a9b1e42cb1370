"""Which node each shard goes to. Ray would wait for ever for memory that no node has."""

import time
from typing import Any

import ray
from ray._private import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Ray places an actor that reserves nothing at random, whichever node it is to prefer.
TOKEN_BYTES = 1 << 20
# Ray's figures lag, as when another buffer has just been closed.
SECONDS_TO_FREE_MEMORY = 3.0


def start_actor(kind: type, name: str, node: str, memory: int, *arguments: Any) -> Any:
    """An actor that reserves memory goes elsewhere if its node is lost."""
    options = {
        "num_cpus": 0,  # with one each, they could keep a small cluster's tasks from running
        "memory": memory or None,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=bool(memory)),
        "max_restarts": -1,
        "max_task_retries": 10,
    }
    return ray.remote(kind).options(name=name, **options).remote(*arguments)


def choose_nodes(first: str, shards: int, memory: int) -> list[str] | None:
    """Deals the shards out in turn, over the nodes that have `memory` bytes for one more."""
    deadline = time.monotonic() + SECONDS_TO_FREE_MEMORY
    totals = {n["NodeID"]: n["Resources"].get("memory", 0) for n in ray.nodes() if n["Alive"]}
    if sum(total // memory for total in totals.values()) < shards:
        return None
    while True:
        free = totals | free_memory()  # a node that has just joined may not have reported yet
        order = sorted(totals, key=lambda node: (node != first, node))
        nodes: list[str] = []
        for turn in range(1, shards + 1):
            nodes += [node for node in order if free[node] >= turn * memory]
            if len(nodes) >= shards:
                return nodes[:shards]
        if time.monotonic() > deadline:
            return None
        time.sleep(0.1)


def free_memory() -> dict[str, float]:
    free = state.available_resources_per_node()
    return {node: resources.get("memory", 0) for node, resources in free.items()}


def lacks_room(name: str, starts: int, memory: int) -> bool:
    """Whether an actor, whose constructor has begun `starts` times, waits for memory."""
    actor = state.actors(ray.get_actor(name)._actor_id.hex())
    is_waiting = actor["State"] in ("PENDING_CREATION", "RESTARTING")
    return (
        is_waiting
        and starts <= actor["NumRestarts"]
        and max(free_memory().values(), default=0) < memory
    )


def describe_room(memory: int) -> str:
    free = free_memory().values()
    return (
        f"a shard needs {memory / 1e9:,.3g} GB of Ray's memory resource. The nodes have "
        f"{sum(free) / 1e9:,.3g} GB free in all, and at most {max(free, default=0) / 1e9:,.3g} GB "
        "on one"
    )
