import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import treetensor.torch as ttorch
from ding.policy import DQNPolicy
from ding.policy.common_utils import default_preprocess_learn
from ding.reward_model import HerRewardModel as StockModel
from ding.worker import BaseLearner, create_buffer
from ding.worker import EpisodeReplayBuffer as StockBuffer
from easydict import EasyDict
from scipy import stats

import relive
from relive.integrations.ding import EpisodeReplayBuffer, HerRewardModel
from support import releases as release
from support.paths import ROOT
from support.public_api import assert_documented_names_resolve


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path_factory, monkeypatch):
    """DI-engine writes its logs into the working directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("logs"))


def episode(length, start=0):
    return [
        {
            "obs": torch.tensor([t, -1.0]),
            "next_obs": torch.tensor([t + 1, -1.0]),
            "action": torch.tensor([t]),
            "reward": torch.zeros(1),
            "done": t == start + length - 1,
            "collect_iter": 7,
            "more": {"value": 0.1, "mask": np.arange(2)},
        }
        for t in range(start, start + length)
    ]


def buffer_of(size, kind=EpisodeReplayBuffer, **options):
    return kind(EasyDict(kind.default_config(), replay_buffer_size=size, seed=0, **options))


copying_or_not = pytest.mark.parametrize("deepcopy", [False, True])


def test_a_config_names_the_buffer():
    assert type(create_buffer(EpisodeReplayBuffer.default_config())) is EpisodeReplayBuffer


def test_the_capacity_counts_episodes_of_any_length():
    buffer, pushed = buffer_of(3), [episode(n, 10 * n) for n in (2, 900, 1, 3000, 5)]
    assert buffer.sample(1, 0) is None
    for one in pushed:
        buffer.push([one], cur_collector_envstep=0)
    assert (buffer.count(), buffer.push_count, buffer.episode_len) == (3, 5, [1, 3000, 5])
    assert_same(sorted(buffer.sample(3, 0), key=len), sorted(pushed[2:], key=len))
    assert (buffer.sample(4, 0), buffer.sample(0, 0)) == (None, [])
    assert list(map(len, buffer.sample(4, 0, slice(-1, None), replace=True))) == [5] * 4
    buffer.clear()
    assert buffer.count() == 0


def test_episodes_are_drawn_uniformly_and_are_copies_under_deepcopy():
    buffer = buffer_of(4, deepcopy=True)
    buffer.push([episode(n) for n in range(1, 7)], 0)
    buffer.sample(4, 0)[0][0]["obs"] += 99
    drawn = buffer.sample(2000, 0, replace=True)
    assert stats.chisquare(np.bincount(list(map(len, drawn)))[3:]).pvalue > 1e-3
    assert {one[0]["obs"][0].item() for one in drawn} == {0}


def test_state_dicts_and_files_resume_exactly(tmp_path):
    buffer, by_state, by_file = buffer_of(5), buffer_of(5), buffer_of(5)
    buffer.push([episode(n) for n in range(1, 9)], 0)
    by_state.load_state_dict(buffer.state_dict())
    buffer.save_data(tmp_path / "file")
    by_file.load_data(tmp_path / "file")
    assert repr(by_state.sample(3, 0)) == repr(by_file.sample(3, 0)) == repr(buffer.sample(3, 0))


def test_bad_input_changes_nothing():
    buffer = buffer_of(1)
    buffer.push([episode(2)], 0)
    for message, data in [
        ("list of episodes", episode(2)),
        ("list of episodes", [episode(3), []]),
        ("step: expected a dict, got tuple", [episode(3), [(1, 2)]]),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.push(data, 0)
    assert repr(buffer.sample(1, 0)) == repr([episode(2)])
    with pytest.raises(ValueError, match="enable_track_used_data is for steps kept in files"):
        EpisodeReplayBuffer(EasyDict(replay_buffer_size=1, enable_track_used_data=True))
    with pytest.raises(ValueError, match="her_strategy must be final, future or episode"):
        HerRewardModel(EasyDict(her_strategy="random"))


def holding(size, lengths):
    buffer = buffer_of(size)
    buffer.push([episode(length) for length in lengths], 0)
    return buffer


@pytest.fixture
def stock():
    return StockBuffer(EasyDict(StockBuffer.default_config(), replay_buffer_size=3))


def assert_same(ours, theirs):
    """In type and dtype too, to any depth."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif hasattr(ours, "dtype"):
        assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())
    else:
        assert ours == theirs


