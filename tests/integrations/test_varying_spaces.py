"""Text, sequences, graphs and missions, through `record` and Minari."""

from contextlib import closing

import gymnasium as gym
import minigrid
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import relive
from relive.integrations.gymnasium import record
from relive.io import from_minari, to_minari
from support.helpers import assert_same, varying_buffer
from support.model import Item, stack

gym.register_envs(minigrid)
BOX = spaces.Box(0, 1, (2,), np.float32)


class Varied(gym.Env):
    """It logs its own steps, in the form in which a batch should hold them."""

    def __init__(self, seed=0):
        self.observation_space = spaces.Dict(
            words=spaces.Text(9, min_length=0),
            points=spaces.Sequence(BOX, stack=True),
            units=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), place=BOX)),
            graph=spaces.Graph(BOX, spaces.Discrete(4)),
            seed=seed,
        )
        self.action_space = spaces.Sequence(spaces.Discrete(5))
        self.rng, self.log = np.random.default_rng(seed), []

    def look(self):
        obs = self.observation_space.sample()
        if self.rng.random() < 0.3:
            obs |= {"units": (), "graph": obs["graph"]._replace(edges=None, edge_links=None)}
        nodes, edges, links = obs["graph"]
        self.plain = {
            "words": obs["words"],
            "points": item(obs["points"], np.float32, 2),
            "units": {
                "kind": item([unit["kind"] for unit in obs["units"]], np.int64),
                "place": item([unit["place"] for unit in obs["units"]], np.float32, 2),
            },
            "graph": {
                "nodes": item(nodes, np.float32, 2),
                "edges": item(edges, np.int64),
                "edge_links": item(links, np.int32, 2),
            },
        }
        return obs

    def reset(self, *, seed=None, options=None):
        return self.look(), {}

    def step(self, action):
        before, obs, ends = self.plain, self.look(), self.rng.random() < 0.3
        reward = np.float32(self.rng.random())
        row = {"obs": before, "action": item(action, np.int64), "next_obs": self.plain}
        self.log.append(row | {"reward": reward, "event": "won" * ends})
        return obs, reward, ends, False, {"event": "won" * ends}


def item(values, dtype, *shape):
    return np.array([] if values is None else values, dtype).reshape(-1, *shape).view(Item)


def assert_holds(buffer, envs):
    log = {row["reward"]: row for env in envs for row in env.log}
    assert (buffer.stats().added, buffer.stats().breaks) == (len(log), 0)
    assert len(log) > buffer.capacity
    batch = buffer.get(buffer.ids())
    expected = stack([log[reward] for reward in batch.reward])
    assert_same({key: batch[key] for key in expected}, expected)


@pytest.mark.parametrize("recorded", [True, False], ids=["record", "add"])
def test_a_single_env(recorded):
    env = Varied()
    schema = relive.Schema.from_spaces(env.observation_space, env.action_space, event="")
    buffer = relive.Buffer(25, schema=None if recorded else schema)
    outer = record(env, buffer, step_info="event") if recorded else env
    obs, _ = outer.reset()
    for _ in range(40):
        next_obs, reward, *flags, info = outer.step(action := env.action_space.sample())
        if not recorded:
            buffer.add(obs, action, reward, next_obs, *flags, **info)
        obs = outer.reset()[0] if any(flags) else next_obs
    assert buffer.schema == schema
    assert_holds(buffer, [env])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env(mode):
    inner = gym.vector.SyncVectorEnv([lambda s=s: Varied(s) for s in range(3)], autoreset_mode=mode)
    envs = record(inner, buffer := relive.Buffer(25), step_info="event")
    envs.reset()
    for _ in range(30):
        ended = envs.step(envs.action_space.sample())[2]
        if mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    assert_holds(buffer, inner.envs)


def test_an_async_vector_env_needs_its_shared_memory_off_for_text():
    def speaking():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(
            env, lambda obs: "ab"[int(obs[0] > 0)], spaces.Text(1)
        )

    with (
        closing(gym.vector.AsyncVectorEnv([speaking])) as envs,
        pytest.raises(ValueError, match="shared_memory=False"),
    ):
        record(envs, relive.Buffer(9))
    envs = record(
        gym.vector.AsyncVectorEnv([speaking], shared_memory=False), buffer := relive.Buffer(9)
    )
    with closing(envs):
        envs.reset(seed=0)
        assert envs.step([0])[0][0] == buffer.get(0).next_obs[0] == "b"


def missions(count):
    name, buffer = "MiniGrid-GoToDoor-5x5-v0", relive.Buffer(200, seed=0)
    envs = record(gym.make_vec(name, count, vectorization_mode="sync"), buffer)
    seen = set(envs.reset(seed=0)[0]["mission"])
    envs.action_space.seed(0)
    for _ in range(40):
        seen |= set(envs.step(envs.action_space.sample())[0]["mission"])
    return buffer, seen


def test_minigrid_s_missions():
    buffer, seen = missions(3)
    episodes = buffer.sample_padded_episodes(buffer.num_episodes)
    texts = episodes.next_obs["mission"]
    assert (texts == np.where(episodes.valid, episodes.obs["mission"][:, :1], "")).all()
    assert len(set(texts[:, 0]) & seen) > 3


@pytest.mark.filterwarnings("ignore:.* is (set to )?None")
def test_text_goes_to_minari_and_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer, texts = relive.Buffer(9), ["öffne die Tür", "", "鍵\n", "end"]
    obs = {"mission": texts[:-1], "x": np.arange(3)}
    next_obs = {"mission": texts[1:], "x": np.arange(1, 4)}
    buffer.extend(obs, texts[1:], [0, 1, 2], next_obs, [0, 0, 1], [0] * 3, thought=texts[:3])
    to_minari(buffer, "text/walk-v0")
    loaded, _ = from_minari("text/walk-v0", extras=["thought"])
    assert loaded.get(loaded.ids()) == buffer.get(buffer.ids())
    with pytest.raises(relive.SchemaError, match=r"obs\['points'\]: Minari can store text, but no"):
        to_minari(varying_buffer(), "text/points-v0")
