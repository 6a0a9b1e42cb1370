"""What released versions wrote into tests/data, and the script that wrote it.

Those files are never regenerated: they stand for the files that users have. When one stops loading,
mend the library. The builders use the public API only, so a test can compare a file with a twin
built today. Each group was written by its release, in the environment that has its packages:

    PYTHONPATH=tests:examples python -m support.releases COMMIT core|later|sb3|ray|agilerl|ding

`later` is what commit 2353e20 didn't have yet.
"""

import pickle
import sys
from collections import namedtuple

import numpy as np

import relive
from support.archives import episode, total_reward
from support.goals import reached, sparse
from support.helpers import add_run, filled, varied_buffer, varying_buffer
from support.paths import DATA

FOLDERS = {"2353e20": DATA / "release-0.1", "6ed8fcf": DATA / "release-0.1-6ed8fcf"}
LATER = FOLDERS["6ed8fcf"]

Pose = namedtuple("Pose", "x y")

SAMPLERS = {
    "uniform": relive.Uniform(),
    "distinct": relive.Uniform(replace=False),
    "prioritized": relive.Prioritized(0.5, 0.25, eps=0.125, floor=0.75, normalize="buffer"),
    "rank": relive.RankPrioritized(0.5, 0.25, normalize="buffer"),
    "per-episode": relive.PerEpisode(2),
    "recent": relive.Recent(3.5),
    "shuffled": relive.Shuffled(),
}


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pkl").read_bytes())


def unwritten(name):
    path = FOLDERS[sys.argv[1]] / name
    if path.exists():
        raise FileExistsError(f"{path} was written by a release, and is never written again")
    return path


def keep(name, value):
    unwritten(f"{name}.pkl").write_bytes(pickle.dumps(value))


def drawn_from(buffer):
    """So that the random state is no longer the one that the seed gives."""
    buffer.sample(4)
    return buffer


def buffer_with(sampler):
    """Ids 4 to 15: two steps of an episode, two whole episodes of 4, and two of an open one."""
    buffer = relive.Buffer(12, sampler=sampler, seed=1)
    add_run(buffer, range(6), end="terminated")
    add_run(buffer, range(6, 10), start=6, end="truncated")
    add_run(buffer, range(10, 14), start=10, end="terminated")
    add_run(buffer, range(14, 16), start=14)
    if hasattr(sampler, "alpha"):
        buffer.update_priorities(buffer.ids(), np.arange(12) % 5)
    return drawn_from(buffer)


def empty_buffer():
    options = {"frame_stack": 2, "stack_axis": -1, "check_continuity": False}
    limit = relive.RateLimit(2, 3, 50, timeout=0.01)
    return relive.Buffer(5, sampler=relive.Recent(2), seed=7, limit=limit, **options)


def nested_schema():
    obs = {"pixels": np.zeros((2, 3), np.uint8), "joints": (np.float16([0, 0]), 0), 7: True}
    return relive.Schema.from_example(obs, np.int8(0), [0.0, 0.0], state={"h": np.zeros(4)})


def batches():
    buffer = buffer_with(SAMPLERS["prioritized"])
    return {
        "n-step": buffer.get([4, 8, 11], n_step=3, gamma=0.5),
        "sequences": buffer.sample_sequences(3, 3, burn_in=1, gamma=0.5),
        "nested": varied_buffer().get([20, 33], fields=["action", "obs"]),
    }


def mixture(with_an_empty_member):
    """The mixture and its members. Step i of a member has the reward i."""
    members = {
        "online": (filled(10, 8, sampler=relive.Prioritized(alpha=1, eps=0), seed=1), 3),
        "demos": (filled(5, seed=2), 1),
    }
    if with_an_empty_member:
        members["later"] = relive.Buffer(4), 0
    mixed = drawn_from(relive.Mixture(members, seed=3))
    return mixed, {name: buffer for name, (buffer, _) in members.items()}


def hindsights():
    slices = {"achieved": slice(1, 2), "desired": slice(2, 3)}
    return {
        "keys": relive.Hindsight(sparse, strategy="episode", ratio=0.5),
        "slices": relive.Hindsight(
            sparse, strategy="final", ratio=1, terminated_fn=reached, **slices
        ),
    }


def errors():
    """They are pickled on their way out of a worker process."""
    buffer, caught = filled(2), []
    for call in [
        lambda: buffer.get(5),
        lambda: buffer.get(0).discount,
        lambda: buffer.add([0, 0], 0, 0, [0, 0], False, False),
        lambda: buffer.sample_episodes(1),
    ]:
        try:
            call()
        except relive.ReliveError as error:
            caught.append(error)
    return caught