def test_states_pass_to_and_from_the_stock_buffer(stock):
    ours = buffer_of(3)
    assert isinstance(ours, StockBuffer)
    assert ours.default_config().keys() == stock.default_config().keys()
    for length in range(1, 6):
        for buffer in (ours, stock):
            buffer.push([episode(length)], 0)
        state = ours.state_dict()
        assert_same({key: state[key] for key in stock.state_dict()}, stock.state_dict())
    other = holding(3, [9])
    other.load_state_dict(stock.state_dict())
    assert (other.episode_len, other.push_count) == ([3, 4, 5], 5)
    other.load_state_dict({"data": [episode(6)]})
    stock.load_state_dict(other.state_dict())
    stock.push([episode(7)], 0)
    assert sorted(stock.episode_len) == [5, 6, 7]
    with pytest.raises(ValueError, match="list of episodes"):
        other.load_state_dict({"data": episode(2), "tail": 0})
    assert (other.episode_len, other.push_count) == ([4, 5, 6], 6)
    other.clear()
    assert other.push_count == 0


def test_load_data_adds_the_episodes_of_either_buffers_file(stock):
    saved = [[{"seen": np.float32([t, n])} for t in range(n)] for n in (1, 2)]
    for saver, name in [(stock, "theirs/data.hkl"), (holding(2, [7]), "ours/data.hkl")]:
        saver.push(saved, 0)
        saver.save_data(name)
        buffer = holding(4, [3, 4, 5])
        buffer.load_data(name)
        assert (buffer.episode_len, buffer.push_count) == ([4, 5, 1, 2], 5)
        assert_same(buffer.sample(1, 0, slice(-1, None)), saved[-1:])


def test_a_failed_save_leaves_the_old_file(tmp_path):
    buffer = holding(2, [3])
    buffer.save_data(tmp_path / "file")
    buffer.push([[episode(1)[0] | {"hook": lambda: None}]], 0)
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        buffer.save_data(tmp_path / "file")
    buffer.clear()
    buffer.load_data(tmp_path / "file")
    assert buffer.episode_len == [3]


@pytest.mark.parametrize(
    "values",
    [
        [0.5, 2**53 + 1],
        [1, True, 2**70],
        [torch.tensor([0.5]), torch.tensor([2**24 + 1]), torch.tensor([0.1], dtype=torch.float64)],
        [torch.tensor(1.5, dtype=torch.bfloat16), np.float32(2)],
        [np.float32([1]), np.float64([0.1]), torch.ones(1)],
        [np.int64(1), np.array(2), 3],
        [[1, 0.5], (1, 2), [torch.ones(2)]],
        [None, "text", {"h": torch.ones(2)}],
        [{"a": 1}, {"a": 0.5}, {"b": 1}, {}],
        [torch.ones(2), torch.ones(3), torch.ones(0), torch.eye(2).T],
        [np.zeros(300), np.ones(300), -np.zeros(300)],
    ],
)
@pytest.mark.parametrize("key", ["obs", "other"])
@copying_or_not
def test_every_value_comes_back_as_it_went_in(values, key, deepcopy):
    def steps(values):
        return [{"next_obs": values[0], key: value, "done": False} for value in values]

    pushed = [*(steps([value]) for value in values), steps(values), [{"late": 1}, {"done": True}]]
    buffer = buffer_of(2, deepcopy=deepcopy)
    for one in pushed:
        buffer.push([one], 0)
        assert_same(buffer.sample(1, 0, slice(-1, None)), [one])
    assert_same(
        sorted(copy.deepcopy(buffer).sample(2, 0), key=lambda e: "late" in e[0]), pushed[-2:]
    )


