import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from agilerl import LocalTrainer
from agilerl.algorithms import DQN, RainbowDQN
from agilerl.components import replay_buffer as stock
from agilerl.components.data import MultiAgentTransition, Transition
from agilerl.components.segment_tree import MinSegmentTree, SumSegmentTree
from agilerl.models import ReplayBufferSpec, TrainingSpec
from agilerl.training.train_off_policy import train_off_policy
from tensordict import TensorDict

import relive
from relive.integrations.agilerl import MultiStepReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from support import releases as release
from support.paths import ROOT
from support.public_api import assert_documented_names_resolve

torch.set_num_threads(1)

KINDS = [ReplayBuffer, MultiStepReplayBuffer, PrioritizedReplayBuffer]


def transition(at, reward=None, done=None, **changes):
    at = np.float32(at)
    reward, done = (at + 1 if reward is None else reward), (0 * at if done is None else done)
    values = {"obs": at[:, None], "action": at, "next_obs": at[:, None] + 1} | changes
    data = Transition(reward=np.array(reward), done=np.array(done), **values).to_tensordict()
    data.batch_size = [len(at)]
    return data


def column(data, key):
    return data[key].ravel().tolist()


def rows(**values):
    tensors = {k: v if isinstance(v, dict) else torch.as_tensor(v) for k, v in values.items()}
    return TensorDict(tensors).auto_batch_size_(1)


def filled(kind, size=40, steps=50):
    buffer = kind(size)
    for t in range(steps):
        buffer.add(transition([t]))
    return buffer


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), rtol=0, atol=0)


def add_paired(n_step, partner, data):
    if (one_step := n_step.add(data)) is not None:
        partner.add(one_step)


def test_storage_and_samples_equal_the_stock_buffers():
    ours, theirs = ReplayBuffer(7), stock.ReplayBuffer(7)
    for t in range(6):
        nested = {"eye": np.full((2, 3, 3), t), "arm": np.ones(2)}
        for buffer in (ours, theirs):
            buffer.add(transition([t, t + 50], done=[t == 2, 0], obs=nested, next_obs=nested))
        assert (len(ours), ours.size, ours.counter) == (len(theirs), theirs.size, theirs.counter)
        assert (ours.storage == theirs.storage[: len(ours)]).all()
    sample = ours.sample(99, return_idx=True)
    assert sorted(sample["idxs"]) == list(range(7))
    expected = theirs.storage[sample.pop("idxs")]
    assert (sample == expected).all()
    assert [(v.shape, v.dtype) for _, v in sorted(sample.items(True, True), key=str)] == [
        (v.shape, v.dtype) for _, v in sorted(expected.items(True, True), key=str)
    ]
    ours.clear()
    assert (len(ours), ours.storage) == (0, None)


