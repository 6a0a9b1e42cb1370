"""Code that was written for SB3's buffers sees the same in the adapters, or gets a reason."""

import copy
import multiprocessing
import pickle
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.her import GoalSelectionStrategy

import relive
from relive.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, PrioritizedSAC, ReplayBuffer
from relive.integrations.sb3.placement import Placed
from support.sb3_buffers import CHOICE, GOALS, GRID, LINE, filled, hindsight, row, values_of

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs procfs or shared memory")
torch.set_num_threads(1)


def small():
    """A new dict each time, since SAC writes to its `policy_kwargs`."""
    sizes = {"buffer_size": 30, "learning_starts": 10, "batch_size": 4}
    return {**sizes, "seed": 0, "policy_kwargs": {"net_arch": [4]}}


def pair(size=10, obs=LINE, action=CHOICE, n_envs=2, **options):
    kind = stock.DictReplayBuffer if isinstance(obs, spaces.Dict) else stock.ReplayBuffer
    kind = stock.NStepReplayBuffer if "n_steps" in options else kind
    return [k(size, obs, action, "cpu", n_envs, **options) for k in (ReplayBuffer, kind)]


def adapter(size=10, n_envs=2, **options):
    return ReplayBuffer(size, LINE, CHOICE, "cpu", n_envs, **options)


def assert_equal(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_equal(ours[key], theirs[key])
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_same_contents(ours, theirs, names=ARRAYS):
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    for name in names:
        assert_equal(getattr(ours, name), getattr(theirs, name))


def episodes_of(buffer):
    stored = buffer.buffer
    return sorted({tuple(stored.get_episode(id).reward.tolist()) for id in stored.ids()})


# Arrays and counters


@pytest.mark.parametrize("steps", [0, 3, 5, 12])
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (LINE, CHOICE),
        (CHOICE, GRID),
        (GOALS, spaces.Box(0, 999, (2,), np.float64)),
        (spaces.MultiDiscrete([999, 999]), spaces.MultiDiscrete([999, 999])),
    ],
)
def test_the_arrays_equal_the_stock_ones(obs, action, steps):
    assert_same_contents(*(filled(buffer, range(steps)) for buffer in pair(11, obs, action)))


def test_arrays_are_built_from_several_reads_of_large_compressed_steps():
    images = spaces.Box(0, 255, (1200, 1200), np.uint8)
    ours = ReplayBuffer(7, images, CHOICE, "cpu", compress=True)
    theirs = stock.ReplayBuffer(7, images, CHOICE, "cpu")
    assert_same_contents(filled(ours, range(9)), filled(theirs, range(9)))
    for source in (ours, theirs):
        (copied := ReplayBuffer(7, images, CHOICE, "cpu")).extend_from(source)
        assert episodes_of(copied) == [(4,), (6, 8, 10), (12, 14, 16)]


def test_rows_count_from_the_last_reset():
    buffers = [filled(buffer, range(3)) for buffer in pair()]
    for buffer in buffers:
        buffer.reset()
        filled(buffer, range(6))
    assert_same_contents(*buffers)
    assert_same_contents(pickle.loads(pickle.dumps(buffers[0])), buffers[1])


@pytest.mark.parametrize("name", [*ARRAYS, "ep_start", "ep_length", "infos"])
def test_a_write_to_an_array_is_refused(name):
    buffer = filled(hindsight(), range(4))
    array = getattr(buffer, name)
    if isinstance(array, dict):
        with pytest.raises(TypeError, match="this dict is read-only"):
            array["observation"] = 0
        copy.deepcopy(array)["observation"] = 0  # as VecNormalize does
        array = array["observation"]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0
    with pytest.raises(ValueError, match="cannot set WRITEABLE"):
        array.flags.writeable = True
    if name != "rewards":
        with pytest.raises(AttributeError, match=f"{name} follows from the stored steps"):
            setattr(buffer, name, array.copy())


def test_the_counters_take_only_the_values_that_they_have():
    buffer = filled(adapter(), range(2))
    buffer.pos, buffer.full = 2, False
    for name, value in (("pos", 0), ("full", True)):
        with pytest.raises(AttributeError, match=f"{name} follows from .* Use reset"):
            setattr(buffer, name, value)


