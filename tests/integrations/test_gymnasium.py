import os
from collections import deque
from functools import partial

import gymnasium as gym
import jax.numpy as jnp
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
        spaces.OneOf([spaces.Discrete(2)]),
        spaces.Sequence(spaces.Text(5)),
        spaces.Sequence(spaces.Tuple([spaces.Discrete(2)])),
    ],
)
def test_spaces_without_a_fixed_form_are_refused_by_name(space):
    env = Counter(0, 2)
    env.observation_space = spaces.Dict(odd=space)
    with pytest.raises(relive.SchemaError, match=rf"obs\['odd'\]: a {type(space).__name__} "):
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


def test_a_step_after_an_end_is_stored():
    """As when a lost life terminates, and the game goes on."""
    env = record(Counter(0, 2), buffer := relive.Buffer(9))
    env.unwrapped.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # a vector env's leftover
    env.reset()
    for _ in range(4):
        env.step(0)
    assert moves(buffer) == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert buffer.get(buffer.ids(), n_step=9, gamma=1).steps.tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(("end", "lengths"), [("reset", [2]), ("close", []), ("drop", [])])
def test_only_a_reset_makes_an_unfinished_episode_whole(is_vector, end, lengths):
    inner = SyncVectorEnv([partial(Counter, 0, 9)]) if is_vector else Counter(0, 9)
    env = record(inner, buffer := relive.Buffer(9))
    env.reset()
    for _ in range(2):
        env.step([0] if is_vector else 0)
    if end != "drop":
        getattr(env, end)()
    del env
    assert (len(buffer), buffer.episodes().length.tolist()) == (2, lengths)


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_step_after_a_failed_one_is_refused_until_a_reset(is_vector):
    class Flaky(Counter):
        def step(self, action):
            result = super().step(action)
            if action:
                raise ConnectionError("lost")
            return result

    inner = SyncVectorEnv([partial(Flaky, 0, 9)] * 2) if is_vector else Flaky(0, 9)
    good, bad = ([0, 0], [1, 1]) if is_vector else (0, 1)
    env = record(inner, buffer := relive.Buffer(9))
    env.reset()
    env.step(good)
    with pytest.raises(ConnectionError, match="lost"):
        env.step(bad)
    with pytest.raises(gym.error.ResetNeeded, match=r"didn't finish.* Call reset\(\)"):
        env.step(good)
    if is_vector:
        with pytest.raises(gym.error.ResetNeeded, match="with no reset_mask"):
            env.reset(options={"reset_mask": np.array([True, False])})
    env.reset()
    env.step(good)
    assert moves(buffer) == sorted([(0, 1), (50, 51)] * (1 + is_vector))
    assert buffer.num_episodes == 0  # the first has lost a step


def test_a_failure_is_final_where_even_a_reset_leaves_the_envs_unknown():
    class Flaky(gym.vector.VectorWrapper):
        def step(self, actions):
            self.env.step(actions)
            raise ConnectionError("lost")

    inner = AsyncVectorEnv([partial(Counter, 0, 1)], shared_memory=False)
    envs = record(Flaky(inner), relive.Buffer(9))
    with pytest.raises(ConnectionError, match="lost"):
        run(envs, None, 1)
    with pytest.raises(RuntimeError, match="record a new AsyncVectorEnv"):
        envs.reset()
    envs.close()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_python_floats_in_extras_keep_their_precision(mode):
    class Timed(Counter):
        def observe_at(self, info):
            return info | {"time": 1.7e9 + self.t / 8, "times": [1.7e9 + self.t / 8]}

        def reset(self, **options):
            obs, info = super().reset(**options)
            return obs, self.observe_at(info)

        def step(self, action):
            *result, info = super().step(action)
            return *result, self.observe_at(info)

    makers = [partial(Timed, 0, 2), partial(Timed, 0, 3)]
    inner = SyncVectorEnv(makers, autoreset_mode=mode) if mode else Timed(0, 9)
    env = record(inner, buffer := relive.Buffer(99), obs_info="time", step_info="times")
    if mode:
        run(env, mode, 7)
    else:
        env.reset(), env.step(0), env.step(0)
    batch = buffer.get(buffer.ids())
    times = 1.7e9 + batch.obs["more"][0] % 50 / 8
    assert_same((batch.time, batch.next_time), (times, times + 1 / 8))
    assert_same(batch.times[:, 0], batch.next_time)


