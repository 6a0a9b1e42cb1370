"""The half of the state machine that makes the same changes to a buffer and to the naive model.

Rewards are small integers and gamma is a power of two, so returns must match bit for bit.
"""

import sys

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import relive
from support.helpers import assert_same
from support.model import Model, stack

streams = st.integers(0, 2)
writers = st.integers(0, 1)
errors = st.sampled_from([0.0, 0.25, -2.0, 3.0, 50.0])
priorities = st.none() | errors
# What happens in a step. "jump" is a reset that no flag announces.
events = st.sampled_from(["go"] * 7 + ["jump", "terminated", "truncated", "both"])
SAMPLERS = [
    relive.Uniform(),
    relive.Uniform(replace=False),
    relive.Prioritized(alpha=0.5, beta=1, eps=0),
    relive.Prioritized(alpha=1, beta=0.5, eps=0.25, normalize="buffer"),
    relive.Prioritized(alpha=0.4, beta=0, floor=1),
    relive.PerEpisode(2),
    relive.RankPrioritized(),
    relive.RankPrioritized(alpha=1, beta=1, normalize="buffer"),
    relive.Recent(3),
    relive.Shuffled(),
    relive.Oldest(),
]


def has_steps(machine):
    return machine.model.stored


def has_priorities(machine):
    return hasattr(machine.sampler, "alpha")