def test_assigned_rewards_are_stored():
    buffers = [filled(buffer, range(7)) for buffer in pair()]
    for buffer in buffers:
        buffer.rewards = buffer.rewards + np.arange(10, dtype=np.float32).reshape(5, 2)
    with pytest.raises(relive.SchemaError, match=r"rewards: expected shape \(5, 2\), got \(2, 5\)"):
        buffers[0].rewards = np.zeros((2, 5))
    assert_same_contents(*buffers)
    assert set(buffers[0].sample(300).rewards[:, 0].tolist()) == set(buffers[1].rewards.flat)


@pytest.mark.parametrize("options", [{}, {"obs": GOALS}, {"n_steps": 3, "gamma": 0.5}])
def test_chosen_rows_give_the_stock_samples(options):
    samples, buffers = [], pair(**options)
    for buffer in buffers:
        set_random_seed(0)
        samples.append(filled(buffer, range(7))._get_samples(np.arange(-5, 5).repeat(4)))
    torch.testing.assert_close(*samples)
    with pytest.raises(IndexError, match="only 5 rows"):
        buffers[0]._get_samples([5])


# Adding


@pytest.mark.parametrize("obs", [LINE, CHOICE, GOALS])
@pytest.mark.parametrize("timeouts", [True, False])
def test_one_envs_values_may_come_unbatched(obs, timeouts):
    ours, theirs = pair(4, obs, GRID, n_envs=1, handle_timeout_termination=timeouts)
    for t in range(7):
        *arrays, reward, done, infos = row(ours, t)
        first = [{k: v[0] for k, v in a.items()} if type(a) is dict else a[0] for a in arrays]
        ours.add(*first, reward.item(), done.item(), infos)
    assert_same_contents(ours, filled(theirs, range(7)))


@pytest.mark.parametrize(
    "convert",
    [list, torch.as_tensor, np.float32, lambda a: a[:, None], lambda a: a.reshape(len(a), -1)],
    ids=["list", "tensor", "floats", "column", "flat"],
)
def test_other_forms_of_action_reward_and_done(convert):
    ours, theirs = pair(action=GRID)
    for t in range(8):
        obs, next_obs, *rest, infos = row(ours, t)
        ours.add(obs, next_obs, *map(convert, rest), infos)
    assert_same_contents(ours, filled(theirs, range(8)))


def test_one_reward_done_or_info_serves_all_envs():
    buffers = pair()
    for buffer in buffers:
        buffer.add(*row(buffer, 0)[:3], 0.5, False, [{}])
        buffer.add(*row(buffer, 1)[:3], 1.5, True, [{"TimeLimit.truncated": True}])
    assert_same_contents(*buffers)


def test_extend_takes_another_buffers_arrays():
    source = filled(ReplayBuffer(8, CHOICE, GRID, "cpu", 2), range(6))
    infos = [[{"TimeLimit.truncated": flag} for flag in flags] for flags in source.timeouts]
    buffers = pair(8, CHOICE, GRID)
    for buffer in buffers:
        buffer.extend(*(getattr(source, name) for name in ARRAYS[:5]), infos)
    assert_same_contents(*buffers)


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("t", [0, 2])
@pytest.mark.parametrize(("own", "given"), [(1, 2), (2, 1), (2, 3)])
def test_rows_for_another_number_of_envs_are_refused(own, given, t, timeouts):
    buffer = adapter(n_envs=own, handle_timeout_termination=timeouts)
    with pytest.raises(relive.SchemaError, match=f"for {given} envs.* n_envs={own}.* extend_from"):
        buffer.add(*row(adapter(n_envs=given), t))
    assert len(buffer.buffer) == 0


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (2, np.float32([1, 2.5]), relive.SchemaError, "action: expected values that int64 can"),
        (3, np.float32([1, np.nan]), relive.SchemaError, "reward: .*finite"),
        (4, np.float32([1, 0.5]), relive.SchemaError, "done: expected 0 or 1, got 0.5"),
        (4, np.float32([1, np.nan]), relive.SchemaError, "done: expected 0 or 1, got nan"),
        (4, np.ones((2, 2), bool), relive.SchemaError, r"done: expected shape \(2,\)"),
        (5, [{}] * 3, relive.SchemaError, "infos: got values for 3 envs"),
        (5, [{}, {"lock": threading.Lock()}], TypeError, "cannot pickle"),
    ],
)
def test_a_refused_add_changes_nothing(place, value, error, message):
    buffer, untouched = (filled(hindsight(), range(13)) for _ in range(2))
    values = row(buffer, 13)
    values[place] = value
    with pytest.raises(error, match=message):
        buffer.add(*values)
    assert_same_contents(buffer, untouched, [*ARRAYS, "infos"])


