"""What `record` stores is compared with a log that the envs keep themselves."""

import itertools
import sys
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import relive
from relive.integrations.gymnasium import record
from support.devices import DEVICE

KEYS = {"step_info": ["cost", "parts"], "obs_info": ["mask"]}


class Logged(gym.Env):
    """Every call moves the clock on, so an observation names the step that starts from it."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        clock=spaces.Box(0, 9999, (2,), np.float32), more=spaces.Tuple([spaces.Discrete(9999)])
    )

    def __init__(self, number, log):
        self.clock, self.log, self.random = 1000 * number, log, np.random.default_rng(number)

    def observe(self):
        obs = {"clock": np.float32([self.clock, -self.clock]), "more": (self.clock + 1,)}
        return obs, {"mask": np.int8([self.clock % 2, self.clock % 7])}

    def reset(self, *, seed=None, options=None):
        self.clock += 2
        obs, info = self.observe()
        return obs, info | {"parts": {"level": 1}}

    def step(self, action):
        at, (terminated, truncated) = self.clock, (self.random.random(2) < 0.2).tolist()
        reward = at % 5 + 0.5
        self.log[at] = (int(action), reward, terminated, truncated)
        self.clock += 1
        obs, info = self.observe()
        return obs, reward, terminated, truncated, info | {"cost": at / 4, "parts": {"at": at}}


def vector(mode, log, kind=SyncVectorEnv, **options):
    return kind([partial(Logged, n, log) for n in range(3)], autoreset_mode=mode, **options)


def stored(buffer):
    """The rows as a log, once all that follows from an observation is found to fit it."""
    batch = buffer.get(buffer.ids())
    at = batch.obs["clock"][:, 0].astype(int)
    for prefix, clock in (("", at), ("next_", at + 1)):
        assert batch[f"{prefix}obs"]["clock"].tolist() == np.c_[clock, -clock].tolist()
        assert batch[f"{prefix}obs"]["more"][0].tolist() == (clock + 1).tolist()
        if "mask" in batch:
            assert batch[f"{prefix}mask"].tolist() == np.c_[clock % 2, clock % 7].tolist()
    if "cost" in batch:
        assert (batch.cost.tolist(), batch.parts["at"].tolist()) == ((at / 4).tolist(), at.tolist())
    if "seen" in batch:
        assert batch.seen.tolist() == at.tolist()
    # A window that bridged a lost step or a reset would end at another time than its length says.
    windows = buffer.get(buffer.ids(), n_step=99, gamma=1)
    assert (windows.next_obs["clock"][:, 0] - at).tolist() == windows.steps.tolist()
    columns = (batch[key].tolist() for key in ("action", "reward", "terminated", "truncated"))
    return list(zip(at.tolist(), zip(*columns, strict=True), strict=True))


def assert_holds_the_end_of(log, buffer):
    assert len(log) > buffer.capacity
    assert stored(buffer) == list(log.items())[-buffer.capacity :]
    # Nor is any episode cut where the env went on.
    windows = buffer.get(buffer.ids(), n_step=2, gamma=1)
    starts = windows.obs["clock"][:, 0].tolist()
    assert windows.steps.tolist() == [1 + (at + 1 in log) for at in starts]


def convert(function, nest):
    if isinstance(nest, dict):
        return {key: convert(function, child) for key, child in nest.items()}
    if isinstance(nest, tuple):
        return tuple(convert(function, child) for child in nest)
    if isinstance(nest, np.ndarray) and nest.dtype == object:
        return np.fromiter((convert(function, item) for item in nest), object)
    return None if nest is None else function(nest)


def on_host(value):
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def tensor(value):
    result = torch.tensor(np.array(value), device=DEVICE)
    return result.requires_grad_(result.is_floating_point())


LIBRARIES = {"numpy": np.array, "torch": tensor, "jax": jnp.array}


class Converting:
    """Gives everything as a library's arrays, and overwrites those when it is next called."""

    def __init__(self, env, library):
        super().__init__(env)
        self.library, self.given = library, []

    def give(self, value):
        self.given.append(self.library(value))
        return self.given[-1]

    def spoil(self):
        for array in self.given:
            if isinstance(array, torch.Tensor):
                array.detach().zero_()
            elif isinstance(array, np.ndarray):
                array.fill(0)
        self.given.clear()

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": on_host(options["reset_mask"]).copy()}
        self.spoil()
        return convert(self.give, self.env.reset(seed=seed, options=options))

    def step(self, action):
        action = on_host(action).copy()
        self.spoil()
        return convert(self.give, self.env.step(action))


class ConvertingEnv(Converting, gym.Wrapper):
    pass


class ConvertingEnvs(Converting, gym.vector.VectorWrapper):
    pass