def test_a_scalar_and_a_vector_of_one_stay_apart_and_objects_are_copies():
    buffer = buffer_of(2, deepcopy=True)
    pushed = [{"value": torch.ones(1), "state": [torch.zeros(1)]}]
    buffer.push([[{"value": torch.tensor(1.0)}]], 0)
    buffer.push([pushed], 0)
    for step in (pushed[0], buffer.sample(1, 0, slice(1, 2))[0][0]):
        step["state"][0] += 1
    assert_same(buffer._data[1], [{"value": torch.ones(1), "state": [torch.zeros(1)]}])


def test_a_drawn_tensor_does_not_take_its_whole_batch_into_a_pickle():
    step = copy.deepcopy(holding(1, [50])).sample(1, 0)[0][0]
    assert step["obs"].untyped_storage().nbytes() == step["obs"].nbytes


@copying_or_not
@pytest.mark.parametrize("kind", [dict, EasyDict, OrderedDict, ttorch.as_tensor])
def test_steps_keep_their_type_and_are_never_the_stored_ones(kind, deepcopy):
    buffer, steps = buffer_of(2, deepcopy=deepcopy), [kind(release.ding_episode(1)[0])] * 2
    flat = [kind({"obs": torch.ones(2), "action": torch.tensor([t])}) for t in range(2)]
    buffer.push([steps, flat], 0)
    buffer.sample_collated(1)
    for one in (buffer, pickle.loads(pickle.dumps(buffer))):
        for _ in range(2):
            for step, pushed in zip(one.sample(1, 0, slice(1, 2))[0], flat, strict=True):
                assert (type(step), step["action"]) == (type(pushed), pushed["action"])
                assert kind in (dict, OrderedDict) or step.action == pushed.action
                step["action"] = torch.tensor([99])
        assert type(one.sample(1, 0, slice(1))[0][0]) is type(steps[0])


@pytest.mark.parametrize("was_packed", [False, True])
def test_an_edit_in_place_is_kept_and_seen_by_a_collated_draw(was_packed):
    buffer = holding(1, [2, 3])
    if was_packed:
        buffer.sample_collated(1)
    step = buffer.sample(1, 0)[0][1]
    for total in (5, 10):
        step["reward"] += 5
        assert buffer.sample_collated(1).json()["reward"].tolist() == [0, total, 0]
        assert buffer.sample(1, 0)[0][1]["reward"] == total