def test_an_env_may_say_that_it_resets_itself():
    class Restarting(Counter):
        def step(self, action):
            if self.t < self.length:
                return super().step(action)
            return self.reset()[0], 0.0, False, False, {}

    env = record(Restarting(0, 1), buffer := relive.Buffer(9))
    env.unwrapped.autoreset_mode = AutoresetMode.NEXT_STEP
    env.reset()
    for _ in range(4):
        env.step(0)
    assert moves(buffer) == [(0, 1), (50, 51)]


def test_an_autoreset_step_is_left_out_even_if_a_wrapper_hides_the_end():
    class Endless(gym.Wrapper):
        def step(self, action):
            obs, reward, _, _, info = self.env.step(action)
            return obs, reward, False, False, info

    buffer = relive.Buffer(9, check_continuity=False)
    env = record(Endless(gym.wrappers.Autoreset(Counter(0, 1))), buffer)
    env.reset()
    for _ in range(3):
        env.step(0)
    assert moves(buffer) == [(0, 1), (50, 51)]
    assert buffer.get([0], n_step=2, gamma=1).steps.tolist() == [1]


def test_a_finished_env_that_steps_on_with_autoreset_disabled_is_stored():
    envs = record(counters(AutoresetMode.DISABLED, AsyncVectorEnv), buffer := relive.Buffer(9))
    run(envs, None, 2)
    envs.step([0, 0])
    envs.close()
    assert moves(buffer) == [(0, 1), (1, 2), (2, 3), (20, 21), (21, 22), (22, 23)]


def test_gymnasium_s_jax_env_resets_a_finished_env_again_after_a_reset():
    pytest.importorskip("array_api_compat")
    from gymnasium.envs.functional_jax_env import FunctionalJaxVectorEnv
    from gymnasium.experimental.functional import FuncEnv

    class Still(FuncEnv):
        observation_space = action_space = spaces.Discrete(2)
        initial = observation = transition = reward = staticmethod(lambda *_, **__: jnp.int32(0))
        terminal = staticmethod(lambda *_: jnp.bool_(False))

    inner = FunctionalJaxVectorEnv(Still(), 2, max_episode_steps=1)
    envs = record(inner, buffer := relive.Buffer(9))
    for _ in range(2):
        envs.reset(seed=0)
        envs.step(jnp.zeros(2, jnp.int32))
    assert buffer.get(buffer.ids()).truncated.tolist() == [True, True]


class Scripted(gym.vector.VectorEnv):
    """Two envs that reset in the same step. The first ends at every step, with this info."""

    num_envs, autoreset_mode = 2, AutoresetMode.SAME_STEP

    def __init__(self, dtype, **info):
        self.single_observation_space = self.single_action_space = spaces.Box(0, 9, (2,), dtype)
        self.obs = np.zeros((2, 2), dtype)
        self.info = {"final_obs": self.obs, **info}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, actions):
        return self.obs, (1, 1), np.array([1, 0]), [False, False], self.info


def step_once(envs, action=((0, 0), (0, 0)), schema=None, **keys):
    envs = record(envs, buffer := relive.Buffer(9, schema=schema), **keys)
    envs.reset()
    envs.step(action)
    return buffer.get(buffer.ids())


@pytest.mark.parametrize("nested", [False, True])
def test_a_final_observation_may_come_as_maniskill_gives_it(nested):
    """That is under another name, as tensors with a row for every env."""
    envs, final = Scripted(np.float32), torch.tensor([[1.0, 2], [7, 7]])
    if nested:
        envs.single_observation_space = spaces.Dict(arm=spaces.Dict(at=envs.single_action_space))
        envs.obs, final = {"arm": {"at": torch.zeros(2, 2)}}, {"arm": {"at": final}}
    envs.info = {"final_observation": final, "_final_observation": torch.tensor([True, False])}
    next_obs = step_once(envs).next_obs
    assert (next_obs["arm"]["at"] if nested else next_obs).tolist() == [[1, 2], [0, 0]]


