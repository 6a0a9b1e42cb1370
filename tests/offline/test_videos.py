"""LeRobot's cameras in videos, `image_size=`, and reads that can't fit."""

import json

import av
import h5py
import numpy as np
import pytest

import relive
from relive.cli import main
from relive.io import read
from support.robots import CAMERA, filmed, numbers_in, picture, write_video

FIRST_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"


def everything(source, **options):
    buffer, _ = read(source, **options)
    return buffer.get(buffer.ids())


@pytest.mark.parametrize(
    "options",
    [
        {"version": 2},
        {"version": 3},
        {"order": [3, 1, 0, 4, 2]},
        {"codec": "libsvtav1", "size": (64, 64)},
    ],
    ids=["version 2", "version 3", "out of order", "AV1"],
)
def test_each_row_gets_its_own_frame(tmp_path, options):
    steps = everything(filmed(tmp_path, [3, 125, 1, 4, 5], **options))
    assert numbers_in(steps.obs["images.top"]) == steps.obs["state"].tolist() == list(range(138))
    assert numbers_in(steps.next_obs["images.top"]) == steps.next_obs["state"].tolist()
    assert np.flatnonzero(steps.weight == 0).tolist() == [2, 127, 128, 132, 137]


def test_frames_are_those_of_a_plain_decode_across_several_runs(tmp_path):
    pictures = everything(filmed(tmp_path, [20, 15], size=(240, 320))).obs["images.top"]
    with av.open(str(tmp_path / FIRST_VIDEO)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    np.testing.assert_array_equal(pictures, frames)


def test_dropped_last_rows_give_their_frames_as_next_obs(tmp_path):
    steps = everything(filmed(tmp_path, [3, 2]), last_rows="drop", keys={"obs": CAMERA})
    assert (numbers_in(steps.obs), numbers_in(steps.next_obs)) == ([0, 1, 3], [1, 2, 4])


def test_a_camera_of_any_name_is_observed(tmp_path):
    steps = everything(filmed(tmp_path, [3], camera="wrist_image"))
    assert numbers_in(steps.obs["wrist_image"]) == steps.obs["state"].tolist()


def cut_short(path):
    write_video(path, range(40), movflags="faststart")  # so that its header stays whole
    path.write_bytes(path.read_bytes()[:-150])


def overwrite(path):
    with av.open(str(path)) as file:
        packet = [packet for packet in file.demux() if packet.is_keyframe][2]
        start, size = packet.pos + packet.size // 2, packet.size // 2
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: write_video(path, range(20)), "too short: it ends at 2.000 s"),
        (lambda path: write_video(path, range(39)), "too short: it has no frame at 3.900 s"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (cut_short, "damaged|too short"),
        (overwrite, "damaged"),
    ],
)
def test_a_bad_video_is_refused_by_its_name(tmp_path, damage, cause):
    damage(filmed(tmp_path, [30, 10]) / FIRST_VIDEO)
    with pytest.raises(ValueError, match=f"{FIRST_VIDEO}: .*({cause})"):
        read(tmp_path)


def test_keys_leave_out_a_camera_whose_video_is_missing(tmp_path):
    (filmed(tmp_path, [3]) / FIRST_VIDEO).unlink()
    with pytest.raises(ValueError, match=f"pass keys={{'ignore': '{CAMERA}'}}"):
        read(tmp_path)
    for keys in ({"ignore": CAMERA}, {"obs": "observation.state"}):
        buffer, report = read(tmp_path, keys=keys)
        assert buffer.get(buffer.ids()).obs.tolist() == [0, 1, 2]
        assert f"keys leaves out the cameras {CAMERA!r}" in report.notes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"video_path": None}, "has no video_path"),
        ({"video_path": "../{video_key}.mp4"}, "outside the dataset's folder"),
        ({"video_path": "{camera}.mp4"}, "is no video_path"),
        ({"features": {CAMERA: {"dtype": "video", "info": {"is_depth_map": True}}}}, "depths"),
        ({"features": {"other": {"dtype": "video"}}}, "where episode 0 of other is"),
    ],
)
def test_metadata_that_leads_to_no_pictures_is_refused(tmp_path, change, cause):
    path = filmed(tmp_path, [3]) / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        read(tmp_path)


def test_videos_of_two_sizes_need_image_size(tmp_path):
    second = filmed(tmp_path, [2, 2], version=2) / f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
    write_video(second, [2, 3], size=(64, 96))
    with pytest.raises(ValueError, match=r"episode_000001.mp4: .* Pass image_size=\(32, 48\)"):
        read(tmp_path)
    assert numbers_in(everything(tmp_path, image_size=(32, 48)).obs["images.top"]) == [0, 1, 2, 3]


def test_the_command_line_resizes(tmp_path):
    folder, target = filmed(tmp_path / "robot", [4]), tmp_path / "small.relive"
    assert main(["convert", str(folder), str(target), "--image-size", "16", "24"]) == 0
    pictures = relive.Buffer.load(target).get(np.arange(4)).obs["images.top"]
    assert (pictures.shape, numbers_in(pictures)) == ((4, 16, 24, 3), [0, 1, 2, 3])


def test_image_size_resizes_every_picture_and_nothing_else():
    colors = np.stack([picture(number) for number in (5, 6, 7)])
    obs = {
        "color": colors,
        "floats": colors.astype(np.float32),
        "channels first": colors.transpose(0, 3, 1, 2),
        "gray": colors[..., 0],
        "depth": colors[..., :1].astype(np.uint16) * 10,
        "points": np.ones((3, 64, 3), np.float32),
        "features": np.ones((3, 32, 48), np.float32),
    }
    episode = {"obs": obs, "action": np.zeros(2), "goal": colors[:2]}
    steps = everything([episode], image_size=(8, 24), extras=["goal"])
    shapes = [(8, 24, 3), (8, 24, 3), (3, 8, 24), (8, 24), (8, 24, 1), (64, 3), (32, 48)]
    assert {key: steps.obs[key].shape[1:] for key in obs} == dict(zip(obs, shapes, strict=True))
    assert (numbers_in(steps.next_obs["color"]), numbers_in(steps.goal)) == ([6, 7], [5, 6])
    np.testing.assert_allclose(steps.obs["floats"], steps.obs["color"], atol=1)
    assert (steps.obs["channels first"].transpose(0, 2, 3, 1) == steps.obs["color"]).all()
    assert np.unique(steps.obs["depth"]).tolist() == [0, 2200]


@pytest.mark.parametrize(
    ("size", "cause"),
    [(96, r"\(height, width\)"), ((0, 4), "image_size"), ((8, 8), "has no picture")],
)
def test_an_image_size_that_means_nothing_is_refused(size, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        read([{"obs": np.zeros((3, 5)), "action": np.zeros(2)}], image_size=size)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_read_that_cannot_fit_is_refused(tmp_path, on_disk):
    count = 4_000_000
    with h5py.File(path := tmp_path / "huge.hdf5", "w") as file:  # no chunk is ever written
        file.create_dataset("obs", (count + 1, 4096, 4096), np.uint8, chunks=(1, 512, 4096))
        file["action"] = np.zeros(count, np.uint8)
    with pytest.raises(ValueError, match=r"4,000,000 steps need 67,1.* image_size=.* scratch_dir="):
        read(path, layout="episodes", scratch_dir=tmp_path if on_disk else None)
