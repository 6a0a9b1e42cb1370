import json
import math

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import relive
from relive.integrations.gymnasium import record
from relive.io import from_d4rl, from_minari, read, steps, to_minari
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
    monkeypatch.setattr(steps, "RUN_BYTES", 40)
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
        (
            "dones says that episodes ended, but not whether",
            {"terminals": None, "timeouts": None, "dones": np.arange(7) == 2},
        ),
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


def play(env, episodes):
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


def test_infos_line_up_with_observations_as_the_collector_s_do():
    buffer = relive.Buffer(22)  # the first of three episodes loses five steps
    collector = minari.DataCollector(gym.make("Taxi-v4", max_episode_steps=9), record_infos=True)
    play(record(collector, buffer, step_info="prob", obs_info="action_mask"), 3)
    theirs = collector.create_dataset("theirs-v0")
    to_minari(buffer, "ours-v0")
    for ours, full, start in zip(minari.load_dataset("ours-v0"), theirs, (5, 0, 0), strict=True):
        assert set(ours.infos) == {"action_mask", "prob"}
        assert_same(ours.infos["action_mask"], full.infos["action_mask"][start:])
        assert ours.infos["prob"].tolist() == [0, *full.infos["prob"][start + 1 :]]

    before, names = buffer.get(buffer.ids()), ["prob", "action_mask", "next_action_mask"]
    for source, extras in [("ours-v0", [name]) for name in names] + [(theirs, names[1:])]:
        loaded, _ = from_minari(source, extras=extras, capacity=22)
        assert set(loaded.schema.extras) == set(extras)
        for name in extras:
            assert_same(loaded.get(loaded.ids())[name], before[name])
    assert from_minari("ours-v0", extras=["prob", "next_action_mask"])[1].notes == ()


def test_twins_that_do_not_chain_keep_a_column_each():
    buffer = relive.Buffer(9)
    for t in range(6):
        chained = {"a": {"x": t}, "next_a": {"x": t + 1}}
        others = {"b": t, "next_b": t + 1 + (t == 4), "c": t, "next_c": [t, t]}
        buffer.add(t, 0, 0, t + 1, t % 3 == 2, False, **chained, **others)
    to_minari(buffer, "twins-v0")
    infos = minari.load_dataset("twins-v0")[0].infos
    assert set(infos) == {"a", "b", "next_b", "c", "next_c"}
    assert (infos["a"]["x"].tolist(), infos["next_b"].tolist()) == ([0, 1, 2, 3], [0, 1, 2, 3])
    loaded, _ = from_minari("twins-v0", extras=buffer.schema.extras)
    assert loaded.get(loaded.ids()) == buffer.get(buffer.ids())


def three_steps(name, observations, space, infos=None):
    zeros = np.zeros(3, np.int64)
    columns = {"actions": zeros, "rewards": zeros, "terminations": zeros > 0, "infos": infos}
    episode = EpisodeBuffer(observations=observations, truncations=np.arange(3) == 2, **columns)
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(2)}
    return minari.create_dataset_from_buffers(name, [episode], **spaces)


def test_infos_with_no_row_for_the_reset_are_read():
    """Release 0.1 wrote them so."""
    infos = {"mask": np.arange(3), "next_mask": np.arange(1, 4), "cost": np.arange(5, 8)}
    dataset = three_steps("short-v0", np.arange(4), gym.spaces.Discrete(4), infos)
    batch = from_minari(dataset, extras=infos)[0].get([0, 1, 2])
    assert_same({name: batch[name] for name in infos}, infos)
    with pytest.raises(relive.SchemaError, match="'cost' doesn't have a row for every observation"):
        from_minari(dataset, extras=["next_cost"])
    with pytest.raises(relive.SchemaError, match="lives: missing from the infos of episode 0"):
        from_minari(dataset, extras=["lives"])


def test_read_takes_minari_in_every_form(tmp_path, monkeypatch):
    infos = {"action_mask": np.eye(4, dtype=np.int8)}
    dataset = three_steps("walk-v0", np.arange(4), gym.spaces.Discrete(4), infos)
    monkeypatch.chdir(tmp_path)
    for source in (dataset, "minari:walk-v0", "minari/walk-v0", dataset.storage.data_path):
        buffer, report = read(source, extras="action_mask")
        assert (report.layout, buffer.get(2).next_obs.tolist()) == ("minari", [3])
        assert "action_mask is as each step returned it, and so goes with next_obs" in str(report)
    assert len(from_minari("minari/walk-v0")[0]) == 3


def test_a_minari_episode_without_its_final_observation_is_named():
    with pytest.raises(relive.SchemaError, match="episode 0: observations: expected one more"):
        from_minari(three_steps("walk-v0", np.arange(3), gym.spaces.Discrete(4)))


def test_the_recorded_env_is_recovered_or_the_report_says_why_not():
    env = record(gym.make("CartPole-v1", max_episode_steps=7), buffer := relive.Buffer(99))
    play(env, 1)
    assert to_minari(buffer, "pole-v0", env=env, eval_env=env).notes == ()
    for eval_env in (False, True):
        spec = minari.load_dataset("pole-v0").recover_environment(eval_env).spec
        assert (spec.id, spec.max_episode_steps) == ("CartPole-v1", 7)
    assert "arguments: Wrapper" in str(to_minari(buffer, "pole-v1", env=gym.Wrapper(env)))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"env": "CartPoel-v1"}, gym.error.Error, "`CartPoel` doesn't exist"),
        ({"env": 5}, TypeError, "Unsupported env type"),
        ({"data_format": "csv"}, ValueError, "No storage implemented for csv"),
        ({"autor": "me"}, TypeError, "unexpected keyword argument 'autor'"),
        ({"jpeg_encoding": True}, OSError, "cannot write mode RGBA as JPEG"),
    ],
)
def test_a_refused_export_leaves_the_name_free_and_others_alone(options, kind, message):
    buffer, frame = relive.Buffer(9), np.zeros((32, 32, 4), np.uint8)
    buffer.add(frame, 0, 0, frame, True, False)
    with pytest.raises(kind, match=message):
        to_minari(buffer, "test/frames-v0", **options)
    to_minari(buffer, "test/frames-v0")
    with pytest.raises(ValueError, match="already exists"):
        to_minari(buffer, "test/frames-v0")
    assert len(from_minari("test/frames-v0")[0]) == 1


@pytest.mark.parametrize("high", [254, 255])
def test_jpeg_is_reported_exactly_when_pixels_have_changed(high):
    frames = {"eye": np.random.default_rng(0).integers(0, 255, (4, 40, 40, 3), np.uint8)}
    space = gym.spaces.Dict(eye=gym.spaces.Box(0, high, (40, 40, 3), np.uint8))
    file = three_steps("old-v0", frames, space).storage.data_path / "metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["jpeg_encoding"]  # older datasets don't say
    file.write_text(json.dumps(metadata))
    buffer, report = from_minari("old-v0")
    changed = not np.array_equal(everything(buffer).obs["eye"], frames["eye"][:-1])
    assert ("JPEG" in str(report)) == changed == (high == 255)

    for name, lossy in [("exact-v0", False), ("small-v0", True)]:
        written = to_minari(buffer, name, jpeg_encoding=lossy)
        loaded, read = from_minari(name)
        changed = everything(loaded) != everything(buffer)
        assert ("JPEG" in str(written)) == ("JPEG" in str(read)) == changed == lossy