def objects(*values):
    return np.fromiter(values, object)


ODD = 2**24 + 1  # float32 lacks it


@pytest.mark.parametrize(
    "action",
    [
        np.array([ODD, 0]),
        [ODD, 0],
        [ODD, 0.5],
        [np.int64(ODD), 0.5],
        torch.tensor([ODD, 0]),
        [1e39, 0],
    ],
)
def test_an_action_that_its_field_cannot_hold_is_refused_before_the_step(action):
    inner = Counter(0, 9)
    inner.action_space = spaces.Box(-1, 1, (2,))
    env = record(inner, buffer := relive.Buffer(9))
    env.reset()
    env.step([0, 0])
    with pytest.raises(relive.SchemaError, match="action: expected values that float32 can hold"):
        env.step(action)
    env.step([0, 0])
    assert (inner.t, buffer.get([0], n_step=9, gamma=1).steps.tolist()) == (2, [2])


@pytest.mark.parametrize(
    ("action", "stored"),
    [
        ([[1, 0.1]] * 2, np.float32([1, 0.1])),
        (np.ones((2, 2), bool), np.float32([1, 1])),
        ([np.array([1, 0.1])] * 2, np.array([1, 0.1])),
        (deque([np.array([1, 0.1])] * 2), np.array([1, 0.1])),
        (torch.full((2, 2), 2.0**100, dtype=torch.bfloat16), np.float32([2**100] * 2)),
        (jnp.full((2, 2), 1.5, jnp.bfloat16), np.float32([1.5, 1.5])),
        ([torch.ones(2, requires_grad=True) * 2] * 2, np.float32([2, 2])),
    ],
)
def test_floats_keep_their_dtype_and_other_numbers_take_the_space_s(action, stored):
    assert_same(step_once(Scripted(np.float32), action).action[0], stored)


def test_a_schema_that_is_wider_than_the_space_gets_values_unrounded():
    schema = relive.Schema.from_example(np.zeros(2), np.zeros(2))
    assert step_once(Scripted(np.float32), [[ODD, 0.1]] * 2, schema).action[0].tolist() == [
        ODD,
        0.1,
    ]


@pytest.mark.parametrize(
    ("dtype", "final", "message"),
    [
        (np.uint8, np.array([0.5, 0]), "values that uint8 can hold, got 0.5"),
        (np.uint8, np.array([256, 0]), "values that uint8 can hold, got 256"),
        (np.float32, np.array([ODD, 0]), "values that float32 can hold"),
        (np.float32, [ODD, 0.5], "values that float32 can hold"),
        (np.float32, np.array([1e39, 0]), "values that float32 can hold"),
        (np.float32, np.float32([1]), r"shape \(2,\), got \(1,\)"),
        (np.float32, None, "bools, integers or floats"),
    ],
)
def test_a_final_observation_is_not_forced_into_its_row(dtype, final, message):
    with pytest.raises(relive.SchemaError, match=f"final_obs: expected {message}"):
        step_once(Scripted(dtype, final_obs=objects(final, None)))


def test_a_final_observation_of_another_dtype_is_cast():
    batch = step_once(Scripted(np.uint8, final_obs=objects(torch.tensor([3.0, 255]), None)))
    assert_same(batch.next_obs, np.uint8([[3, 255], [0, 0]]))