def test_a_collated_draw_frees_the_tensors_and_stores_large_observations_once():
    frames = torch.arange(11.0)[:, None].repeat(1, 25_000)
    steps = [{"obs": frames[t].clone(), "next_obs": frames[t + 1].clone()} for t in range(10)]
    (buffer := buffer_of(1)).push([steps], 0)
    is_alive = weakref.ref(steps[0]["obs"])
    del steps
    tracemalloc.start()
    buffer.sample_collated(1)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (is_alive(), held // 100_000) == (None, 11)
    first, second, *_ = buffer.sample(1, 0)[0]
    first["next_obs"] += 1
    assert (first["next_obs"][0], second["obs"][0]) == (2, 1)


def test_episodes_of_other_shapes_come_as_a_list():
    buffer = holding(2, [2])
    buffer.push([[step | {"obs": torch.ones(1, 2)} for step in episode(1)]], 0)
    assert sorted(step["obs"].ndim for step in buffer.sample_collated(2)) == [1, 1, 2]


def newest_first(self, size, sample_range=None, replace=False):
    return [(self._tail - 1 - age) % self._replay_buffer_size for age in range(size)]


def shortened(self, indices, cur_learner_iter):
    return [list(self._data[index])[:1] for index in indices]


def openings(self, size, cur_learner_iter):
    with self._lock:
        drawn = self._sample_with_indices(self._get_indices(size), cur_learner_iter)
    self._periodic_thruput_monitor.sample_data_count += size
    return [steps[:2] for steps in drawn]


def long_ones_only(self, ori_data, cur_collector_envstep=-1):
    for steps in ori_data:
        if len(steps) > 2:
            self._append(steps, cur_collector_envstep)


@pytest.mark.parametrize(
    ("methods", "size"),
    [
        ({"_get_indices": newest_first}, 2),
        ({"_sample_with_indices": shortened}, 3),
        ({"_sample_check": lambda self, size, replace=False: self._valid_count > size}, 3),
        ({"_extend": long_ones_only}, 3),
        ({"sample": openings}, 3),
    ],
)
def test_an_override_does_what_it_does_in_the_stock_class(methods, size):
    kinds = (type("Mine", (base,), methods) for base in (EpisodeReplayBuffer, StockBuffer))
    ours, theirs = (buffer_of(3, kind) for kind in kinds)
    for length in (3, 4, 5, 1, 6):
        for buffer in (ours, theirs):
            buffer.push([episode(length, 10 * length)], 0)

    def actions(episodes):
        return episodes and sorted(int(step["action"]) for steps in episodes for step in steps)

    expected, collated = actions(theirs.sample(size, 0)), ours.sample_collated(size)
    assert actions(collated and [collated]) == actions(ours.sample(size, 0)) == expected


def test_a_base_that_the_adapter_would_hide_is_refused():
    mine = type("Mine", (), {"_get_indices": newest_first})
    with pytest.raises(TypeError, match=r"Mine\._get_indices would be skipped"):
        type("Both", (EpisodeReplayBuffer, mine), {})


def test_a_subclass_of_the_model_finds_the_stock_attributes():
    cfg = EasyDict(her_strategy="final", her_replay_k=2, episode_size=5)
    ours, theirs = HerRewardModel(cfg), StockModel(cfg)
    assert isinstance(ours, StockModel)
    assert vars(theirs).items() <= vars(ours).items()
    assert_same(StockModel.estimate(ours, episode(3)), ours.estimate(episode(3)))


def dqn_policy(nstep=1):
    torch.manual_seed(0)
    cfg = DQNPolicy.default_config()
    cfg.nstep = nstep
    cfg.model.update(obs_shape=2, action_shape=9, encoder_hidden_size_list=[8])
    return DQNPolicy(cfg, enable_field=["learn", "collect"])


@pytest.mark.parametrize("relabels", [False, True])
@pytest.mark.parametrize("nstep", [1, 3])
def test_the_learner_finds_the_same_errors_as_with_the_stock_classes(nstep, relabels):
    """The stock buffer needs `deepcopy` for this, or n-step processing grows its rewards."""
    cfg, found = EasyDict(her_strategy="final"), []
    pairs = (
        (buffer_of(3), HerRewardModel(cfg)),
        (buffer_of(3, StockBuffer, deepcopy=True), StockModel(cfg)),
    )
    for buffer, model in pairs:
        policy, errors = dqn_policy(nstep), []
        for length in range(4, 9):
            steps = [step | {"reward": step["obs"][:1] / 4} for step in episode(length)]
            buffer.push([steps], 0)
            drawn = sorted(buffer.sample(buffer.count(), 0), key=len)
            drawn = [model.estimate(steps)[0] for steps in drawn] if relabels else drawn
            data = [step for one in drawn for step in policy.collect_mode.get_train_sample(one)]
            errors += policy.learn_mode.forward(data)["priority"]
        found.append(errors)
    assert len(found[0]) == 4 + 9 + 15 + 18 + 21
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "obs",
    [
        torch.arange(6).view(2, 3),
        torch.tensor([0.1, 0.1], dtype=torch.bfloat16),
        torch.tensor([float("nan"), 1]),
        torch.tensor([True, False, True]),
        torch.ones(4, requires_grad=True),
    ],
)
def test_any_tensors_are_relabelled_as_by_the_stock_model(obs):
    cfg = EasyDict(her_strategy="final")
    steps = [{"obs": obs.roll(t), "next_obs": obs.roll(t + 1), "reward": 0} for t in range(3)]
    ours, theirs = (kind(cfg).estimate(steps)[0] for kind in (HerRewardModel, StockModel))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def draws_of(buffer, model):
    lengths = [len(one) for one in buffer.sample(20, 0, replace=True)]
    return tuple(lengths), tuple(int(step["obs"][1]) for step in model.estimate(episode(20))[0])


