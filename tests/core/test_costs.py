"""Memory, address space and work grow no faster than the job. Times are in the benchmarks."""

import json
import os
import textwrap
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relive
from relive._checkpoint.pieces import Member
from support.helpers import filled, run_python
from support.systems import needs_posix, shared

PRELUDE = """
import itertools, json, numpy as np, psutil, relive
start = None
def growth(kind):
    global start
    now = getattr(psutil.Process().memory_info(), kind)
    start = start or now
    return now - start
frames = np.arange(5, dtype=np.uint8)[:, None, None] * np.ones((84, 84), np.uint8)
relive.Buffer(9, frame_stack=4, compress=True).add(frames[:4], 0, 0.0, frames[1:], False, False)
"""
MB = 10**6


def megabytes_grown(kind, code):
    program = f"{PRELUDE}growth({kind!r})\n{textwrap.dedent(code)}\nprint(growth({kind!r}))"
    return json.loads(run_python(program)) / MB


@pytest.mark.parametrize("options", ["", shared("shared=True"), "scratch_dir='.'"])
def test_ten_million_compressed_steps_reserve_little_more_than_their_rows(options):
    code = f"""
        buffer = relive.Buffer(10**7, frame_stack=4, compress=True, {options})
        buffer.add(frames[:4], 0, 0.0, frames[1:], False, False)
        assert (buffer.sample(1).next_obs == frames[1:]).all()
    """
    assert megabytes_grown("vms", code) < 2000  # their worst case is 850,000


def test_small_buffers_reserve_little():
    code = """
        buffers = [relive.Buffer(10, sampler=relive.Prioritized()) for _ in range(500)]
        for buffer in buffers:
            buffer.add(0, 0, 0.0, 1, False, False)
    """
    assert megabytes_grown("vms", code) < 100


def test_compression_keeps_raw_frames_for_only_so_many_streams():
    code = """
        buffer = relive.Buffer(20_000, frame_stack=4, compress=True)
        for t, stream in itertools.product(range(2), range(4096)):
            frames[:, 0, :2] = divmod(stream, 256)
            frames[:, 0, 2] = np.arange(5) + t
            stacks = frames * (np.arange(84) < 3)[None, None].astype(np.uint8)
            stacks[:, 1:] = 0
            buffer.add(stacks[:4], 0, 0.0, stacks[1:], False, False, stream=stream)
        assert buffer.stats().breaks == 0
    """
    assert megabytes_grown("rss", code) < 30  # all their stacks are 116


def test_any_number_of_choices_of_fields_take_bounded_memory():
    code = """
        buffer, names = relive.Buffer(10), [f"extra{i}" for i in range(12)]
        buffer.add(0, 0, 0.0, 1, False, False, **dict.fromkeys(names, 1.0))
        for fields in itertools.islice(itertools.combinations(names, 6), 900):
            assert set(buffer.sample(1024, fields=fields)) >= set(fields)
    """
    assert megabytes_grown("rss", code) < 12


@pytest.mark.parametrize("sampler", ["Uniform", "Prioritized", "RankPrioritized"])
def test_a_nearly_empty_buffer_of_huge_capacity_takes_little_memory(sampler):
    code = f"""
        buffer, rows = relive.Buffer(200_000_000, sampler=relive.{sampler}()), np.arange(256)
        buffer.add_batch(rows, rows, rows, rows + 1, rows < 0, rows < 0)
    """
    assert megabytes_grown("rss", code) < 16


def test_the_index_finds_every_step_as_it_grows():
    buffer, envs = relive.Buffer(140_000), np.arange(7)
    for start in range(0, 21_000, 3000):
        at = (start + np.arange(3000)).repeat(7) * 7 + np.tile(envs, 3000)
        buffer.add_batch(at, at, at, at + 7, at < 0, at < 0, streams=at % 7)
        assert (buffer.get_episode(at[-1]).obs == buffer.ids()[buffer.ids() % 7 == 6]).all()