def test_a_transition_object_is_taken_as_it_is():
    buffer = ReplayBuffer(4)
    buffer.add(Transition(np.ones((1, 3)), np.ones(1), np.ones((1, 3)), 2.0, False))
    assert buffer.sample(1)["reward"].tolist() == [[2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_takes_effect(dtype):
    buffer = ReplayBuffer(9, dtype=dtype)
    buffer.add(transition([1.5, 3]))
    assert {value.dtype for value in buffer.storage.values()} == {dtype}
    assert buffer.storage["obs"].tolist() == [[1.5], [3]]
    assert buffer.buffer.schema.fields["obs"].nbytes == dtype.itemsize
    if dtype.itemsize == 2:
        with pytest.raises(
            relive.SchemaError, match=f"action: {dtype} can't hold these whole numbers"
        ):
            buffer.add(transition([4099]))


@pytest.mark.parametrize(
    "partner_kind", [ReplayBuffer, PrioritizedReplayBuffer, stock.ReplayBuffer]
)
def test_windows_pair_by_index_after_a_wrap_and_stop_at_their_own_envs_end(partner_kind):
    n_step, partner = MultiStepReplayBuffer(9, 3, 0.5), partner_kind(9)
    # The first env terminates after 5 and is reset unannounced after 21. The second just goes on.
    for first, second in zip([0, 1, 2, 3, 4, 5, 20, 21, 40, 41], range(100, 110), strict=True):
        add_paired(n_step, partner, transition([first, second], [1, 1], [first == 5, 0]))
    assert len(n_step) == len(partner) == 9
    one = partner.sample(9, return_idx=True)
    many = n_step.sample_from_indices(one["idxs"])
    assert (many["obs"] == one["obs"]).all()
    discounts = (1 - many["done"]) * 0.5**3
    rows = torch.hstack([many["obs"], many["reward"], many["next_obs"], discounts]).tolist()
    assert sorted(rows)[:5] == [
        [4, 1.5, 6, 0],
        [5, 1, 6, 0],
        [20, 1.5, 22, 0.25],
        [21, 1, 22, 0.5],
        [103, 1.75, 106, 0.125],
    ]
    n_step.clear()
    assert n_step.add(transition([0, 0])) is None


def test_priorities_weights_and_late_updates():
    buffer = PrioritizedReplayBuffer(3, alpha=0.5)
    buffer.add(transition([0, 1, 2]))
    buffer.update_priorities(torch.arange(3)[:, None], np.float32([1, 4, 16]))
    sample = buffer.sample(7, beta=1)
    assert sorted(sample["weights"].tolist()) == [0.25] * 4 + [0.5] * 2 + [1]
    buffer.add(transition([3]))
    buffer.update_priorities(sample["idxs"], np.full(7, 9.0))
    assert buffer.buffer.priorities([1, 2, 3]).tolist() == [9, 9, 16]
    assert buffer.sample(50, 1.0)["weights"].min() == 0.75
    with pytest.raises(TypeError, match="beta was given twice"):
        buffer.sample(2, 0.9, beta=1)
    buffer.update_priorities([0, 2], torch.tensor(25.0))
    assert buffer.buffer.priorities([1, 2, 3]).tolist() == [9, 25, 25]
    with pytest.raises(IndexError, match=r"expected indices from 0 to 2, got \[3\]"):
        buffer.sample_from_indices(torch.tensor([3]))


def test_multi_agent_transitions_keep_their_nans():
    def each(a, b):
        return {"a": np.float32(a), "b": np.float32(b)}

    obs = each([[1, 2]], [[3]])
    data = MultiAgentTransition(obs, each([0], [1]), each([1], [np.nan]), obs, each([0], [np.nan]))
    buffer = ReplayBuffer(4)
    buffer.add(data)
    sample = buffer.sample(1)
    assert sample["reward", "a"].tolist() == [[1]]
    assert sample["reward", "b"].isnan().all() & sample["done", "b"].isnan().all()
    with pytest.raises(relive.SchemaError, match="one flag"):
        MultiStepReplayBuffer(4).add(data)


@pytest.mark.parametrize("kind", ["ReplayBuffer", "PrioritizedReplayBuffer"])
@pytest.mark.parametrize(
    "values",
    [
        {"obs": [[1.0, 2]], "reward": [0.5]},  # as in AgileRL's loop for bandits
        {"state": [[1, 2]], "action": [2**53], "next_state": [[3, 4]], "terminated": [7]},
        {"obs": [[1.0, 2]], "next_obs": [[3]], "done": [[0.0, 1]], "reward": [[[1.0, 2]]]},
        {"reward": {"a": torch.ones(1)}, "id": [3], "info": {"a": {"b": torch.ones(1, 2)}}},
    ],
)
def test_a_transition_may_have_any_keys(kind, values):
    ours, theirs = globals()[kind](3), getattr(stock, kind)(3)
    for t in range(5):
        for buffer in (ours, theirs):
            buffer.add(rows(**values).apply(lambda value, t=t: value + t))
        assert_same(ours._storage, theirs._storage)
        assert (ours._cursor, ours._size) == (theirs._cursor, theirs._size)
    assert ours.sample(2).keys() == theirs.sample(2).keys()
    with pytest.raises(relive.SchemaError, match="missing"):
        ours.add(rows(**dict(list(values.items())[1:])))


@pytest.mark.parametrize(
    "names",
    [
        {"done": "termination"},
        {"done": "terminated"},
        {"reward": "pay", "obs": "state", "next_obs": "next_state"},
        {"obs": "before", "next_obs": "after"},
    ],
)
def test_n_step_follows_the_hosts_names_for_its_keys(names):
    ours, theirs = MultiStepReplayBuffer(4, 2, 0.5), stock.MultiStepReplayBuffer(4, 2, 0.5)
    for buffer in (ours, theirs):
        buffer.reward_key = names.get("reward", "reward")
        buffer.ns_key = names.get("next_obs", "next_obs")
        for t in range(7):
            assert buffer.initialized == (t > 1)
            data = transition([t], done=[t == 6])
            buffer.add(rows(**{names.get(key, key): value for key, value in data.items()}))
    assert_same(ours.storage, theirs.storage)
    with pytest.raises(AttributeError, match="ns_key can't change once steps are stored"):
        ours.ns_key = "other"
    assert ours.done_key == theirs.done_key == names.get("done", "done")
    with pytest.raises(relive.SchemaError, match="none of done, termination, terminated"):
        MultiStepReplayBuffer(4).add(rows(reward=[1.0], next_obs=[1.0]))


def test_the_pending_window_can_be_read_and_cleared():
    buffer, partner = MultiStepReplayBuffer(6, 3, 0.5), ReplayBuffer(6)
    for t in range(10):
        if t == 6:
            assert [column(step, "obs") for step in buffer.n_step_buffer] == [[3], [4], [5]]
            buffer.n_step_buffer.clear()
        if t == 8:
            buffer.n_step_buffer = deque(maxlen=3)
        add_paired(buffer, partner, transition([t]))
    assert (len(buffer.n_step_buffer), buffer.n_step_buffer.maxlen) == (2, 3)
    assert column(buffer.storage, "obs") == column(partner.storage, "obs") == [6, 7, 2, 3, 4, 5]
    assert column(buffer.storage, "next_obs") == [8, 8, 5, 6, 6, 6]
    with pytest.raises(AttributeError, match="append"):
        buffer.n_step_buffer.append(transition([0]))
    with pytest.raises(ValueError, match="can only be emptied"):
        buffer.n_step_buffer = [transition([0])]
    with pytest.raises(RuntimeError, match="read-only copy"):
        buffer.n_step_buffer[-1]["done"].fill_(1)


def test_windows_stay_paired_when_more_envs_join():
    buffer, partner = MultiStepReplayBuffer(6, 3, 0.5), ReplayBuffer(6)
    for t in range(16):
        add_paired(buffer, partner, transition([t] if t < 10 else [t, 100 + t, 200 + t]))
        if t > 1:
            assert_same(buffer.storage.select("obs"), partner.storage.select("obs"))


def test_the_trees_and_max_priority_equal_the_stock_ones():
    ours, theirs = PrioritizedReplayBuffer(5, 0.5), stock.PrioritizedReplayBuffer(5, 0.5)
    assert (ours.sum_tree.sum(), ours.min_tree.min()) == (0, np.inf)
    for t, priority in enumerate([0.25, 9, 0, 4, 1, 1, 1, 2]):
        for buffer in (ours, theirs):
            buffer.add(transition([t]))
            buffer.update_priorities([max(t - 1, 0) % 5], np.float32([priority]))
        assert (ours.max_priority, ours.tree_ptr) == (theirs.max_priority, theirs.tree_ptr)
        np.testing.assert_allclose(ours.sum_tree.tree, theirs.sum_tree.tree)
        np.testing.assert_allclose(ours.min_tree.tree, theirs.min_tree.tree)
    assert isinstance(ours.sum_tree, SumSegmentTree)
    assert isinstance(ours.min_tree, MinSegmentTree)
    assert ours.sum_tree.sum(1, 4) == pytest.approx(theirs.sum_tree.sum(1, 4))
    assert ours.sum_tree.retrieve(3.5) == theirs.sum_tree.retrieve(3.5)


def test_a_write_to_a_tree_sets_the_priority_or_raises():
    buffer = PrioritizedReplayBuffer(3, alpha=0.5)
    buffer.add(transition([0, 1, 2]))
    buffer.max_priority = 25
    buffer.add(transition([3]))
    buffer.sum_tree[1] = 2
    buffer.min_tree.update_batch([2], [3])
    with pytest.raises(ValueError, match="a priority of 1e-05 or more"):
        buffer.sum_tree[0] = 0
    with pytest.raises(IndexError, match="indices from 0 to 2"):
        buffer.sum_tree[3] = 1
    with pytest.raises(ValueError, match="read-only"):
        buffer.sum_tree.tree[4] = 1
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([0, 1], [99, np.nan])
    assert buffer.buffer.priorities([1, 2, 3]).tolist() == [4, 9, 25]
    assert buffer.max_priority == 25


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda storage: storage["reward"].mul_(2),
        lambda storage: storage["reward"][1:].view(-1).__setitem__(0, 5),
        lambda storage: storage["reward"].data.zero_(),
        lambda storage: storage["reward"].numpy().fill(0),
        lambda storage: torch.neg(storage["obs"], out=storage["reward"]),
        lambda storage: storage.__setitem__(0, storage[1]),
        lambda storage: storage.set("reward", torch.zeros(4, 1)),
        lambda storage: storage[:2].zero_(),
    ],
)
def test_a_write_to_the_storage_raises(write, inference):
    buffer = filled(ReplayBuffer, 4, 6)
    with (
        torch.inference_mode(inference),
        pytest.raises((RuntimeError, ValueError), match=r"read-only|locked"),
    ):
        write(buffer.storage)
    assert column(buffer.storage, "reward") == [5, 6, 3, 4]