def test_axes_in_another_order_are_not_reshaped():
    first, last = (spaces.Box(0, 999, shape) for shape in [(2, 3), (3, 2)])
    buffer = ReplayBuffer(4, first, CHOICE, "cpu")
    other = filled(stock.ReplayBuffer(4, last, CHOICE, "cpu"), [0])
    for call in (lambda: buffer.add(*row(other, 0)), lambda: buffer.extend_from(other)):
        with pytest.raises(relive.SchemaError, match=r"obs: expected shape \(1, 2, 3\)"):
            call()


# Copying


@pytest.mark.parametrize("own", [1, 2, 4])
@pytest.mark.parametrize("theirs", [1, 3])
@pytest.mark.parametrize("from_stock", [False, True])
def test_copies_keep_episodes_between_any_numbers_of_envs(own, theirs, from_stock):
    sources = [filled(buffer, range(10)) for buffer in pair(7 * theirs, n_envs=theirs)]
    second, third = adapter(40, own), adapter(40, 5)
    second.extend_from(sources[from_stock])
    third.extend_from(second)
    stored = sources[0].buffer
    for copied in (second, third):
        assert episodes_of(copied) == episodes_of(sources[0])
        assert copied.buffer.stats().breaks == 0
        steps = copied.buffer.get(copied.buffer.ids(), n_step=3, gamma=0.5)
        for key in steps.keys() - {"id"}:
            assert_equal(steps[key], stored.get(stored.ids(), n_step=3, gamma=0.5)[key])
    filled(second, range(50, 53))
    newest = (second.pos - 1) % second.buffer_size
    assert second.rewards[newest].tolist() == [104 + 100 * env for env in range(own)]


@pytest.mark.parametrize("check_continuity", [True, False])
def test_copies_keep_ends_that_no_flag_shows(check_continuity):
    source = filled(adapter(14, check_continuity=check_continuity), range(5))
    source.buffer.end_episode(1)
    filled(source, [5, 6])
    source.buffer.end_episode()
    filled(source, [7])
    (copied := adapter(20, 1, check_continuity=check_continuity)).extend_from(source)
    expected = [(2, 4), (6, 8, 10), (12,), (14,), (102, 104, 106), (108,), (110, 112), (114,)]
    assert episodes_of(copied) == episodes_of(source) == expected


def test_a_copy_makes_no_unfinished_episode_whole():
    source = filled(adapter(n_envs=1), [0])
    source = pickle.loads(pickle.dumps(filled(source, [30, 31])))  # a break, and then a cut
    filled(source, [60, 61, 62, 63])
    (copied := adapter(n_envs=1)).extend_from(source)
    assert episodes_of(copied) == episodes_of(source)
    assert copied.buffer.episodes().length.tolist() == [1, 3]


def test_copied_time_limits_follow_the_receivers_option():
    ours, theirs = pair(handle_timeout_termination=False)
    ours.extend_from(filled(adapter(), range(3, 8)))
    assert_same_contents(ours, filled(theirs, range(3, 8)))


def test_a_buffer_takes_its_own_steps():
    buffer = filled(adapter(6, 1), range(4))
    buffer.extend_from(buffer)
    assert buffer.buffer.get(buffer.buffer.ids()).reward.tolist() == [4, 6, 0, 2, 4, 6]