def unseeded():
    buffer = EpisodeReplayBuffer(EasyDict(replay_buffer_size=5))
    buffer.push([episode(length) for length in range(1, 8)], 0)
    return buffer, HerRewardModel(EasyDict(her_strategy="episode"))


def test_objects_made_under_one_seed_draw_apart_and_repeatably():
    def run():
        torch.manual_seed(0)
        return [draws_of(*unseeded()) for _ in range(2)]

    first, second = run()
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert run() == [first, second]


def test_a_pickle_draws_on_and_a_fork_draws_apart_even_beside_a_thread():
    original, stop = unseeded(), threading.Event()
    draws_of(*original)
    buffer, model = pickle.loads(pickle.dumps(original))
    assert draws_of(buffer, model) == draws_of(*original)

    def read():
        while not stop.is_set():
            buffer.state_dict()

    context = multiprocessing.get_context("fork")
    queue, draws = context.Queue(), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        try:
            for _ in range(3):
                context.Process(
                    target=lambda: queue.put(draws_of(buffer, model)), daemon=True
                ).start()
                draws.append(queue.get(timeout=60))
        finally:
            stop.set()
    draws.append(draws_of(buffer, model))
    assert [len(set(kind)) for kind in zip(*draws, strict=True)] == [4, 4]


def send_draws(queue, buffer, model):
    queue.put(draws_of(buffer, model))


def test_a_spawned_copy_draws_apart():
    pair, context = unseeded(), multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=send_draws, args=(queue, *pair), daemon=True).start()
    theirs = queue.get(timeout=120)
    assert all(one != other for one, other in zip(theirs, draws_of(*pair), strict=True))


def push_and_send(queue, buffer, empty, model):
    for one in (buffer, empty):
        one.push([episode(9)], 0)
    queue.put((buffer.episode_len, empty.episode_len, len(model.estimate(episode(9))[0])))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_may_change_its_copy(method):
    (buffer, model), context = unseeded(), multiprocessing.get_context(method)
    draws_of(buffer, model)
    queue = context.Queue()
    arguments = queue, buffer, buffer_of(2), model
    context.Process(target=push_and_send, args=arguments, daemon=True).start()
    assert queue.get(timeout=120) == ([4, 5, 6, 7, 9], [9], 9)
    assert buffer.episode_len == [3, 4, 5, 6, 7]


def test_pieces_of_one_trajectory_are_not_taken_for_a_faulty_loop():
    """Each begins where the last ended, and with a jump, as a reset row would."""
    buffer, pieces = buffer_of(200), [episode(5) for _ in range(200)]
    for piece in pieces:
        piece[0]["obs"] = piece[-1]["next_obs"].clone()
        buffer.push([piece], 0)
    assert_same(buffer.state_dict()["data"], pieces)


def test_threads_may_push_and_sample_at_once():
    buffer, usual = holding(4, [1] * 4), sys.getswitchinterval()
    episodes = [episode(length) for length in range(1, 4)]

    def collect_and_learn(one):
        for _ in range(100):
            buffer.push([one], 0)
            for drawn in buffer.sample(4, 0):
                assert [step["done"] for step in drawn] == [False] * (len(drawn) - 1) + [True]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(collect_and_learn, episodes))
    finally:
        sys.setswitchinterval(usual)
    assert (buffer.count(), buffer.push_count) == (4, 304)