def write_core():
    from relive.io import from_d4rl
    from support.d4rl_files import flat

    keep("buffer", drawn_from(varied_buffer()))
    keep("buffer-compressed", drawn_from(varied_buffer(compress=True)))
    keep("buffer-empty", empty_buffer())
    keep("buffers-by-sampler", {name: buffer_with(sampler) for name, sampler in SAMPLERS.items()})
    keep("samplers", SAMPLERS)
    keep("batches", batches())
    keep("schema", nested_schema())
    keep("mixture", mixture(False))
    keep("mixture-with-an-empty-member", mixture(True))
    keep("hindsights", hindsights())
    keep("rate-limit", relive.RateLimit(2, 3, 4, timeout=0.01))
    keep("stats", relive.Stats(1, 2, 3, 1.5, 4, 5, 6, 7, 8))
    keep("episodes", buffer_with(relive.Uniform()).episodes())
    keep("report", from_d4rl(flat(next_observations=None, odd=np.zeros(7)))[1])
    keep("errors", errors())


def collecting_archive():
    """An archive and its buffer, whose episodes pay 3 and 7, and whose third is still open."""
    buffer = relive.Buffer(20, seed=1)
    archive = relive.Archive(6, score=total_reward, piece=2, seed=2)
    add_run(buffer, [1, 2], end="terminated")
    add_run(buffer, [3, 4], start=10, end="truncated")
    add_run(buffer, [5], start=20)
    archive.collect(buffer)
    return drawn_from(archive), buffer


def mixture_with_an_archive():
    """It has an empty member to skip, and its last draw has failed."""
    archive = relive.Archive(6, seed=2)
    archive.offer(episode(100, 3))
    buffer = filled(4, sampler=relive.Uniform(replace=False), seed=1)
    members = {"recent": (buffer, 2), "best": (archive, 1), "later": (relive.Buffer(4), 5)}
    mixed = drawn_from(relive.Mixture(members, seed=3, skip_empty=True))
    try:
        mixed.sample(30)
    except relive.NotEnoughData:
        return mixed, archive


def named_schema():
    cloud = relive.Ragged(np.zeros((1, 3), np.float32), [0, 1])
    return relive.Schema.from_example({"pose": Pose(0.0, 1), "cloud": cloud}, "text")


def write_later():
    keep("archive", collecting_archive())
    archive, buffer = collecting_archive()
    archive.save(unwritten("archive.relive"))
    buffer.save(unwritten("collected.relive"))
    keep("archive-empty", relive.Archive(5, piece=2, seed=1))
    keep("mixture-with-an-archive", mixture_with_an_archive())
    keep("buffer-ragged", drawn_from(varying_buffer()))
    keep("batch-ragged", varying_buffer().get_sequences([9, 16], 2))
    keep("schema-named", named_schema())
    shared = {"shared": True, "limit": relive.RateLimit(1, 2, 99, timeout=0)}
    filled(5, **shared).save(unwritten("shared-and-limited.relive"))


