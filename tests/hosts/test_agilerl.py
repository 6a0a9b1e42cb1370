import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from agilerl.algorithms import DQN, RainbowDQN
from agilerl.components import replay_buffer as stock
from agilerl.components.data import MultiAgentTransition, Transition
from agilerl.training.train_off_policy import train_off_policy

import relive
from relive.integrations.agilerl import MultiStepReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from support import release_0_1 as release
from support.paths import ROOT
from support.public_api import assert_documented_names_resolve, assert_pinned

torch.set_num_threads(1)


def transition(at, reward=None, done=None, **changes):
    at = np.float32(at)
    reward, done = (at + 1 if reward is None else reward), (0 * at if done is None else done)
    values = {"obs": at[:, None], "action": at, "next_obs": at[:, None] + 1} | changes
    data = Transition(reward=np.array(reward), done=np.array(done), **values).to_tensordict()
    data.batch_size = [len(at)]
    return data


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
    with pytest.raises(TypeError, match="beta by keyword"):
        buffer.sample(2, 0.9)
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


def train(algorithm, memory, n_step_memory=None, watcher=None):
    env = gym.make_vec("CartPole-v1", 4, "sync", max_episode_steps=15)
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


def test_an_unwatched_env_warns_and_the_wrong_watcher_is_refused():
    with pytest.warns(relive.ReliveWarning, match="a step that only reset an env.* memory.watch"):
        train(DQN, ReplayBuffer(300))
    memory = PrioritizedReplayBuffer(300)
    with pytest.raises(RuntimeError, match="not on its partner"):
        train(RainbowDQN, memory, MultiStepReplayBuffer(300), watcher=memory)
    with pytest.raises(ValueError, match="needs next-step autoreset"):
        memory.watch(gym.make_vec("CartPole-v1", 1, "sync", {"autoreset_mode": "SameStep"}))


def test_the_example_runs(tmp_path):
    example = ROOT / "examples" / "agilerl_rainbow.py"
    command = [sys.executable, example, "--steps", "500"]
    assert (
        b"Fitness" in subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    )


def test_the_public_names_and_signatures_are_pinned():
    assert_pinned("relive.integrations.agilerl")


def test_every_name_that_the_manual_has_shown_resolves():
    assert_documented_names_resolve("agilerl")


def column(data, key):
    return data[key].ravel().tolist()


def test_a_released_pickle_of_the_plain_buffer():
    buffer = release.unpickled("agilerl-plain")
    assert (type(buffer), len(buffer), buffer.max_size, buffer.counter) == (ReplayBuffer, 8, 8, 14)
    assert column(buffer.storage, "obs") == [4, 104, 5, 105, 6, 106, 3, 103]
    assert column(buffer.storage, "done") == [1] + [0] * 7
    assert {value.dtype for value in buffer.storage.values()} == {torch.float64}
    sample = buffer.sample(4, return_idx=True)
    assert (column(sample, "idxs"), column(sample, "action")) == ([7, 1, 4, 6], [103, 104, 6, 3])
    buffer.add(release.agilerl_transition(7))
    assert column(buffer.storage, "obs")[4:] == [6, 106, 7, 107]


def test_a_released_pickle_of_the_n_step_buffer_has_its_pending_rows():
    buffer = release.unpickled("agilerl-n-step")
    assert (type(buffer), buffer.n_step, buffer.gamma) == (MultiStepReplayBuffer, 3, 0.5)
    assert (len(buffer), buffer.counter) == (8, 10)
    assert column(buffer.storage, "obs") == [4, 104, 1, 101, 2, 102, 3, 103]
    assert column(buffer.storage, "reward") == [1, 3.5, 1.75, 3.5, 1.75, 3.5, 1.5, 3.5]
    assert column(buffer.storage, "done") == [1, 0, 0, 0, 1, 0, 1, 0]
    assert column(buffer.sample(4, return_idx=True), "idxs") == [0, 6, 5, 1]
    for t in range(7, 10):
        released = buffer.add(release.agilerl_transition(t))
        assert (column(released, "obs"), column(released, "reward")) == ([t - 2, t + 98], [1, 2])
    assert column(buffer.storage, "next_obs") == [5, 107, 8, 108, 9, 109, 10, 110]


def test_a_released_pickle_of_the_prioritized_buffer_skips_late_updates():
    buffer = release.unpickled("agilerl-prioritized")
    assert (type(buffer), buffer.alpha, buffer.counter) == (PrioritizedReplayBuffer, 0.5, 18)
    assert column(buffer.storage, "obs") == [8, 108, 5, 105, 6, 106, 7, 107]
    sample = copy.deepcopy(buffer).sample(4, beta=1)
    assert column(sample, "idxs") == [6, 3, 6, 0]
    assert column(sample, "weights") == [3 / 8, 3 / 4, 3 / 8, 3 / 6]
    buffer.update_priorities([3, 6, 7], np.ones(3))  # the last two were drawn before a wrap
    assert buffer.buffer.priorities(buffer.buffer.ids()).tolist() == [9, 1, 25, 36, 64, 36, 36, 36]
    buffer.clear()
    buffer.add(release.agilerl_transition(0))
    assert buffer.buffer.sampler.alpha == 0.5


def test_a_released_pickle_of_a_buffer_that_watches_an_env():
    buffer = release.unpickled("agilerl-watching")
    assert column(buffer.storage, "obs") == [0, 100, 1, 101]
    with pytest.raises(RuntimeError, match="each step of a watched env must be added at once"):
        buffer.add(release.agilerl_transition(2))
    env = buffer.watch(gym.make_vec("CartPole-v1", 2, "sync"))
    env.reset(seed=0)
    env.step(np.array([0, 1]))
    buffer.add(release.agilerl_transition(2))
    assert column(buffer.storage, "obs") == [0, 100, 1, 101, 2, 102]
