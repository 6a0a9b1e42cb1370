"""Each layout gives the steps that its writer meant."""

import io
import math

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from relive.io import from_d4rl, read, steps
from support.datasets import (
    ACTIONS,
    FINAL_OBS_KEPT,
    FINAL_OBS_LOST,
    OBS,
    REWARDS,
    five_rows,
    hdf5,
    lerobot,
    npz,
    steps_of,
)
from support.helpers import varied_buffer

NEXT = OBS + 1
D3RLPY = {
    "terminals": [0, 1.0, 1, 0, 0],
    "episode_terminals": [0, 0, 1.0, 0, 1],
    "discrete_action": True,
}
LIMIT = {"max_episode_steps": 3}
NO_REWARDS = "0 0 0 1, 1 1 0 2 X, 7 3 0 8 X"
FIRST_TERMINATES = "0 0 1 1, 1 1 2 2, 2 2 3 2 T, 7 3 4 8 X"
# `get` ends a window before a kept last row, as at a truncation.
LAST_ROW_KEPT = "0 0 1 1, 1 1 2 2 X, 2 2 3 2 X, 7 3 4 8, 8 4 5 8 T"
ROBOT = {"observation.state": [[x, x] for x in OBS], "action": [[x] for x in ACTIONS]}


def flat(folder, **columns):
    return npz(folder / "a.npz", five_rows(**columns))


def d3rlpy_2(folder):
    arrays = {"columns": ["observations"], "num_episodes": 2, "version": "2.1"}
    for number, rows in enumerate([slice(3), slice(3, 5)]):
        arrays |= {f"observations_{number}": OBS[rows], f"actions_{number}": ACTIONS[rows, None]}
        arrays |= {f"rewards_{number}": REWARDS[rows, None], f"terminated_{number}": number == 0}
    return hdf5(folder / "a.h5", arrays)


def robomimic(folder, next_obs=True):
    arrays = {}
    for name, rows, dones in [("demo_2", slice(3), [0, 1, 1]), ("demo_10", slice(3, 5), [0, 0])]:
        columns = {"obs/arm": OBS[rows], "obs/eye": -OBS[rows], "actions": ACTIONS[rows]}
        columns |= {"next_obs/arm": NEXT[rows], "next_obs/eye": -NEXT[rows]} if next_obs else {}
        columns |= {"rewards": REWARDS[rows], "dones": dones, "states": OBS[rows]}
        arrays |= {f"data/{name}/{key}": column for key, column in columns.items()}
    return hdf5(folder / "a.hdf5", arrays)


def maniskill(folder):
    columns = {"obs": np.arange(5.0), "actions": ACTIONS[:4], "rewards": REWARDS[:4]}
    columns |= {"terminated": [0, 0, 0, 1], "truncated": [0, 1, 1, 1], "env_states/x": np.arange(5)}
    return hdf5(folder / "a.h5", {f"traj_0/{key}": column for key, column in columns.items()})


def episode_files(folder, names, ends, **columns):
    for name, rows, end in zip(names, [slice(3), slice(3, 5)], ends, strict=True):
        arrays = {
            "action": np.append(0, ACTIONS[rows]),
            "reward": np.append(np.nan, REWARDS[rows]),
        }
        obs, count = np.append(OBS[rows], NEXT[rows][-1]), len(OBS[rows]) + 1
        arrays |= {key: obs if value is None else value(count) for key, value in columns.items()}
        npz(folder / name, arrays | end(np.arange(count) == count - 1))
    return folder


def drq(folder):
    ends = [
        lambda last: {"discount": np.ones((len(last), 1))},
        lambda last: {"discount": 1.0 - last},
    ]
    names = ["buffer/20220101T000001_9_3.npz", "buffer/20220101T000001_10_2.npz"]
    return episode_files(folder, names, ends, observation=None)


def dreamer(folder, **more):
    ends = [lambda last: {"is_terminal": last & False}, lambda last: {"is_terminal": last}]
    columns = {"image": None, "is_first": lambda n: np.arange(n) == 0, "log_success": np.ones}
    return episode_files(folder, ["a-3.npz", "b-2.npz"], ends, **columns, **more)