def test_a_refused_copy_changes_nothing():
    source = filled(adapter(n_envs=1), [0])
    source.buffer.end_episode()
    filled(source, [200])  # which is past a byte
    buffer = filled(ReplayBuffer(2, spaces.Box(0, 255, (3,), np.uint8), CHOICE, "cpu"), range(3))
    before = copy.deepcopy(buffer)
    with pytest.raises(relive.SchemaError, match="obs: expected values that uint8 can hold"):
        buffer.extend_from(source)
    with pytest.raises(TypeError, match="takes an SB3 replay buffer, got Buffer"):
        buffer.extend_from(source.buffer)
    assert_same_contents(buffer, before)


@pytest.mark.parametrize("kind", [HerReplayBuffer, sb3.HerReplayBuffer])
def test_copied_steps_keep_their_infos(kind):
    buffer = filled(hindsight(size=15, n_envs=3), range(2))
    buffer.extend_from(filled(hindsight(kind), range(13)))
    assert [info["at"] for info in buffer.infos.flat] == buffer.rewards.ravel().tolist()
    with pytest.raises(ValueError, match="the other buffer has no infos"):
        buffer.extend_from(filled(pair(obs=GOALS)[1], [0]))


# Hindsight


@pytest.mark.parametrize("steps", [0, 5, 12, 23])
def test_the_hindsight_arrays_equal_the_stock_ones(steps):
    ours, theirs = (
        filled(hindsight(kind), range(steps)) for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    names = [*ARRAYS, "infos", "ep_length", "_current_ep_start"]
    assert_same_contents(ours, theirs, names)
    if steps in (5, 23):  # the others leave no episode open
        for buffer in (ours, theirs):
            with pytest.warns(UserWarning, match="^The last trajectory"):
                buffer.truncate_last_trajectory()
    for buffer in (ours, theirs):
        buffer.truncate_last_trajectory()
        filled(buffer, [steps])
    assert_same_contents(pickle.loads(pickle.dumps(ours)), theirs, names)
    whole = theirs.ep_length > 0
    assert_equal(ours.ep_start[whole], theirs.ep_start[whole])


def test_infos_are_the_stored_ones_or_read_only():
    buffer = filled(hindsight(n_envs=1, n_sampled_goal=10**9), [0])
    buffer.infos[0, 0]["at"] = 7
    assert buffer.sample(3).rewards.tolist() == [[7]] * 3
    for blank in (buffer.infos[1, 0], filled(hindsight(copy_info_dict=False), [0]).infos[0, 0]):
        with pytest.raises(TypeError, match="this dict is read-only"):
            blank["at"] = 7


def test_discrete_goals_reach_compute_reward_as_in_sb3():
    env = BitFlippingEnv(3, discrete_obs_space=True)
    model = sb3.DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **small())
    samples = model.learn(40).replay_buffer.sample(200)
    reached = samples.next_observations["achieved_goal"] == samples.observations["desired_goal"]
    assert torch.equal(samples.rewards, reached.float() - 1)
    assert 0 < reached.sum() < 200


def test_a_new_ratio_or_strategy_takes_effect():
    buffer = filled(hindsight(n_envs=1), range(3))
    assert buffer.goal_selection_strategy is GoalSelectionStrategy.FUTURE
    buffer.her_ratio = 0
    assert set(buffer.sample(99).observations["desired_goal"][:, 0].tolist()) == {0, 2, 4}
    buffer.her_ratio, buffer.goal_selection_strategy = 1, GoalSelectionStrategy.FINAL
    (loaded := pickle.loads(pickle.dumps(buffer))).set_env(buffer.env)
    for each in (buffer, loaded):
        assert set(each.sample(99).observations["desired_goal"][:, 0].tolist()) == {5}
    with pytest.raises(ValueError, match=r"strategy must be one of .*, got 'last'"):
        buffer.goal_selection_strategy = "last"


def test_hindsight_options_by_position():
    arguments = 10, GOALS, CHOICE, None, "cpu", 2, False, True, 3, "episode", True
    ours, theirs = HerReplayBuffer(*arguments), sb3.HerReplayBuffer(*arguments)
    for name in ("n_sampled_goal", "her_ratio", "goal_selection_strategy", "copy_info_dict"):
        assert getattr(ours, name) == getattr(theirs, name)
    with pytest.raises(TypeError, match="multiple values for argument 'n_sampled_goal'"):
        HerReplayBuffer(*arguments, n_sampled_goal=2)
    with pytest.raises(TypeError, match="to 12 positional arguments but 13 were given"):
        HerReplayBuffer(*arguments, 0)


