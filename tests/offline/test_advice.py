"""Each option that a refusal names is taken from its text, and gives the steps that it promises."""

import ast
import re

import numpy as np
import pytest

from relive.cli import main
from relive.io import read
from support.datasets import ACTIONS, FINAL_OBS_LOST, OBS, five_rows, hdf5, lerobot, npz, steps_of

OPTION = re.compile(r"\b(keys|layout|last_rows|check_collection)=(\{.*?\}|'.*?'|False)")
ROBOT = {"observation.state": OBS, "action": ACTIONS}
FLAGS = {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 0, 1, 0, 0]}
EPISODE = {"image": OBS[:3], "action": [5, 6, 7], "reward": [1, 2, 3], "is_first": [1, 0, 0]}
TURNS = np.array([0, 50, 1, 51])
IN_TURNS = {"obs": TURNS, "action": [0] * 4, "reward": [1] * 4}
UNPAID = "0 0 0 1, 1 1 0 2 X, 7 3 0 8, 8 4 0 8 T"

# For each refusal: a source, the options that led to it, and the steps under each of its advices.
CASES = {
    "the only rewards are in 1 last rows": (
        lambda f: lerobot(f, ROBOT | {"next.reward": [0, 0, 2, 0, 0]}),
        {},
        [
            f"0 0 0 1, 1 1 0 2{a}, 2 2 2 2 {b}, 7 3 0 8 X, 8 4 0 8 X"
            for a, b in (("", "T"), (" X", "X"))
        ],
    ),
    "If every success terminates": (
        lambda f: lerobot(
            f, ROBOT | {"next.reward": [0, 0, 2, 0, 0], "next.success": [0, 0, 1, 0, 1]}
        ),
        {},
        [
            "0 0 0 1, 1 1 0 2, 2 2 2 2 T, 7 3 0 8 X, 8 4 0 8 X",
            "0 0 0 1, 1 1 0 2 X, 2 2 2 2 X, 7 3 0 8 X, 8 4 0 8 X",
            "0 0 0 1, 1 1 0 2, 2 2 2 2 T, 7 3 0 8, 8 4 0 8 T",
        ],
    ),
    "set in a run of rows": (
        lambda f: five_rows(terminals=[1, 1, 0, 0, 0], timeouts=[0, 0, 0, 0, 1]),
        {},
        [f"0 0 1 {a} T, 1 1 2 {b} T, 2 2 3 7, 7 3 4 8 X" for a, b in ((1, 2), (0, 1))],
    ),
    "row 0 has a value": (
        lambda f: npz(f / "a.npz", EPISODE).parent,
        {},
        ["0 5 1 1, 1 6 2 2 X", "0 6 2 1, 1 7 3 2 X"],
    ),
    "may be one episode of Dreamer": (
        lambda f: npz(f / "a.npz", EPISODE | {"timeouts": [0, 0, 1]}),
        {"keys": {"obs": "image"}},
        ["0 6 2 1, 1 7 3 2 X", "0 5 1 1, 1 6 2 2 X"],
    ),
    "gain looks as if it holds the rewards": (
        lambda f: five_rows(rewards=None, gain=[1, 2, 3, 4, 5], **FLAGS),
        {},
        [FINAL_OBS_LOST, UNPAID],
    ),
    "agent_id changes in mid-episode": (
        lambda f: IN_TURNS | {"agent_id": [0, 1, 0, 1], "timeouts": [0] * 4},
        {},
        ["0 0 1 1 X, 50 0 1 51 X", "0 0 1 50, 50 0 1 1, 1 0 1 51 X"],
    ),
    "the observations jump in mid-episode": (
        lambda f: IN_TURNS | {"next_obs": TURNS + 1, "done": [0, 0, 1, 1]},
        {"max_episode_steps": 2},
        [f"0 0 1 1, 50 0 1 51, 1 0 1 2 {end}, 51 0 1 52 {end}" for end in "XT"],
    ),
    "whose start may be missing": (
        lambda f: five_rows(obs=[0, 5, 6, 8, 9], observations=None, done=[1, 0, 1, 0, 1]),
        {"max_episode_steps": 2},
        ["5 1 2 6 X, 8 3 4 9 X", "0 0 1 0 T, 5 1 2 6, 6 2 3 6 T, 8 3 4 9, 9 4 5 9 T"],
    ),
    "is the next episode's start": (
        lambda f: five_rows(next_observations=[1, 2, 7, 8, 9], **FLAGS),
        {},
        [FINAL_OBS_LOST, "0 0 1 1, 1 1 2 2, 2 2 3 7 X, 7 3 4 8, 8 4 5 9 T"],
    ),
    "discount looks as if it marks episodes": (
        lambda f: lerobot(f, ROBOT | {"discount": [1, 1, 1, 1, 0]}),
        {"last_rows": "drop"},
        [UNPAID, "0 0 0 1, 1 1 0 2 X, 7 3 0 8 X"],
    ),
    "resets looks as if it marks episodes": (  # this layout has no role for them
        lambda f: lerobot(f, ROBOT | {"resets": [0, 1, 0, 0, 0]}),
        {"last_rows": "drop"},
        ["0 0 0 1, 1 1 0 2 X, 7 3 0 8 X"],
    ),
    "only the simulator's states": (
        lambda f: hdf5(f / "a.h5", {"data/demo_0/states": [3, 4], "data/demo_0/actions": [1, 2]}),
        {},
        ["3 1 0 4 X, 4 2 0 4 X"],
    ),
}


