"""Each example learns. These take minutes, so `make test-learning` runs them apart."""

import re

import pytest

from support.examples import figures, run


def test_dqn_learns_cartpole(tmp_path):
    printed = run("dqn_cartpole", tmp_path, "--max-steps", 20_000)
    assert figures(r"Mean return ([\d.]+)", printed)[0] > 100  # random play gets about 22
    assert (tmp_path / "dqn_cartpole.png").stat().st_size > 0


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["shared", "ray"])
def test_apex_learns_cartpole(flags, tmp_path):
    printed = run("apex", tmp_path, "--max-updates", 2000, *flags)
    assert max(figures(r"updates: (\d+)", printed)) > 100  # random play gets about 22


def test_priorities_speed_up_blind_cliffwalk(tmp_path):
    printed = run("blind_cliffwalk", tmp_path, "--largest", 8, "--seeds", 5)
    longest_chain = printed.splitlines()[-2]
    _, proportional, rank_based = figures(r"([\d.]+)x", longest_chain)
    assert proportional > 2
    assert rank_based > 2
    assert (tmp_path / "blind_cliffwalk.png").stat().st_size > 0


@pytest.mark.parametrize("flags", [[], ["--tuned"]], ids=["paper", "tuned"])
def test_hindsight_solves_what_plain_dqn_cannot(flags, tmp_path):
    printed = run("her_bit_flipping", tmp_path, "--bits", 15, "--cycles", 150, *flags)
    with_hindsight, without = figures(r"(\d+)% success", printed)
    assert with_hindsight >= 80
    assert without <= 10
    assert (tmp_path / "her_bit_flipping.png").stat().st_size > 0


def test_only_the_agent_with_memory_learns_to_recall(tmp_path):
    with_memory, without = figures(r"(\d+)% right", run("recurrent_dqn", tmp_path))
    assert with_memory >= 95
    assert without <= 60


def test_the_sb3_example_trains(tmp_path):
    assert figures(r"Mean return ([\d.]+)", run("sb3_dqn", tmp_path, "--steps", 6000))[0] > 40


def test_a_population_learns_sooner_from_one_buffer(tmp_path):
    shared, alone = figures(r"(\d+)% of the agents", run("population", tmp_path))
    assert shared > alone + 30


def test_td3_learns_pendulum_from_a_lockstep_buffer(tmp_path):
    printed = run("lockstep_td3", tmp_path, "--steps", 1000)
    assert figures(r"Mean return (-[\d.]+)", printed)[0] > -400  # random play gets about -1,200


def test_dqn_learns_breakout_in_one_scan(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    printed = run("lockstep_dqn", tmp_path, "--steps", 1500)
    learned, at_random = figures(r"(?:return|gets) (\d+\.\d)", printed)
    assert learned > 4 * at_random


def test_self_play_learns_not_to_lose(tmp_path):
    printed = run("self_play", tmp_path, "--games", 1000, "--tests", 100)
    assert figures(r"loses ([\d.]+)%", printed)[0] < 15  # a random player loses 44%


def test_vdn_beats_random_play(tmp_path):
    printed = run("vdn_spread", tmp_path, "--episodes", 300, "--tests", 30)
    learned, at_random = figures(r"(-\d+\.\d)", printed)
    assert learned > at_random + 2


def test_a_world_model_foresees_how_episodes_end(tmp_path):
    printed = run("world_model", tmp_path, "--updates", 200)
    foreseen, true_alarms, error = figures(r"([\d.]+)%", printed)
    assert min(foreseen, true_alarms) > 80
    assert error < 20


def test_only_the_agent_that_reads_the_mission_finds_the_door(tmp_path):
    reading, blind = figures(r"(\d+)% success", run("minigrid_missions", tmp_path, "--steps", 700))
    assert reading > 50  # a guess is right one time in four
    assert blind < 35


def test_an_agent_learns_from_a_log_and_goes_on_online(tmp_path):
    printed = run("offline_to_online", tmp_path, "--updates", 700)
    logged, offline, online = figures(r"(?:return is|reaches) (\d+)", printed)
    assert min(offline, online) > 2 * logged


def test_too_small_a_buffer_learns_worse(tmp_path):
    printed = run("capacity", tmp_path, "--seeds", 3, "--capacities", 300, 30_000)
    small, ample = figures(r"(\d+)% of the best", printed)
    assert ample > small + 15


def test_an_archive_opens_the_lock(tmp_path):
    printed = run("rare_success", tmp_path, "--seeds", 1, "--hundreds", 10)
    assert re.search(r"archive +[\d,]+\n", printed)
    assert (tmp_path / "rare_success.png").stat().st_size > 0


def test_chunks_get_past_pauses_that_stop_the_median_action(tmp_path):
    lines = run("action_chunks", tmp_path).splitlines()
    chunks, single, squared_chunks, squared_single = (figures(r"(\d+)%", line) for line in lines)
    assert min(chunks + squared_chunks + squared_single) > 80
    assert sum(chunks) > sum(single)


def test_the_robot_finds_the_cup_by_its_camera(tmp_path):
    printed = run("robot_policy", tmp_path)
    rates = figures(r"succeeds in (\d+)%", printed)
    assert len(rates) == 6  # three seeds, before and after practice
    assert min(rates) > 90
    assert max(figures(r"(\d+)% without its camera", printed)) < 25


def test_later_goals_teach_more_of_a_maze_than_the_walks_own(tmp_path):
    lines = run("maze_goals", tmp_path).splitlines()
    later, _, own = (figures(r"(\d+)%", line) for line in lines)
    assert min(later) > 90
    assert 50 < min(own) <= max(own) < 85


def test_grpo_needs_fewer_completions_with_reuse(tmp_path):
    printed = run("grpo", tmp_path)
    once, reused = (sorted(figures(rf"uses={k}, seed \d: ([\d,]+)", printed)) for k in (1, 4))
    assert min(len(once), len(reused)) >= 2  # of three seeds, since a run can stall
    assert reused[1] < once[1]  # the medians
