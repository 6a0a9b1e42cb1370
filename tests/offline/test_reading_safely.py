"""What is read stays whole and stays stored, and each refusal's advice can be followed."""

import gymnasium as gym
import numpy as np
import pytest

import relive
from relive.cli import main
from relive.io import from_d4rl, from_minari, read, to_minari
from support.d4rl_files import flat
from support.helpers import add_run, filled

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def add_one(buffer):
    step = buffer.get(buffer.ids()[-1:])
    buffer.extend(**{name: step[name] for name in buffer.schema.fields})


def through_minari(rows, **options):
    to_minari(read(rows)[0], "test/rows-v0")
    return from_minari("test/rows-v0", **options)


def through_a_checkpoint(rows, **options):
    read(rows, when_full="evict")[0].save("rows")
    return read("rows", **options)


readers = pytest.mark.parametrize("reader", [read, from_d4rl, through_minari, through_a_checkpoint])


@readers
def test_an_add_cannot_evict_what_was_read(reader):
    buffer, report = reader(flat(timeouts=np.isin(np.arange(7), (2, 6))))
    with pytest.raises(relive.BufferFull, match="larger capacity="):
        add_one(buffer)
    assert (buffer.ids()[0], len(buffer), buffer.num_episodes, report.episodes) == (0, 7, 3, 3)


@readers
@pytest.mark.parametrize("options", [{"capacity": 7}, {"when_full": "evict"}])
def test_a_capacity_or_when_full_lets_adds_evict(reader, options):
    add_one(buffer := reader(flat(), **options)[0])
    assert buffer.ids()[0] == 1


def test_a_last_episode_with_no_flag_is_not_whole_after_a_read_and_a_conversion():
    np.savez("a.npz", **flat(timeouts=np.arange(7) == 2))
    assert main(["convert", "a.npz", "b"]) == 0
    for buffer in (read("a.npz")[0], relive.Buffer.load("b")):
        assert (len(buffer), buffer.episodes().length.tolist()) == (7, [3, 2])


@pytest.mark.parametrize("command", ["convert a.npz b", "record CartPole-v1 --steps 7 --output b"])
def test_an_add_cannot_evict_what_a_command_wrote(command):
    np.savez("a.npz", **flat())
    assert main(command.split()) == 0
    with pytest.raises(relive.BufferFull, match="larger capacity="):
        add_one(relive.Buffer.load("b"))
    add_one(roomy := relive.Buffer.load("b", capacity=8))
    assert len(roomy) == 8


def test_a_jobs_checkpoint_is_read_without_its_limit_and_converted_with_it():
    filled(5, limit=relive.RateLimit(1, 5, 1, timeout=0)).save("a")
    buffer, _ = read("a")
    assert [buffer.sample(9).size for _ in range(2)] == [9, 9]
    assert main(["convert", "a", "b"]) == 0
    add_run(converted := relive.Buffer.load("b"), [1])
    converted.sample(9)
    with pytest.raises(TimeoutError, match="draw"):
        converted.sample(9)


def logged(name, mode, steps):
    """The rows of a plain loop over one env, which resets it as `mode` says."""
    env = gym.make_vec(name, 1, "sync", vector_kwargs={"autoreset_mode": mode})
    env.action_space.seed(0)
    (obs, _), rows = env.reset(seed=0), []
    for _ in range(steps):
        next_obs, *rest, _ = env.step(action := env.action_space.sample())
        rows.append((obs, action, next_obs, *rest))
        must_reset = mode == "Disabled" and (rest[1] | rest[2]).any()
        obs = env.reset()[0] if must_reset else next_obs
    names = "obs", "action", "next_obs", "reward", "terminated", "truncated"
    return dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4"])
def test_sound_logs_are_read_whichever_columns_they_have(name):
    rows = logged(name, "Disabled", 5000)
    for keys in ({}, {"next_obs": None}, {"reward": None}):
        assert read(rows, keys=keys)[1].steps > 4900


def test_reset_rows_are_refused_with_advice_for_a_dataset(capsys):
    np.savez("a.npz", **(rows := logged("CartPole-v1", "NextStep", 2000)))
    advice = "only reset .* Remove the row after each episode's end .* check_collection=False$"
    with pytest.raises(relive.SchemaError, match=advice):
        read("a.npz")
    assert len(read("a.npz", check_collection=False)[0]) == 2000
    is_step = ~np.append(False, rows["terminated"][:-1])
    assert read({name: rows[name][is_step] for name in rows})[0].sample(99).reward.all()
    for command in (["inspect", "a.npz"], ["convert", "a.npz", "b"]):
        assert main(command) == 2
        assert capsys.readouterr().err.endswith("pass --no-check-collection\n")
        assert main([*command, "--no-check-collection"]) == 0


def test_timeouts_that_lead_to_a_reset_are_refused_with_advice_for_a_dataset():
    rows = logged("Pendulum-v1", "SameStep", 14_000)
    with pytest.raises(relive.SchemaError, match=r"start.*Pass keys=\{'next_obs': None\}"):
        read(rows)
    buffer, _ = read(rows, keys={"next_obs": None})
    steps = buffer.get(buffer.ids())
    assert steps.next_obs[steps.truncated].tolist() == rows["obs"][rows["truncated"]].tolist()


@pytest.mark.parametrize("name", ["r", "env_reward"])
def test_rewards_under_another_name_do_not_become_zeros(name):
    rows = flat(rewards=None) | {name: np.ones(7)}
    with pytest.raises(relive.SchemaError, match=f"keys=.'reward': '{name}'"):
        read(rows)
    for column, total in ((name, 7), (None, 0)):
        assert read(rows, keys={"reward": column})[0].get(range(7)).reward.sum() == total


def test_a_checkpoint_in_a_datasets_folder_does_not_hide_it():
    to_minari(read(flat())[0], "test/rows-v0")
    filled(3).save(folder := "minari/test/rows-v0", incremental=True)
    with pytest.raises(ValueError, match="layout='checkpoint' or layout='minari'"):
        read(folder)
    assert [len(read(folder, layout=name)[0]) for name in ("checkpoint", "minari")] == [3, 7]


@pytest.mark.parametrize("axes", [(1,), (1, 1)])
@pytest.mark.parametrize(("extras", "shape"), [(["alive", "next_alive"], (1,)), (["alive"], ())])
def test_a_reward_of_one_value_keeps_its_axis_only_in_a_team_of_one(axes, extras, shape):
    clock, alive = np.arange(4.0)[:, None], np.ones((4, 1), bool)
    data = {
        "observations": {"agent": clock},
        "next_observations": {"agent": clock + 1},
        "actions": clock,
        "rewards": clock.reshape(4, *axes),
        "terminals": np.arange(4) == 3,
        "timeouts": np.zeros(4, bool),
        "alive": alive,
        "next_alive": alive,
    }
    reward = read(data, extras=extras)[0].get(np.arange(4)).reward
    assert (reward.shape, reward.ravel().tolist()) == ((4, *shape), [0, 1, 2, 3])
