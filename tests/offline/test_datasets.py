import math

import gymnasium as gym
import minari
import numpy as np
import pytest

import relive
from relive.integrations.gymnasium import record
from relive.io import d4rl, from_d4rl, from_minari, to_minari
from support.d4rl_files import flat, write
from support.helpers import add_run, assert_same, varied_buffer

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None")


@pytest.fixture(autouse=True)
def local_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def everything(buffer):
    return buffer.get(buffer.ids(), n_step=9, gamma=1)


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_untidy_files_give_what_a_clean_one_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr(d4rl, "RUN_BYTES", 40)
    clean = flat()
    untidy = flat(
        rewards=clean["rewards"][:, None],
        terminals=None,
        terminations=clean["terminals"].astype(np.float32)[:, None],
        timeouts=clean["timeouts"].astype(np.int64),
        observations=clean["observations"].astype(">f4"),
    ) | {"infos/qpos": np.ones((7, 2)), "metadata/algorithm": np.bytes_("SAC")}
    buffer, report = from_d4rl(write(tmp_path / name, untidy))
    assert everything(buffer) == everything(from_d4rl(clean)[0])
    assert everything(buffer).steps.tolist() == [3, 2, 1, 2, 1, 2, 1]
    assert (report.steps, report.episodes, report.dropped) == (7, 3, {})
    assert "not imported: 'infos" in str(report)
    assert from_d4rl(tmp_path / name, extras=["infos"])[0].get(0).infos["qpos"].shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "options"), [({}, {}), ({"timeouts": None}, {"max_episode_steps": 3})]
)
def test_no_next_observation_that_a_target_uses_is_invented(changes, options):
    buffer, report = from_d4rl(flat(next_observations=None, **changes), **options)
    batch = buffer.get(buffer.ids(), gamma=1)
    assert batch.obs[:, 0].tolist() == [0, 1, 10, 11, 20]
    assert (batch.next_obs == batch.obs + 1)[batch.discount > 0].all()
    assert batch.terminated.tolist() == [0, 0, 0, 1, 0]
    assert batch.truncated.tolist() == [0, 1, 0, 0, 1]
    assert list(report.dropped.values()) == [1, 1]


def test_unmarked_breaks_are_found_and_reported():
    buffer, report = from_d4rl(flat(timeouts=None), capacity=6)
    assert everything(buffer).steps.tolist() == [2, 1, 2, 1, 2, 1]
    assert "1 episodes end where the observations jump" in str(report)
    assert "dropped 1: the oldest" in str(report)


def test_a_row_with_both_flags_is_a_termination_and_stays():
    data = flat(next_observations=None, terminals=np.arange(7) == 2)
    assert everything(from_d4rl(data)[0]).terminated[:3].all()
    unlimited = flat(next_observations=None, timeouts=None)
    assert len(from_d4rl(unlimited, max_episode_steps=math.inf)[0]) == 6


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (
            "neither timeouts nor next_observations.*max_episode_steps",
            {"timeouts": None, "next_observations": None},
        ),
        ("terminals: missing.*`dones` may mean", {"terminals": None, "dones": np.zeros(7)}),
        (r"observations: expected as many rows.*\(8, 1\)", {"observations": np.zeros((8, 1))}),
        ("terminals: expected 0 or 1, got 0.99", {"terminals": np.full(7, 0.99)}),
        ("rewards: row 2 isn't finite", {"rewards": np.where(np.arange(7) == 2, np.nan, 0)}),
        ("at least one row", {"rewards": np.zeros(0)}),
    ],
)
def test_ambiguous_or_bad_data_is_named(message, changes):
    with pytest.raises(ValueError, match=message):
        from_d4rl(flat(**changes))


def test_a_dataset_from_minaris_own_collector():
    recorded = relive.Buffer(999)
    env = record(
        collector := minari.DataCollector(gym.make("Taxi-v4"), record_infos=True), recorded
    )
    env.action_space.seed(0)
    for seed in range(2):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    dataset = collector.create_dataset("test/taxi-v0")
    for source in (dataset, "test/taxi-v0", dataset.storage.data_path.parent):
        buffer, report = from_minari(source)
        assert everything(buffer) == everything(recorded)
    assert "'action_mask'" in str(report)
    masks = from_minari(dataset, extras=["action_mask"])[0].get_episode(0).action_mask
    assert_same(masks, dataset[0].infos["action_mask"][1:])


def test_every_stored_step_goes_out_and_comes_back():
    buffer = varied_buffer()
    report = to_minari(buffer, "test/varied-v0")
    loaded, _ = from_minari("test/varied-v0", extras=["state"])
    assert report.steps == len(loaded) == len(buffer)
    before, after = everything(buffer), everything(loaded)
    after = after[np.argsort(after.action)]
    for name in ("obs", "next_obs", "reward", "terminated", "steps", "state"):
        assert_same(after[name], before[name])
    assert (after.terminated | after.truncated).all()


def test_images_are_lossless():
    frames = np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8)
    buffer, zeros = relive.Buffer(9), np.zeros(3, np.int64)
    buffer.extend(frames[:-1], zeros, zeros, frames[1:], zeros, zeros)
    to_minari(buffer, "pictures-v0", action_space=gym.spaces.Discrete(2))
    assert_same(minari.load_dataset("pictures-v0")[0].observations, frames)
    assert from_minari("pictures-v0")[1].notes == ()
    with pytest.raises(ValueError, match="already exists"):
        to_minari(buffer, "pictures-v0")


def test_a_jump_within_an_episode_is_not_smoothed_over():
    buffer = relive.Buffer(9, check_continuity=False, device="cpu")
    add_run(buffer, [1, 1])
    add_run(buffer, [1], start=50, end="terminated")
    to_minari(buffer, "jumps-v0")
    episodes = minari.load_dataset("jumps-v0").iterate_episodes()
    assert [episode.observations.tolist() for episode in episodes] == [[0, 1, 2], [50, 51]]