def imitation(folder):
    arrays = {"obs": [0, 1, 2, 3, 7, 8, 9.0], "acts": ACTIONS, "rews": REWARDS, "indices": [3]}
    return npz(folder / "a.npz", arrays | {"terminal": [True, True], "infos": np.array([{}] * 5)})


def imitation_folder(folder):
    rows = {"obs": [[0, 1, 2, 3.0], [7, 8, 9]], "acts": [[0, 1, 2], [3, 4]], "terminal": [True] * 2}
    table = pa.table(rows | {"rews": [[1.0, 2, 3], [4, 5]], "infos": [["{}"] * 3, ["{}"] * 2]})
    with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as stream:
        stream.write(table)
    return folder


def stable_baselines(folder):
    arrays = {"obs": OBS, "actions": ACTIONS[:, None], "rewards": REWARDS[:, None]}
    return npz(
        folder / "a.npz", arrays | {"episode_starts": [1, 0, 0, 1, 0], "episode_returns": [6, 9]}
    )


def with_rewards(folder, **options):
    return lerobot(
        folder, ROBOT | {"next.reward": REWARDS, "next.done": [0, 0, 1, 0, 1]}, **options
    )


CASES = [
    (
        "d4rl",
        lambda f: flat(f, terminals=[0, 0, 0, 0, 1], timeouts=[0, 0, 1, 0, 0]),
        {},
        FINAL_OBS_LOST,
    ),
    (
        "d3rlpy-1.1",
        lambda f: hdf5(f / "a.h5", five_rows() | D3RLPY | {"version": "1.0"}),
        {},
        FIRST_TERMINATES,
    ),
    (
        "d3rlpy-1.0",
        lambda f: hdf5(f / "a.h5", five_rows() | D3RLPY | {"create_mask": False}),
        {},
        "0 0 2 1, 1 1 3 2 T, 7 3 5 8 X",
    ),
    ("d3rlpy-2", d3rlpy_2, {}, FIRST_TERMINATES),
    ("ogbench", lambda f: flat(f, rewards=None, terminals=[0, 0, 1, 0, 1]), {}, NO_REWARDS),
    (
        "ogbench",
        lambda f: flat(f, rewards=None, terminals=[0, 1, 1, 1, 1], valids=[1, 1, 0, 1, 0]),
        {},
        NO_REWARDS,
    ),
    (
        "ogbench",
        lambda f: flat(f, next_observations=NEXT, terminals=[0, 0, 1, 0, 1], masks=[1, 1, 1, 1, 0]),
        {},
        FINAL_OBS_KEPT,
    ),
    (
        "ogbench",
        lambda f: flat(f, terminals=[0, 1, 1, 1, 1], valids=[1, 1, 0, 1, 0], masks=[0, 1, 1, 0, 0]),
        {},
        "0 0 1 1 T, 1 1 2 2 X, 7 3 4 8 T",
    ),
    ("robomimic", robomimic, {}, "0 0 1 1, 1 1 2 2 T, 2 2 3 3 T, 7 3 4 8, 8 4 5 9 X"),
    (
        "robomimic",
        robomimic,
        {"keys": {"obs": ["obs/arm"]}},
        "0 0 1 1, 1 1 2 2 T, 2 2 3 3 T, 7 3 4 8, 8 4 5 9 X",
    ),
    (
        "robomimic",
        lambda f: robomimic(f, next_obs=False),
        {},
        "0 0 1 1, 1 1 2 2 T, 2 2 3 2 T, 7 3 4 8 X, 8 4 5 8 X",
    ),
    ("maniskill", maniskill, {"extras": ["env_states"]}, "0 0 1 1, 1 1 2 2, 2 2 3 3, 3 3 4 4 T"),
    ("drq", drq, {}, FINAL_OBS_KEPT),
    ("dreamer", dreamer, {}, FINAL_OBS_KEPT),
    ("dreamer", lambda f: dreamer(f, vector=np.ones, discount=np.ones), {}, FINAL_OBS_KEPT),
    ("lerobot", lambda f: lerobot(f, ROBOT), {"last_rows": "drop"}, NO_REWARDS),
    ("lerobot", with_rewards, LIMIT, LAST_ROW_KEPT),
    ("lerobot", lambda f: with_rewards(f, files=[(0, 3), (3, 5)]), LIMIT, LAST_ROW_KEPT),
    ("imitation", imitation, LIMIT, FINAL_OBS_KEPT),
    ("imitation", imitation_folder, LIMIT, FINAL_OBS_KEPT),
    ("stable-baselines", stable_baselines, LIMIT, FINAL_OBS_LOST),
]