def sb3_model(algorithm, env="CartPole-v1", policy="MlpPolicy", **options):
    small = {"buffer_size": 16, "learning_starts": 4, "batch_size": 4, "train_freq": 2}
    net = {"policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}
    return algorithm(policy, env, **small, **net, **options)


def sb3_add(buffer, t):
    """Two envs, at t and 100 + t. The first terminates at 6, and the second times out at 7."""
    at = np.float32([[t] * 4, [100 + t] * 4])
    done, infos = np.array([t == 6, t == 7]), [{}, {"TimeLimit.truncated": t == 7}]
    buffer.add(at, at + 1, np.array([t % 2, 1]), np.float32([1, 2]), done, infos)


def sb3_with_n_steps(**options):
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    from relive.integrations.sb3 import ReplayBuffer

    ours = {"n_steps": 3, "gamma": 0.5, "seed": 1, **options}
    env = make_vec_env("CartPole-v1", 2)
    return sb3_model(
        DQN, env, gamma=0.5, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=ours
    )


def sb3_with_hindsight(**options):
    from stable_baselines3 import DQN
    from stable_baselines3.common.envs import BitFlippingEnv

    from relive.integrations.sb3 import HerReplayBuffer

    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": options}
    return sb3_model(DQN, BitFlippingEnv(3), "MultiInputPolicy", **her)


def sb3_add_with_goals(buffer, t):
    """Episodes of 3 steps. Step t goes from the bits of t to those of t + 1, modulo 8."""

    def obs(at):
        bits = np.int8([[at & 1, at >> 1 & 1, at >> 2 & 1]])
        return {"observation": bits, "achieved_goal": bits, "desired_goal": 0 * bits}

    done, infos = np.array([t % 3 == 2]), [{"t": t}]
    buffer.add(obs(t), obs(t + 1), np.array([t % 3]), np.float32([-1]), done, infos)


def write_sb3():
    from relive.integrations.sb3 import PrioritizedDQN

    model = sb3_with_n_steps()
    for t in range(10):
        sb3_add(model.replay_buffer, t)
    model.replay_buffer.sample(4)
    model.save_replay_buffer(unwritten("sb3-replay-buffer.pkl"))
    model.learn(20).save(unwritten("sb3-dqn.zip"))

    options = {"n_sampled_goal": 3, "goal_selection_strategy": "final", "copy_info_dict": True}
    model = sb3_with_hindsight(seed=1, **options)
    for t in range(20):
        sb3_add_with_goals(model.replay_buffer, t)
    model.replay_buffer.sample(4)
    model.save_replay_buffer(unwritten("sb3-her-replay-buffer.pkl"))

    options = {"sampler": SAMPLERS["prioritized"], "final_beta": 0.75, "n_steps": 2, "gamma": 0.5}
    model = sb3_model(PrioritizedDQN, **options).learn(20)
    model.save(unwritten("sb3-prioritized-dqn.zip"))
    model.save_replay_buffer(unwritten("sb3-prioritized-replay-buffer.pkl"))

    placements = {"shared": {"shared": True}, "on-disk": {"scratch_dir": "/tmp"}}
    for name, placement in placements.items():  # these two are as of 6ed8fcf
        model = sb3_with_n_steps(**placement)
        for t in range(10):
            sb3_add(model.replay_buffer, t)
        model.replay_buffer.sample(4)
        model.save_replay_buffer(unwritten(f"sb3-replay-buffer-{name}.pkl"))


def write_ray():
    from local_ray import start_local_ray

    start_local_ray()
    from relive.integrations.ray import RemoteBuffer

    sampler = relive.Prioritized(alpha=1, eps=0)
    with RemoteBuffer(12, shards=2, sampler=sampler, seed=0) as buffer:
        add_run(buffer, range(8), stream=0, priority=1)  # this shard wraps
        add_run(buffer, range(100, 103), start=100, stream=1, end="terminated", priority=4)
        drawn_from(buffer).save(unwritten("remote-buffer"))
        keep("remote-stats", buffer.stats())
        folder = unwritten("remote-buffer-incremental")  # as of 6ed8fcf
        buffer.save(folder, incremental=True)
        add_run(buffer, [8], start=8, stream=0, priority=1)
        buffer.save(folder, incremental=True)


def agilerl_transition(t):
    """Two envs, at t and 100 + t. The first terminates at 4."""
    from agilerl.components.data import Transition

    at = np.float32([t, 100 + t])
    values = {"obs": at[:, None], "action": at, "next_obs": at[:, None] + 1}
    data = Transition(reward=np.float32([1, 2]), done=np.array([t == 4, 0]), **values)
    data = data.to_tensordict()
    data.batch_size = [2]
    return data


def write_agilerl():
    import torch
    from gymnasium.envs.classic_control import CartPoleEnv
    from gymnasium.vector import SyncVectorEnv

    from relive.integrations import agilerl

    torch.manual_seed(0)
    buffers = {
        "plain": agilerl.ReplayBuffer(8, dtype=torch.float64),
        "n-step": agilerl.MultiStepReplayBuffer(8, 3, 0.5),
        "prioritized": agilerl.PrioritizedReplayBuffer(8, alpha=0.5),
    }
    for name, buffer in buffers.items():
        for t in range(7):
            buffer.add(agilerl_transition(t))
        if name == "prioritized":
            buffer.update_priorities(torch.arange(8), np.arange(1.0, 9) ** 2)
        buffer.sample(3)
        if name == "prioritized":  # some of the indices just drawn now stand for newer steps
            for t in range(7, 9):
                buffer.add(agilerl_transition(t))
        keep(f"agilerl-{name}", buffer)

    watching = agilerl.ReplayBuffer(8)
    env = watching.watch(SyncVectorEnv([CartPoleEnv] * 2))
    env.reset(seed=0)
    for t in range(2):
        env.step(np.array([0, 1]))
        watching.add(agilerl_transition(t))
    keep("agilerl-watching", watching)


def ding_episode(length):
    import torch

    return [
        {
            "obs": torch.tensor([10.0 * length + t, -1]),
            "next_obs": torch.tensor([10.0 * length + t + 1, -1]),
            "action": torch.tensor([t]),
            "reward": torch.zeros(1),
            "done": t == length - 1,
            "more": {"value": 0.5, "mask": np.arange(2)},
        }
        for t in range(length)
    ]


def write_ding():
    from relive.integrations import ding

    buffer = ding.EpisodeReplayBuffer({"replay_buffer_size": 4, "seed": 0})
    buffer.push([ding_episode(length) for length in range(1, 7)])
    buffer.sample(2)
    buffer.save_data(unwritten("ding-save-data.pkl"))
    keep("ding-state-dict", buffer.state_dict())
    keep("ding-episode-buffer", buffer)

    options = {"her_replay_k": 2, "episode_size": 32, "sample_per_episode": 3, "seed": 0}
    model = ding.HerRewardModel({"her_strategy": "future", **options})
    model.estimate(ding_episode(5))
    # At 2353e20 the model held a lambda, so cloudpickle wrote it, as bytecode of Python 3.11.
    keep("ding-her-model", model)


if __name__ == "__main__":
    FOLDERS[sys.argv[1]].mkdir(exist_ok=True)
    globals()[f"write_{sys.argv[2]}"]()
