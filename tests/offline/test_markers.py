"""A column that looks as if it marks episodes is used, or the read is refused."""

import ast
import math
import re

import numpy as np
import pytest

import relive
from relive.cli import main
from relive.io import from_d4rl, read
from support.datasets import FINAL_OBS_KEPT, FINAL_OBS_LOST, OBS, five_rows, hdf5, steps_of

LAST, THIRD, BOTH, NEVER = [0, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 1, 0, 1], [0] * 5
STARTS = [1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"terminals": LAST, "truncated": THIRD}, {}),
        ({"Terminated": LAST, "time_outs": THIRD}, {}),
        ({"is_terminal": LAST, "TimeLimit.truncated": THIRD}, {}),
        ({"dones": BOTH, "timeouts": THIRD}, {}),
        ({"term": LAST, "is_truncated": THIRD}, {}),
        ({"terminateds": LAST, "eps_id": [4, 4, 4, 5, 5]}, {}),
        ({"terminals": LAST, "dones": LAST}, {"max_episode_steps": 3}),
        (
            {
                "terminals": LAST,
                "timeouts": THIRD,
                "step": NEVER,
                "timeout": 1000,
                "discrete_action": True,
            },
            {},
        ),
        (
            {
                "terminals": LAST,
                "timeouts": THIRD,
                "t": [0, 33, 67, 100, 133],
                "episode_terminals": BOTH,
            },
            {},
        ),
        ({"DONE": BOTH, "terminals": LAST}, {}),
        ({"dones": BOTH}, {"max_episode_steps": 3}),
        ({"terminals": LAST}, {"max_episode_steps": 3}),
        ({"terminals": LAST, "episode_starts": STARTS}, {}),
        ({"terminals": LAST, "episode": [4, 4, 4, 5, 5]}, {}),
        ({"terminals": LAST, "t": [0, 1, 2, 0, 1]}, {}),
        ({"terminals": LAST, "timeouts": THIRD, "discounts": [0.9, 0.9, 0.9, 0.9, 0]}, {}),
        ({"terminals": LAST, "timeouts": THIRD, "not_done": [1, 1, 0, 1, 0], "reset": STARTS}, {}),
        (
            {"terminals": LAST, "timeouts": NEVER, "truncations": THIRD},
            {"keys": {"truncated": "truncations"}},
        ),
        ({"fell": LAST, "late": THIRD}, {"keys": {"terminated": "fell", "truncated": "late"}}),
        ({"masks": [1, 1, 1, 1, 0], "timeouts": THIRD}, {"keys": {"continues": "masks"}}),
        ({"terminals": LAST, "timeouts": THIRD, "mask": THIRD}, {"keys": {"ignore": "mask"}}),
        ({"terminals": LAST, "timeouts": THIRD, "mask": THIRD}, {"extras": ["mask"]}),
        ({"done": LAST, "timeouts": THIRD, "terminals": BOTH}, {"keys": {"terminated": "done"}}),
    ],
    ids=lambda value: " ".join(value),
)
def test_every_way_to_mark_the_same_ends(columns, options):
    assert steps_of(read(five_rows(**columns), **options)[0]) == FINAL_OBS_LOST
    assert steps_of(read(five_rows(**columns, next_obs=OBS + 1), **options)[0]) == FINAL_OBS_KEPT


