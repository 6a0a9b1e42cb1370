"""Each example runs to its end, in seconds. tests/learning shows that it learns."""

import runpy
import sys
from functools import partial

import pytest

from relive.io import read
from support.examples import EXAMPLES, figures, run

BRIEFLY = {
    "action_chunks": ("--seeds 1 --updates 10", r"(\d+)%"),
    "blind_cliffwalk": ("--largest 4 --seeds 2", r"([\d.]+)x"),
    "capacity": ("--seeds 1 --capacities 300", r"(\d+)% of the best"),
    "dqn_cartpole": ("--max-steps 3000", r"Mean return ([\d.]+)"),
    "grpo": ("--seeds 1 --rounds 3", r"gives up after (\d+)"),
    "her_bit_flipping": ("--bits 4 --cycles 3", r"(\d+)% success"),
    "lockstep_dqn": ("--steps 100", r"return (\d+\.\d)"),
    "lockstep_td3": ("--steps 40", r"Mean return (-[\d.]+)"),
    "maze_goals": ("--seeds 1 --updates 20", r"(\d+)%"),
    "minigrid_missions": ("--steps 150", r"(\d+)% success"),
    "offline_to_online": ("--updates 30", r"reaches (\d+)"),
    "population": ("--seeds 1 --steps 50", r"(\d+)% of the agents"),
    "rare_success": ("--seeds 1 --digits 2 --hundreds 3", r"archive +([\d,]+)\n"),
    "recurrent_dqn": ("--rounds 5", r"(\d+)% right"),
    "robot_policy": (
        "--seeds 1 --demonstrations 20 --epochs 2 --rounds 1 --tests 2",
        r"(?s)resumes at batch 1 .* (\d+) steps online",
    ),
    "sb3_dqn": ("--steps 1500", r"Mean return ([\d.]+)"),
    "self_play": ("--games 100 --tests 10", r"loses ([\d.]+)%"),
    "vdn_spread": ("--episodes 40 --tests 2", r"(-\d+\.\d)"),
    "world_model": ("--updates 5", r"([\d.]+)%"),
}
ELSEWHERE = {"agilerl_rainbow", "ding_bit_flip", "local_ray"}  # in tests/hosts and tests/on_ray


def test_none_is_forgotten():
    names = {path.stem for path in EXAMPLES.glob("*.py")}
    assert names == {*BRIEFLY, *ELSEWHERE, "apex", "atari_replay", "from_a_deque"}


@pytest.mark.parametrize("name", BRIEFLY)
def test_it_runs_and_reports(name, tmp_path, monkeypatch, capsys):
    """In this process, since importing torch again would take longer than the run."""
    arguments, pattern = BRIEFLY[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert figures(pattern, capsys.readouterr().out)


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["shared", "ray"])
def test_apex_runs(flags, tmp_path):
    assert figures(r"updates: (\d+)", run("apex", tmp_path, "--max-updates", 250, *flags))


def test_the_robots_job_resumes_exactly(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "robot_policy.py"))
    example["write_demonstrations"](tmp_path / "cups", 30, seed=0)
    demos, _ = read(tmp_path / "cups", last_rows="terminate", image_size=(8, 8))
    demos.save(tmp_path / "demos.relive")
    imitate = partial(example["imitate"], tmp_path, seed=0, epochs=3)
    unbroken, _ = imitate()
    assert imitate(stop_at=(1, 1)) is None
    resumed, _ = imitate()
    for one, other in zip(unbroken.parameters(), resumed.parameters(), strict=True):
        assert one.equal(other)


def test_atari_replay_fits_in_little_memory(tmp_path):
    printed = run("atari_replay", tmp_path, "--steps", 3000)
    assert figures(r"([\d,]+) bytes a step", printed)[0] < 700


def test_the_deque_example_gives_the_same_rows(tmp_path):
    assert "the same 100 steps" in run("from_a_deque", tmp_path)