# Options, seeds and saving


@pytest.mark.parametrize(
    ("build", "option", "message"),
    [
        (adapter, "framestack", "ReplayBuffer got .* 'framestack'. Did you mean 'frame_stack'"),
        (adapter, "xyz", "Its options are n_steps, gamma, .* scratch_dir"),
        (adapter, "n_sampled_goal", "It is an option of HerReplayBuffer"),
        (hindsight, "n_sampled_goals", "Did you mean 'n_sampled_goal'"),
        (adapter, "capacity", "capacity follows from buffer_size"),
        (hindsight, "schema", "schema follows from the observation and action spaces"),
    ],
)
def test_a_wrong_option_is_explained(build, option, message):
    with pytest.raises(TypeError, match=message):
        build(**{option: 4})


def test_buffers_draw_independently_and_the_global_seed_repeats_them():
    def draws(seed):
        set_random_seed(seed)
        return [filled(adapter(), range(7)).sample(32).rewards.tolist() for _ in range(2)]

    first, second = draws(0)
    assert first != second
    assert draws(0) == [first, second] != draws(1)


@linux_only
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("build", [adapter, hindsight])
def test_a_loaded_buffer_is_on_disk_again(build, shared, tmp_path):
    def is_on_disk():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    buffer = filled(build(scratch_dir=tmp_path, shared=shared), range(13))
    assert copy.copy(buffer).buffer is buffer.buffer
    saved, expected = pickle.dumps(buffer), buffer.buffer.sample(9)
    buffer.buffer.close()
    assert not is_on_disk()
    loaded = pickle.loads(saved)
    assert is_on_disk()
    assert loaded.buffer.sample(9) == expected
    assert list(tmp_path.iterdir()) == []
    loaded.buffer.close()

    tmp_path.rmdir()
    with pytest.warns(relive.ReliveWarning, match="loaded into memory, since its scratch_dir"):
        assert pickle.loads(saved).buffer.sample(9) == expected


@linux_only
def test_a_shared_buffer_is_shared_after_a_load_and_through_a_pipe(tmp_path):
    saved = filled(adapter(shared=True, scratch_dir=tmp_path), range(7))
    loaded = pickle.loads(pickle.dumps(saved))
    sender, receiver = multiprocessing.Pipe()
    sender.send(loaded)
    filled(receiver.recv(), [7])
    assert (saved.pos, loaded.pos) == (2, 3)


def change_and_send(queue, buffer):
    filled(buffer, [3])
    buffer.rewards = buffer.rewards + 1
    buffer.truncate_last_trajectory()
    queue.put(buffer.rewards[:4, 0].tolist())


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_another_process_may_change_its_copy(method):
    buffer, context = filled(hindsight(), range(3)), multiprocessing.get_context(method)
    (closed := adapter()).buffer.close()
    queue = context.Queue()
    context.Process(target=change_and_send, args=(queue, buffer), daemon=True).start()
    assert queue.get(timeout=120) == [1, 3, 5, 7]
    assert (buffer.pos, closed.n_envs) == (3, 2)


def add_one_array_twice(buffer):
    for t in range(450):
        obs = values_of(LINE, np.array([t]))
        buffer.add(obs, obs, np.zeros(1), np.ones(1), np.zeros(1, bool), [{}])
    return buffer


def test_a_bug_of_the_collection_loop_is_refused():
    with pytest.raises(relive.SchemaError, match="check_collection=False"):
        add_one_array_twice(adapter(500, 1))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "MountainCar-v0"])
@pytest.mark.parametrize("limit", [1, 3, 30])
def test_sb3_s_own_loop_is_not_refused(name, limit):
    env = make_vec_env(name, 4, env_kwargs={"max_episode_steps": limit})
    options = small() | {"buffer_size": 2000, "learning_starts": 2000}
    model = sb3.DQN("MlpPolicy", env, replay_buffer_class=ReplayBuffer, **options).learn(1200)
    (copied := copy.deepcopy(model.replay_buffer)).extend_from(model.replay_buffer)
    assert copied.buffer.stats().added == 2400