AMBIGUOUS = [
    (
        "'timeouts', 'truncations' disagree.*keys={'truncated'",
        {"timeouts": NEVER, "truncations": THIRD},
    ),
    (
        "dones ends an episode in row 2, where neither.*keys={'done'",
        {"timeouts": NEVER, "dones": BOTH},
    ),
    (
        "Discounts looks as if .*keys={'continues': 'Discounts'}",
        {"timeouts": NEVER, "Discounts": [1, 1, 0, 1, 0]},
    ),
    ("masks looks as if it marks episodes", {"timeouts": NEVER, "masks": [1, 0, 1, 1, 1]}),
    (
        "game_done looks as if .*keys={'ignore': 'game_done'}",
        {"timeouts": NEVER, "game_done": THIRD},
    ),
    ("resets looks as if .*keys={'start'", {"timeouts": NEVER, "resets": STARTS}),
    ("infos/timeout looks as if", {"timeouts": NEVER, "infos/timeout": THIRD}),
    ("all episodes have 2 steps, so terminals says", {"terminals": [0, 1, 0, 1, 0]}),
    (
        "keys={'truncated': 'info/TimeLimit.truncated'}",
        {"terminals": BOTH, "info/TimeLimit.truncated": THIRD},
    ),
    ("keys={'terminated': 'has_terminated'}", {"timeouts": THIRD, "has_terminated": THIRD}),
    ("episode_ends looks as if", {"timeouts": NEVER, "episode_ends": [3, 5]}),
    ("dones looks as if", {"timeouts": NEVER, "dones": np.zeros((5, 2))}),
    ("step_type looks as if", {"timeouts": NEVER, "step_type": [0, 1, 2, 0, 2]}),
    ("game_over looks as if", {"timeouts": NEVER, "game_over": THIRD}),
    ("t: row 2 repeats a step", {"timeouts": NEVER, "t": [0, 3, 3, 4, 9]}),
    ("looks like OGBench's data, but r may be", {"rewards": None, "r": np.ones(5)}),
]
NAN = ("actions: row 1 is NaN", {"timeouts": NEVER, "actions": [0, np.nan, 0, 0, 0]})


def doubtful(columns):
    return five_rows(**{"terminals": LAST, "next_observations": OBS + 1} | columns)