def bytes_in_open_files():
    files = {}
    for descriptor in range(3, 1024):
        with suppress(OSError):
            status = os.fstat(descriptor)
            files[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return sum(files.values())


def stacks_of(streams, steps, frame_bytes):
    """`obs` and `next_obs`, a step of every stream at a time."""
    frames = np.random.default_rng(0).integers(0, 256, (steps + 4, streams, frame_bytes), np.uint8)
    stacks = np.stack([frames[t : t + steps + 1] for t in range(4)], axis=2)
    return (part.reshape(-1, 4, frame_bytes) for part in (stacks[:-1], stacks[1:]))


@pytest.mark.parametrize("place", [shared("shared"), "scratch_dir"])
@pytest.mark.parametrize(
    ("streams", "capacity", "most"), [(1, 3000, 1.5), (8, 3000, 1.5), (1, 600, 3)]
)
@needs_posix
def test_a_large_write_commits_the_room_that_its_frames_need(
    place, streams, capacity, most, tmp_path
):
    obs, next_obs = stacks_of(streams, 3000 // streams, 7000)
    before, rows = bytes_in_open_files(), np.arange(3000)
    with relive.Buffer(capacity, frame_stack=4, **{place: place == "shared" or tmp_path}) as buffer:
        buffer.add_batch(obs, rows, rows, next_obs, rows < 0, rows < 0, streams=rows % streams)
        assert bytes_in_open_files() - before < most * capacity * 7000
        assert (buffer.get(buffer.ids()).obs == obs[-capacity:]).all()


@given(capacity=st.sampled_from([1, 3, 12, 40, 200]), data=st.data())
def test_that_room_is_enough_whatever_the_frames(capacity, data):
    """Constant frames grow too old to be shared, and rare streams lose their step before."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    streams = rng.choice(3, 100, p=data.draw(st.sampled_from([[1, 0, 0], [0.9, 0.07, 0.03]])))
    changes = data.draw(st.sampled_from([0, 0.3, 1]))
    newest, steps = {}, []
    for stream in streams:
        obs = newest.get(stream) if rng.random() < 0.95 else None
        obs = obs or [rng.integers(256)] * 3
        newest[stream] = [*obs[1:], rng.integers(256) if rng.random() < changes else obs[-1]]
        steps.append([obs, newest[stream]])
    obs, next_obs = np.uint8(steps).swapaxes(0, 1)[..., None].repeat(1 << 14, axis=3)
    buffer, zeros = relive.Buffer(capacity, frame_stack=3), np.zeros(100)
    buffer.add_batch(obs, zeros, zeros + 1, next_obs, zeros, zeros, streams=streams)
    assert (buffer.get(buffer.ids()).next_obs == next_obs[-capacity:]).all()


@pytest.mark.parametrize("compress", [False, True])
def test_a_load_reads_frames_in_spans_however_many_streams_there_are(
    compress, tmp_path, monkeypatch
):
    (obs, next_obs), rows = stacks_of(1000, 5, 2000), np.arange(5000)
    buffer = relive.Buffer(5000, frame_stack=4, compress=compress)
    buffer.add_batch(obs, rows, rows, next_obs, rows < 0, rows < 0, streams=rows % 1000)
    buffer.save(tmp_path / "a")
    reads, read = [], Member.read
    monkeypatch.setattr(Member, "read", lambda *call: reads.append(1) or read(*call))
    assert relive.Buffer.load(tmp_path / "a").get(rows) == buffer.get(rows)
    assert len(reads) < 400  # the steps refer to 16,000 frames of earlier runs


def test_a_load_of_many_streams_reads_few_frames_twice(tmp_path, monkeypatch):
    (obs, next_obs), rows = stacks_of(300, 16, 84 * 84), np.arange(4800)
    buffer, distinct_bytes = relive.Buffer(4800, frame_stack=4), 300 * 20 * 84 * 84
    buffer.add_batch(obs, rows, rows, next_obs, rows < 0, rows < 0, streams=rows % 300)
    buffer.save(tmp_path / "a")
    sizes, read = [], Member.read
    monkeypatch.setattr(Member, "read", lambda *call: sizes.append(call[-1]) or read(*call))
    some = buffer.ids()[::37]
    assert relive.Buffer.load(tmp_path / "a").get(some) == buffer.get(some)
    assert sum(sizes) < 2.5 * distinct_bytes  # a stack for every step would be 4 times


@pytest.mark.parametrize(
    "draw",
    [
        lambda buffer: buffer.sample_episodes(40_000, replace=True),
        lambda buffer: buffer.sample_episodes(2**27, replace=True),
        lambda buffer: relive.Mixture({"a": (buffer, 1), "b": (buffer, 1)}).sample(10**7),
        lambda buffer: relive.Mixture({"a": (buffer, 1), "b": (buffer, 1)}).sample_sequences(
            10**4, 1000
        ),
    ],
)
def test_an_oversized_draw_is_refused_before_any_of_it_is_made(draw):
    buffer, rows = relive.Buffer(1000), np.arange(1001.0)[:, None].repeat(125, axis=1)
    buffer.extend(
        rows[:-1], rows[1:, 0], rows[1:, 0], rows[1:], rows[1:, 0] == 1000, rows[1:, 0] < 0
    )
    with pytest.raises(ValueError, match=r"steps.* past the limit of 16 GiB") as refusal:
        draw(buffer)
    assert "bytes" not in str(refusal.value)  # as it would be from the read itself
    assert buffer.stats().sampled == 0


def test_a_transform_gets_each_reward_of_returns_to_go_once():
    buffer, sizes = filled(30_000), []
    episode = buffer.get_episode(
        0, n_step=10**9, gamma=1, reward_transform=lambda r: sizes.append(len(r)) or np.sign(r)
    )
    assert sizes == [30_000]
    assert episode.reward.tolist() == [29_999, *range(29_999, 0, -1)]