def test_the_check_of_the_collection_loop_may_be_turned_off():
    buffer = copy.deepcopy(adapter(500, 1, check_collection=False))
    assert add_one_array_twice(buffer).size() == 450


def test_a_loaded_buffer_keeps_its_rate_limit():
    buffer = filled(adapter(limit=relive.RateLimit(1, min_size=8, tolerance=9, timeout=0.01)), [0])
    with pytest.raises(TimeoutError, match="a draw needs min_size=8"):
        copy.deepcopy(buffer).sample(1)


@pytest.mark.parametrize("algorithm", [sb3.DQN, PrioritizedDQN])
def test_a_model_needs_its_scratch_dir_only_to_learn(algorithm, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"scratch_dir": folder}}
    algorithm("MlpPolicy", "CartPole-v1", **options, **small()).save(tmp_path / "model")
    folder.rmdir()
    loaded = algorithm.load(tmp_path / "model", gym.make("CartPole-v1"))
    loaded.predict(np.zeros(4, np.float32))
    copy.deepcopy(loaded.replay_buffer)
    with pytest.raises(OSError, match="scratch_dir must be a writable folder"):
        loaded.learn(8)
    folder.mkdir()
    assert loaded.learn(8).replay_buffer.size() == 8


def test_a_buffer_whose_scratch_dir_came_late_restores_a_save(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"scratch_dir": folder}}
    model = sb3.DQN("MlpPolicy", "CartPole-v1", **options, **small()).learn(8)
    model.save(tmp_path / "model"), model.replay_buffer.save(tmp_path / "steps")
    # A pickled Path opens only on its own kind of system.
    assert b"pathlib" not in pickle.dumps(Placed(model.replay_buffer.buffer))
    folder.rmdir()
    loaded = sb3.DQN.load(tmp_path / "model")
    folder.mkdir()
    loaded.replay_buffer.restore(tmp_path / "steps")
    assert loaded.replay_buffer.size() == 8


# The prioritized algorithms

STOCK_HER = {"replay_buffer_class": sb3.HerReplayBuffer}
OURS_WITH_N_STEPS = {
    "replay_buffer_class": ReplayBuffer,
    "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99},
}


@pytest.mark.parametrize(
    ("theirs", "ours", "env", "options", "n_steps"),
    [
        (sb3.DQN, PrioritizedDQN, gym.make("CartPole-v1"), {}, 1),
        (sb3.DQN, PrioritizedDQN, gym.make("CartPole-v1"), OURS_WITH_N_STEPS, 3),
        (sb3.SAC, PrioritizedSAC, gym.make("Pendulum-v1"), {"n_steps": 2}, 2),
        (sb3.DQN, PrioritizedDQN, BitFlippingEnv(3), {}, 1),
        (sb3.DQN, PrioritizedDQN, BitFlippingEnv(3), STOCK_HER, 1),
    ],
)
def test_a_stock_models_file_opens_with_priorities(theirs, ours, env, options, n_steps, tmp_path):
    policy = "MultiInputPolicy" if isinstance(env, BitFlippingEnv) else "MlpPolicy"
    (saved := theirs(policy, env, **options, **small())).save(tmp_path / "model")
    ours.load(tmp_path / "model", env).save(tmp_path / "again")
    loaded = ours.load(tmp_path / "again", env, gamma=0.5)
    torch.testing.assert_close(loaded.policy.state_dict(), saved.policy.state_dict())
    buffer = loaded.learn(16).replay_buffer
    assert (buffer.buffer.sampler, buffer.n_steps, buffer.gamma) == (loaded.sampler, n_steps, 0.5)
    is_her = isinstance(saved.replay_buffer, sb3.HerReplayBuffer)
    assert type(buffer) is (HerReplayBuffer if is_her else ReplayBuffer)


@pytest.mark.parametrize(
    "option", [{"gamma": 0.5}, {"n_steps": 2}, {"sampler": relive.Uniform()}, {"device": "cpu"}]
)
def test_a_prioritized_models_own_options_are_refused_for_its_buffer(option):
    with pytest.raises(ValueError, match=rf"[Pp]ass \W*{next(iter(option))}\W* to the model"):
        PrioritizedDQN(
            "MlpPolicy", "CartPole-v1", n_steps=3, replay_buffer_kwargs=option, **small()
        )


