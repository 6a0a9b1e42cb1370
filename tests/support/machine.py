"""A state machine that makes the same calls on a buffer and on the naive model: here, the draws."""

import pickle
import tempfile
from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

import relive
from support.changes import ChangingMachine, has_priorities, has_steps
from support.helpers import assert_same, unless_refused
from support.model import stack

n_steps = st.sampled_from([1, 2, 3, 50])
rows_of_sequences = st.sampled_from(
    [("departure", 1), ("departure", 2), ("departure", 50)] + [("arrival", 1)] * 3
)
gammas = st.sampled_from([0.5, 1.0])
PLACEMENT = ("scratch_dir", "device", "shared")
DISTINCT = relive.Uniform(replace=False), relive.Oldest()


class BufferMachine(ChangingMachine):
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
            assert_same(batch := self.read(self.buffer.sample(2)), self.read(saved.sample(2)))
            self.check_draw(batch["id"].tolist(), batch)
        assert self.buffer.stats().sampled == saved.stats().sampled
        old_writer.close()
        saved.close()

    def drawable(self, needs_next_obs=True):
        model = self.model
        if isinstance(self.sampler, relive.PerEpisode):
            return [step.id for steps in model.drawable_episodes(needs_next_obs) for step in steps]
        return [s.id for s in model.stored if s.priority > 0 and model.allows(s, needs_next_obs)]

    def can_draw(self, size, fits=lambda id: True, needs_next_obs=True):
        """Whether a draw is sure to succeed. If not, it fails, or is up to luck."""
        steps = [self.model.steps[id] for id in self.drawable(needs_next_obs) if fits(id)]
        if self.sampler in DISTINCT:
            return len(steps) >= size
        if not (most := self.model.max_uses):
            return bool(steps)
        if isinstance(self.sampler, relive.PerEpisode):
            return bool(steps) and all(step.uses + size <= most for step in steps)
        return sum(most - step.uses for step in steps) >= size

    def try_draw(self, size, draw, fits=lambda id: True, needs_next_obs=True):
        """The batch, or None if the draw has rightly failed."""
        # Whether an episode's uses last for a batch depends on which of its steps are drawn.
        by_luck = self.model.max_uses and isinstance(self.sampler, relive.PerEpisode)
        can_draw = self.can_draw(size, fits, needs_next_obs)
        if can_draw:
            return self.read(draw())
        with unless_refused(relive.NotEnoughData, self.why_no_draw(size, needs_next_obs)):
            batch = self.read(draw())
            assert by_luck
            return batch
        return None

    def why_no_draw(self, size, needs_next_obs):
        model = self.model
        allowed = sum(model.allows(step, needs_next_obs) for step in model.stored)
        if not model.stored:
            return "the buffer is empty"
        if not allowed:
            return "are retired"
        if self.drawable(needs_next_obs):
            too_few = f"can't draw {size} distinct steps: the buffer holds {allowed}\\b"
            return f"pad=False needs .* full window|uses (ran out|left)|{too_few}"
        if isinstance(self.sampler, relive.PerEpisode):
            return "holds a retired step" if model.whole_episodes() else "no episode has ended"
        return "step has priority 0"

    def check_draw(self, ids, batch, needs_next_obs=True, fits=lambda id: True):
        """Checks the drawn ids, their weights and their uses, and removes those from the batch."""
        drawable = [id for id in self.drawable(needs_next_obs) if fits(id)]
        assert set(ids) <= set(drawable)
        if self.sampler in DISTINCT:
            assert len(set(ids)) == len(ids)
        if self.sampler == relive.Oldest():
            assert ids == drawable[: len(ids)]
        if isinstance(self.sampler, relive.PerEpisode) and not self.model.max_uses:
            episodes = [self.model.steps[id].episode for id in ids]
            assert episodes[::2] == episodes[1::2]
        weights = np.ones(len(ids))
        if has_priorities(self):
            chances = self.model.probabilities(self.sampler, needs_next_obs)
            drawn = np.array([chances[id] for id in ids])
            among = drawn if self.sampler.normalize == "batch" else chances.values()
            weights = (drawn / min(filter(None, among))) ** -self.sampler.beta
            np.testing.assert_allclose(batch.pop("probability"), drawn, rtol=1e-6)
        np.testing.assert_allclose(batch.pop("weight"), weights, rtol=1e-6)
        self.count_uses(ids, batch)

    def count_uses(self, ids, batch):
        if not self.model.max_uses:
            return
        for id, uses in zip(ids, batch.pop("uses"), strict=True):
            self.model.steps[id].uses += 1
            assert uses == self.model.steps[id].uses <= self.model.max_uses

    @rule(size=st.sampled_from([2, 6]), n_step=n_steps, gamma=gammas, clip=st.booleans())
    def sample(self, size, n_step, gamma, clip):
        transform = np.sign if clip else None
        options = {"n_step": n_step, "gamma": gamma, "reward_transform": transform}
        if (batch := self.try_draw(size, lambda: self.buffer.sample(size, **options))) is None:
            return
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

        def fits(anchor):
            return pad or all(around(anchor))

        draw = partial(self.buffer.sample_sequences, size, length, **options)
        if (batch := self.try_draw(size, draw, fits)) is None:
            return
        anchors = batch.pop("anchor_id").tolist()
        self.check_draw(anchors, batch, fits=fits)
        assert pad or batch["valid"].all()
        row = self.model.arrival_row if align == "arrival" else self.model.sequence_row
        runs = [stack([row(step, 0.5, n_step, transform) for step in around(id)]) for id in anchors]
        assert_same(batch, stack(runs))
        again = self.read(self.buffer.get_sequences(anchors, length, **options))
        assert_same({key: again[key] for key in batch}, batch)

    @rule(
        offsets=st.lists(st.integers(-4, 4) | st.just(60), min_size=1, max_size=4),
        n_step=st.sampled_from([None, 1, 3]),
    )
    def sample_with_offsets(self, offsets, n_step):
        """Without gamma there is no `next_obs`, and so last rows are drawn too."""
        model, needs = self.model, n_step is not None
        of_steps = ["action", "next_mask"] + ["reward", "truncated"] * (not needs)
        named = dict.fromkeys(["obs", *of_steps], offsets) | {"obs/desired_goal": [0]}
        options = {"offsets": named} | ({"n_step": n_step, "gamma": 0.5} if needs else {})
        draw = partial(self.buffer.sample, 4, **options)
        if (batch := self.try_draw(4, draw, needs_next_obs=needs)) is None:
            return
        self.check_draw(batch["id"].tolist(), batch, needs)

        def row_of(id):
            row = model.transition(id, n_step or 1, 0.5, needs_next_obs=needs) | {"is_pad": {}}
            last = model.shifted(id, int(row["steps"]) - 1)[0].id
            for name in of_steps:
                found = [
                    model.shifted(last if name == "next_mask" else id, k, needs) for k in offsets
                ]
                row[name] = stack([step.values[name] for step, _ in found])
                row["is_pad"][name] = np.array([is_pad for _, is_pad in found])
            look_ups = {"obs": lambda offset: model.observation_at(id, offset, needs)}
            if needs:
                look_ups["next_obs"] = partial(model.next_observation_at, last)
            else:
                del row["next_obs"], row["discount"]
            for name, at in look_ups.items():
                row[name] = stack([at(offset)[0] for offset in offsets])
                row[name]["desired_goal"] = at(0)[0]["desired_goal"][None]
                row["is_pad"][name] = np.array([at(offset)[1] for offset in offsets])
                row["is_pad"][f"{name}/desired_goal"] = np.array([at(0)[1]])
            return row

        assert_same(batch, stack([row_of(id) for id in batch["id"].tolist()]))

    @precondition(has_steps)
    @rule()
    def locate_and_shift(self):
        model, ids = self.model, self.buffer.ids()
        offsets = self.rng.integers(-9, 10, ids.shape)
        found = [model.shifted(*pair) for pair in zip(ids.tolist(), offsets.tolist(), strict=True)]
        shifted, is_pad = self.buffer.shift(ids, offsets)
        assert list(zip(shifted, is_pad, strict=True)) == [(step.id, pad) for step, pad in found]
        for step, *place in zip(model.stored, *self.buffer.locate(ids), strict=True):
            steps = model.stored_part(step.episode.steps)
            assert place == [steps[0].id, steps.index(step), len(steps) - 1 - steps.index(step)]

    @precondition(has_steps)
    @rule(by_rule=st.booleans())
    def sample_a_selection(self, by_rule):
        model = self.model
        chosen = self.rng.choice([step.id for step in model.stored], 4)
        selection = self.buffer.select([*chosen, -1], seed=0)
        kept = [id for id in sorted(set(chosen)) if model.allows(model.steps[id], False)]
        assert selection.ids().tolist() == kept
        column = self.read(relive.Batch({"cost": selection.column("cost")}))["cost"]
        assert column.tolist() == [model.steps[id].values["cost"] for id in kept]
        if by_rule:
            selection = self.buffer.draw_by(lambda count, rng: rng.choice(chosen, count), seed=0)
        if not any(model.allows(model.steps[id]) for id in kept):
            with pytest.raises(relive.NotEnoughData, match=r"retired|no next_obs"):
                selection.sample(1)
            return
        batch = self.read(selection.sample(1, n_step=2, gamma=0.5))
        (id,) = batch["id"].tolist()
        assert id in kept
        assert model.allows(model.steps[id])
        assert batch.pop("weight") == 1
        self.count_uses([id], batch)
        assert_same(batch, stack([model.transition(id, 2, 0.5)]))

    def check_episode(self, batch, steps):
        batch.pop("probability", None)
        assert batch.pop("weight").tolist() == [not step.is_absent for step in steps]
        assert_same(batch, stack([self.model.transition(step.id, 2, 0.5) for step in steps]))

    def episode_draws_left(self, replace):
        """For the first id of each episode that can be drawn: its steps, and how often it can."""
        most = self.model.max_uses or 10**6
        return {
            steps[0].id: (steps, most - max(step.uses for step in steps) if replace else 1)
            for steps in self.model.drawable_episodes()
        }

    @rule(count=st.integers(1, 3), replace=st.booleans())
    def sample_episodes(self, count, replace):
        whole = self.episode_draws_left(replace)
        if sum(left for _, left in whole.values()) < count:
            cause = f"can't draw {count} distinct episodes: the buffer holds {len(whole)} whole"
            if not self.model.whole_episodes():
                cause = "no episode has ended" if self.buffer.schema else "the buffer is empty"
            elif not whole or replace:
                cause = "remaining uses ran out" if whole else "holds a retired step"
            with pytest.raises(relive.NotEnoughData, match=cause):
                self.buffer.sample_episodes(count, replace=replace)
            return
        episodes = self.buffer.sample_episodes(count, replace=replace, n_step=2, gamma=0.5)
        assert len(episodes) == count
        for episode in map(self.read, episodes):
            steps, _ = (whole.get if replace else whole.pop)(int(episode["id"][0]))
            self.count_uses([step.id for step in steps], episode)
            self.check_episode(episode, steps)

    @precondition(lambda self: self.model.drawable_episodes())
    @rule(count=st.integers(1, 3), length=st.sampled_from([None, 80]), n_step=n_steps)
    def sample_padded_episodes(self, count, length, n_step):
        whole = self.episode_draws_left(replace=True)
        count = min(count, sum(left for _, left in whole.values()))
        options = {"length": length, "replace": count > len(whole), "n_step": n_step, "gamma": 0.5}
        batch = self.read(self.buffer.sample_padded_episodes(count, **options))
        take = whole.get if options["replace"] else whole.pop
        episodes = [take(id)[0] for id in batch.pop("anchor_id").tolist()]
        assert batch.pop("weight").tolist() == [1] * count
        self.count_uses([steps[0].id for steps in episodes], batch)
        for step in (step for steps in episodes for step in steps[1:]):
            step.uses += bool(self.model.max_uses)
        width = length or max(map(len, episodes))
        padding = self.model.sequence_row(None, 0.5)
        rows = [[self.model.sequence_row(s, 0.5, n_step) for s in steps] for steps in episodes]
        assert_same(batch, stack([stack(run + [padding] * (width - len(run))) for run in rows]))

    @precondition(has_steps)
    @rule()
    def get_episode(self):
        step = self.rng.choice(self.model.stored)
        episode = self.read(self.buffer.get_episode(step.id, n_step=2, gamma=0.5))
        episode.pop("uses", None)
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
                last = self.model.shifted(id, len(self.model.window(id, n_step)) - 1)[0]
                assert not last.lacks_next_obs
                steps = self.model.goal_steps(id, strategy)
                assert goal in [step.values["next_obs"]["achieved_goal"] for step in steps]
                rows.append(self.model.relabelled(id, goal, hindsight, *window))
            else:
                rows.append(self.model.transition(id, *window))
        assert_same(batch, stack(rows))
