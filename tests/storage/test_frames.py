import copy
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import relive
from relive._core.codec import AdaptiveCodec, Codec
from relive.integrations.gymnasium import record
from support.helpers import assert_same, blank_then_patterned, run_python

FRAME = 2048


@pytest.fixture(params=["memory", "compressed", "disk"])
def mode(request, tmp_path):
    return {"compressed": {"compress": True}, "disk": {"scratch_dir": tmp_path}}.get(
        request.param, {}
    )


def stored_bytes(buffer):
    """Without the bounded cache of each stream's newest frames, which a compressor keeps."""
    return buffer._core.storage.store.counts()["nbytes"]


def flat_frames(*values):
    return np.array(values, np.uint8)[:, None].repeat(FRAME, axis=1)


def add_stacks(buffer, stacks, truncated=False, **options):
    for t in range(1, len(stacks)):
        buffer.add(
            stacks[t - 1], 0, t, stacks[t], False, truncated and t == len(stacks) - 1, **options
        )


def noise_stacks(count, depth=4, shape=(FRAME,), seed=0):
    """The sliding stacks of frames that no codec can shrink."""
    frames = np.random.default_rng(seed).integers(0, 256, (count + depth - 1, *shape), np.uint8)
    return [frames[t : t + depth] for t in range(count)]


def test_the_final_observation_survives_in_every_mode(mode):
    buffer = relive.Buffer(9, **mode)
    add_stacks(buffer, flat_frames(10, 11, 12), truncated=True)
    add_stacks(buffer, flat_frames(50, 51), truncated=True)
    batch = buffer.get([1, 2], gamma=0.5)
    assert_same((batch.obs, batch.next_obs), (flat_frames(11, 50), flat_frames(12, 51)))
    assert batch.reward[0] + batch.discount[0] * batch.next_obs[0, 0] == 8


@pytest.mark.parametrize("pad", [0, 7])
def test_a_stack_never_reaches_into_another_episode(mode, pad):
    buffer = relive.Buffer(2, frame_stack=3, **mode)
    first = [flat_frames(0, 0, 1), flat_frames(0, 1, 2), flat_frames(1, 2, 3)]
    add_stacks(buffer, first, truncated=True)
    add_stacks(buffer, [flat_frames(pad, pad, 7), flat_frames(pad, 7, 8)])
    batch = buffer.get(buffer.ids())  # the step that brought frames 0 to 2 has been evicted
    assert batch.obs[..., 0].tolist() == [[0, 1, 2], [pad, pad, 7]]
    assert batch.next_obs[..., 0].tolist() == [[1, 2, 3], [pad, 7, 8]]


@pytest.mark.parametrize(
    ("shape", "axis", "depth", "dtype"),
    [
        ((1, 84, 84), 0, 4, "u1"),
        ((1, 32, 32, 3), 0, 4, "u1"),
        ((3, 48, 48), 0, 4, "u1"),
        ((84, 84, 1), -1, 4, "u1"),
        ((84, 84, 1), 2, 3, "u1"),
        ((48, 48, 3), -1, 4, "u1"),
        ((48, 48, 1), -1, 2, "i4"),
        ((3, 1, 48, 48), 1, 5, "u2"),
    ],
)
def test_each_frame_is_stored_once_whatever_the_layout(mode, shape, axis, depth, dtype):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 256, (900, size), np.uint8)
    frames = raw.view(dtype).reshape(-1, *shape)
    stacks = [np.concatenate(frames[t : t + depth], axis) for t in range(890)]
    buffer = relive.Buffer(600, frame_stack=depth, stack_axis=axis, **mode)
    add_stacks(buffer, stacks)
    batch = buffer.get(buffer.ids(), n_step=2, gamma=1)
    assert_same(batch.obs, np.stack(stacks[-601:-1]))
    assert_same(batch.next_obs, np.stack([*stacks[-599:], stacks[-1]]))
    assert stored_bytes(buffer) < 1.15 * 600 * size


def test_a_large_observation_is_stored_once_with_no_option():
    buffer = relive.Buffer(1000)
    add_stacks(buffer, noise_stacks(1001))
    assert 1 < buffer.nbytes / (1000 * 4 * FRAME) < 1.02


def test_data_that_is_not_a_stack_costs_memory_and_stays_exact(mode):
    buffer = relive.Buffer(40, frame_stack=4, check_continuity=False, **mode)
    obs, next_obs = np.random.default_rng(0).integers(0, 256, (2, 500, 4, FRAME), np.uint8)
    zeros = np.zeros(500)
    buffer.extend(obs, zeros, zeros, next_obs, zeros, zeros)
    batch = buffer.get(buffer.ids())
    assert_same((batch.obs, batch.next_obs), (obs[-40:], next_obs[-40:]))


def test_constant_frames_and_idle_streams_pin_no_memory(mode):
    buffer, sizes = relive.Buffer(200, frame_stack={"view": 4}, **mode), []
    maps = noise_stacks(30, depth=1, seed=1)
    busy = [{"view": view, "map": maps[0]} for view in noise_stacks(6001)]
    for lap in range(30):
        for part in range(10):
            start = lap * 200 + part * 20
            add_stacks(buffer, busy[start : start + 21])
            idle = {"view": busy[part]["view"], "map": maps[part]}
            add_stacks(buffer, [idle, idle], stream=1 + part)
        sizes.append(stored_bytes(buffer))
        stored = buffer.get(buffer.ids()[-1])[0]
        assert_same((stored.obs, stored.next_obs), (idle, idle))
    assert max(sizes[10:]) <= 1.05 * max(sizes[:10])
    assert sizes[-1] < 2 * 200 * FRAME


