"""Last rows, flags in mid-episode, and writers that give the usual keys meanings of their own."""

import json

import h5py
import numpy as np
import pytest

import relive
from relive.cli import main
from relive.io import from_minari, read, steps, to_minari
from support.datasets import ACTIONS, OBS, REWARDS, five_rows, hdf5, lerobot, npz, steps_of

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None")
ROBOT = {"observation.state": OBS, "action": ACTIONS}
TIMEOUTS = {"terminals": [0] * 5, "timeouts": [0, 0, 1, 0, 1]}


@pytest.mark.parametrize("run_bytes", [1, 4 << 20])
def test_a_kept_last_row_is_drawn_only_without_next_obs(run_bytes, monkeypatch):
    monkeypatch.setattr(steps, "RUN_BYTES", run_bytes)
    kept, report = read(five_rows(**TIMEOUTS), last_rows="keep", seed=0)
    assert (report.steps, report.episodes, report.dropped) == (5, 2, {})
    assert kept.episodes().total_reward.tolist() == [6, 9]
    assert set(kept.sample(99, fields=["obs", "action"]).action) == {0, 1, 2, 3, 4}
    assert set(kept.sample(99).action) == {0, 1, 3}
    dropped = read(five_rows(**TIMEOUTS))[0].get([0, 1, 2], n_step=3, gamma=0.5)
    windows = kept.get([0, 1, 3], n_step=3, gamma=0.5)
    for name in ("reward", "next_obs", "discount"):
        assert windows[name].tolist() == dropped[name].tolist()


def test_last_rows_on_the_command_line(tmp_path):
    source, target = str(npz(tmp_path / "a.npz", five_rows(**TIMEOUTS))), str(tmp_path / "b")
    assert main(["convert", source, target, "--last-rows", "keep"]) == 0
    assert relive.Buffer.load(target).get(range(5)).weight.tolist() == [1, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="last_rows must be one of"):
        read(source, last_rows=True)


@pytest.mark.parametrize("last_rows", ["keep", "drop"])
@pytest.mark.parametrize("end", [2, 3])
def test_an_unfinished_tail_is_no_whole_episode(end, last_rows):
    buffer, _ = read(five_rows(timeouts=np.arange(5) == end), last_rows=last_rows)
    assert buffer.episodes().length.tolist() == [end + (last_rows == "keep")]