def test_a_new_env_ends_a_prioritized_models_episodes():
    options = {"replay_buffer_kwargs": {"check_continuity": False}}
    model = PrioritizedSAC("MlpPolicy", "Pendulum-v1", **options, **small()).learn(3)
    model.learn(2, reset_num_timesteps=False).set_env(gym.make("Pendulum-v1"))
    model.learn(2, reset_num_timesteps=False)
    assert model.replay_buffer.buffer.episodes().length.tolist() == [5]


def test_a_lists_integers_are_not_rounded_on_the_way_to_another_shape():
    buffer = filled(adapter(size=2), [0])
    step = row(buffer, 1)
    step[2:4] = step[2][:, None], [[2**24 + 1], [0.5]]
    with pytest.raises(relive.SchemaError, match=r"reward: .* got 16777217"):
        buffer.add(*step)
    with pytest.raises(relive.SchemaError, match=r"rewards: .* got 16777217"):
        buffer.rewards = [[2**24 + 1, 0.5]]
    assert buffer.rewards.tolist() == [[0, 100]]


def test_a_refused_constructor_leaves_the_global_generator_alone():
    set_random_seed(0)
    with pytest.raises(ValueError, match="stack_axis"):
        adapter(frame_stack=3, stack_axis=7)
    after_refusal = filled(adapter(), range(5)).sample(20).rewards
    set_random_seed(0)
    assert torch.equal(after_refusal, filled(adapter(), range(5)).sample(20).rewards)


def test_an_episode_that_is_truncated_after_a_load_is_as_in_sb3_and_stays_so_in_a_copy():
    ours, theirs = (
        pickle.loads(pickle.dumps(filled(hindsight(kind), range(5))))
        for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    ours.truncate_last_trajectory()
    with pytest.warns(UserWarning, match="^The last trajectory"):
        theirs.truncate_last_trajectory()
    assert_same_contents(ours, theirs, [*ARRAYS, "ep_length"])
    (copied := hindsight()).extend_from(ours)
    assert_same_contents(copied, theirs, [*ARRAYS, "ep_length"])


def test_ctrl_c_just_after_an_add_leaves_each_step_with_its_own_info():
    buffer = filled(hindsight(size=6), range(7))

    def interrupt(frame, event, argument):
        if buffer.buffer.stats().added > 14:
            raise KeyboardInterrupt("Ctrl-C")
        return interrupt if frame.f_code.co_name == "add" else None

    sys.settrace(interrupt)
    with pytest.raises(KeyboardInterrupt, match="Ctrl-C"):
        filled(buffer, [7])
    sys.settrace(None)
    assert [info["at"] for info in buffer.infos.flat] == buffer.rewards.ravel().tolist()
    assert len(filled(buffer, range(8, 30))._infos) <= 6 + 2


@pytest.mark.parametrize("steps", [4, 23])
def test_an_incremental_save_in_the_background_is_restored(tmp_path, steps):
    saved, restored = (ReplayBuffer(30, LINE, CHOICE, n_envs=3) for _ in range(2))
    filled(saved, range(2)).save(tmp_path, incremental=True)
    filled(saved, range(2, steps)).save(tmp_path, wait=False, incremental=True).result()
    filled(restored, [50]).restore(tmp_path)
    for buffer in (saved, restored):
        filled(buffer, [steps])
    assert (restored.pos, restored.full) == (saved.pos, saved.full)
    assert all(np.array_equal(getattr(restored, name), getattr(saved, name)) for name in ARRAYS)
    assert torch.equal(restored.sample(40).observations, saved.sample(40).observations)

    with pytest.raises(relive.SchemaError, match="the checkpoint has Schema"):
        ReplayBuffer(30, GRID, CHOICE).restore(tmp_path)
    with pytest.raises(ValueError, match="can't hold the objects that copy_info_dict keeps"):
        HerReplayBuffer(30, GOALS, CHOICE, None, copy_info_dict=True).save(tmp_path)
