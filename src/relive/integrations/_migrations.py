"""Brings the state in the adapters' older pickles up to date, as `relive._migrations` does.

Release 0.1 has pickles of two commits, 2353e20 and the later 6ed8fcf. They also name
`agilerl._Watcher`, `agilerl.layout`, `sb3.buffers` and `sb3.placement`, which must all resolve.

An environment may have only one of the hosts, so each function imports its own adapter.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from relive._migrations import State
from relive._util.nests import leaves


def agilerl_buffer(state: State) -> State:
    """For all three buffers. Commit 2353e20 held the watcher itself, and took only fixed keys."""
    state = {"check_collection": True} | state
    for name in ("_warned", "_just_ended"):
        state.pop(name, None)
    if "_layout" in state:  # commit 6ed8fcf
        state["_form"] = state.pop("_layout")
    if "_watcher" not in state:
        return state
    watcher, buffer = state.pop("_watcher"), state["buffer"]
    is_built = buffer is not None
    state["_watched"] = watcher and watcher.last
    state["_form"] = _agilerl_form(buffer.schema.fields, state["dtype"]) if is_built else None
    if "_held_back" in state:  # the n-step buffer
        state.update(reward_key="reward", ns_key="next_obs", done_key="done" if is_built else None)
        state["_window"] = deque(state["_held_back"])
    if state.pop("_sampler", None):  # the prioritized buffer
        priorities = buffer.priorities(buffer.ids()) if is_built else []
        state["max_priority"] = float(np.max(priorities, initial=1))
    return state


def _agilerl_form(fields: dict[str, Any], dtype: torch.dtype) -> Any:
    from relive.integrations.agilerl.form import Form

    keys = {"obs": "obs", "action": "action", "next_obs": "next_obs"}
    if "done" not in fields["rest"]:
        keys |= {"reward": "reward", "terminated": "done"}
    observed = list(leaves((fields["obs"], fields["next_obs"])))
    bits = {f.path for f in observed if f.dtype == np.uint16 and dtype == torch.bfloat16}
    floats = {f.path for f in observed if f.dtype.kind == "f"}
    return Form(keys, frozenset(floats | bits), frozenset(bits))


def agilerl_watcher(state: State) -> State:
    """Commit 2353e20 kept what is now `LastStep` on the watcher."""
    from relive.integrations.agilerl.watching import LastStep

    if "last" in state:
        return state
    state, envs = dict(state), state["env"].num_envs
    last = state["last"] = LastStep(envs)
    for name in {"is_real", "truncated", "finished", "unread"} & state.keys():
        setattr(last, name, state.pop(name))
    if state.pop("was_reset", False):
        last.were_reset.update(range(envs))
    return state


def ding_buffer(state: State) -> State:
    """Release 0.1 kept the steps in a `Buffer`, and gave out copies whatever `deepcopy` said.

    Its `save_data` wrote this state too, as did `state_dict` at commit 2353e20.
    """
    from relive.integrations.ding.columns import pack

    if "_bounds" not in state:
        return state
    episodes = [pack(steps) or steps for steps in _ding_episodes(state)]
    old = "_buffer", "_bounds", "_loose", "_form", "_kinds", "push_count", "replay_buffer_size"
    return {name: state[name] for name in state if name not in old} | {
        "_episodes": episodes,
        "_push_count": state["push_count"],
        "_replay_buffer_size": state.get("replay_buffer_size"),
        "_deepcopy": True,
    }


def _ding_episodes(state: State) -> Iterator[list[Any]]:
    """Commit 6ed8fcf kept the values that fit no column apart, and 2353e20 had none such."""
    from relive.integrations.ding.columns import unstack

    for number, (first, end) in enumerate(pairwise(state["_bounds"])):
        batch = state["_buffer"].get(np.arange(first, end))
        paired = {} if type(batch.obs) is tuple else {"obs": batch.obs, "next_obs": batch.next_obs}
        kinds = state["_kinds"] if "_kinds" in state else state["_form"].kinds
        steps = unstack(kinds, paired | batch["rest"], end - first)
        if loose := "_loose" in state and state["_loose"][number]:
            blank_keys, others = loose
            for step, rest in zip(steps, others, strict=True):
                for key in blank_keys - rest.keys():
                    del step[key]
                step.update(rest)
        yield steps


def ding_her_model(state: State) -> State:
    """Release 0.1 had names of its own for the settings."""
    if "_hindsight" not in state:
        return state
    state = dict(state)
    state["_her_strategy"] = state.pop("_hindsight").strategy
    state["_her_replay_k"], state["_cuda"] = state.pop("_copies"), state["_device"] == "cuda"
    for name in ("episode_size", "sample_per_episode"):
        state[f"_{name}"] = state.pop(name)
    return state


def sb3_buffer(state: State) -> State:
    """Release 0.1 had plain attributes for `n_steps` and `gamma`.

    Commit 2353e20 numbered HER's infos by id modulo the capacity.
    """
    buffer, infos = state["buffer"], state.get("_infos")
    if infos and min(infos) < buffer.stats().added - len(buffer):
        ids = buffer.ids()
        numbers = buffer.get(ids, fields=["info_number"]).info_number.tolist()
        by_id = {new: infos[old] for new, old in zip(ids.tolist(), numbers, strict=True)}
        buffer.update(ids, info_number=ids)
        state = state | {"_infos": by_id}
    renamed = {"n_steps": "_n_steps", "gamma": "_gamma"}
    return {renamed.get(name, name): state[name] for name in state if name != "_none_done"}
