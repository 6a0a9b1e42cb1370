import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np

import relive


def add_run(target, rewards, start=0, end=None, **options):
    """Adds steps whose observation counts up from `start`. `end` is the last step's flag."""
    ids = []
    for t, reward in enumerate(rewards):
        last = t == len(rewards) - 1
        flags = last and end == "terminated", last and end == "truncated"
        ids.append(target.add(float(start + t), 0, reward, float(start + t + 1), *flags, **options))
    return ids


def filled(count, capacity=None, **options):
    """A buffer whose step i has observation i and reward i."""
    buffer = relive.Buffer(capacity or count, **{"seed": 0, **options})
    steps = np.arange(count, dtype=np.float32)
    never = np.zeros(count, bool)
    buffer.extend(steps, np.arange(count), steps, steps + 1, never, never)
    return buffer


def with_priorities(priorities, capacity=None, **options):
    sampler = relive.Prioritized(**{"alpha": 1, "eps": 0, **options})
    buffer = filled(len(priorities), capacity, sampler=sampler)
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    return buffer


def assert_frequencies(draws, weights):
    """Chi-square: `draws` follow the dict `weights`, and hold nothing that it leaves out."""
    from scipy import stats  # slow to import, and most tests never get here

    weights = {value: weight for value, weight in weights.items() if weight > 0}
    values, counts = np.unique(np.asarray(draws), return_counts=True)
    seen = dict(zip(values.tolist(), counts.tolist(), strict=True))
    assert seen.keys() <= weights.keys()
    expected = np.array(list(weights.values()), float)
    expected *= counts.sum() / expected.sum()
    assert expected.min() >= 5, "too few draws for the test to mean anything"
    observed = [seen.get(value, 0) for value in weights]
    p = stats.chisquare(observed, expected).pvalue if len(weights) > 1 else 1
    assert p > 1e-3, f"the draws don't follow the weights: p = {p:.2g}"


def assert_same(actual, expected):
    """The same nesting, shapes, dtypes and bytes."""
    if isinstance(expected, dict | relive.Batch):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, relive.Ragged):
        assert actual.shape == expected.shape
        assert_same((actual.offsets, actual.values), (expected.offsets, expected.values))
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
            return
        assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"


@contextmanager
def unless_refused(kind, match):
    """For a call that may go either way. A refusal ends the block, and must name its cause."""
    try:
        yield
    except kind as error:
        if not re.search(match, str(error)):
            raise AssertionError(f"expected the cause {match!r}, got {error!r}") from error


def run_python(code, *arguments, timeout=120):
    """Runs code in a fresh interpreter, which must succeed. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def use_small_pieces(monkeypatch, size):
    """Makes a small checkpoint go in and out as a large one does, in many runs and files."""
    for name in (
        "pieces.CHUNK_BYTES",
        "reading.CHUNK_BYTES",
        "frames.CHUNK_BYTES",
        "export.RUN_BYTES",
    ):
        monkeypatch.setattr(f"relive._checkpoint.{name}", size)
    for name in ("export.RUNS_AHEAD", "export.MEASURED_AT_ONCE", "folder.writing.SCANNED_AT_ONCE"):
        monkeypatch.setattr(f"relive._checkpoint.{name}", 2)
    for name in ("LARGE_ENOUGH_BYTES", "MERGED_ANYWAY_BYTES", "FEW_SEGMENTS"):
        monkeypatch.setattr(f"relive._checkpoint.folder.plan.{name}", 2)


def varied_buffer(**options):
    """A wrapped buffer with a bit of everything. The files in tests/data hold exactly this."""
    options = {"sampler": relive.Prioritized(), "frame_stack": {"pixels": 3}, "seed": 5, **options}
    buffer, clocks = relive.Buffer(30, **options), [0, 100, 170]

    def obs(t):
        frames = np.arange(t, t + 3, dtype=np.uint8)[:, None] + np.uint8(np.arange(400) > 99)
        return {"pixels": frames, "joints": (np.float16([t, -t]), t)}

    for step in range(47):
        stream = step * step % 7 % 3
        t = clocks[stream] = clocks[stream] + 1 + 9 * (step % 13 == 0)
        ends = step % 11 == 0, step % 8 == 0
        state = np.float32([t / 4] * 2)
        buffer.add(obs(t), step, [step, 0.5], obs(t + 1), *ends, stream=stream, state=state)
    if isinstance(buffer.sampler, relive.Prioritized):
        buffer.update_priorities([20, 33, 46], [0.25, 8, 2])
    return buffer


def varying_buffer(**options):
    """A wrapped buffer with ragged fields and text. tests/data/version-2-ragged.relive holds it."""
    buffer = relive.Buffer(12, seed=5, ragged=["obs/points", "action"], **options)

    def obs(t):
        return {
            "points": np.full((t % 5, 2), t, np.float32),
            "mission": f"go to \0{'é' * (t // 4)}",
        }

    for step in range(19):
        t = step // 2 + 100 * (step % 2)
        tokens, note = np.arange(step % 3, dtype=np.int16), "\x1b[2J" * (step % 2)
        buffer.add(obs(t), tokens, step, obs(t + 1), t % 4 == 3, False, stream=step % 2, note=note)
    return buffer


def folder_history(folder, ragged):
    """Saves a buffer several times as it changes. tests/data/folder-1-* hold what that leaves."""
    buffer = varying_buffer() if ragged else varied_buffer(compress=True)
    old = buffer.get(buffer.ids())
    for start in range(0, 9, 3):
        buffer.save(folder, incremental=True)
        rows = old[start : start + 3]
        buffer.add_batch(**{name: rows[name] for name in buffer.schema.fields}, streams=[0, 1, 4])
        buffer.update(buffer.ids()[start], reward=old.reward[0] - 50)
    buffer.save(folder, incremental=True)
    return buffer


def blank_then_patterned(steps=24, **options):
    """Blank frames, and then noise that barely changes. tests/data/version-2.relive holds this."""
    frames = np.tile(np.random.default_rng(0).integers(0, 256, 512, np.uint8), (steps + 2, 1))
    frames[:, 0], frames[:3] = np.arange(steps + 2), 0
    buffer = relive.Buffer(steps - 4, frame_stack=2, compress=True, **options)
    for t in range(steps):
        buffer.add(frames[t : t + 2], t, 1.0, frames[t + 1 : t + 3], False, False)
    return buffer


def marked_history(folder):
    """Saves a buffer as it gets all that version 3 adds. tests/data/*-marked* hold the result."""
    buffer = varying_buffer(max_uses=3, sampler=relive.Prioritized())
    buffer.save(folder, incremental=True)
    first = buffer.get(buffer.ids()[0])[0]
    buffer.add(first.obs, first.action, 5, None, False, True, stream=4, note="last")
    buffer.update([10, 11], truncated=[True, False], reward=[-1, -2])
    buffer.save(folder, incremental=True)
    buffer.update(16, note="rewritten", action=[3, 2, 1])
    buffer.retire([9, 12])
    buffer.sample(15)
    buffer.save(folder, incremental=True)
    return buffer