def walks(with_next_obs, at_goal):
    t, place = np.arange(12) % 6, np.arange(12.0) + 50 * (np.arange(12) // 6)
    rows = {"observations": place, "actions": t, "rewards": t, "timeouts": t == 5}
    rows |= {"next_observations": place + 1} if with_next_obs else {}
    return rows | {"terminals": np.isin(t, at_goal)}


@pytest.mark.parametrize("rows", [walks(False, [2, 3]), walks(True, [2, 3]), walks(True, [2])])
def test_a_walk_goes_on_past_its_goal(rows):
    buffer, report = read(rows, last_rows="keep")
    assert (report.episodes, buffer.episodes().length.tolist()) == (2, [6, 6])
    window = buffer.get([1], n_step=4, gamma=1)
    assert (window.next_obs.item(), window.reward.item(), window.discount.item()) == (3, 3, 0)


def test_episodes_of_one_step_are_no_walk():
    lengths = [3, 1, 1, 3, 2, 1, 3]
    t = np.concatenate([np.arange(length) for length in lengths])
    is_last = np.append(t[1:] == 0, True)
    rows = {"obs": t, "action": t, "reward": t, "terminals": is_last & (t < 2), "timeouts": t == 2}
    assert read(rows, last_rows="keep")[0].episodes().length.tolist() == lengths


def test_flags_in_mid_episode_go_through_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    to_minari(buffer := read(walks(True, [2, 3]))[0], "walks-v0")
    loaded, _ = from_minari("walks-v0")
    assert (steps_of(loaded), loaded.num_episodes) == (steps_of(buffer), 2)


def test_ogbench_s_masks_end_nothing_and_can_be_left_out():
    flags = {"terminals": [0, 0, 1, 0, 1], "masks": [1, 0, 1, 1, 1]}
    for keys, total in (({}, 1), ({"terminated": None}, 0)):
        buffer, _ = read(five_rows(next_observations=OBS + 1, **flags), keys=keys)
        assert buffer.episodes().length.tolist() == [3, 2]
        assert buffer.get(range(5)).terminated.sum() == total


def demo(folder, rewards, dones, holder=None, **attributes):
    columns = {"obs/arm": OBS[:3], "actions": ACTIONS[:3], "rewards": rewards, "dones": dones}
    path = hdf5(folder / "a.hdf5", {f"data/demo_0/{name}": columns[name] for name in columns})
    with h5py.File(path, "r+") as file:
        for name, value in attributes.items():
            file[holder].attrs[name] = json.dumps(value)
    return path


def test_libero_s_observations_follow_their_actions(tmp_path):
    path = demo(tmp_path, [0, 0, 1], [0, 0, 1], "data", problem_info={})
    assert steps_of(read(path)[0]) == "0 1 0 1, 1 2 1 2 T"
    assert steps_of(read(path, layout="robomimic")[0]) == "0 0 0 1, 1 1 0 2, 2 2 1 2 T"


def test_robocasa_s_rewards_precede_their_actions(tmp_path):
    path = demo(tmp_path, [0, 0, 1], [0, 0, 1], "data/demo_0", ep_meta={"layout_id": 0})
    assert steps_of(read(path)[0]) == "0 0 0 1, 1 1 1 2 T, 2 2 0 2 X"


def test_robomimic_s_converter_aligns_a_kitchen_s_rewards_as_usual(tmp_path):
    marks = {"ep_meta": {"layout_id": 0}, "camera_info": {}}
    buffer, report = read(demo(tmp_path, [0, 0, 1], [0, 0, 1], "data/demo_0", **marks))
    assert (report.layout, steps_of(buffer)) == ("robomimic", "0 0 0 1, 1 1 0 2, 2 2 1 2 T")


@pytest.mark.parametrize(
    ("rewards", "dones", "is_in_doubt"),
    [
        ([0.1, 0.2, 0.3], [0, 0, 1], True),
        ([0.1, 1, 1], [0, 1, 1], False),
        ([0.1, 0.2, 0.3], [0, 0, 0], False),
        ([0, 0, 1], [0, 0, 1], False),
    ],
)
def test_a_last_flag_beside_dense_rewards_comes_with_a_note(rewards, dones, is_in_doubt, tmp_path):
    path = demo(tmp_path, rewards, dones)
    assert ("keys={'terminated': None}" in str(read(path)[1])) == is_in_doubt
    buffer, report = read(path, keys={"terminated": None})
    assert not buffer.get(buffer.ids()).terminated.any()
    assert "sparse reward" not in str(report)


@pytest.mark.parametrize(("dtype", "shape"), [(np.int64, (5,)), (np.float32, (5, 1))])
def test_stable_baselines_discrete_observations_are_scalars(dtype, shape):
    rows = {"obs": OBS.astype(dtype).reshape(5, 1), "actions": ACTIONS, "rewards": REWARDS}
    buffer, _ = read(rows | {"episode_starts": [1, 0, 0, 1, 0]}, max_episode_steps=9)
    stored = buffer.get(buffer.ids())
    assert stored.obs.shape == stored.next_obs.shape == shape


def test_a_folder_of_readable_files_is_refused_with_both_ways_in(tmp_path):
    path = hdf5(tmp_path / "trajectory.h5", {"obs": OBS, "actions": ACTIONS, "rewards": REWARDS})
    (tmp_path / "trajectory.json").write_text("{}")
    with pytest.raises(ValueError, match=r"If 'trajectory\.h5' is a dataset.*layout='episodes'"):
        read(tmp_path)
    assert read(path, max_episode_steps=5)[1].steps == read(tmp_path, layout="episodes")[1].steps


@pytest.mark.parametrize(("reward", "end"), [(0, "X"), (1, "T"), (0.5, "T")])
def test_a_failed_demo_does_not_terminate(reward, end, tmp_path):
    assert steps_of(read(demo(tmp_path, [0, 0, reward], [0, 0, 1]))[0]).endswith(end)


@pytest.mark.parametrize("flags", [{"is_terminal": [0, 1, 0, 1]}, {"discount": [1, 0, 1, 0]}])
def test_dreamer_plays_on_after_a_lost_life(flags, tmp_path):
    rows = dict.fromkeys(("image", "action", "reward"), np.arange(4)) | flags
    rows |= {} if "discount" in flags else {"is_first": [1, 0, 0, 0]}
    npz(tmp_path / "a.npz", rows)
    arrays = {name: np.asarray(column) for name, column in rows.items()}
    for source, layout in ((tmp_path, None), (arrays, "dreamer"), ([arrays], "dreamer")):
        buffer, report = read(source, layout=layout)
        assert (steps_of(buffer), report.episodes) == ("0 1 1 1 T, 1 2 2 2, 2 3 3 3 T", 1)


def test_exorl_s_rewards_come_with_a_note(tmp_path):
    names = "observation", "action", "reward", "discount", "physics"
    npz(tmp_path / "a.npz", dict.fromkeys(names, REWARDS))
    assert "computes the rewards from physics" in str(read(tmp_path)[1])


def test_lerobot_s_ports_have_names_of_their_own(tmp_path):
    columns = {"state": OBS, "actions": ACTIONS, "reward": REWARDS, "discount": np.ones(5)}
    buffer, _ = read(lerobot(tmp_path, columns | {"is_terminal": [0, 0, 0, 0, 1]}))
    assert steps_of(buffer) == "0 0 1 1, 1 1 2 2 X, 2 2 3 2 X, 7 3 4 8, 8 4 5 8 T"


def test_lerobot_s_first_done_ends_the_episode(tmp_path):
    columns = ROBOT | {"next.reward": [1, 2, 2, 4, 5], "next.done": [0, 1, 1, 0, 1]}
    buffer, report = read(lerobot(tmp_path, columns), max_episode_steps=9)
    assert steps_of(buffer) == "0 0 1 1, 1 1 2 2 T, 7 3 4 8, 8 4 5 8 T"
    assert report.dropped == {"rows after their episode's end": 1}


@pytest.mark.parametrize("t", [[0, 1, 3, 0, 1], [1, 2, 3, 0, 1]])
def test_missing_rows_count_toward_the_time_limit(t):
    rows = five_rows(next_obs=OBS + 1, step=t, episode=[0, 0, 0, 1, 1], done=[0, 0, 1, 0, 1])
    assert steps_of(read(rows, max_episode_steps=4)[0]).endswith("3 X, 7 3 4 8, 8 4 5 9 T")
