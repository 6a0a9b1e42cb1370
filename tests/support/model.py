"""A naive replay buffer: a list of every step ever added, and loops that follow the contract."""

from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

import relive


class Item(np.ndarray):
    """A step's value of a ragged field."""


def as_bytes(value):
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: as_bytes(child) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_bytes, value))
    return np.asarray(value).tobytes()


def stack(rows):
    first = rows[0]
    if isinstance(first, dict):
        return {key: stack([row[key] for row in rows]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(list(column)) for column in zip(*rows, strict=True))
    if isinstance(first, str):
        return np.array(rows, object)
    if isinstance(first, Item | relive.Ragged):
        items = [item for row in rows for item in ([row] if isinstance(row, Item) else row)]
        offsets = np.cumsum([0, *map(len, items)])
        shape = len(rows), *([] if isinstance(first, Item) else first.shape)
        return relive.Ragged(np.asarray(np.concatenate(items)), offsets, shape)
    return np.stack(rows)


def zeros_like(value):
    if isinstance(value, str | Item):
        return value[:0]
    if isinstance(value, dict):
        return {key: zeros_like(child) for key, child in value.items()}
    return tuple(map(zeros_like, value)) if isinstance(value, tuple) else np.zeros_like(value)


@dataclass(eq=False)
class Episode:
    steps: list = field(default_factory=list)
    ended: bool = False
    cut: bool = False  # it is cut if it ends, as when it has had no step since a load


@dataclass(eq=False)
class Step:
    id: int
    values: dict
    stream: list
    episode: Episode
    priority: float = 1.0
    given: bool = False  # by the user
    had_nothing_to_inherit: bool = False
    lacks_next_obs: bool = False
    retired: bool = False  # by the user
    uses: int = 0

    @property
    def is_absent(self):
        """From a read that returns `next_obs`."""
        return self.lacks_next_obs and not self.values["terminated"]


class Model:
    def __init__(self, capacity, check_continuity=True, eps=0.0, floor=0.0, max_uses=None):
        self.max_uses = max_uses
        self.capacity, self.check_continuity = capacity, check_continuity
        self.eps, self.floor = eps, floor
        self.steps = []
        self.tail = 0
        self.streams = {}
        self.breaks = self.stale_updates = 0

    @property
    def stored(self):
        return self.steps[self.tail :]

    @property
    def episodes_ended(self):
        return len({step.episode for step in self.steps if step.episode.ended})

    def add(self, stream_name, values, priority=None):
        if lacks_next_obs := values["next_obs"] is None:
            values = values | {"next_obs": values["obs"]}
        stream = self.streams.setdefault(stream_name, [])
        previous = stream[-1] if stream and not stream[-1].episode.ended else None
        # An evicted step can't be compared with, so the flags decide.
        comparable = previous and self.check_continuity and previous.id >= self.tail
        if comparable and as_bytes(previous.values["next_obs"]) != as_bytes(values["obs"]):
            previous.episode.ended = True
            previous = None
            self.breaks += 1
        self.tail = max(self.tail, len(self.steps) + 1 - self.capacity)

        step = Step(len(self.steps), values, stream, previous.episode if previous else Episode())
        step.lacks_next_obs = lacks_next_obs
        counted = [s.priority for s in self.stored if s.given or s.had_nothing_to_inherit]
        if any(s.given for s in self.stored) and max(counted) > 0:
            step.priority = max(counted)
        else:
            step.had_nothing_to_inherit = True
        step.episode.steps.append(step)
        step.episode.cut = False
        step.episode.ended = bool(values["terminated"] or values["truncated"])
        stream.append(step)
        self.steps.append(step)
        if priority is not None:
            self.update_priorities([step.id], [priority])
        return step.id

    def end_episodes(self, matches):
        for name, stream in self.streams.items():
            if stream and matches(name):
                stream[-1].episode.ended = True

    def cut_episodes(self, matches):
        for name, stream in self.streams.items():
            if stream and matches(name) and not stream[-1].episode.ended:
                stream[-1].episode.ended = stream[-1].episode.cut = True

    def resume(self):
        for step in self.steps:
            step.episode.cut |= not step.episode.ended

    def still_stored(self, ids, values):
        self.stale_updates += sum(0 <= id < self.tail for id in ids)
        pairs = zip(ids, values, strict=True)
        return [(self.steps[id], value) for id, value in pairs if id >= self.tail]

    def update_priorities(self, ids, errors):
        applied = self.still_stored(ids, errors)
        for step, error in applied:
            step.priority, step.given = max(abs(error) + self.eps, self.floor), True
        return len(applied)

    def retire(self, ids):
        steps = {self.steps[id] for id in ids if id >= self.tail}
        count = sum(self.allows(step, needs_next_obs=False) for step in steps)
        for step in steps:
            step.retired = True
        return count

    def allows(self, step, needs_next_obs=True):
        is_used_up = self.max_uses is not None and step.uses >= self.max_uses
        return not (step.retired or is_used_up or (needs_next_obs and step.is_absent))

    def probabilities(self, sampler, needs_next_obs=True):
        allowed = [step for step in self.stored if self.allows(step, needs_next_obs)]
        masses = dict.fromkeys((step.id for step in self.stored), 0.0)
        masses |= {step.id: step.priority**sampler.alpha for step in allowed if step.priority}
        if isinstance(sampler, relive.RankPrioritized):
            ranked = sorted(allowed, key=lambda step: (step.priority, step.id), reverse=True)
            masses |= {step.id: rank**-sampler.alpha for rank, step in enumerate(ranked, 1)}
        total = sum(masses.values())
        return {id: mass / total if total else 0.0 for id, mass in masses.items()}

    def as_read(self, step, needs_next_obs=True):
        """The step before an absent one is read as truncated."""
        last = step.episode.steps[-1]
        is_before = needs_next_obs and last.is_absent and step.episode.steps[-2:-1] == [step]
        if is_before and not step.values["terminated"]:
            return step.values | {"truncated": np.True_}
        return step.values

    def window(self, id, n_step, needs_next_obs=True):
        window = []
        for step in self.steps[id].episode.steps:
            if step.id >= id:
                window.append(values := self.as_read(step, needs_next_obs))
                if len(window) == n_step or values["terminated"] or values["truncated"]:
                    break
        return window

    def shifted(self, id, offset, needs_next_obs=False):
        """The step at this distance or the nearest to it, and whether that is only the nearest."""
        steps = self.stored_part(self.steps[id].episode.steps)
        steps = [s for s in steps if s.id == id or not (needs_next_obs and s.is_absent)]
        wanted = steps.index(self.steps[id]) + offset
        return steps[min(max(wanted, 0), len(steps) - 1)], not 0 <= wanted < len(steps)

    def observation_at(self, id, offset, needs_next_obs):
        """As `shifted`, along the episode's observations. The final one counts if it is known."""
        step, is_pad = self.shifted(id, offset, needs_next_obs)
        if not is_pad or offset < 0 or step.lacks_next_obs:
            return step.values["obs"], is_pad
        return step.values["next_obs"], self.shifted(id, offset - 1, needs_next_obs)[1]

    def next_observation_at(self, id, offset):
        """As `observation_at`, counted from the observation that this step leads to."""
        step, is_pad = self.shifted(id, offset, True)
        if is_pad and offset < 0:
            return step.values["obs"], self.shifted(id, offset + 1, True)[1]
        if step.lacks_next_obs:
            return self.observation_at(step.id, 0, True)[0], True
        return step.values["next_obs"], is_pad

    def update(self, ids, name, values):
        applied = self.still_stored(ids, values)
        for step, value in applied:
            step.values = step.values | {name: value}
        return len(applied)

    def stored_part(self, steps):
        return [step for step in steps if step.id >= self.tail]

    def whole_episodes(self):
        starts = [step for step in self.stored if step is step.episode.steps[0]]
        return [
            step.episode.steps for step in starts if step.episode.ended and not step.episode.cut
        ]

    def drawable_episodes(self, needs_next_obs=True):
        """Each as the steps that such a draw has of it."""
        free = [s for s in self.whole_episodes() if all(self.allows(one, False) for one in s)]
        present = ([one for one in steps if self.allows(one, needs_next_obs)] for steps in free)
        return [steps for steps in present if steps]

    def set_flags(self, id, **flags):
        step = self.steps[id]
        was_flagged = step.values["terminated"] or step.values["truncated"]
        values = step.values = step.values | {name: np.bool_(flags[name]) for name in flags}
        if step is not step.episode.steps[-1]:
            return
        if any(flags.values()):
            step.episode.ended, step.episode.cut = True, False
        elif was_flagged and step.episode.ended and not values["terminated"]:
            values["truncated"] = np.True_

    def sequence(self, anchor, burn_in, length, cross_episodes, align="departure"):
        """The steps around an anchor, with None for padding and an episode for its opening row."""
        step = self.steps[anchor]
        run = []
        for other in self.stored_part(step.stream if cross_episodes else step.episode.steps):
            has_opening = align == "arrival" and other is other.episode.steps[0]
            if other is step:
                at = len(run)
            run += [None] if other.is_absent else [other.episode, other] if has_opening else [other]
        return [run[i] if 0 <= i < len(run) else None for i in range(at - burn_in, at + length)]

    def sequence_row(self, step, gamma, n_step=1, transform=None):
        if step is None:
            return zeros_like(self.sequence_row(self.stored[0], gamma)) | {"id": np.int64(-1)}
        episode = step.episode
        return self.transition(step.id, n_step, gamma, transform) | {
            "valid": np.True_,
            "is_first": np.bool_(step is episode.steps[0]),
            "is_last": np.bool_(episode.ended and step is self.shifted(step.id, 2**40, True)[0]),
        }

    def arrival_row(self, entry, gamma, n_step=1, transform=None):
        is_opening = isinstance(entry, Episode)
        row = self.sequence_row(None if is_opening else entry, gamma, n_step, transform)
        row |= {"obs": row.pop("next_obs"), "is_first": np.bool_(is_opening)}
        return row | {"obs": entry.steps[0].values["obs"], "valid": np.True_} if is_opening else row

    def goal_steps(self, id, strategy):
        episode = [
            s for s in self.stored_part(self.steps[id].episode.steps) if not s.lacks_next_obs
        ]
        future = [step for step in episode if step.id >= id]
        anywhere = [step for step in self.stored if not step.lacks_next_obs]
        return {"future": future, "final": episode[-1:], "episode": episode}.get(strategy, anywhere)

    def relabelled(self, id, goal, hindsight, n_step, gamma, transform=None):
        def ask(function, values, desired):
            info = {name: np.array([values[name]]) for name in ("cost", "next_mask")}
            return function(
                np.array([values["next_obs"]["achieved_goal"]]), np.array([desired]), info
            )[0]

        window = []
        for values in self.window(id, n_step):
            new = values | {"reward": np.float32(ask(hindsight.reward_fn, values, goal))}
            for name in ("obs", "next_obs"):
                new[name] = values[name] | {"desired_goal": goal}
            window.append(new)
            if hindsight.terminated_fn is None:
                continue
            if ask(hindsight.terminated_fn, values, goal):
                new["terminated"] = np.True_
                break
            old_goal = values["next_obs"]["desired_goal"]
            if values["terminated"] and ask(hindsight.terminated_fn, values, old_goal):
                new["terminated"], new["truncated"] = np.False_, np.True_
        return summarise(id, window, gamma, transform)

    def transition(self, id, n_step, gamma, transform=None, needs_next_obs=True):
        row = summarise(id, self.window(id, n_step, needs_next_obs), gamma, transform)
        if needs_next_obs and self.steps[id].is_absent:
            row["discount"] = np.float32("nan")
        return row


def summarise(id, window, gamma, transform=None):
    first, last = window[0], window[-1]
    rewards = [transform(step["reward"]) if transform else step["reward"] for step in window]
    row = {key: (last if key.startswith("next_") else first)[key] for key in first}
    return row | {
        "terminated": last["terminated"],
        "truncated": last["truncated"],
        "reward": np.float32(
            reduce(add, (gamma**i * np.float64(r) for i, r in enumerate(rewards)))
        ),
        "discount": np.float32(0 if last["terminated"] else gamma ** len(window)),
        "steps": np.int64(len(window)),
        "id": np.int64(id),
    }