def test_final_goals_give_exactly_the_stock_result():
    cfg, steps = EasyDict(her_strategy="final", her_replay_k=2), episode(4)
    before = copy.deepcopy(steps)
    assert repr(HerRewardModel(cfg).estimate(steps)) == repr(StockModel(cfg).estimate(steps))
    assert repr(steps) == repr(before)
    assert HerRewardModel(cfg).estimate([]) == StockModel(cfg).estimate([])


@pytest.mark.parametrize(("strategy", "first_goal"), [("future", 2), ("episode", 1)])
def test_goals_are_uniform(strategy, first_goal):
    model = HerRewardModel(EasyDict(her_strategy=strategy, her_replay_k=1200, seed=0))
    model.estimate(episode(2))
    steps = [relabelled[1] for relabelled in model.estimate(episode(4))]
    counts = np.bincount([int(step["obs"][1]) for step in steps])
    assert counts[:first_goal].sum() == 0
    assert stats.chisquare(counts[first_goal:]).pvalue > 1e-3
    assert all(step["reward"] == (step["obs"][1] == 2) for step in steps)


def test_sample_per_episode_and_custom_functions():
    cfg = EasyDict(her_strategy="final", her_replay_k=2, sample_per_episode=7, episode_size=32)
    model = HerRewardModel(cfg)
    one, other = model.estimate(episode(3), goal_reward_func=lambda achieved, goal: achieved - goal)
    assert (model.episode_size, model.sample_per_episode, len(one)) == (32, 7, 7)
    assert repr(one) == repr(other)
    assert all(step["reward"] == step["action"] - 2 for step in one)


def as_the_learner_sees_it(buffer, model, collated):
    if collated:
        return default_preprocess_learn(buffer.sample_collated(3, 0, her_model=model))
    episodes = buffer.sample(3, 0)
    if model:
        episodes = [steps for one in episodes for steps in model.estimate(one)]
    return default_preprocess_learn([step for one in episodes for step in one])


@pytest.mark.parametrize(
    "her",
    [
        None,
        {"her_strategy": "final"},
        {"her_strategy": "episode", "her_replay_k": 2},
        {"her_strategy": "future", "her_replay_k": 2, "sample_per_episode": 3},
    ],
)
@pytest.mark.parametrize(
    ("changes", "has_columns"),
    [
        ({}, True),
        ({"action": torch.ones(1), "half": torch.ones(1, dtype=torch.bfloat16)}, True),
        ({"action": np.int64([1]), "scalar": np.float64(0.1), "row": np.float32([1])}, True),
        ({"action": np.int64(1), "row": np.float32([1]), "scalar": torch.tensor(2)}, True),
        ({"action": 1}, True),
        ({"note": "text", "pair": [1, 2]}, False),
        ({"collate_ignore_this": 1}, False),
    ],
)
def test_a_collated_draw_is_what_the_learner_makes_of_a_plain_one(her, changes, has_columns):
    buffer, model = buffer_of(4), her and HerRewardModel(EasyDict(her, seed=0))
    assert (buffer.sample_collated(1), buffer.sample_collated(0)) == (None, [])
    for length in range(1, 8):
        buffer.push([[step | changes for step in episode(length, 10 * length)]], 0)
        if model:
            model.estimate(episode(length))
    twin = copy.deepcopy((buffer, model))
    for _ in range(2):
        expected = as_the_learner_sees_it(*twin, collated=False)
        assert_same(as_the_learner_sees_it(buffer, model, collated=True), expected)
    assert isinstance(buffer.sample_collated(2, her_model=model), list) != has_columns


