"""Lists and iterators of episodes, zarr and ALOHA."""

import io
import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

from relive.io import read
from support.datasets import (
    ACTIONS,
    FINAL_OBS_KEPT,
    FINAL_OBS_LOST,
    OBS,
    hdf5,
    npz,
    steps_of,
)
from support.robots import numbers_in, picture

DEMONSTRATIONS = "0 0 0 1, 1 1 0 2 X, 2 2 0 2 X, 7 3 0 8 X, 8 4 0 8 X"


def two_episodes(first=None, second=None, final_obs=True):
    end = None if final_obs else -1
    return [
        {"obs": [0.0, 1, 2, 3][:end], "action": [0, 1, 2], "reward": [1, 2, 3]} | (first or {}),
        {"obs": [7.0, 8, 9][:end], "action": [3, 4], "reward": [4, 5]} | (second or {}),
    ]


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("first", "second", "limit"),
    [
        ({}, {"terminated": True}, None),
        ({"terminals": [0, 0, 0]}, {"terminals": [0, 1]}, None),
        ({"done": [0, 0, 1]}, {"done": [0, 1]}, 3),
        ({"done": True, "truncated": True}, {"done": True, "truncated": False}, None),
    ],
)
def test_episodes_have_t_or_t_plus_one_observations(kind, first, second, limit):
    for final_obs, expected in ((True, FINAL_OBS_KEPT), (False, FINAL_OBS_LOST)):
        buffer, report = read(kind(two_episodes(first, second, final_obs)), max_episode_steps=limit)
        assert (steps_of(buffer), report.layout, report.episodes) == (expected, "episodes", 2)


def test_episodes_as_frames_or_as_files(tmp_path):
    episodes = two_episodes({"next_obs": [1.0, 2, 3]}, {"next_obs": [8.0, 9]}, final_obs=False)
    episodes[1]["terminated"] = [False, True]
    assert steps_of(read(map(pd.DataFrame, episodes))[0]) == FINAL_OBS_KEPT
    for number, episode in enumerate(episodes):
        npz(tmp_path / f"run_{9 + number}.npz", episode)
    assert steps_of(read(tmp_path, layout="episodes")[0]) == FINAL_OBS_KEPT


def test_an_iterator_may_use_its_arrays_again():
    def episodes():
        episode = {"obs": {"camera": np.empty((3, 32, 48, 3), np.uint8)}, "action": np.empty(2)}
        for start in (0, 10):
            episode["obs"]["camera"][:] = [picture(start + at) for at in range(3)]
            episode["action"][:] = start
            yield episode | {"task": ["lift", "drop"]}

    buffer, _ = read(episodes(), extras=["task"])
    steps = buffer.get(buffer.ids())
    assert numbers_in(steps.next_obs["camera"]) == [1, 2, 11, 12]
    assert (steps.action.tolist(), list(steps.task)) == ([0, 0, 10, 10], ["lift", "drop"] * 2)


def test_a_success_in_mid_episode_keeps_the_episode_whole():
    buffer, _ = read(two_episodes({"done": [0, 1, 1]})[:1], keys={"terminated": "done"})
    assert (steps_of(buffer), buffer.num_episodes) == ("0 0 1 1, 1 1 2 2 T, 2 2 3 3 T", 1)


@pytest.mark.parametrize(
    ("second", "cause", "remedy"),
    [
        ({"done": [0, 1]}, "Give max_episode_steps", {"max_episode_steps": math.inf}),
        ({"done": [1, 0]}, "done is set in row 0", {"keys": {"ignore": "done"}}),
        ({"episode": [4, 5]}, "aren't one episode", {"keys": {"ignore": "episode"}}),
        ({"t": [1, 0]}, "row 1 doesn't follow", {"keys": {"ignore": "t"}}),
        ({"obs": [1.0, 2, 3, 4]}, "expected as many rows", None),
        ({"is_first": [1, 0]}, "layout='dreamer'", None),
    ],
)
def test_a_doubtful_episode_is_refused_by_its_number(second, cause, remedy):
    with pytest.raises(ValueError, match=f"episode 1: .*{cause}"):
        read(two_episodes(None, second))
    if remedy:
        assert len(read(two_episodes(None, second)[1:], **remedy)[0]) == 2


