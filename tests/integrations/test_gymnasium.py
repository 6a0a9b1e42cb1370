from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import relive
from relive.integrations.gymnasium import record
from support.helpers import assert_same, run_python


class Counter(gym.Env):
    """Counts up from `start` for `length` steps, and then from 50 higher."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        at=spaces.Box(0, 999, (1,), np.float32), more=spaces.Tuple([spaces.Discrete(1000)])
    )

    def __init__(self, start, length, reuses_arrays=False):
        self.reuses_arrays = reuses_arrays
        self.start, self.length = start - 50, length
        self.at, self.mask = np.zeros(1, np.float32), np.zeros(2, np.int64)

    def observe(self):
        if not self.reuses_arrays:
            self.at, self.mask = self.at.copy(), self.mask.copy()
        self.at[:] = self.mask[:] = self.start + self.t
        return {
            "at": self.at,
            "more": (self.start + self.t,),
        }

    def reset(self, *, seed=None, options=None):
        self.start, self.t = self.start + 50, 0
        return self.observe(), {"mask": self.mask}

    def step(self, action):
        self.t += 1
        done = self.t == self.length
        obs = self.observe()
        info = {"mask": self.mask, "won": np.bool_(done), "parts": {"t": self.t}}
        return obs, 1.0, done, False, info


def moves(buffer):
    batch = buffer.get(buffer.ids())
    pairs = zip(batch.obs["at"][:, 0].tolist(), batch.next_obs["more"][0].tolist(), strict=True)
    return sorted(pairs)


def run(envs, mode, steps):
    envs.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(np.zeros(envs.num_envs, np.int64))
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def counters(mode, kind=SyncVectorEnv, lengths=(2, 99)):
    makers = [partial(Counter, 0, lengths[0]), partial(Counter, 20, lengths[1])]
    return kind(makers, autoreset_mode=mode, copy=False)


def test_the_reset_step_is_not_stored():
    buffer = relive.Buffer(99)
    run(record(counters(AutoresetMode.NEXT_STEP), buffer), None, 4)
    assert moves(buffer) == [(0, 1), (1, 2), (20, 21), (21, 22), (22, 23), (23, 24), (50, 51)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "lengths"),
    [(SyncVectorEnv, (2, 3)), (SyncVectorEnv, (1, 1)), (AsyncVectorEnv, (1, 4))],
)
def test_every_mode_stores_the_same_real_steps(mode, kind, lengths):
    buffer = relive.Buffer(99)
    envs = record(
        counters(mode, kind, lengths), buffer, step_info=["won", "parts"], obs_info="mask"
    )
    run(envs, mode, 12)
    envs.close()

    expected = []
    for start, length in zip((0, 20), lengths, strict=True):
        real = 12 - 12 // (length + 1) if mode is AutoresetMode.NEXT_STEP else 12
        expected += [start + 50 * (t // length) + t % length for t in range(real)]
    assert moves(buffer) == [(at, at + 1) for at in sorted(expected)]
    batch = buffer.get(buffer.ids())
    assert (batch.mask == batch.obs["at"]).all()
    assert (batch.next_mask == batch.next_obs["at"]).all()
    assert (batch.won == batch.terminated).all()
    assert (batch.parts["t"] == batch.next_obs["more"][0] % 10).all()
    assert buffer.stats().breaks == 0


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_env(autoreset):
    buffer = relive.Buffer(99)
    env = Counter(0, 2, reuses_arrays=True)
    env = gym.wrappers.Autoreset(env) if autoreset else env
    env = record(env, buffer, step_info=["won"], obs_info=["mask"])
    env.reset()
    for t in range(4):
        env.attach(log_prob=-float(t))
        if env.step(1)[2] and not autoreset:
            env.reset()
    assert moves(buffer) == [(0, 1), (1, 2), (50, 51), (51, 52)][: 4 - autoreset]
    batch = buffer.get([0, 1, 2])
    assert batch.log_prob.tolist() == [0, -1, -3 if autoreset else -2]
    assert (batch.mask[:, 0].tolist(), batch.won.tolist()) == ([0, 1, 50], [False, True, False])


def test_extras_from_the_policy_follow_their_env():
    buffer = relive.Buffer(99)
    envs = record(counters(AutoresetMode.NEXT_STEP), buffer)
    obs, _ = envs.reset()
    for _ in range(6):
        envs.attach(value=torch.tensor(obs["at"], requires_grad=True), tag=obs["more"][0].tolist())
        obs, *_ = envs.step([0, 1])
    batch = buffer.get(buffer.ids())
    assert_same(batch.value, batch.obs["at"])
    assert_same(batch.tag, batch.obs["more"][0])
    with pytest.raises(relive.SchemaError, match="value: missing"):
        envs.step([0, 1])


@pytest.mark.parametrize(("mask", "steps"), [(None, [1, 1]), ([True, False], [1, 2])])
def test_a_reset_ends_episodes_even_when_only_flags_are_trusted(mask, steps):
    buffer = relive.Buffer(99, check_continuity=False)
    envs = record(counters(AutoresetMode.NEXT_STEP), buffer)
    run(envs, None, 1)
    envs.reset(options=mask and {"reset_mask": np.array(mask)})
    envs.step([0, 0])
    assert buffer.get([0, 1], n_step=5, gamma=1).steps.tolist() == steps


def test_cartpoles_own_vector_env_and_two_recorders_on_one_buffer():
    buffer = relive.Buffer(9999)
    both = [record(gym.make_vec("CartPole-v1", 4), buffer) for _ in range(2)]
    paid = 0
    for seed, envs in enumerate(both):
        envs.reset(seed=seed)
    for t in range(100):
        for envs in both:
            _, reward, terminated, _, _ = envs.step(np.ones(4, np.int64))
            paid += reward.sum()
            if t > 50 and terminated.any():  # this env ignores the mask, and resets all four
                envs.reset(options={"reset_mask": np.arange(4) == 0})
    batch = buffer.get(buffer.ids())
    assert len(buffer) == paid < 800
    assert (batch.reward == 1).all()
    assert buffer.stats().breaks == 0


def test_ales_vector_env_gives_the_same_steps_in_both_modes():
    modes = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
    # Both are built first, since the second overwrites the first's metadata.
    games = [
        AtariVectorEnv("breakout", 1, autoreset_mode=mode, max_num_frames_per_episode=120)
        for mode in modes
    ]
    batches = []
    for mode, game in zip(modes, games, strict=True):
        buffer = relive.Buffer(200)
        run(record(game, buffer), mode, 100)
        assert buffer.stats().breaks == 0
        batches.append(buffer.get(np.arange(90)))
    assert batches[0].truncated.sum() >= 2
    assert_same(*batches)
    assert_same(batches[0].obs[:, 1:], batches[0].next_obs[:, :-1])


def test_what_ale_cannot_give_is_refused():
    with pytest.raises(ValueError, match="batch_size must equal num_envs"):
        record(AtariVectorEnv("pong", 2, batch_size=1), relive.Buffer(9))
    game = AtariVectorEnv("pong", 1, autoreset_mode="SameStep", max_num_frames_per_episode=60)
    with pytest.raises(relive.SchemaError, match="lives: this env drops"):
        run(record(game, relive.Buffer(99), step_info=["lives"]), None, 30)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_spaces_without_a_fixed_shape_are_refused_by_name(space):
    env = Counter(0, 2)
    env.observation_space = spaces.Dict(odd=space)
    with pytest.raises(relive.SchemaError, match=rf"obs\['odd'\]: a {type(space).__name__} space"):
        record(env, relive.Buffer(9))


def test_misuse_is_named():
    with pytest.raises(gym.error.ResetNeeded, match=r"call reset\(\) on the recorded env before"):
        record(Counter(0, 2), relive.Buffer(9)).step(0)
    with pytest.raises(relive.SchemaError, match="score: missing from info"):
        run(record(counters("NextStep"), relive.Buffer(9), step_info=["score"]), None, 1)
    with pytest.raises(TypeError, match="expected a Gymnasium Env or VectorEnv, got str"):
        record("CartPole-v1", relive.Buffer(9))


def test_attached_values_are_copied_and_the_first_action_does_not_narrow_the_dtype():
    env, state = record(gym.make("Pendulum-v1"), buffer := relive.Buffer(9)), np.zeros(2)
    env.reset()
    for action in (np.array([0]), [0.5]):
        env.attach(state=state)
        state += 1
        env.step(action)
    batch = buffer.get([0, 1])
    assert (batch.state[:, 0].tolist(), batch.action[:, 0].tolist()) == ([0, 1], [0, 0.5])
    with pytest.raises(relive.SchemaError, match="action: this comes from the step itself"):
        env.attach(action=5)


def test_steps_that_would_be_lost_are_not_lost_silently():
    env = record(gym.make("Pendulum-v1", max_episode_steps=1), buffer := relive.Buffer(9))
    env.reset()
    env.step([0]), env.step([0])
    with pytest.warns(relive.ReliveWarning, match="episode has ended.* until it is reset"):
        env.step([0])
    code = """
        import os, warnings, relive
        buffer = relive.Buffer(9)
        if os.fork() == 0:
            warnings.showwarning = lambda message, *_: print(message)
            buffer.writer()
        else:
            os.wait()
    """
    assert "record that, and not the envs inside" in run_python(code)
    assert len(buffer) == 1