def test_a_collated_draw_uses_another_models_own_estimate():
    class Harsh(HerRewardModel):
        def estimate(self, episode):
            return super().estimate(episode, goal_reward_func=lambda *_: -torch.ones(1))

    cfg, buffer = EasyDict(her_strategy="final"), holding(1, [2, 3])
    for model, rewards in [(Harsh(cfg), [-1, -1, -1]), (StockModel(cfg), [0, 0, 1])]:
        assert [step["reward"] for step in buffer.sample_collated(1, her_model=model)] == rewards


def test_the_learner_trains_alike_on_a_collated_draw():
    def train(data):
        learner = BaseLearner(BaseLearner.default_config(), dqn_policy().learn_mode)
        learner.train(data, 0)
        learner.close()
        return learner.priority_info

    buffer = holding(3, range(1, 6))
    steps = [step for one in copy.deepcopy(buffer).sample(2, 0) for step in one]
    data = buffer.sample_collated(2, 0)
    assert (len(data), data[-1]["done"]) == (len(steps), True)
    assert train(pickle.loads(pickle.dumps(data))) == train(steps)


def test_di_engines_bit_flip_pipeline_learns(tmp_path):
    example = ROOT / "examples" / "ding_bit_flip.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, check=True)
    assert b"Solved" in done.stdout


def test_the_core_works_on_numpy_1():
    assert np.__version__.startswith("1.26")
    buffer = relive.Buffer(3, sampler=relive.Prioritized(), frame_stack=2)
    for t in range(5):
        buffer.add(
            np.float32([t, t + 1]), np.int64(t), 1.0, np.float32([t + 1, t + 2]), False, False
        )
    assert copy.deepcopy(buffer).get(2, n_step=3, gamma=0.5).reward.tolist() == [1.75]


def test_every_name_that_the_manual_shows_resolves():
    assert_documented_names_resolve("ding")


@pytest.fixture(params=release.FOLDERS)
def folder(request):
    """The files that a released commit wrote."""
    return release.FOLDERS[request.param]


@pytest.mark.parametrize("name", ["save-data", "state-dict", "episode-buffer"])
def test_what_a_release_saved_opens_whole(folder, name):
    buffer = buffer_of(4)
    if name == "save-data":
        buffer.load_data(folder / "ding-save-data.pkl")
    elif name == "state-dict":
        buffer.load_state_dict(release.unpickled(folder, "ding-state-dict"))
    else:
        buffer = release.unpickled(folder, "ding-episode-buffer")
    assert (type(buffer), buffer.count(), buffer.push_count) == (EpisodeReplayBuffer, 4, 6)
    assert buffer.episode_len == [3, 4, 5, 6]
    for lengths in ([5, 6, 3], [3, 5, 6]):
        assert repr(buffer.sample(3)) == repr(list(map(release.ding_episode, lengths)))
    buffer.push([release.ding_episode(2000)])  # more than its ring of steps has room for
    assert buffer.episode_len == [4, 5, 6, 2000]
    assert repr(buffer.sample(1, 0, slice(1))) == repr([release.ding_episode(4)])


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds bytecode of 3.11")
def test_a_released_pickle_of_the_hindsight_model_draws_on(folder):
    model = pickle.loads(pickle.dumps(release.unpickled(folder, "ding-her-model")))
    assert (type(model), model.episode_size, model.sample_per_episode) == (HerRewardModel, 32, 3)
    for length, expected in [
        (5, [[[51, 52], [50, 53], [50, 51]], [[51, 54], [50, 53], [50, 53]]]),  # a length it knows
        (7, [[[71, 77], [75, 76], [74, 75]], [[71, 73], [75, 76], [74, 75]]]),
    ]:
        copies = model.estimate(release.ding_episode(length))
        assert [[step["obs"].tolist() for step in steps] for steps in copies] == expected
        assert all(s["reward"] == (s["obs"][1] == s["obs"][0] + 1) for s in copies[0])