def play(envs, mode, give=np.asarray, attaches=False, steps=40):
    """Resets some envs now and then, finished or not, and all of them once."""
    random = np.random.default_rng(0)
    obs, _ = envs.reset()
    for t in range(steps):
        if attaches:
            envs.attach(seen=obs["clock"][:, 0])
        obs, _, terminated, truncated, _ = envs.step(give(random.integers(0, 4, 3)))
        mask = random.random(3) < 0.15
        if mode is AutoresetMode.DISABLED:
            mask |= on_host(terminated) | on_host(truncated)
        if t == steps - 9:
            obs, _ = envs.reset()
        elif mask.any():
            obs, _ = envs.reset(options={"reset_mask": give(mask)})


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_s_rows_are_its_envs_steps(mode, library, extras):
    log, buffer = {}, relive.Buffer(70, check_continuity=False)
    inner = ConvertingEnvs(vector(mode, log, copy=False), LIBRARIES[library])
    play(record(inner, buffer, **KEYS if extras else {}), mode, inner.give, extras)
    assert_holds_the_end_of(log, buffer)


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_single_env_s_rows_are_its_steps(library, autoreset):
    log, buffer = {}, relive.Buffer(20, check_continuity=False)
    inner = gym.wrappers.Autoreset(Logged(0, log)) if autoreset else Logged(0, log)
    inner = ConvertingEnv(inner, LIBRARIES[library])
    env = record(inner, buffer, **KEYS)
    obs, _ = env.reset()
    for t in range(45):
        env.attach(seen=obs["clock"][0])
        obs, _, terminated, truncated, _ = env.step(inner.give(t % 4))
        if t % 11 == 0 or ((terminated or truncated) and not autoreset):
            obs, _ = env.reset()
    assert_holds_the_end_of(log, buffer)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_gymnasium_s_own_conversion_to_torch(mode):
    pytest.importorskip("array_api_compat")
    log, buffer = {}, relive.Buffer(70)
    envs = record(gym.wrappers.vector.NumpyToTorch(vector(mode, log)), buffer, **KEYS)
    play(envs, mode, torch.as_tensor, attaches=True)
    assert_holds_the_end_of(log, buffer)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_envs_in_other_processes(mode, shared_memory):
    """Without shared memory, a finished env resets at its next step even if it has been reset."""
    buffer = relive.Buffer(999)
    inner = vector(mode, {}, AsyncVectorEnv, shared_memory=shared_memory)
    play(envs := record(inner, buffer, **KEYS), mode, attaches=True)
    logged = sorted(item for log in inner.get_attr("log") for item in log.items())
    envs.close()
    assert sorted(stored(buffer)) == logged


def test_noise_on_the_observations_is_not_taken_for_a_reset():
    class Noisy(gym.vector.VectorWrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            obs["clock"][:, 1] += 0.5
            return obs, info

    log, buffer = {}, relive.Buffer(999)
    play(record(Noisy(vector(AutoresetMode.NEXT_STEP, log)), buffer), None)
    assert buffer.get(buffer.ids()).obs["clock"][:, 0].tolist() == list(log)


@contextmanager
def interrupted(line):
    """Raises KeyboardInterrupt at the nth line that the wrapper, its writer or the env runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        module = frame.f_globals["__name__"]
        is_env = isinstance(frame.f_locals.get("self"), Logged)
        is_ours = module.startswith("relive.integrations") and "self" in frame.f_locals
        if not (is_env or is_ours or module == "relive.writer"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def assert_survives_ctrl_c_anywhere(make, calls):
    """The third call is cut short at each line in turn, and the program carries on."""
    for line in itertools.count():
        log, buffer = {}, relive.Buffer(99, check_continuity=False)
        env, finished, after = record(make(log), buffer, **KEYS), [], set()
        env.reset()
        for index, call in enumerate(calls):
            if index == 3:
                after = set(log)
            try:
                with (
                    suppress(KeyboardInterrupt),
                    interrupted(line) if index == 2 else nullcontext(),
                ):
                    call(env)
                    finished.append(index)
            except gym.error.ResetNeeded:
                assert (index, 2 in finished, set(log)) == (3, False, after)
                env.reset()
        rows = stored(buffer)
        assert set(rows) <= set(log.items())
        assert len(set(rows)) == len(rows)
        assert log.keys() - after <= dict(rows).keys()
        if 2 in finished:
            assert line > 10
            assert rows == list(log.items())
            return


@pytest.mark.parametrize("call", ["step", "reset", "partial reset"])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ctrl_c_at_any_line_of_a_vector_env(mode, call):
    calls = {
        "step": lambda envs: envs.step(np.arange(3)),
        "reset": lambda envs: envs.reset(),
        "partial reset": lambda envs: envs.reset(options={"reset_mask": np.arange(3) > 0}),
    }
    steps = [calls["step"]] * 2
    assert_survives_ctrl_c_anywhere(partial(vector, mode), [*steps, calls[call], *steps, *steps])


@pytest.mark.parametrize("call", ["step", "reset"])
def test_ctrl_c_at_any_line_of_a_single_env(call):
    calls = {"step": lambda env: env.step(1), "reset": lambda env: env.reset()}
    steps = [calls["step"]] * 2
    for number in range(3):  # their episodes end at different steps
        assert_survives_ctrl_c_anywhere(
            lambda log, number=number: gym.wrappers.Autoreset(Logged(number, log)),
            [*steps, calls[call], *steps, *steps],
        )


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_refused_step_is_the_only_one_lost(mode):
    log, buffer = {}, relive.Buffer(999, check_continuity=False)
    envs, lost = record(vector(mode, log), buffer), set()
    obs, _ = envs.reset()
    for t in range(30):
        refused, before = t % 4 == 3, set(log)
        envs.attach(seen=np.zeros((3, 2)) if refused else obs["clock"][:, 0])
        with (
            pytest.raises(relive.SchemaError, match="seen: expected") if refused else nullcontext()
        ):
            envs.step(np.arange(3))
        obs = {"clock": np.float32([[env.clock] for env in envs.unwrapped.envs])}
        lost |= log.keys() - before if refused else set()
    assert stored(buffer) == [item for item in log.items() if item[0] not in lost]