def test_no_rewards_are_made_up_for_the_episodes_that_lack_them():
    episodes = two_episodes()
    del episodes[1]["reward"]
    with pytest.raises(ValueError, match="episode 1: only some episodes have rewards"):
        read(episodes)
    assert read(episodes, keys={"reward": None})[1].steps == 5


def test_a_column_that_may_hold_the_rewards_is_not_passed_over(tmp_path):
    episode = {"obs": [0.0, 1], "action": [0], "step_reward": [3.0]}
    for source in ([episode], zarr_folder(tmp_path, step_reward=OBS + 3)):
        with pytest.raises(ValueError, match=r"keys=\{'reward': 'step_reward'\}"):
            read(source)
        assert steps_of(read(source, keys={"reward": "step_reward"})[0]).startswith("0 0 3 1")


def test_what_is_no_list_of_episodes_is_refused():
    with pytest.raises(ValueError, match="at least one episode"):
        read(iter([]))
    with pytest.raises(TypeError, match="episode 0: expected a dict of arrays, got str"):
        read(["a.npz"])


@pytest.mark.parametrize("layout", ["dreamer", "drq"])
def test_a_layout_of_one_episode_takes_dicts(layout):
    episode = {"observation": [7.0, 8, 9], "action": [0, 3, 4], "reward": [0, 4, 5]}
    episode |= {"discount": [1, 1, 0]} | ({"is_terminal": [0, 0, 1]} if layout == "dreamer" else {})
    for source, count in ((episode, 1), ([episode] * 2, 2), (iter([episode]), 1)):
        expected = ", ".join(["7 3 4 8, 8 4 5 9 T"] * count)
        assert steps_of(read(source, layout=layout)[0]) == expected


def zarr_folder(folder, version=2, ends=(3, 5), **more):
    group = zarr.open_group(folder, mode="w", zarr_format=version)
    options = {"compressors": {"id": "blosc"}} if version == 2 else {}
    arrays = {f"data/{name}": a for name, a in ({"state": OBS, "action": ACTIONS} | more).items()}
    for name, array in (arrays | {"meta/episode_ends": np.array(ends)}).items():
        group.create_array(name, data=array, chunks=(2, *array.shape[1:]), **options)
    return folder


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_zarr(tmp_path, version, is_zipped):
    path = zarr_folder(tmp_path / "a.zarr", version, img=np.stack(list(map(picture, range(5)))))
    path = shutil.make_archive(path, "zip", path) if is_zipped else path
    buffer, report = read(path, image_size=(16, 24))
    steps = buffer.get(buffer.ids())
    assert (report.layout, report.episodes, steps.weight.tolist()) == ("zarr", 2, [1, 1, 0, 1, 0])
    assert (steps.obs["state"].tolist(), steps.action.tolist()) == (list(OBS), list(ACTIONS))
    assert numbers_in(steps.next_obs["img"]) == [1, 2, 2, 4, 4]


def test_zarr_s_rewards_and_flags_are_not_observed(tmp_path):
    zarr_folder(tmp_path, reward=np.arange(1.0, 6), done=np.array([0, 0, 1, 0, 1]))
    zarr.open(tmp_path / "data/done").with_config({"write_empty_chunks": True})[:2] = 0
    buffer, _ = read(tmp_path, max_episode_steps=3, last_rows="drop")
    assert steps_of(buffer) == FINAL_OBS_LOST


def test_a_missing_chunk_is_refused_unless_zarr_is_asked_to_fill_it(tmp_path):
    zarr_folder(tmp_path, state=np.float32([1, 2, 0, 0, 3]))
    with pytest.raises(ValueError, match=r"data/state/1: this chunk is missing.*members\(None\)"):
        read(tmp_path)
    buffer, _ = read(dict(zarr.open(tmp_path).members(None)))
    assert buffer.get(buffer.ids()).obs.tolist() == [1, 2, 0, 0, 3]