def test_the_storage_can_be_computed_with_and_its_copies_changed():
    storage = filled(ReplayBuffer, 4, 6).storage
    torch.nn.Linear(1, 1)(storage["obs"]).sum().backward()
    reward = storage["reward"]
    pickled = pickle.loads(pickle.dumps(reward))
    for own in (storage.clone()["reward"], reward + 0, copy.deepcopy(reward), pickled):
        assert own.mul_(2).ravel().tolist() == [10, 12, 6, 8]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(ReplayBuffer, "max_size", 3), (PrioritizedReplayBuffer, "alpha", 1.0)],
)
def test_a_setting_takes_effect_or_raises(kind, name, value):
    buffer = filled(kind, 4, 6)
    with pytest.raises(AttributeError, match=f"{name} can't change once steps are stored"):
        setattr(buffer, name, value)
    buffer.clear()
    setattr(buffer, name, value)
    buffer.add(transition([0]))
    assert getattr(buffer, name) == value
    assert buffer.buffer.capacity == 3 if kind is ReplayBuffer else buffer.buffer.sampler.alpha == 1


def test_no_value_changes_unseen_on_the_way_in():
    wide = ReplayBuffer(2, dtype=torch.float64)
    for dtype in (torch.float64, torch.float32):
        tenth = torch.tensor([0.1], dtype=dtype)
        wide.add(rows(reward=tenth, action=tenth))
    assert column(wide.storage, "reward") == column(wide.storage, "action") == [0.1, tenth.item()]

    narrow, counts = ReplayBuffer(2, dtype=torch.bfloat16), torch.tensor([3], dtype=torch.uint16)
    for seen in ([2.0], [5]):
        narrow.add(rows(obs={"seen": torch.tensor(seen), "count": counts}))
    assert column(narrow.storage, ("obs", "seen")) == [2, 5]
    assert column(narrow.storage, ("obs", "count")) == [3, 3]
    with pytest.raises(relive.SchemaError, match=r"obs\.seen: .* can't hold these whole numbers"):
        narrow.add(rows(obs={"seen": torch.tensor([257]), "count": counts}))

    half = ReplayBuffer(2, dtype=torch.float16)
    half.add(rows(obs=[1], next_obs=[1]))
    half.add(rows(obs=[4099.0], next_obs=[1]))
    assert column(half.storage, "obs") == [1, 4099]
    for key in ("obs", "reward"):
        with pytest.raises(relive.SchemaError, match=f"{key}: these values are too large"):
            ReplayBuffer(2, dtype=torch.float16).add(rows(**{key: [1e5]}))
    with pytest.raises(relive.SchemaError, match="note: only tensors can be stored"):
        half.add(rows(obs=[1], next_obs=[1]).set_non_tensor("note", "text"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_call_changes_nothing(kind):
    def run(with_refusals):
        torch.manual_seed(0)
        buffer = kind(4)
        for t in range(9):
            if with_refusals:
                with pytest.raises(relive.SchemaError, match="reward"):
                    buffer.add(transition([t, 0], reward=[1, np.nan], obs=np.ones((2, 1))))
                with pytest.raises((ValueError, RuntimeError), match=r"at least|is empty"):
                    buffer.sample(-1)
            buffer.add(transition([t]))
        return column(buffer.sample(3), "obs"), buffer.counter, torch.rand(1)

    assert run(True) == run(False)


@pytest.mark.parametrize("kind", KINDS)
def test_buffers_under_one_seed_draw_apart_and_repeatably(kind):
    def draws():
        torch.manual_seed(0)
        return [column(filled(kind).sample(16), "obs") for _ in range(2)]

    first, second = draws()
    assert first != second
    assert draws() == [first, second]


def test_forked_copies_draw_apart_even_beside_a_thread():
    buffer, stop = copy.deepcopy(filled(MultiStepReplayBuffer)), threading.Event()

    def read():
        while not stop.is_set():
            buffer.sample_from_indices([0])

    context = multiprocessing.get_context("fork")
    queue, draws = context.Queue(), set()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        try:
            for _ in range(3):
                context.Process(target=send_a_draw, args=(queue, buffer), daemon=True).start()
                draws.add(tuple(queue.get(timeout=60)))
        finally:
            stop.set()
    assert len(draws | {tuple(column(buffer.sample(16), "obs"))}) == 4


def send_a_draw(queue, buffer):
    queue.put(column(buffer.sample(16), "obs"))


def add_and_send(queue, buffers):
    for buffer in buffers:
        buffer.add(transition([50]))
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.update_priorities([0], [2.0])
    queue.put([buffer.counter for buffer in buffers])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_may_change_its_copy(method):
    buffers, context = [filled(kind) for kind in KINDS], multiprocessing.get_context(method)
    queue = context.Queue()
    context.Process(target=add_and_send, args=(queue, buffers), daemon=True).start()
    assert queue.get(timeout=120) == [buffer.counter + 1 for buffer in buffers]


def test_a_spawned_copy_draws_apart():
    buffer, context = filled(MultiStepReplayBuffer), multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=send_a_draw, args=(queue, buffer), daemon=True).start()
    assert queue.get(timeout=120) != column(buffer.sample(16), "obs")


@pytest.mark.filterwarnings("ignore:most steps begin a new episode")
@pytest.mark.parametrize("kind", KINDS)
def test_threads_may_add_and_sample_at_once(kind):
    buffer, usual = filled(kind, 4, 6), sys.getswitchinterval()
    before = buffer.counter

    def collect_and_learn(steps):
        for step in steps:
            buffer.add(step)
            sample = buffer.sample(4, return_idx=True)
            assert torch.equal(sample["obs"], sample["action"])
            assert len(buffer.sample_from_indices(sample["idxs"])) == 4
            if kind is PrioritizedReplayBuffer:
                buffer.update_priorities(sample["idxs"], np.ones(4))

    steps = [transition([t]) for t in range(100)]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(collect_and_learn, [steps] * 3))
    finally:
        sys.setswitchinterval(usual)
    assert buffer.counter == before + 300