class Keeper(gym.vector.VectorWrapper):
    """Keeps whole copies of the real steps of a next-step env."""

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        self.real, self.kept = np.ones(self.num_envs, bool), []
        return self.obs, info

    def step(self, actions):
        obs, _, terminated, truncated, _ = result = self.env.step(actions)
        self.kept.append((self.obs[self.real], obs[self.real]))
        self.obs, self.real = obs, ~(terminated | truncated)
        return result


@pytest.mark.parametrize("episodic_life", [False, True])
def test_real_atari_frames_come_back_exactly(mode, episodic_life):
    buffer = relive.Buffer(1000, frame_stack=4, **mode)
    game = Keeper(AtariVectorEnv("breakout", 3, episodic_life=episodic_life))
    envs = record(game, buffer)
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(4, size=(500, 3)):
        envs.step(actions)
    batch = buffer.get(buffer.ids())
    obs, next_obs = (np.concatenate(part)[-1000:] for part in zip(*game.kept, strict=True))
    assert_same((batch.obs, batch.next_obs), (obs, next_obs))
    assert batch.terminated.sum() >= 3
    assert buffer.nbytes / 1000 < (700 if "compress" in mode else 7800)


def test_hindsight_reads_goals_without_decoding_pixels(monkeypatch):
    buffer = relive.Buffer(99, frame_stack={"pixels": 4}, compress=True, seed=0)
    steps = enumerate(noise_stacks(50))
    add_stacks(buffer, [{"pixels": p, "achieved_goal": t, "desired_goal": -1} for t, p in steps])
    decoded, decode = [], Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *args: decoded.append(args[2]) or decode(*args))
    hindsight = relive.Hindsight(lambda achieved, desired, info: achieved - desired, ratio=1)
    buffer.get(0, n_step=10, gamma=1, hindsight=hindsight, fields=["action"])
    assert decoded == []
    buffer.get(0, n_step=10, gamma=1, hindsight=hindsight)
    assert decoded == [8]


def test_threads_share_a_compressed_buffer():
    buffer, stacks = relive.Buffer(50, frame_stack=4, compress=True), noise_stacks(300)

    def work(_):
        writer = buffer.writer()
        for t in range(299):
            writer.add(stacks[t], t, 0, stacks[t + 1], False, False)
            row = buffer.sample(2)[0]
            assert_same((row.obs, row.next_obs), (stacks[row.action], stacks[row.action + 1]))

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, range(3)))
    assert buffer.stats().breaks == 0


def test_the_codec_is_imported_only_when_used():
    printed = run_python("""
        import sys, relive
        sys.modules["zstandard"] = None
        relive.Buffer(1, frame_stack=2).add([1, 2], 0, 0, [2, 3], False, False)
        try:
            relive.Buffer(1, compress=True)
        except ImportError as error:
            print(error)
    """)
    assert "needs zstandard" in printed
    assert "[compress]" in printed


@pytest.mark.parametrize(
    ("message", "obs", "options"),
    [
        (r"axis 0 of obs.*\(6, 8\).*4 frames", np.zeros((6, 8)), {"frame_stack": 4}),
        ("no axis 2", np.zeros((4, 8)), {"frame_stack": 4, "stack_axis": 2}),
        (
            r"no key 'pixel', only \['pixels'\]",
            {"pixels": np.zeros(4)},
            {"frame_stack": {"pixel": 4}},
        ),
        ("frame_stack={'pixels': 4}", {"pixels": np.zeros(4)}, {"frame_stack": 4}),
        ("single array", np.zeros(4), {"frame_stack": {"pixels": 4}}),
        ("frame_stack must be at least 1", np.zeros(4), {"frame_stack": 0}),
        ("without frame_stack", np.zeros(4), {"stack_axis": -1}),
    ],
)
def test_bad_image_options_are_named(message, obs, options):
    with pytest.raises(ValueError, match=message):
        relive.Buffer(9, **options).add(obs, 0, 0, obs, False, False)


def test_compressing_nothing_is_not_silent():
    with pytest.warns(relive.ReliveWarning, match="compress=True has no effect"):
        relive.Buffer(9, compress=True).add(0, 0, 0, 0, False, False)


@pytest.mark.parametrize("shared", [False, True])
def test_a_blank_first_frame_does_not_spoil_compression_for_good(shared):
    buffer = blank_then_patterned(2000, shared=shared)
    assert buffer.nbytes / len(buffer) < 200  # a frame of noise has 512 bytes, and a row 88
    assert buffer.stats().breaks == 0


def test_an_episode_goes_on_after_a_load_although_the_dictionary_has_grown():
    buffer, (first, second, third) = relive.Buffer(99, compress=True), noise_stacks(3, depth=1)
    buffer.add(first * 0, 0, 1, first, False, False, stream=1)
    add_stacks(buffer, [np.where(np.arange(FRAME) == t, 0, first) for t in range(40)])
    assert len(buffer._core.storage.dictionaries().popitem()[1]) == 2
    for one in (copy.copy(buffer), buffer):
        one.add(first, 0, 1, second, False, False, stream=1)
        with pytest.raises(relive.SchemaError, match="stream"):
            one.add_batch(
                [second] * 2, [0, 0], [0, 0], [first] * 2, [0, 0], [0, 0], streams=[1, -1]
            )
        one.add(second, 0, 1, third, False, False, stream=1)
        assert_same(one.get_episode(0).next_obs, np.stack([first, second, third]))


def test_each_new_frame_is_compressed_once(monkeypatch):
    encoded, encode = [], AdaptiveCodec.encode
    monkeypatch.setattr(AdaptiveCodec, "encode", lambda *call: encoded.append(1) or encode(*call))
    add_stacks(relive.Buffer(20, frame_stack=4, compress=True), noise_stacks(50))
    assert len(encoded) == 53