@pytest.mark.parametrize(
    ("final", "others", "message"),
    [
        (np.array([2**53 + 1, 0]), np.array([0, 0.5]), "x: .*(exactly|can hold)"),
        (objects(2**53 + 1, None), objects(None, 0.5), "x: .*(exactly|can hold)"),
        (objects("won", None), objects(None, 0), "x: expected (a string|bools, integers)"),
        (np.zeros((2, 1)), np.zeros((2, 3)), r"x: one env's info has the shape \(1,\)"),
        (
            {"a": np.zeros(2)},
            {"a": np.zeros(2), "b": np.zeros(2)},
            "x: one env's info has the keys",
        ),
    ],
)
def test_infos_that_fit_no_one_column_are_refused(final, others, message):
    with pytest.raises(relive.SchemaError, match=message):
        step_once(Scripted(np.float32, final_info={"x": final}, x=others), step_info="x")


def test_infos_of_several_types_are_joined_exactly():
    others = objects(None, torch.tensor(0.5, requires_grad=True))
    make = partial(Scripted, np.float32, final_info={"x": np.array([ODD, 0])}, x=others)
    assert step_once(make(), step_info="x").x.tolist() == [ODD, 0.5]
    schema = relive.Schema.from_example(np.zeros(2), np.zeros(2), x=np.float32(0))
    with pytest.raises(relive.SchemaError, match="x: expected values that float32 can hold"):
        step_once(make(), schema=schema, step_info="x")


def test_a_mask_of_tensors_says_which_env_gave_no_info():
    info = {"final_info": {"x": torch.ones(2)}, "x": torch.ones(2), "_x": torch.tensor([1, 0]) > 0}
    with pytest.raises(relive.SchemaError, match="x: missing from the info of env 1"):
        step_once(Scripted(np.float32, **info), step_info="x")


@pytest.mark.parametrize(
    "container",
    [list, deque, jnp.array, lambda rows: [torch.tensor(x, requires_grad=True) * 1 for x in rows]],
)
def test_attached_rows_in_any_container_skip_the_reset_step(container):
    buffer = relive.Buffer(9, sampler=relive.Prioritized(eps=0))
    envs = record(counters(AutoresetMode.NEXT_STEP), buffer)
    obs, _ = envs.reset()
    for _ in range(4):
        envs.attach(seen=container(obs["at"][:, 0].tolist()), priority=[3])
        obs, *_ = envs.step([0, 0])
    batch = buffer.get(buffer.ids())
    dtype = np.float64 if container in (list, deque) else np.float32  # those hold Python's floats
    assert_same(batch.seen, batch.obs["at"][:, 0].astype(dtype))
    assert buffer.priorities(batch.id).tolist() == [3] * 7


def test_no_value_replaces_another_of_the_same_name():
    for keys in ({"step_info": "action"}, {"step_info": "next_mask", "obs_info": "mask"}):
        with pytest.raises(relive.SchemaError, match="a key of info would replace the field"):
            record(Counter(0, 2), relive.Buffer(9), **keys)
    with pytest.raises(relive.SchemaError, match="mask: this comes from the step itself"):
        record(Counter(0, 2), relive.Buffer(9), obs_info="mask").attach(mask=1)


def test_a_recorded_env_s_spec_can_be_rebuilt():
    env = record(gym.make("CartPole-v1", max_episode_steps=7), relive.Buffer(9))
    spec = gym.wrappers.FrameStackObservation(env, 2).spec
    rebuilt = gym.make(gym.envs.registration.EnvSpec.from_json(spec.to_json()))
    assert (rebuilt.observation_space.shape, rebuilt.spec.max_episode_steps) == ((2, 4), 7)


def test_a_gymnasium_without_autoreset_modes_is_told_to_upgrade():
    code = """
        import gymnasium
        del gymnasium.vector.AutoresetMode
        try:
            import relive.integrations.gymnasium
        except ImportError as error:
            print(error)
    """
    assert "pip install 'gymnasium>=1.1'" in run_python(code)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_env_that_records_into_a_forked_copy_is_refused():
    code = """
        import os, gymnasium, relive
        from relive.integrations.gymnasium import record
        buffer = relive.Buffer(9)
        if os.fork() == 0:
            env = record(gymnasium.make("CartPole-v1"), buffer)
            env.reset()
            try:
                env.step(0)
            except relive.ReliveError as error:
                print(error)
        else:
            os.wait()
    """
    assert "record that, and not the envs inside" in run_python(code)