def by_cause(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(("cause", "columns"), [*AMBIGUOUS, NAN], ids=by_cause)
def test_every_reader_refuses_with_the_same_message(cause, columns, tmp_path, capsys):
    path = hdf5(tmp_path / "a.h5", rows := doubtful(columns))
    for source in (rows, path):
        with pytest.raises(relive.SchemaError, match=cause) as refusal:
            read(source)
        with pytest.raises(relive.SchemaError, match=f"^{re.escape(str(refusal.value))}$"):
            from_d4rl(source)
    for command in (["inspect", str(path)], ["convert", str(path), str(tmp_path / "out")]):
        assert main(command) == 2
        assert capsys.readouterr() == ("", f"relive: {refusal.value}\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("cause", "columns"), AMBIGUOUS, ids=by_cause)
def test_a_refusal_s_advice_works_in_python_and_on_the_command_line(cause, columns, tmp_path):
    path = hdf5(tmp_path / "a.h5", doubtful(columns))
    with pytest.raises(relive.SchemaError, match=cause) as refusal:
        from_d4rl(path)
    if advice := re.findall(r"keys=(\{.*?\})", str(refusal.value)):
        keys = ast.literal_eval(advice[-1])
        options, flags = {"keys": keys}, ["--keys", *(f"{r}={name}" for r, name in keys.items())]
    else:
        options, flags = {"max_episode_steps": math.inf}, ["--max-episode-steps", "inf"]
    buffer, _ = from_d4rl(path, **options)
    assert len(buffer) == 5
    assert main(["convert", str(path), str(tmp_path / "out"), *flags]) == 0
    assert steps_of(relive.Buffer.load(tmp_path / "out")) == steps_of(buffer)


@pytest.mark.parametrize(
    ("others", "keys"),
    [
        ({"step": [0, 4, 9, 12, 99], "episodes": [[1], [2, 3]]}, {"step": None}),
        ({"episode": NEVER, "t": [0, 1, 2, 0, 1]}, {"episode": None, "step": None}),
        ({"valids": np.ones(5), "masks": [1, 1, 1, 1, 0]}, {}),
    ],
)
def test_keys_that_say_nothing_of_ends_can_be_left_out(others, keys):
    buffer, _ = from_d4rl(five_rows(terminals=LAST) | others, keys=keys, max_episode_steps=3)
    assert steps_of(buffer) == FINAL_OBS_LOST


def test_a_named_count_of_steps_is_not_taken_for_ogbench_s_valids():
    rows = five_rows(terminals=LAST, tick=[0, 1, 2, 0, 1])
    assert steps_of(read(rows, keys={"step": "tick"})[0]) == FINAL_OBS_LOST


def test_a_copy_of_terminals_does_not_show_that_nothing_timed_out():
    with pytest.raises(ValueError, match="neither timeouts nor next_observations"):
        read(five_rows(terminals=LAST, dones=LAST))
    assert len(read(five_rows(done=LAST), keys={"terminated": "done"})[0]) == 5


def test_data_is_not_taken_for_ogbench_s_for_want_of_the_reward_s_name():
    with pytest.raises(relive.SchemaError, match="looks like OGBench's data, but r may be"):
        read(five_rows(rewards=None, r=np.ones(5), terminals=BOTH))


def test_terminals_that_all_come_at_the_limit_are_timeouts():
    rows = five_rows(terminals=[0, 1, 0, 1, 0], next_observations=OBS + 1)
    settled = {"X": {"max_episode_steps": 2}, "T": {"max_episode_steps": math.inf}}
    for end, options in [*settled.items(), ("T", {"keys": {"terminated": "terminals"}})]:
        assert (
            steps_of(read(rows, check_collection=False, **options)[0])
            == f"0 0 1 1, 1 1 2 2 {end}, 2 2 3 3, 7 3 4 8 {end}, 8 4 5 9"
        )


def test_the_count_of_steps_restarts_at_a_jump():
    obs = np.float32([0, 1, 7, 8, 9])
    rows = five_rows(observations=obs, next_observations=obs + 1, terminals=NEVER)
    assert (
        steps_of(read(rows, max_episode_steps=3)[0])
        == "0 0 1 1, 1 1 2 2, 7 2 3 8, 8 3 4 9, 9 4 5 10 X"
    )


def test_named_columns_with_a_next_obs_need_no_flag():
    rows = {
        "state": OBS,
        "speed": -OBS,
        "u": np.arange(5),
        "next_state": OBS + 1,
        "next_speed": -OBS - 1,
    }
    for keys in ({"obs": "state", "reward": None}, {"obs": ["state", "speed"]}):
        buffer, report = read(rows, keys=keys | {"action": "u"})
        assert buffer.episodes().length.tolist() == [3, 2]
        assert "there are no rewards, so each is 0" in report.notes


def test_a_saved_batch_comes_back(tmp_path):
    buffer, _ = read(five_rows(next_obs=OBS + 1, terminals=LAST, timeouts=THIRD))
    np.savez(tmp_path / "a.npz", **buffer.get(buffer.ids(), gamma=0.9))
    assert steps_of(read(tmp_path / "a.npz")[0]) == FINAL_OBS_KEPT


@pytest.mark.parametrize(
    ("error", "cause", "options"),
    [
        (ValueError, "a role in keys must be one of 'obs'", {"keys": {"state": "obs"}}),
        (ValueError, "state: missing from the data", {"keys": {"obs": "state"}}),
        (ValueError, "layout must be one of 'd4rl'", {"layout": "rlds"}),
        (ValueError, "'lerobot' doesn't come as such a source", {"layout": "lerobot"}),
        (ValueError, "extras: every step has its own 'reward'", {"extras": ["reward"]}),
        (TypeError, "keys must be a dict", {"keys": ["obs"]}),
    ],
)
def test_a_bad_option_is_named(error, cause, options):
    with pytest.raises(error, match=cause):
        read(five_rows(terminals=LAST, timeouts=THIRD), **options)


def test_several_markers_are_ignored_with_one_flag(tmp_path, capsys):
    markers = {"timeouts": NEVER, "game_over": THIRD, "resets": STARTS}
    command = ["inspect", str(hdf5(tmp_path / "a.h5", doubtful(markers))), "--keys"]
    assert main([*command, "ignore=game_over"]) == 2
    assert "keys={'ignore': ['game_over', 'resets']}" in capsys.readouterr().err
    assert main([*command, "ignore=game_over", "--keys", "ignore=resets"]) == 2
    assert "List several columns as ignore=one,other" in capsys.readouterr().err
    assert main([*command, "ignore=game_over,resets"]) == 0
    assert "not imported: 'game_over', 'resets'" in capsys.readouterr().out