@pytest.mark.parametrize("size", [0, 10, 20])
def test_a_chunk_that_was_cut_short_is_refused_by_its_name(tmp_path, size):
    chunk = zarr_folder(tmp_path) / "data/state/1"
    chunk.write_bytes(chunk.read_bytes()[:size])
    with pytest.raises(ValueError, match="data/state/1: this chunk is damaged"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("codec", "cause"),
    [("imagecodecs_jpegxl", "imagecodecs_jpegxl.*register_codecs"), ("pickle", "never loads")],
)
def test_a_codec_that_cannot_be_used_matters_only_if_its_array_is_read(tmp_path, codec, cause):
    header = zarr_folder(tmp_path, camera=OBS + 1) / "data/camera/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": {"id": codec}}))
    with pytest.raises(ValueError, match=f"data/camera: .*{cause}"):
        read(tmp_path)
    assert steps_of(read(tmp_path, keys={"ignore": "camera"})[0]) == DEMONSTRATIONS


@pytest.mark.parametrize(("ends", "cause"), [((3, 4), "have 4 rows"), ((5, 3), "rising")])
def test_episode_ends_must_cover_the_rows(tmp_path, ends, cause):
    with pytest.raises(ValueError, match=f"episode_ends: .*{cause}"):
        read(zarr_folder(tmp_path, ends=ends))


def padded_jpegs(numbers, kept=None):
    """OpenCV takes the first channel for blue."""
    rows = np.zeros((len(numbers), 2000), np.uint8)
    for row, number in zip(rows, numbers, strict=True):
        Image.fromarray(picture(number)[..., ::-1]).save(file := io.BytesIO(), "JPEG", quality=95)
        encoded = file.getvalue()[:kept]
        row[: len(encoded)] = list(encoded)
    return rows


def aloha_episode(rows, **more):
    return {"observations/qpos": OBS[rows, None], "action": ACTIONS[rows, None] + 0.0} | more


def test_aloha(tmp_path):
    for number, rows in ((9, [0, 1, 2]), (10, [3, 4])):
        more = {
            "compress_len": np.ones((1, len(rows))),
            "base_action": np.full((len(rows), 2), 9.0),
        }
        more["observations/images/high"] = padded_jpegs(rows)
        more["observations/images/low"] = np.stack(list(map(picture, rows)))
        hdf5(tmp_path / f"episode_{number}.hdf5", aloha_episode(rows, **more))
    buffer, report = read(tmp_path, image_size=(16, 24))
    steps = buffer.get(buffer.ids())
    assert (report.layout, report.episodes, steps.weight.tolist()) == ("aloha", 2, [1, 1, 0, 1, 0])
    assert steps.action.tolist() == [[row, 9, 9] for row in range(5)]
    assert [numbers_in(camera) for camera in steps.obs["images"].values()] == [list(range(5))] * 2
    buffer, _ = read(tmp_path, keys={"obs": "observations/qpos", "action": "action"})
    assert steps_of(buffer) == DEMONSTRATIONS
    assert len(read(tmp_path / "episode_10.hdf5")[0]) == 2


def test_a_jpeg_that_was_cut_short_is_refused_by_its_name(tmp_path):
    camera = np.concatenate([padded_jpegs([0]), padded_jpegs([1], kept=-30)])
    hdf5(tmp_path / "episode_0.hdf5", aloha_episode([0, 1], **{"observations/images/top": camera}))
    with pytest.raises(ValueError, match=r"episode_0\.hdf5: observations/images/top: row 1 is a"):
        read(tmp_path)


def test_the_report_says_that_paid_last_rows_terminate():
    episode = {"obs": np.arange(3.0), "action": np.zeros(3), "reward": np.array([0.0, 0, 1])}
    buffer, report = read([episode], last_rows="terminate")
    assert buffer.column("terminated").tolist() == [False, False, True]
    assert report.ends.endswith("a last row with a reward and no next observation terminates")
    assert "reward" not in read([episode], last_rows="keep")[1].ends