@pytest.mark.parametrize("run_bytes", [1, 50, 4 << 20])
@pytest.mark.parametrize(
    ("layout", "write", "options", "expected"), CASES, ids=[c[0] for c in CASES]
)
def test_a_layout_is_told_and_read(
    layout, write, options, expected, run_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(steps, "RUN_BYTES", run_bytes)
    buffer, report = read(source := write(tmp_path), **options)
    assert (report.layout, steps_of(buffer)) == (layout, expected)
    assert (report.steps, report.episodes) == (buffer.capacity, 1 if layout == "maniskill" else 2)
    assert buffer.stats().breaks == 0
    assert {"obs", "action"} <= dict(report.columns).keys()
    assert f"ends: {report.ends}" in str(report)
    assert steps_of(read(str(source), layout=layout, **options)[0]) == expected


@pytest.mark.parametrize("write", [with_rewards, imitation, imitation_folder, stable_baselines])
def test_a_flag_that_only_says_ended_needs_the_limit(write, tmp_path):
    source = write(tmp_path)
    with pytest.raises(
        ValueError, match=r"says that episodes ended, but .* Give max_episode_steps"
    ):
        read(source)
    with pytest.raises(ValueError, match="3 steps, which is more than max_episode_steps=2"):
        read(source, max_episode_steps=2)
    assert "X" not in steps_of(read(source, max_episode_steps=math.inf)[0])


@pytest.mark.parametrize(
    "write", [d3rlpy_2, robomimic, maniskill, drq, lambda f: lerobot(f, ROBOT)]
)
def test_no_option_is_ignored(write, tmp_path):
    source = write(tmp_path)
    with pytest.raises(ValueError, match="max_episode_steps is for data without timeouts"):
        read(source, max_episode_steps=3)
    with pytest.raises(ValueError, match="has no use for 'step'"):
        read(source, keys={"step": "t"})


def test_from_d4rl_reads_d3rlpy_s_ends_and_refuses_a_limit_that_it_does_not_need(tmp_path):
    path = hdf5(tmp_path / "a.h5", five_rows() | D3RLPY | {"version": "1.0"})
    with pytest.raises(ValueError, match="max_episode_steps is for data without timeouts"):
        from_d4rl(path, max_episode_steps=4)
    assert steps_of(from_d4rl(path)[0]) == FIRST_TERMINATES


def test_lerobot_s_pictures_are_decoded(tmp_path):
    def encoded(value):
        Image.fromarray(np.full((4, 6, 3), value, np.uint8)).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    columns = ROBOT | {"observation.images.wrist": list(map(encoded, OBS))}
    buffer, _ = read(lerobot(tmp_path / "a", columns))
    assert buffer.get([0, 1, 3]).next_obs["images.wrist"][:, 3, 5, 2].tolist() == [1, 2, 8]
    with pytest.raises(ValueError, match="there is no obs: the columns are"):
        read(lerobot(tmp_path / "b", {"action": ACTIONS}))


def test_a_checkpoint(tmp_path):
    varied_buffer().save(tmp_path / "file")
    buffer, report = read(tmp_path / "file", capacity=9)
    assert (report.layout, report.steps, buffer.ids()[0]) == ("checkpoint", 9, 38)


def test_frames_are_shared_and_compressed_as_they_are_read(tmp_path):
    frames = np.arange(43, dtype=np.uint8)[:, None].repeat(2000, 1)
    stacks = np.stack([frames[k : 40 + k] for k in range(4)], 1)
    rows = {"obs": stacks, "action": np.zeros(40), "truncated": np.arange(40) == 39}
    buffer, _ = read(
        npz(tmp_path / "a.npz", rows), frame_stack=4, compress=True, scratch_dir=tmp_path
    )
    assert (buffer.get(buffer.ids()).next_obs == stacks[1:]).all()
    assert buffer.nbytes < stacks.nbytes / 10


def written(path, content):
    path.write_bytes(content)
    return path


def cut(path):
    return written(path, path.read_bytes()[: path.stat().st_size // 2])


LFS = b"version https://git-lfs.github.com/spec/v1\n"
SOUND = {"terminals": [0] * 5, "timeouts": [0] * 5}


@pytest.mark.parametrize(
    ("cause", "write"),
    [
        (r"a\.h5: the file is empty", lambda f: written(f / "a.h5", b"")),
        (r"a\.csv: the file is empty", lambda f: written(f / "a.csv", b"")),
        (r"a\.hdf5: this is a Git LFS pointer", lambda f: written(f / "a.hdf5", LFS)),
        (r"a\.npz: this is a Git LFS pointer", lambda f: written(f / "a.npz", LFS).parent),
        (r"a\.pkl: this is a pickle", lambda f: written(f / "a.pkl", b"\x80\x04.")),
        (r"a\.npz: the file is damaged, or was cut short", lambda f: cut(flat(f, **SOUND))),
        (r"a\.hdf5 is damaged, or was cut short", lambda f: cut(robomimic(f))),
        (
            r"episode_9\.parquet: the file is damaged",
            lambda f: cut(lerobot(f, ROBOT) / "data/chunk-000/episode_9.parquet").parents[2],
        ),
        (
            r"a\.npz: observations: these are pickled objects",
            lambda f: flat(f, observations=[{}] * 5, **SOUND),
        ),
        (
            r"a\.npz: observations: row 3 is NaN",
            lambda f: flat(f, observations=[0, 1, 2, np.nan, 4], **SOUND),
        ),
        (
            r"a\.npz: actions: expected as many rows .*, 5, got shape \(4,\)",
            lambda f: flat(f, actions=ACTIONS[:4], **SOUND),
        ),
        (
            r"a\.npz: timeouts: expected 0 or 1, got 2 .* in row 1",
            lambda f: flat(f, terminals=[0] * 5, timeouts=[0, 2, 0, 0, 0]),
        ),
        (
            r"a-3\.npz: image \+ vector: row 0 is NaN",
            lambda f: dreamer(f, vector=lambda n: np.full(n, np.nan)),
        ),
        (r"a-3\.npz: this is a chunk of DreamerV3's", lambda f: dreamer(f, stepid=np.ones)),
        ("may be one episode of Dreamer or DrQ-v2", lambda f: dreamer(f) / "a-3.npz"),
        (
            r"demo_0: obs: this file has none",
            lambda f: hdf5(f / "a.h5", {"data/demo_0/actions": ACTIONS}),
        ),
        (
            r"traj_0: obs: expected as many rows as actions, and the final",
            lambda f: hdf5(f / "a.h5", {"traj_0/actions": ACTIONS, "traj_0/obs": OBS}),
        ),
        (
            "observations: missing from the data, which has 'obs_old', 'act'.* keys=",
            lambda f: npz(f / "a.npz", {"obs_old": OBS, "act": ACTIONS}),
        ),
        (
            "indices: expected rows that rise",
            lambda f: npz(
                f / "a.npz", {"obs": OBS, "acts": ACTIONS, "indices": [9], "terminal": [0, 0]}
            ),
        ),
        ("a part of a Minari dataset", lambda f: hdf5(f / "a.h5", {"episode_0/actions": ACTIONS})),
        (
            "this folder has no layout that relive knows: it holds 'notes'",
            lambda f: written(f / "notes", b"").parent,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(cause, write, tmp_path):
    with pytest.raises((ValueError, OSError), match=cause) as error:
        read(write(tmp_path))
    assert str(tmp_path) in str(error.value)
    assert len(str(error.value)) < 500