class Tensors(gym.vector.VectorWrapper):
    def step(self, actions):
        return *map(torch.as_tensor, self.env.step(actions)[:4]), {}


def step_of(env, obs):
    next_obs, reward, done, _, _ = env.step(np.zeros(env.num_envs, int))
    return next_obs, Transition(obs, np.zeros(env.num_envs), next_obs, reward, done)


@pytest.mark.parametrize("wrap", [gym.vector.VectorWrapper, Tensors])
def test_a_watcher_leaves_out_exactly_the_reset_steps(wrap):
    buffer = ReplayBuffer(8)
    env = buffer.watch(wrap(gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=3)))
    obs, _ = env.reset(seed=0)
    for t in range(9):
        if t == 3:  # both have just ended, and only the first is reset by hand
            obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
        obs, data = step_of(env, torch.as_tensor(obs))
        buffer.add(data)
    assert buffer.counter == 8 + 7
    assert column(buffer.storage, "reward") == [1] * 8
    assert buffer.buffer.stats().breaks == 0


def test_a_refused_step_of_a_watched_env_may_be_given_again_or_left_out():
    buffer = ReplayBuffer(8)
    env = buffer.watch(gym.make("CartPole-v1"))
    obs, _ = env.reset(seed=0)
    for t in range(4):
        obs, data = step_of(env, obs)
        with pytest.raises(relive.SchemaError, match="reward"):
            buffer.add(data.to_tensordict().set("reward", torch.tensor([np.nan])))
        if t != 1:
            buffer.add(data)
    assert len(pickle.loads(pickle.dumps(buffer))) == 3  # without its env, which holds a lambda
    with pytest.raises(TypeError, match="watch takes a Gymnasium env"):
        buffer.watch("CartPole-v1")