class ChangingMachine(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([1, 2, 5, 8, 9, 13, 70]),
        sampler=st.sampled_from(SAMPLERS),
        check_continuity=st.sampled_from([True, True, False]),
        reward_shape=st.sampled_from([(), (2,)]),
        seed=st.integers(0, 100),
        laps=st.sampled_from([0, 1.5, 2.3]),
        max_uses=st.sampled_from([None] * 4 + [1, 3]),
    )
    def start(self, capacity, sampler, check_continuity, reward_shape, seed, laps, max_uses=None):
        self.sampler, self.reward_shape = sampler, reward_shape
        self.rng = np.random.default_rng(seed)
        options = {"sampler": sampler, "check_continuity": check_continuity, "seed": seed}
        self.buffer = relive.Buffer(
            capacity, **options, max_uses=max_uses, **self.storage_options()
        )
        rule = getattr(sampler, "eps", 0), getattr(sampler, "floor", sys.float_info.min)
        self.model = Model(capacity, check_continuity, *rule, max_uses)
        self.writers = [self.buffer, self.buffer.writer()]
        self.generations = [0, 0]
        self.current_obs = {}
        for _ in range(int(laps * capacity)):
            event = self.rng.choice(["go"] * 8 + ["jump", "terminated", "truncated"])
            self.add(0, int(self.rng.integers(3)), event, None, False)

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()

    def storage_options(self):
        return {}

    def new_obs(self, previous):
        rng = self.rng
        return {
            "achieved_goal": rng.integers(0, 3, 1).astype(np.float32),
            "desired_goal": rng.integers(0, 3, 1).astype(np.float32),
            "body": (rng.integers(0, 255, (2, 3), np.uint8), np.float64(rng.random())),
        }

    def name(self, writer, stream):
        return writer, self.generations[writer], stream

    def next_step(self, writer, stream, event):
        name, rng = self.name(writer, stream), self.rng
        obs = self.current_obs.pop(name, None)
        if obs is None or event == "jump":
            obs = self.new_obs(None)
        values = {
            "obs": obs,
            "action": np.int64(rng.integers(9)),
            "reward": rng.integers(-4, 5, self.reward_shape).astype(np.float32),
            "next_obs": self.new_obs(obs),
            "terminated": np.bool_(event in ("terminated", "both")),
            "truncated": np.bool_(event in ("truncated", "both")),
            "cost": np.float32(rng.integers(3)),
            "next_mask": rng.random(3) < 0.5,
        }
        # Sometimes the next episode starts where this one ended, and only the flag parts them.
        if event in ("go", "jump") or rng.random() < 0.3:
            self.current_obs[name] = values["next_obs"]
        return values

    def priority_for(self, priority):
        return priority if has_priorities(self) else None

    def given(self, values):
        """Values in the form in which they are handed to the buffer."""
        return values

    def read(self, batch):
        """A batch as a dict of NumPy arrays."""
        return dict(batch)

    @rule(writer=writers, stream=streams, event=events, priority=priorities, plain=st.booleans())
    def add(self, writer, stream, event, priority, plain):
        values, priority = self.next_step(writer, stream, event), self.priority_for(priority)
        given = (
            values | {"terminated": [float(values["terminated"])]} if plain else self.given(values)
        )
        id = self.writers[writer].add(**given, stream=stream, priority=priority)
        assert id == self.model.add(self.name(writer, stream), values, priority)

    @rule(writer=writers, stream=streams, terminated=st.booleans(), before=st.integers(0, 3))
    def add_a_last_row(self, writer, stream, terminated, before):
        for _ in range(before):
            self.add(writer, stream, "go", None, False)
        values = self.next_step(writer, stream, "terminated" if terminated else "truncated")
        id = self.writers[writer].add(**self.given(values) | {"next_obs": None}, stream=stream)
        assert id == self.model.add(self.name(writer, stream), values | {"next_obs": None})

    @rule(
        writer=writers,
        rows=st.lists(st.tuples(streams, events, errors), min_size=1, max_size=12),
        with_priorities=st.booleans(),
        container=st.sampled_from([list, np.array]),
    )
    def add_batch(self, writer, rows, with_priorities, container):
        steps = [self.next_step(writer, stream, event) for stream, event, _ in rows]
        given = self.priority_for([row[2] for row in rows] if with_priorities else None)
        ids = self.writers[writer].add_batch(
            **self.given(stack(steps)),
            streams=container([row[0] for row in rows]),
            priority=given and container(given),
        )
        assert ids.tolist() == [
            self.model.add(self.name(writer, stream), values, given and error)
            for (stream, _, error), values in zip(rows, steps, strict=True)
        ]

    @rule(
        writer=writers,
        stream=streams,
        rows=st.lists(events, min_size=1, max_size=20),
        priority=priorities,
    )
    def extend(self, writer, stream, rows, priority):
        steps = [self.next_step(writer, stream, event) for event in rows]
        priority = self.priority_for(priority)
        ids = self.writers[writer].extend(
            **self.given(stack(steps)), stream=stream, priority=priority
        )
        name = self.name(writer, stream)
        assert ids.tolist() == [self.model.add(name, values, priority) for values in steps]

    @rule(writer=writers, fault=st.sampled_from(["reward", "stream", "shape"]))
    def refused_batch(self, writer, fault):
        steps = stack([self.next_step(writer, 99, "go") for _ in range(3)])
        if fault == "reward":
            steps["reward"][-1] = np.nan
        elif fault == "shape":
            steps["cost"] = steps["cost"][:2]
        cause = {
            "reward": "reward: expected finite values, got nan in row 2",
            "stream": "stream: expected a number from 0 to .* got -1",
            "shape": r"cost: expected shape \(3,\), got \(2,\)",
        }[fault]
        with pytest.raises(relive.SchemaError, match=cause):
            self.writers[writer].add_batch(**steps, streams=[0, 1, -1 if fault == "stream" else 2])

    @rule(writer=writers, stream=st.none() | streams)
    def end_episode(self, writer, stream):
        self.writers[writer].end_episode(stream)
        self.model.end_episodes(lambda name: name[0] == writer and stream in (None, name[2]))

    @rule(explicitly=st.booleans())
    def replace_writer(self, explicitly):
        if explicitly:
            self.writers[1].close()
        self.writers[1] = self.buffer.writer()
        self.generations[1] += 1
        self.model.cut_episodes(lambda name: name[0] == 1)

    @precondition(has_steps)
    @rule(count=st.integers(-2, 3), everything=st.sampled_from([False] * 4 + [True]))
    def drop(self, count, everything):
        model = self.model
        if everything:
            self.buffer.clear()
            model.end_episodes(lambda name: True)
            model.tail = len(model.steps)
        else:
            id = min(max(model.tail + count, 0), len(model.steps))
            assert self.buffer.drop_before(id) == max(id - model.tail, 0)
            model.tail = max(id, model.tail)

    def some_ids(self, count):
        """Stored, evicted and padding ids, with duplicates."""
        return self.rng.integers(max(self.model.tail - 3, -1), len(self.model.steps), count)

    @precondition(lambda self: has_steps(self) and has_priorities(self))
    @rule(values=st.lists(errors, min_size=1, max_size=8))
    def update_priorities(self, values):
        ids = self.some_ids(len(values))
        assert self.buffer.update_priorities(ids, values) == self.model.update_priorities(
            ids, values
        )

    @precondition(has_steps)
    @rule(count=st.sampled_from([1, 1, 2, 9]))
    def retire(self, count):
        ids = self.some_ids(count)
        assert self.buffer.retire(ids) == self.model.retire(ids)

    @precondition(has_steps)
    @rule(name=st.sampled_from(["cost", "reward", "action"]))
    def update(self, name):
        ids, shape = self.some_ids(6), self.reward_shape if name == "reward" else ()
        values = self.rng.integers(0, 3, (6, *shape)).astype(np.int64 if name == "action" else "f4")
        applied = self.buffer.update(ids.reshape(2, 3), **{name: values.reshape(2, 3, *shape)})
        assert applied == self.model.update(ids, name, values)

    @precondition(has_steps)
    @rule(
        stream=streams,
        where=st.sampled_from(["newest", "last", "anywhere"]),
        flags=st.dictionaries(
            st.sampled_from(["terminated", "truncated"]), st.booleans(), min_size=1
        ),
    )
    def set_flags(self, stream, where, flags):
        newest = self.model.stored_part(self.model.streams.get(self.name(0, stream), []))[-1:]
        step = newest[0] if newest and where == "newest" else self.rng.choice(self.model.stored)
        step = step.episode.steps[-1] if where == "last" else step
        reward = np.full((2, *self.reward_shape), -1, np.float32)
        assert self.buffer.update([-1, step.id], reward=reward, **flags) == 1
        self.model.update([step.id], "reward", reward[:1])
        self.model.set_flags(step.id, **flags)

    @invariant()
    def lists_the_whole_episodes(self):
        whole, listed = self.model.whole_episodes(), self.buffer.episodes()
        assert self.buffer.num_episodes == len(whole)
        assert listed.first_id.tolist() == [steps[0].id for steps in whole]
        assert listed.length.tolist() == [len(steps) for steps in whole]
        totals = [sum(step.values["reward"] for step in steps).tolist() for steps in whole]
        assert listed.total_reward.tolist() == totals

    @invariant()
    def holds_what_the_model_holds(self):
        model, stats = self.model, self.buffer.stats()
        ids = [step.id for step in model.stored]
        assert self.buffer.ids().tolist() == ids
        assert (len(self.buffer), stats.size, stats.added) == (len(ids), len(ids), len(model.steps))
        assert (stats.breaks, stats.episodes) == (model.breaks, model.episodes_ended)
        assert stats.stale_updates == model.stale_updates
        assert stats.drawable == sum(model.allows(step, False) for step in model.stored)
        if not ids:
            return
        batch = self.read(self.buffer.get(ids, n_step=3, gamma=0.5))
        assert batch.pop("weight").tolist() == [not step.is_absent for step in model.stored]
        if model.max_uses:
            assert batch.pop("uses").tolist() == [step.uses for step in model.stored]
        if has_priorities(self):
            assert self.buffer.priorities(ids).tolist() == [s.priority for s in model.stored]
            self.check_probabilities(batch.pop("probability"))
        assert_same(batch, stack([model.transition(id, 3, 0.5) for id in ids]))

    def check_probabilities(self, given):
        expected = list(self.model.probabilities(self.sampler).values())
        np.testing.assert_allclose(given, expected, rtol=1e-6)
