"""A state machine that makes the same calls on a buffer and on the naive model.

Rewards are small integers and gamma is a power of two, so returns must match bit for bit.
"""

import pickle
import sys
import tempfile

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
n_steps = st.sampled_from([1, 2, 3, 50])
rows_of_sequences = st.sampled_from(
    [("departure", 1), ("departure", 2), ("departure", 50)] + [("arrival", 1)] * 3
)
gammas = st.sampled_from([0.5, 1.0])
PLACEMENT = ("scratch_dir", "device", "shared")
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
]


def has_steps(machine):
    return machine.model.stored


def has_priorities(machine):
    return hasattr(machine.sampler, "alpha")


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([1, 2, 5, 8, 9, 13, 70]),
        sampler=st.sampled_from(SAMPLERS),
        check_continuity=st.sampled_from([True, True, False]),
        reward_shape=st.sampled_from([(), (2,)]),
        seed=st.integers(0, 100),
        laps=st.sampled_from([0, 1.5, 2.3]),
    )
    def start(self, capacity, sampler, check_continuity, reward_shape, seed, laps):
        self.sampler, self.reward_shape = sampler, reward_shape
        self.rng = np.random.default_rng(seed)
        options = {"sampler": sampler, "check_continuity": check_continuity, "seed": seed}
        self.buffer = relive.Buffer(capacity, **options, **self.storage_options())
        rule = getattr(sampler, "eps", 0), getattr(sampler, "floor", sys.float_info.min)
        self.model = Model(capacity, check_continuity, *rule)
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

    def saved_and_loaded(self, placement):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(f"{folder}/file")
            return relive.Buffer.load(f"{folder}/file", **placement)

    @rule(pickled=st.booleans())
    def resume_from_a_checkpoint(self, pickled):
        """The other writer is gone, and with `check_continuity` off so are all open episodes."""
        saved, old_writer = self.writers
        placement = {k: v for k, v in self.storage_options().items() if k in PLACEMENT and v}
        self.buffer = self.saved_and_loaded(placement)
        if pickled and not placement:
            self.buffer = pickle.loads(pickle.dumps(saved))
        self.model.resume()
        self.model.end_episodes(lambda name: name[0] == 1 or not self.model.check_continuity)
        self.writers = [self.buffer, self.buffer.writer()]
        self.generations[1] += 1
        if self.can_draw(2):
            assert_same(self.read(self.buffer.sample(2)), self.read(saved.sample(2)))
        assert self.buffer.stats().sampled == saved.stats().sampled
        old_writer.close()
        saved.close()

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

    def drawable(self):
        if isinstance(self.sampler, relive.PerEpisode):
            return [step.id for steps in self.model.whole_episodes() for step in steps]
        return [step.id for step in self.model.stored if step.priority > 0]

    def can_draw(self, size, fits=lambda id: True):
        distinct = self.sampler == relive.Uniform(replace=False)
        return sum(map(fits, self.drawable())) >= (size if distinct else 1)

    def why_no_draw(self, size):
        if not self.model.stored:
            return "the buffer is empty"
        if isinstance(self.sampler, relive.PerEpisode):
            return "no episode has ended and is stored whole"
        if self.sampler == relive.Uniform(replace=False):
            return f"can't draw {size} distinct steps: the buffer holds {len(self.model.stored)}$"
        return "every stored step has priority 0"

    def check_draw(self, ids, batch):
        """Checks the drawn ids and their weights, and removes those from the batch."""
        assert set(ids) <= set(self.drawable())
        if self.sampler == relive.Uniform(replace=False):
            assert len(set(ids)) == len(ids)
        if isinstance(self.sampler, relive.PerEpisode):
            episodes = [self.model.steps[id].episode for id in ids]
            assert episodes[::2] == episodes[1::2]
        weights = np.ones(len(ids))
        if has_priorities(self):
            chances = self.model.probabilities(self.sampler)
            drawn = np.array([chances[id] for id in ids])
            among = drawn if self.sampler.normalize == "batch" else chances.values()
            weights = (drawn / min(filter(None, among))) ** -self.sampler.beta
            np.testing.assert_allclose(batch.pop("probability"), drawn, rtol=1e-6)
        np.testing.assert_allclose(batch.pop("weight"), weights, rtol=1e-6)

    @rule(size=st.sampled_from([2, 6]), n_step=n_steps, gamma=gammas, clip=st.booleans())
    def sample(self, size, n_step, gamma, clip):
        transform = np.sign if clip else None
        options = {"n_step": n_step, "gamma": gamma, "reward_transform": transform}
        if not self.can_draw(size):
            with pytest.raises(relive.NotEnoughData, match=self.why_no_draw(size)):
                self.buffer.sample(size, **options)
            return
        batch = self.read(self.buffer.sample(size, **options))
        self.check_draw(batch["id"].tolist(), batch)
        rows = [self.model.transition(id, n_step, gamma, transform) for id in batch["id"]]
        assert_same(batch, stack(rows))

    @rule(
        size=st.sampled_from([2, 4]),
        burn_in=st.integers(0, 2),
        length=st.integers(1, 4),
        cross_episodes=st.booleans(),
        pad=st.booleans(),
        rows=rows_of_sequences,
        clip=st.booleans(),
    )
    def sample_sequences(
        self, size, burn_in, length, cross_episodes, pad, rows=("departure", 1), clip=False
    ):
        align, n_step = rows
        transform = (lambda reward: np.sign(reward) + 2) if clip else None  # padding must stay 0
        options = {"burn_in": burn_in, "cross_episodes": cross_episodes, "pad": pad, "align": align}
        options |= {"n_step": n_step, "gamma": 0.5, "reward_transform": transform}

        def around(anchor):
            return self.model.sequence(anchor, burn_in, length, cross_episodes, align)

        def draw():
            return self.read(self.buffer.sample_sequences(size, length, **options))

        if not self.can_draw(size, lambda id: pad or all(around(id))):
            cause = f"pad=False needs .* full window of {burn_in + length} steps"
            if pad or not self.drawable():
                cause = self.why_no_draw(size)
            with pytest.raises(relive.NotEnoughData, match=cause):
                draw()
            return
        batch = draw()
        anchors = batch.pop("anchor_id").tolist()
        self.check_draw(anchors, batch)
        assert pad or batch["valid"].all()
        row = self.model.arrival_row if align == "arrival" else self.model.sequence_row
        runs = [stack([row(step, 0.5, n_step, transform) for step in around(id)]) for id in anchors]
        assert_same(batch, stack(runs))
        again = self.read(self.buffer.get_sequences(anchors, length, **options))
        assert_same({key: again[key] for key in batch}, batch)

    def check_episode(self, batch, steps):
        batch = self.read(batch)
        batch.pop("weight"), batch.pop("probability", None)
        assert_same(batch, stack([self.model.transition(step.id, 2, 0.5) for step in steps]))

    @rule(count=st.integers(1, 3), replace=st.booleans())
    def sample_episodes(self, count, replace):
        whole = {steps[0].id: steps for steps in self.model.whole_episodes()}
        if len(whole) < (1 if replace else count):
            cause = f"can't draw {count} distinct episodes: the buffer holds {len(whole)} whole"
            if not whole:
                cause = "no episode has ended" if self.buffer.schema else "the buffer is empty"
            with pytest.raises(relive.NotEnoughData, match=cause):
                self.buffer.sample_episodes(count, replace=replace)
            return
        episodes = self.buffer.sample_episodes(count, replace=replace, n_step=2, gamma=0.5)
        assert len(episodes) == count
        for episode in episodes:
            first = int(episode.id[0])
            self.check_episode(episode, whole[first] if replace else whole.pop(first))

    @precondition(lambda self: self.model.whole_episodes())
    @rule(count=st.integers(1, 3), length=st.sampled_from([None, 80]), n_step=n_steps)
    def sample_padded_episodes(self, count, length, n_step):
        whole = {steps[0].id: steps for steps in self.model.whole_episodes()}
        options = {"length": length, "replace": count > len(whole), "n_step": n_step, "gamma": 0.5}
        batch = self.read(self.buffer.sample_padded_episodes(count, **options))
        take = whole.get if options["replace"] else whole.pop
        episodes = [take(id) for id in batch.pop("anchor_id").tolist()]
        assert batch.pop("weight").tolist() == [1] * count
        width = length or max(map(len, episodes))
        padding = self.model.sequence_row(None, 0.5)
        rows = [[self.model.sequence_row(s, 0.5, n_step) for s in steps] for steps in episodes]
        assert_same(batch, stack([stack(run + [padding] * (width - len(run))) for run in rows]))

    @precondition(has_steps)
    @rule()
    def get_episode(self):
        step = self.rng.choice(self.model.stored)
        episode = self.buffer.get_episode(step.id, n_step=2, gamma=0.5)
        self.check_episode(episode, self.model.stored_part(step.episode.steps))

    @precondition(lambda self: self.can_draw(2))
    @rule(
        strategy=st.sampled_from(["future", "final", "episode", "random"]),
        ends_at_goal=st.booleans(),
        n_step=n_steps,
        clip=st.booleans(),
    )
    def sample_with_hindsight(self, strategy, ends_at_goal, n_step, clip):
        def reached(achieved, desired, info):
            return (achieved == desired).all(axis=1)

        def reward(achieved, desired, info):
            rewards = reached(achieved, desired, info) * 3 - info["cost"]
            return np.stack([rewards, -rewards], 1) if self.reward_shape else rewards

        ending = reached if ends_at_goal else None
        hindsight = relive.Hindsight(reward, strategy=strategy, terminated_fn=ending)
        window = n_step, 0.5, np.sign if clip else None
        options = dict(zip(("n_step", "gamma", "reward_transform"), window, strict=True))
        size = 8 if self.can_draw(8) else 2
        batch = self.read(self.buffer.sample(size, hindsight=hindsight, **options))
        self.check_draw(batch["id"].tolist(), batch)
        rows = []
        goals = batch["obs"]["desired_goal"]
        for id, goal, relabelled in zip(batch["id"], goals, batch.pop("relabelled"), strict=True):
            if relabelled:
                steps = self.model.goal_steps(id, strategy)
                assert goal in [step.values["next_obs"]["achieved_goal"] for step in steps]
                rows.append(self.model.relabelled(id, goal, hindsight, *window))
            else:
                rows.append(self.model.transition(id, *window))
        assert_same(batch, stack(rows))

    @precondition(has_steps)
    @rule(name=st.sampled_from(["cost", "reward"]))
    def update(self, name):
        ids, shape = self.some_ids(6), self.reward_shape if name == "reward" else ()
        values = self.rng.integers(0, 3, (6, *shape)).astype(np.float32)
        applied = self.buffer.update(ids.reshape(2, 3), **{name: values.reshape(2, 3, *shape)})
        assert applied == self.model.update(ids, name, values)

    @precondition(has_steps)
    @rule(stream=streams, at_random=st.booleans())
    def terminate(self, stream, at_random):
        newest = self.model.stored_part(self.model.streams.get(self.name(0, stream), []))[-1:]
        step = newest[0] if newest and not at_random else self.rng.choice(self.model.stored)
        reward = np.full((2, *self.reward_shape), -1, np.float32)
        if step is not step.episode.steps[-1]:
            with pytest.raises(ValueError, match=f"id {step.id} is in the middle of its episode"):
                self.buffer.update([-1, step.id], reward=reward, terminated=True)
            return
        assert self.buffer.update([-1, step.id], reward=reward, terminated=True) == 1
        self.model.update([step.id], "reward", reward[:1])
        self.model.terminate(step.id)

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
        if not ids:
            return
        batch = self.read(self.buffer.get(ids, n_step=3, gamma=0.5))
        assert (batch.pop("weight") == 1).all()
        if has_priorities(self):
            assert self.buffer.priorities(ids).tolist() == [s.priority for s in model.stored]
            self.check_probabilities(batch.pop("probability"))
        assert_same(batch, stack([model.transition(id, 3, 0.5) for id in ids]))

    def check_probabilities(self, given):
        expected = list(self.model.probabilities(self.sampler).values())
        np.testing.assert_allclose(given, expected, rtol=1e-6)
