"""A writer's adds are refused once its steps show a bug of the collection loop."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import relive
from support.devices import DEVICE
from support.loops import make_env, single_loop, vector_loop
from support.systems import shared

RESETS, TIMEOUTS = "rows that only reset an env", "is the next episode's start"
ALIASED = "one array, which the env overwrites"
FAULTS = {"NextStep": RESETS, "SameStep": TIMEOUTS}
STORAGES = [{}, {"compress": True}, {"device": DEVICE}, shared({"shared": True})]


def refused(fault):
    return pytest.raises(relive.SchemaError, match=f"{fault}.*check_collection=False")


def episodes(count, length, mode, size=2, seed=0):
    """The columns of a walk from random starts. With no `mode` they are right."""
    rng = np.random.default_rng(seed)
    states = 0.01 * rng.normal(size=(count + 1, length + 1, size)).cumsum(axis=1)
    states += rng.normal(size=(count + 1, 1, size))
    if mode is None:
        obs, next_obs = states[:-1, :-1].reshape(-1, size), states[:-1, 1:].reshape(-1, size)
    else:
        chain = (states if mode == "NextStep" else states[:, :-1]).reshape(-1, size)
        obs, next_obs = chain[: -length - 1], chain[1:-length]
    time = np.arange(len(obs)) % (length + (mode == "NextStep"))
    return obs, time, 1.0 * (time < length), next_obs, time < 0, time == length - 1


def add_each(writer, columns):
    for step in zip(*columns, strict=True):
        writer.add(*step)


def overwrite(writer, state, steps, nest=lambda state, t: state, every=1):
    for t in range(steps):
        obs = nest(state, t)
        state[:] += t % every == 0
        writer.add(obs, 0, 1.0, nest(state, t + 1), False, False)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4"])
@pytest.mark.parametrize("options", [{}, {"device": DEVICE}, {"check_continuity": False}])
def test_reset_rows_are_refused(name, options):
    buffer = relive.Buffer(700, **options)
    with refused(RESETS):
        vector_loop(buffer, partial(make_env, name, 40), "NextStep", 600, plain=True)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("MountainCar-v0", None), ("Pendulum-v1", 2), ("Taxi-v4", 30), ("HalfCheetah-v5", 20)],
)
def test_timeouts_that_lead_to_the_next_start_are_refused(name, limit):
    with refused(TIMEOUTS):
        vector_loop(
            relive.Buffer(9999), partial(make_env, name, limit), "SameStep", 1100, plain=True
        )


def test_reset_rows_are_refused_through_add():
    class Resets(gym.wrappers.Autoreset):
        def step(self, action):
            return *super().step(action)[:4], {"goes_on": True}

    with refused(RESETS):
        single_loop(relive.Buffer(700), Resets(gym.make("CartPole-v1")), 2100)


@pytest.mark.parametrize("mode", FAULTS)
@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_resets_are_found_in_frame_stacks(mode, options):
    def make():
        env = make_env("Pendulum-v1", 20)
        return gym.wrappers.FrameStackObservation(env, 4)

    with refused(FAULTS[mode]):
        vector_loop(relive.Buffer(999, frame_stack=4, **options), make, mode, 1100, plain=True)


@pytest.mark.parametrize("mode", FAULTS)
@pytest.mark.parametrize("options", STORAGES)
def test_a_refusal_changes_nothing_and_lasts_until_a_clear(mode, options):
    buffer = relive.Buffer(999, **options)
    with pytest.raises(relive.SchemaError, match=f"{FAULTS[mode]}.*has stored have the same fault"):
        add_each(buffer, episodes(99, 9, mode, size=300))
    stats, right = buffer.stats(), episodes(99, 9, None, size=300)
    assert stats.added == 250
    for add in (partial(add_each, buffer), lambda steps: buffer.add_batch(*steps)):
        with refused(FAULTS[mode]):
            add(right)
    assert buffer.stats() == stats
    buffer.clear()
    add_each(buffer, right)
    assert len(buffer) == 891


@pytest.mark.parametrize("mode", FAULTS)
def test_only_the_writer_with_the_bug_is_refused(mode):
    buffer, refusals = relive.Buffer(9999), 0
    good, bad = buffer.writer(), buffer.writer()
    wrong = zip(*episodes(99, 9, mode), strict=True)
    for step in zip(*episodes(90, 9, None), strict=True):
        good.add(*step)
        try:
            bad.add(*next(wrong), stream=900)
        except relive.SchemaError:
            refusals += 1
    assert (len(buffer), refusals) == (810 + 250, 810 - 250)


@pytest.mark.parametrize("mode", FAULTS)
@pytest.mark.parametrize(("capacity", "length"), [(20, 4), (300, 200), (10**5, 1000)])
def test_rare_ends_and_small_capacities_only_delay_a_refusal(mode, capacity, length):
    with refused(FAULTS[mode]):
        add_each(relive.Buffer(capacity), episodes(max(40, 4000 // length + 20), length, mode))


@pytest.mark.parametrize("mode", FAULTS)
def test_a_bug_that_begins_late_is_refused(mode):
    buffer = relive.Buffer(9999)
    add_each(buffer, episodes(300, 9, None))
    with refused(FAULTS[mode]):
        add_each(buffer, episodes(300, 9, mode))


@pytest.mark.parametrize("mode", FAULTS)
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.as_tensor])
@pytest.mark.parametrize("options", [{}, {"device": DEVICE}])
def test_one_large_call_is_judged_by_itself(mode, convert, options):
    buffer, wrong = relive.Buffer(9999, **options), episodes(99, 9, mode)
    with refused(FAULTS[mode]) as caught:
        buffer.extend(*map(convert, wrong))
    assert "has stored" not in str(caught.value)
    assert buffer.schema is None
    twice = [convert(np.repeat(column, 2, axis=0)) for column in wrong]
    with refused(FAULTS[mode]):
        buffer.add_batch(*twice, streams=np.arange(len(twice[0])) % 2)
    buffer.extend(*map(convert, episodes(99, 9, None)))
    with refused(FAULTS[mode]):
        buffer.writer().extend(*map(convert, wrong))
    assert len(buffer) == 891


@pytest.mark.parametrize("mode", FAULTS)
def test_thousands_of_envs_are_judged(mode):
    buffer, columns = relive.Buffer(10**5), episodes(3000 * 4, 5, mode)
    turns = 20 + 4 * (mode == "NextStep")
    by_turn = [c[: 2999 * turns].reshape(2999, turns, *c.shape[1:]).swapaxes(0, 1) for c in columns]
    with refused(FAULTS[mode]):
        list(map(buffer.add_batch, *by_turn))


@pytest.mark.parametrize("mode", FAULTS)
def test_the_option_allows_resets_and_a_load_judges_only_new_steps(mode, tmp_path):
    buffer = relive.Buffer(9999, check_collection=False)
    add_each(buffer, episodes(99, 9, mode))
    add_each(pickle.loads(pickle.dumps(buffer)), episodes(99, 9, mode))
    buffer.save(tmp_path / "steps")
    add_each(relive.Buffer.load(tmp_path / "steps", check_collection=True), episodes(2, 300, None))
    with refused(FAULTS[mode]):
        add_each(
            relive.Buffer.load(tmp_path / "steps", check_collection=True), episodes(99, 9, mode)
        )


def test_an_archive_is_never_checked(tmp_path):
    source, archive = relive.Buffer(999, check_collection=False), relive.Archive(9999)
    source.extend(*episodes(1, 600, None))
    episode = source.get(source.ids())
    still = {**{key: episode[key] for key in relive.schema.STEP_KEYS}, "next_obs": episode.obs}
    archive.offer(episode)
    archive.save(tmp_path / "archive")
    for one in (archive, copy.copy(archive), relive.Archive.load(tmp_path / "archive")):
        one._shelf.ring.writer().extend(**still)


@pytest.mark.parametrize("options", [*STORAGES, {"check_continuity": False}])
@pytest.mark.parametrize("nest", [lambda state, t: state, lambda state, t: {"t": t, "x": state[:]}])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_an_array_that_the_env_overwrites_is_refused(options, nest, zeros):
    buffer = relive.Buffer(100, **options)
    with refused(ALIASED):
        overwrite(buffer, zeros(300), 600, nest)
    assert buffer.stats().added == 250


@pytest.mark.parametrize(("capacity", "size", "every"), [(100, 2, 5), (8, 2, 1), (9, 1 << 18, 1)])
def test_so_it_is_if_seldom_changed_or_in_a_small_buffer_or_large(capacity, size, every):
    with refused(ALIASED):
        overwrite(relive.Buffer(capacity), np.zeros(size), 600, every=every)


def test_so_it_is_with_a_writer_for_each_episode():
    buffer = relive.Buffer(999)
    for _ in range(25):
        overwrite(buffer.writer(), np.zeros(2), 10)
    for _ in range(3):
        with refused(ALIASED):
            overwrite(buffer.writer(), np.zeros(2), 10)
    add_each(buffer.writer(), episodes(40, 9, None))


def test_so_it_is_in_a_vector_env_that_does_not_copy():
    envs = gym.make_vec("Pendulum-v1", 4, "sync", vector_kwargs={"copy": False})
    buffer, (obs, _) = relive.Buffer(999), envs.reset(seed=0)

    def step():
        next_obs, reward, terminated, truncated, _ = envs.step(np.ones((4, 1)))
        buffer.add_batch(obs, np.ones(4), reward, next_obs, terminated, truncated)

    for _ in range(63):
        step()
    with refused(ALIASED):
        step()


@pytest.mark.parametrize("add", [add_each, lambda writer, steps: writer.extend(*steps)])
def test_copies_that_were_taken_too_late_are_refused_unless_allowed(add):
    _, *rest = episodes(9, 99, None)
    with refused(ALIASED):
        add(relive.Buffer(999), (rest[2].copy(), *rest))
    add(relive.Buffer(999, check_collection=False), (rest[2].copy(), *rest))


def test_looking_uses_no_random_numbers_and_counts_no_draw():
    looked_at, twin = (relive.Buffer(300, seed=0, check_collection=on) for on in (True, False))
    for buffer in (looked_at, twin):
        add_each(buffer, episodes(99, 9, None))
    assert looked_at.stats().sampled == 0
    assert looked_at.sample(99).id.tolist() == twin.sample(99).id.tolist()


def test_many_short_lived_writers_are_seldom_looked_at():
    buffer, steps = relive.Buffer(999), episodes(1, 300, None)
    for _ in range(1000):
        buffer.writer().extend(*steps)
    assert buffer._core.looks.spent == 102


# Reads from a buffer of breaks


def apart(steps, flagged=False, **options):
    buffer, time = relive.Buffer(999, **options), np.arange(steps)
    buffer.extend(time + 0.5, time, 1.0 + 0 * time, time + 1.0, time < 0, (time >= 0) & flagged)
    return buffer


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}])
def test_windows_and_sequences_of_steps_that_all_stand_alone_are_refused(options):
    buffer = apart(300, **options)
    for read in (
        partial(buffer.sample, n_step=3, gamma=1),
        partial(buffer.sample_sequences, length=3),
    ):
        with pytest.raises(relive.SchemaError, match=r"own stream.*check_continuity=False"):
            read(1)
    assert buffer.stats().sampled == 0
    buffer.sample(1)


def test_one_step_episodes_and_trusted_flags_are_read():
    assert apart(300, flagged=True).get(0, n_step=3, gamma=1).reward[0] == 1
    assert apart(300, check_continuity=False).get(0, n_step=3, gamma=1).reward[0] == 3


def test_single_transitions_are_read_if_allowed_or_beside_episodes():
    allowed, mixed = apart(300, check_collection=False), apart(900)
    time = np.arange(50.0)
    mixed.extend(time, time, time, time + 1, time < 0, time < 0)
    for buffer in (allowed, mixed):
        with pytest.warns(relive.ReliveWarning, match="most steps begin a new episode"):
            buffer.sample(1, n_step=3, gamma=1)