@pytest.mark.parametrize("kind", [ReplayBuffer, MultiStepReplayBuffer])
def test_indices_are_integers_and_a_batch_may_be_empty(kind):
    buffer = filled(kind, 4, 9)
    assert buffer.sample(0)["obs"].shape == (0, 1)
    with pytest.raises(relive.SchemaError, match="indices: expected integers, got bool"):
        buffer.sample_from_indices(torch.ones(4, dtype=torch.bool))
    for index in (-1, 4):
        with pytest.raises(IndexError, match="expected indices from 0 to 3"):
            buffer.sample_from_indices(torch.tensor([0, index]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", ["cpu", "cpu:0", torch.device("cpu"), "meta"])
def test_a_batch_is_an_ordinary_tensordict_on_its_device(kind, device):
    buffer = kind(4, device=device, dtype=torch.bfloat16)
    for t in range(9):
        eye = {"eye": np.float32([t])}
        returned = buffer.add(transition([t], obs=eye, next_obs={"eye": eye["eye"] + 1}))
    for batch in [buffer.sample(3, True), *([] if returned is None else [returned])]:
        assert repr(batch) == repr(TensorDict(batch.to_dict(), [len(batch)], device=device))
        assert batch["obs", "eye"].dtype == torch.bfloat16
        assert torch.cat([batch, batch[:1]])["obs"].shape == (len(batch) + 1,)


def train(algorithm, memory, n_step_memory=None, watcher=None, limit=15):
    env = gym.make_vec("CartPole-v1", 4, "sync", max_episode_steps=limit)
    spaces = env.single_observation_space, env.single_action_space
    population = algorithm.population(2, *spaces, batch_size=16, learn_step=4)
    before = [torch.nn.utils.parameters_to_vector(a.actor.parameters()).clone() for a in population]
    env = env if watcher is None else watcher.watch(env)
    options = {"max_steps": 400, "evo_steps": 200, "n_step_memory": n_step_memory, "verbose": False}
    population, _ = train_off_policy(env, "CartPole-v1", "DQN", population, memory, **options)
    for agent, old in zip(population, before, strict=True):
        new = torch.nn.utils.parameters_to_vector(agent.actor.parameters())
        assert new.isfinite().all()
        assert not torch.equal(new, old)


def test_a_dqn_population_shares_one_memory_with_no_reset_steps():
    memory = ReplayBuffer(300)
    train(DQN, memory, watcher=memory)
    assert 600 < memory.counter < 800
    assert (memory.storage["reward"] == 1).all()  # a reset step pays 0
    assert memory.buffer.get(memory.buffer.ids()).truncated.any()


@pytest.mark.parametrize("partner_kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_a_rainbow_population_with_n_step(partner_kind):
    memory, n_step = partner_kind(300), MultiStepReplayBuffer(300, 3, 0.99)
    train(RainbowDQN, memory, n_step, watcher=n_step)
    assert (memory.storage["obs"] == n_step.storage["obs"]).all()
    assert (memory.storage["reward"] == 1).all()
    assert (n_step.storage["done"] < 0).any()
    if partner_kind is PrioritizedReplayBuffer:
        assert len(set(memory.buffer.priorities(memory.buffer.ids()))) > 50


@pytest.mark.parametrize("rainbow", [False, True])
def test_a_local_trainer_trains_from_the_buffers_that_it_is_given(rainbow):
    spec = ReplayBufferSpec(max_size=300, per_buffer=rainbow, n_step_buffer=rainbow)
    training = TrainingSpec(max_steps=400, evo_steps=200, eval_steps=20)
    trainer = LocalTrainer(
        "Rainbow DQN" if rainbow else "DQN", "CartPole-v1", training, replay_buffer=spec
    )
    watcher = trainer.memory = (PrioritizedReplayBuffer if rainbow else ReplayBuffer)(300)
    if rainbow:
        agent = trainer.population[0]
        watcher = trainer.n_step_memory = MultiStepReplayBuffer(300, agent.n_step, agent.gamma)
    with pytest.raises(relive.SchemaError, match=r"trainer\.env = "):
        trainer.train(verbose=False)
    trainer.env = watcher.watch(trainer.env)
    trainer.train(verbose=False)
    assert trainer.memory.buffer.stats().sampled > 0
    assert (trainer.memory.storage["reward"] == 1).all()  # a reset step pays 0


def test_the_learner_forms_the_same_targets_as_with_the_stock_buffer():
    """The stock buffer has more rows: those that only reset an env."""

    class Forwarding(stock.ReplayBuffer):
        def add(self, data):
            adapter.add(data)
            super().add(data)

    adapter, stock_memory, found = ReplayBuffer(999), Forwarding(999), []
    env = gym.make_vec("CartPole-v1", 4, "sync", max_episode_steps=15)
    env.reset(seed=0)
    torch.manual_seed(0)
    spaces = env.single_observation_space, env.single_action_space
    (first,) = DQN.population(1, *spaces, batch_size=999)  # too large to learn on the way
    options = {"max_steps": 400, "evo_steps": 400, "verbose": False}
    train_off_policy(adapter.watch(env), "CartPole-v1", "DQN", [first], stock_memory, **options)
    for memory in (adapter, stock_memory):
        agent = first.clone()
        batch, targets = memory.sample(999), []
        agent.criterion.register_forward_pre_hook(
            lambda _, pair, kept=targets: kept.append(pair[1])
        )
        agent.learn(batch)
        is_real = batch["reward"][:, 0] == 1
        steps = torch.hstack([batch["obs"], batch["action"], batch["done"], targets[0]])[is_real]
        found.append((torch.tensor(sorted(steps.tolist())), int((~is_real).sum())))
    (ours, our_resets), (theirs, their_resets) = found
    torch.testing.assert_close(ours, theirs)
    assert (len(ours) + their_resets, our_resets) == (400, 0)
    assert their_resets >= 400 // 16 - 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_dict_of_tensors_or_arrays_is_a_transition(kind):
    ours, expected = kind(9), kind(9)
    for t in range(5):
        data = transition([t, t + 50])
        expected.add(data)
        ours.add(data.to_dict() | {"obs": data["obs"].numpy()})
    assert_same(ours.storage, expected.storage)
    with pytest.raises(TypeError, match="a Transition or a dict, got list"):
        ours.add([data])


@pytest.mark.parametrize("length", [1, 7])
def test_sequences_keep_their_axis_of_time(length):
    ours, theirs, prioritized = ReplayBuffer(4), stock.ReplayBuffer(4), PrioritizedReplayBuffer(4)
    for t in range(2):
        times = torch.arange(3.0 * length).view(3, length) + 100 * t
        values = {"obs": times[..., None], "reward": times, "done": times % 2}
        for buffer in (ours, theirs, prioritized):
            buffer.add(TensorDict(values, [3, length]))
    assert ours.sample(2).batch_size == theirs.sample(2).batch_size == (2, length)
    assert_same(ours._storage, theirs._storage)
    assert prioritized.sample(2)["obs"].shape == (2, length, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_integer_dtype_leaves_every_value_as_it_is(kind):
    buffer, image = kind(4, dtype=torch.uint8), np.full((1, 3, 3), 200, np.uint8)
    for t in range(3):
        buffer.add(transition([t], [-0.5], [1], obs=image + t, next_obs=image + t + 1))
    first = buffer.storage[0]
    assert (first["obs"].dtype, first["obs"].max(), first["reward"]) == (torch.uint8, 200, -0.5)
    with pytest.raises(ValueError, match="dtype must be a torch dtype"):
        kind(4, dtype="float32")


def newest(self, count):
    return (self._cursor - 1 - torch.arange(count)) % self.size


def sample_by_hand(self, batch_size):
    return self._storage[newest(self, batch_size)]


def halved(data, n):
    return stock.ReplayBuffer._normalize_dims(data.set("reward", data["reward"] / 2), n)


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("ReplayBuffer", {"_sample_indices": newest}),
        ("ReplayBuffer", {"sample": sample_by_hand}),
        ("ReplayBuffer", {"_sample_indices": newest, "_normalize_dims": staticmethod(halved)}),
        ("MultiStepReplayBuffer", {"_sample_indices": newest}),
        ("MultiStepReplayBuffer", {"sample": sample_by_hand}),
        ("PrioritizedReplayBuffer", {"_sample_proportional": newest}),
        (
            "PrioritizedReplayBuffer",
            {
                "_sample_proportional": newest,
                "_calculate_weights": lambda self, at, beta: at * beta,
            },
        ),
    ],
)
def test_an_override_does_what_it_does_in_the_stock_class(name, methods, monkeypatch):
    monkeypatch.delattr("relive.integrations.agilerl.read_only.LazyStorage._whole")
    samples = []
    for base in (globals()[name], getattr(stock, name)):
        buffer = filled(type("Mine", (base,), methods))
        if name == "PrioritizedReplayBuffer":
            buffer.update_priorities(torch.arange(40), torch.arange(40.0) + 1)
        samples.append(buffer.sample(12).apply(torch.ravel).to_dict())
    torch.testing.assert_close(*samples)


def test_an_override_may_build_on_the_inherited_draw():
    class Unweighted(PrioritizedReplayBuffer):
        def _sample_proportional(self, batch_size):
            return super()._sample_proportional(batch_size).sort().values

        def _calculate_weights(self, indices, beta):
            return torch.ones(len(indices))

    buffer = filled(lambda size: Unweighted(size, alpha=1), size=2, steps=3)
    buffer.update_priorities([0, 1], [1.0, 3.0])
    sample = buffer.sample(8)
    assert (column(sample, "idxs"), sample["weights"].min()) == ([0] * 2 + [1] * 6, 1)


@pytest.mark.parametrize("name", ["_init", "_get_n_step_info"])
def test_a_hook_that_is_never_called_is_refused_when_the_class_is_made(name):
    with pytest.raises(
        TypeError, match=f"Mine overrides {name}, which relive's buffer never calls"
    ):
        type("Mine", (MultiStepReplayBuffer,), {name: lambda self: None})


def test_rainbows_loss_uses_each_rows_discount_and_weight():
    env = gym.make("CartPole-v1")
    obs = np.full((1, 4), 0.1, np.float32)

    def losses(n_step):
        """A window that is cut short after one step has that step's loss, whatever `n_step` is."""
        memory, windows = PrioritizedReplayBuffer(1), MultiStepReplayBuffer(1, n_step, 0.5)
        for _ in range(n_step):
            add_paired(windows, memory, transition([0], obs=obs, next_obs=-obs))
        torch.manual_seed(0)
        agent = RainbowDQN(
            env.observation_space, env.action_space, batch_size=4, gamma=0.5, n_step=n_step
        )
        sample = memory.sample(4)
        sample["weights"] = torch.tensor([1.0, 0, 0, 0])
        breaks = pytest.warns(relive.ReliveWarning, match="most steps begin a new episode")
        with breaks if n_step > 1 else np.errstate():
            paired = windows.sample_from_indices(sample["idxs"])
        loss, _, priorities = agent.learn(sample, paired, per=True)
        assert loss == pytest.approx(priorities[0] / 4, rel=1e-4)
        return priorities

    np.testing.assert_allclose(losses(3), losses(1), rtol=1e-5)


def test_an_unwatched_loop_is_refused_even_if_no_step_shows_its_reset_rows():
    with pytest.raises(relive.SchemaError, match=r"only reset an env.* env = memory\.watch"):
        train(DQN, memory := ReplayBuffer(300), limit=3)  # every episode is truncated
    assert memory.buffer is None
    train(DQN, memory := ReplayBuffer(300, check_collection=False), limit=3)
    assert (memory.storage["reward"] == 0).any()


def test_the_wrong_watcher_is_refused():
    memory = PrioritizedReplayBuffer(300)
    with pytest.raises(relive.SchemaError, match=r"env = n_step_memory\.watch"):
        train(RainbowDQN, memory, MultiStepReplayBuffer(300), watcher=memory)
    with pytest.raises(RuntimeError, match="not on its partner"):
        train(RainbowDQN, memory, stock.MultiStepReplayBuffer(300), watcher=memory)
    with pytest.raises(ValueError, match="needs next-step autoreset"):
        memory.watch(gym.make_vec("CartPole-v1", 1, "sync", {"autoreset_mode": "SameStep"}))


def add_reset_rows(memory):
    envs = gym.make_vec("CartPole-v1", 4, "sync")
    obs, _ = envs.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=(300, 4)):
        next_obs, reward, done, _, _ = envs.step(action)
        memory.add(transition(action, reward, done, obs=obs, next_obs=next_obs))
        obs = next_obs


@pytest.mark.parametrize("kind", KINDS)
def test_reset_rows_from_a_loop_of_one_s_own_are_refused(kind):
    with pytest.raises(relive.SchemaError, match="check_collection=False"):
        add_reset_rows(kind(1000))


@pytest.mark.parametrize("kind", KINDS)
def test_reset_rows_may_be_allowed(kind):
    add_reset_rows(memory := copy.deepcopy(kind(1000, check_collection=False)))
    assert len(memory) == 1000


def test_a_task_that_goes_on_unpaid_after_a_lost_life_is_stored():
    memory = ReplayBuffer(600)
    for t in range(600):
        memory.add(transition([t], [0.0], [t % 7 == 6]))
    assert len(memory) == 600


def test_the_example_runs(tmp_path):
    example = ROOT / "examples" / "agilerl_rainbow.py"
    command = [sys.executable, example, "--steps", "500"]
    assert (
        b"Fitness" in subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    )


def test_every_name_that_the_manual_shows_resolves():
    assert_documented_names_resolve("agilerl")


@pytest.fixture(params=release.FOLDERS)
def folder(request):
    """The files that a released commit wrote."""
    return release.FOLDERS[request.param]


def by_release(folder, first, second):
    """The value that the pickled object itself would have given."""
    return second if folder == release.LATER else first


def test_a_released_pickle_of_the_plain_buffer(folder):
    buffer = release.unpickled(folder, "agilerl-plain")
    assert (type(buffer), len(buffer), buffer.max_size, buffer.counter) == (ReplayBuffer, 8, 8, 14)
    assert column(buffer.storage, "obs") == [4, 104, 5, 105, 6, 106, 3, 103]
    assert column(buffer.storage, "done") == [1] + [0] * 7
    assert {value.dtype for value in buffer.storage.values()} == {torch.float64}
    sample = buffer.sample(4, return_idx=True)
    assert column(sample, "idxs") == by_release(folder, [7, 1, 4, 6], [2, 6, 4, 1])
    assert column(sample, "action") == by_release(folder, [103, 104, 6, 3], [5, 3, 6, 104])
    buffer.add(release.agilerl_transition(7))
    assert column(buffer.storage, "obs")[4:] == [6, 106, 7, 107]


def test_a_released_pickle_of_the_n_step_buffer_has_its_pending_rows(folder):
    buffer = release.unpickled(folder, "agilerl-n-step")
    assert (type(buffer), buffer.n_step, buffer.gamma) == (MultiStepReplayBuffer, 3, 0.5)
    assert (len(buffer), buffer.counter, buffer.done_key) == (8, 10, "done")
    pending = by_release(folder, [[5, 105], [6, 106]], [[4, 104], [5, 105], [6, 106]])
    assert [column(step, "obs") for step in buffer.n_step_buffer] == pending
    assert column(buffer.storage, "obs") == [4, 104, 1, 101, 2, 102, 3, 103]
    assert column(buffer.storage, "reward") == [1, 3.5, 1.75, 3.5, 1.75, 3.5, 1.5, 3.5]
    assert column(buffer.storage, "done") == [1, 0, 0, 0, 1, 0, 1, 0]
    next_draw = by_release(folder, [0, 6, 5, 1], [2, 0, 5, 6])
    assert column(buffer.sample(4, return_idx=True), "idxs") == next_draw
    for t in range(7, 10):
        released = buffer.add(release.agilerl_transition(t))
        assert (column(released, "obs"), column(released, "reward")) == ([t - 2, t + 98], [1, 2])
    assert column(buffer.storage, "next_obs") == [5, 107, 8, 108, 9, 109, 10, 110]


def test_a_released_pickle_of_the_prioritized_buffer_skips_late_updates(folder):
    buffer = release.unpickled(folder, "agilerl-prioritized")
    assert (type(buffer), buffer.alpha, buffer.counter) == (PrioritizedReplayBuffer, 0.5, 18)
    assert column(buffer.storage, "obs") == [8, 108, 5, 105, 6, 106, 7, 107]
    assert (buffer.max_priority, buffer.sum_tree[2]) == (64, 3)
    sample = copy.deepcopy(buffer).sample(4, beta=1)
    assert column(sample, "idxs") == by_release(folder, [6, 3, 6, 0], [6, 1, 3, 5])
    masses = by_release(folder, [8, 4, 8, 6], [8, 8, 4, 6])
    assert column(sample, "weights") == [3 / mass for mass in masses]
    buffer.update_priorities([3, 6, 7], np.ones(3))  # the last two were drawn before a wrap
    inherited = by_release(folder, [64, 36, 36, 36], [64] * 4)
    assert buffer.buffer.priorities(buffer.buffer.ids()).tolist() == [9, 1, 25, 36, *inherited]
    buffer.clear()
    buffer.add(release.agilerl_transition(0))
    assert buffer.buffer.sampler.alpha == 0.5


def test_a_released_pickle_of_a_buffer_that_watches_an_env(folder):
    buffer = release.unpickled(folder, "agilerl-watching")
    assert column(buffer.storage, "obs") == [0, 100, 1, 101]
    with pytest.raises(RuntimeError, match="each step of a watched env must be added at once"):
        buffer.add(release.agilerl_transition(2))
    env = buffer.watch(gym.make_vec("CartPole-v1", 2, "sync"))
    env.reset(seed=0)
    env.step(np.array([0, 1]))
    buffer.add(release.agilerl_transition(2))
    assert column(buffer.storage, "obs") == [0, 100, 1, 101, 2, 102]