@pytest.mark.parametrize("cause", CASES)
def test_each_advice_gives_its_steps(cause, tmp_path):
    write, options, expected = CASES[cause]
    with pytest.raises(ValueError, match=cause) as refusal:
        read(source := write(tmp_path), **options)
    message, results = str(refusal.value), []
    for advice in OPTION.finditer(message):
        given = options | {advice[1]: ast.literal_eval(advice[2])}
        if message[advice.end() :].startswith(" and no max_episode_steps"):
            del given["max_episode_steps"]
        results.append(steps_of(read(source, **given)[0]))
    assert results == expected


def test_envs_that_take_turns_are_counted_once_a_column_names_them():
    rows = IN_TURNS | {"next_obs": TURNS + 1, "done": [0, 0, 1, 1], "env": [0, 1, 0, 1]}
    buffer, _ = read(rows, max_episode_steps=2)
    assert steps_of(buffer) == "0 0 1 1, 1 0 1 2 X, 50 0 1 51, 51 0 1 52 X"


def test_one_observation_more_is_the_final_one():
    rows = {"obs": OBS[:3], "action": [5, 6], "terminated": [0, 1]}
    with pytest.raises(ValueError, match="obs is all rows but the last, and next_obs all but the"):
        read(rows)
    assert steps_of(read(rows | {"obs": OBS[:2], "next_obs": OBS[1:3]})[0]) == "0 5 0 1, 1 6 0 2 T"


def written(path, content=b"\0" * 16):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("RLDS", lambda f: written(f / "a.tfrecord-00000-of-00001")),
        ("RLDS", lambda f: written(f / "a.tfrecord-00000-of-00001").parent),
        ("RLlib", lambda f: written(f / "a.json", b'{"type": "SampleBatch"}\n')),
        ("TorchRL", lambda f: written(f / "storage_metadata.json", b"{}").parent),
        ("Tianshou", lambda f: hdf5(f / "a.h5", {"_meta/obs": OBS})),
        ("for each episode isn't read", lambda f: hdf5(f / "a.h5", {"states_0": OBS})),
        ("pickle", lambda f: written(f / "a.pkl", b"\x80\x04.")),
        ("Any other format", lambda f: written(f / "a.bin")),
    ],
)
def test_another_format_is_named_with_the_way_in_and_is_no_bad_checkpoint(
    name, write, tmp_path, capsys
):
    assert main(["inspect", str(write(tmp_path))]) == 2
    assert re.search(f"{name}.*pass a dict of arrays", capsys.readouterr().err)


def test_a_group_whose_keys_are_numbers_is_refused_for_what_the_data_lacks():
    with pytest.raises(ValueError, match="observations: missing from the data"):
        read({"data": {0: {"actions": [1]}}})
