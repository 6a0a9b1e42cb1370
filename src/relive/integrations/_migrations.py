"""Brings the state in the adapters' older pickles up to date, as `relive._migrations` does.

Release 0.1 has pickles of two commits, 2353e20 and the later 6ed8fcf. They also name
`agilerl._Watcher`, `agilerl.layout`, `sb3.buffers` and `sb3.placement`, which must all resolve.

An environment may have only one of the hosts, so each function imports its own adapter.
"""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

import relive
from relive._migrations import State
from relive._util.nests import leaves, map_leaves
from relive.integrations._internal import options_of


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
    """Commit 2353e20 had a column for every value. Its `state_dict` gave this state too."""
    from relive.integrations.ding.columns import Form, columns_of

    if options_of(state["_buffer"])["check_collection"]:  # both commits lacked the option
        with tempfile.TemporaryDirectory() as folder:
            state["_buffer"].save(path := Path(folder, "steps"))
            state = state | {"_buffer": relive.Buffer.load(path, check_collection=False)}
    if "_loose" in state:
        return state
    state = state | {"_loose": [None] * (len(state["_bounds"]) - 1), "_form": None}
    if kinds := state.pop("_kinds"):
        first = state["_buffer"].get(state["_bounds"][0])
        blank = map_leaves(np.zeros_like, columns_of(first))
        state["_form"] = Form(kinds, blank, is_paired=type(first.obs) is not tuple)
    return state


def ding_her_model(state: State) -> State:
    """Commit 2353e20 had a lambda for a reward, with which the model can't be pickled again."""
    from relive.integrations.ding.hindsight import _any_reward

    strategy = state["_hindsight"].strategy
    return state | {"_hindsight": relive.Hindsight(_any_reward, strategy=strategy, ratio=1)}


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
