"""What `record` stores of real envs, against a log that is kept beside it."""

import sys
from copy import deepcopy
from functools import partial

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Discrete
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.test import api_test, parallel_api_test, state_test
from pettingzoo.utils import parallel_to_aec

import relive
from relive.integrations.pettingzoo import record
from support.arena import Arena
from support.helpers import assert_same
from support.model import stack, zeros_like

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")

INFO = {"obs_info": ["action_mask"], "step_info": ["hits"]}
PARALLEL = {
    "spread": (partial(simple_spread_v4.parallel_env, max_cycles=5), {}),
    "unequal": (partial(simple_speaker_listener_v4.parallel_env, max_cycles=5), {}),
    "arena": (Arena, INFO),
}
TURNS = {
    "tic-tac-toe": (partial(pettingzoo.make, "aec", "classic/tictactoe-v3"), {}),
    "rock-paper-scissors": (partial(pettingzoo.make, "aec", "classic/rps-v2", max_cycles=4), {}),
    "spread": (partial(simple_spread_v4.env, max_cycles=4), {}),
    "arena": (lambda: parallel_to_aec(Arena(joins_at=0)), INFO),
}


class Crowd(pettingzoo.ParallelEnv):
    """Any number of agents, who are paid the time and terminate at 3."""

    metadata, render_mode = {}, None
    observation_space = action_space = staticmethod(lambda agent: Discrete(4))

    def __init__(self, count):
        self.possible_agents = list(range(count))

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        values = self.time, float(self.time), self.time == 3, False, {}
        return [dict.fromkeys(actions, value) for value in values]


def buffers_for(env, capacity=1000):
    return {agent: relive.Buffer(capacity) for agent in env.possible_agents}


def legal_action(env, agent, obs, info, rng):
    mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
    return (
        rng.integers(env.action_space(agent).n) if mask is None else rng.choice(mask.nonzero()[0])
    )


def play_parallel(env, episodes=12):
    """Each step's scenes before and after, and all that went in and came out."""
    log, rng = [], np.random.default_rng(0)
    for episode in range(episodes):
        obs, infos = deepcopy(env.reset(seed=episode))
        while env.agents:
            entry = {"obs": obs, "infos": infos, "state": env.state(), "episode": episode}
            actions = {a: legal_action(env, a, obs[a], infos[a], rng) for a in env.agents}
            obs, rewards, terminated, truncated, infos = deepcopy(env.step(actions))
            entry |= {"actions": actions, "rewards": rewards, "is_over": not env.agents}
            entry |= {"terminated": terminated, "truncated": truncated}
            log.append(entry | {"next_obs": obs, "next_infos": infos, "next_state": env.state()})
    return log


def mask_in(env, agent, info):
    return info.get("action_mask", np.zeros(env.action_space(agent).n, np.int8))


def own_row(env, agent, options, obs, action, reward, next_obs, flags, infos):
    row = {
        "obs": obs,
        "action": np.int64(action),
        "reward": np.float32(reward),
        "next_obs": next_obs,
    }
    row |= {"terminated": np.bool_(flags[0]), "truncated": np.bool_(flags[1])}
    if options:
        masks = [mask_in(env, agent, info) for info in infos]
        row |= {"action_mask": masks[0], "next_action_mask": masks[1]}
        row["hits"] = np.float64(infos[1]["hits"])
    return row | {"agent": np.int64(env.possible_agents.index(agent))}


def assert_holds(buffer, rows, episodes=None):
    """The newest rows, after a wrap, and with no episode cut in two."""
    assert buffer.stats().added == len(rows) > buffer.capacity
    stored = dict(buffer.get(buffer.ids()))
    del stored["id"], stored["steps"], stored["weight"]
    assert_same(stored, stack(rows[-buffer.capacity :]))
    ends = episodes or sum(row["terminated"] or row["truncated"] for row in rows)
    assert (buffer.stats().episodes, buffer.stats().breaks) == (ends, 0)


@pytest.mark.parametrize("name", PARALLEL)
def test_joint_steps(name):
    make, options = PARALLEL[name]
    env, rows = record(make(), buffer := relive.Buffer(50), **options), []
    agents = env.possible_agents
    blanks = {agent: zeros_like(env.observation_space(agent).sample()) for agent in agents}
    for step in play_parallel(env):
        acted = step["actions"]
        next_alive = np.array([a in acted and not step["terminated"][a] for a in agents])
        row = {key: blanks | step[key] for key in ("obs", "next_obs")}
        row |= {key: step[key] for key in ("state", "next_state")}
        row["action"] = {a: np.int64(acted.get(a, 0)) for a in agents}
        row["reward"] = np.float32([step["rewards"].get(a, 0) for a in agents])
        row |= {"alive": np.array([a in acted for a in agents]), "next_alive": next_alive}
        row["terminated"] = step["is_over"] & ~next_alive.any()
        row["truncated"] = np.bool_(any(step["truncated"].values()))
        for prefix in ("", "next_") if options else ():
            infos = step[f"{prefix}infos"]
            row[f"{prefix}action_mask"] = {a: mask_in(env, a, infos.get(a, {})) for a in agents}
            row["hits"] = {a: np.float64(infos[a]["hits"] if a in acted else 0) for a in agents}
        rows.append(row)
    assert_holds(buffer, rows, episodes=12)
    assert any(row["truncated"] for row in rows)
    assert any(row["terminated"] for row in rows) == (name == "arena")


@pytest.mark.parametrize("name", PARALLEL)
def test_a_stream_for_each_agent_of_a_parallel_env(name):
    make, options = PARALLEL[name]
    env = record(env := make(), buffers := buffers_for(env, 20), **options)
    log = play_parallel(env)
    for a, buffer in buffers.items():
        rows = [
            own_row(
                *(env, a, options),
                *(step[key][a] for key in ("obs", "actions", "rewards", "next_obs")),
                (step["terminated"][a], step["truncated"][a]),
                (step["infos"][a], step["next_infos"][a]),
            )
            for step in log
            if a in step["actions"]
        ]
        assert_holds(buffer, rows)


@pytest.mark.parametrize("name", TURNS)
def test_a_turn_based_step_runs_to_the_agent_s_next_turn(name):
    make, options = TURNS[name]
    env = record(env := make(), buffers := buffers_for(env, 20), **options)
    rng, rows = np.random.default_rng(0), {agent: [] for agent in buffers}
    for episode in range(12):
        env.reset(seed=episode)
        moves, earned = {}, {}
        for agent in env.agent_iter():
            obs, _, *flags, info = deepcopy(env.last())
            if agent in moves:
                before, action, old_info = moves.pop(agent)
                step = before, action, earned[agent], obs, flags, (old_info, info)
                rows[agent].append(own_row(env, agent, options, *step))
            action = None if any(flags) else legal_action(env, agent, obs, info, rng)
            moves[agent], earned[agent] = (obs, action, info), 0
            env.step(action)
            for other in earned.keys() & env.rewards.keys():
                earned[other] += env.rewards[other]
    for agent, buffer in buffers.items():
        assert_holds(buffer, rows[agent])


def test_agents_that_share_a_buffer_never_share_an_episode():
    env = record(PARALLEL["spread"][0](), buffer := relive.Buffer(100), per_agent=True)
    play_parallel(env, 9)
    batch = buffer.sample_padded_episodes(12)
    assert batch.valid.all()
    assert batch.agent.shape == (12, 5)
    assert (batch.agent == batch.agent[:, :1]).all()


def play_moves(env, *moves):
    env.reset()
    for move in moves:
        env.step(move)


def test_the_loser_s_last_move_has_the_reward_of_the_winner_s_turn():
    env = record(TURNS["tic-tac-toe"][0](), buffer := relive.Buffer(99))
    play_moves(env, 0, 3, 1, 4, 2)  # and no last turns
    play_moves(env, 8, 7, 6)  # given up
    env.reset()
    batch = buffer.get(buffer.ids(), n_step=9, gamma=1)
    rows = zip(batch.action.tolist(), batch.reward.tolist(), batch.discount.tolist(), strict=True)
    won, lost = [(move, 1, 0) for move in (0, 1, 2)], [(move, -1, 0) for move in (3, 4)]
    assert sorted(rows) == [*won, *lost, (7, 0, 1), (8, 0, 1)]
    assert buffer.num_episodes == 4


def test_a_game_is_stored_as_soon_as_it_is_over():
    env = record(TURNS["tic-tac-toe"][0](), buffer := relive.Buffer(99))
    play_moves(env, 0, 3, 1, 4, 2)
    assert (len(buffer), sorted(buffer.episodes().total_reward)) == (5, [-1, 1])
    assert env.agent_selection == "player_2"
    env.step(None), env.step(None), env.close()
    assert (len(buffer), buffer.num_episodes) == (5, 2)


@pytest.mark.parametrize("kind", ["joint", "streams", "turns"])
@pytest.mark.parametrize("end", ["reset", "close", "drop"])
def test_only_a_reset_makes_an_unfinished_episode_whole(kind, end):
    inner = (TURNS if kind == "turns" else PARALLEL)["spread"][0]()
    env = record(inner, buffer := relive.Buffer(99), per_agent=kind != "joint")
    play_moves(env, *[0] * 5 if kind == "turns" else [dict.fromkeys(env.possible_agents, 0)])
    if end != "drop":
        getattr(env, end)()
    del env
    assert len(buffer) == (1 if kind == "joint" else 3)
    assert buffer.num_episodes == (len(buffer) if end == "reset" else 0)


def test_a_turn_does_the_same_work_with_ten_times_the_agents():
    def lines_in_a_turn(agents):
        inner = parallel_to_aec(Crowd(agents))
        play_moves(env := record(inner, relive.Buffer(99)), *[0] * agents)
        events, before = [], sys.gettrace()

        def trace(frame, event, _):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            env.step(0), env.step(0)
        finally:
            sys.settrace(before)
        return len(events)

    # PettingZoo itself clears each agent's reward once a round, in two lines.
    assert lines_in_a_turn(50) - lines_in_a_turn(5) <= 2 * 45


def test_a_team_of_one_keeps_its_agent_axis(tmp_path):
    env = record(Crowd(1), buffer := relive.Buffer(9))
    play_moves(env, *[{0: 0}] * 3)
    buffer.save(tmp_path / "team")
    (archive := relive.Archive(9)).collect(buffer)
    for source in (buffer, relive.Buffer.load(tmp_path / "team"), deepcopy(buffer), archive):
        batch = source.sample_episodes(1, n_step=2, gamma=0.5)[0]
        assert (batch.reward * batch.alive).tolist() == [[2], [3.5], [3]]
        assert relive.td_target(batch, 4.0 * batch.next_alive).tolist() == [[3], [3.5], [3]]
    assert buffer.episodes().total_reward.tolist() == [[6]]
    assert buffer.sample_sequences(4, 2).reward.shape == (4, 2, 1)


def test_any_other_reward_of_one_value_is_a_scalar(tmp_path):
    buffer = relive.Buffer(9)
    buffer.add({"a": 0}, 0, np.ones(1), {"a": 1}, False, False, alive=np.ones(1, bool))
    buffer.save(tmp_path / "steps")
    for source in (buffer, relive.Buffer.load(tmp_path / "steps")):
        assert source.sample(4).reward.shape == (4,)


def test_a_game_that_ends_without_last_turns_is_stored_or_refused():
    class Abrupt(pettingzoo.utils.BaseWrapper):
        def step(self, action):
            self.env.step(action)
            self.unwrapped.agents = [a for a in self.agents if not self.terminations[a]]

    game = TURNS["tic-tac-toe"][0]
    play_moves(record(Abrupt(game()), buffer := relive.Buffer(9)), 0, 3, 1, 4, 2)
    assert sorted(buffer.episodes().total_reward) == [-1, 1]
    env = pettingzoo.utils.TerminateIllegalWrapper(record(game().unwrapped, buffer), -1)
    play_moves(env, 0, 3, 0, None, None)
    with pytest.raises(RuntimeError, match="apply record outside it"):
        env.reset()
    env.reset()
    assert buffer.num_episodes == 2


def test_an_agent_that_leaves_with_no_flag_keeps_its_last_move():
    class Leaving(pettingzoo.utils.BaseWrapper):
        def step(self, action):
            self.env.step(action)
            if action:
                self.env.agents = [0]

    env = record(Leaving(parallel_to_aec(Crowd(2))), buffer := relive.Buffer(9))
    play_moves(env, 0, 1)
    last = buffer.sample_episodes(1)[0]
    assert (last.agent.tolist(), last.action.tolist(), last.reward.tolist()) == ([1], [1], [1])


def test_a_move_that_failed_half_way_is_not_bridged():
    class Failing(pettingzoo.utils.BaseWrapper):
        def step(self, action):
            self.env.step(action)
            if action == 8:
                raise ConnectionError("lost")

    env = record(Failing(TURNS["tic-tac-toe"][0]()), buffer := relive.Buffer(9))
    with pytest.raises(ConnectionError, match="lost"):
        play_moves(env, 0, 3, 8)
    with pytest.raises(RuntimeError, match=r"didn't finish.* Call reset\(\)"):
        env.step(4)
    play_moves(env, 0, 3, 1, 4, 2)
    assert (len(buffer), sorted(buffer.episodes().total_reward)) == (6, [-1, 1])


def test_a_joint_episode_ends_although_the_env_still_lists_its_agents():
    class Untidy(pettingzoo.utils.BaseParallelWrapper):
        agents = property(lambda self: self.possible_agents)

    env = record(Untidy(PARALLEL["spread"][0]()), buffer := relive.Buffer(9))
    env.reset(seed=0)
    for _ in range(5):
        env.step(dict.fromkeys(env.agents, 0))
    assert buffer.get(buffer.ids()).truncated.tolist() == [0, 0, 0, 0, 1]


def test_the_policy_sees_what_is_stored_of_a_noisy_env():
    class Noisy(pettingzoo.utils.BaseWrapper):
        def observe(self, agent):
            return self.env.observe(agent) + np.float32(rng.random())

    rng, seen = np.random.default_rng(0), []
    env = record(Noisy(TURNS["spread"][0]()), buffer := relive.Buffer(99))
    env.reset(seed=0)
    for turn in range(9):
        seen.append(env.last()[0])
        env.attach(turn=turn)
        env.step(0)
    stored = buffer.get(buffer.ids())
    assert (stored.obs == np.array(seen)[stored.turn]).all()
    assert (len(buffer), buffer.stats().breaks) == (7, 0)


@pytest.mark.parametrize("per_agent", [False, True])
@pytest.mark.parametrize("name", PARALLEL)
def test_a_wrapped_parallel_env_passes_pettingzoo_s_test(name, per_agent):
    make, options = PARALLEL[name]
    buffers = buffers_for(make())
    first = next(iter(buffers.values()))
    parallel_api_test(record(make(), buffers if per_agent else first, **options), 30)
    assert first.num_episodes == 2


@pytest.mark.parametrize("name", TURNS)
def test_a_wrapped_turn_based_env_passes_pettingzoo_s_test(name):
    make, options = TURNS[name]
    api_test(record(env := make(), buffers := buffers_for(env), **options), 30)
    assert all(buffer.num_episodes for buffer in buffers.values())


def test_the_global_state_passes_pettingzoo_s_test():
    envs = simple_spread_v4.env(), simple_spread_v4.parallel_env()
    buffers = relive.Buffer(99), relive.Buffer(99)
    state_test(*map(record, envs, buffers), num_cycles=3)
    assert len(buffers[0])


def test_attached_values_go_by_agent_and_none_leaves_an_agent_out():
    env = record(Arena(), {"scout": (buffer := relive.Buffer(9)), "tank": None, "medic": None})
    env.reset()
    env.attach(value={"tank": 1.0})
    with pytest.raises(relive.SchemaError, match="value: nothing for agent 'scout'"):
        env.step({"scout": 0, "tank": 0})
    env.attach(value={"scout": 2.0})
    env.step({"scout": 0, "tank": 0})
    assert buffer.get(buffer.ids()).value.tolist() == [2]
    with pytest.raises(relive.SchemaError, match="agent: this comes from the step itself"):
        env.attach(agent={"scout": 1})


@pytest.mark.parametrize("one", [int, np.array])
def test_one_attached_number_serves_all_agents(one):
    env, buffer = simple_spread_v4.parallel_env(), relive.Buffer(9)
    env = record(env, dict.fromkeys(env.possible_agents, buffer))
    env.reset(seed=0)
    for t in range(2):
        env.attach(version=one(t))
        env.step(dict.fromkeys(env.agents, 0))
    assert buffer.column("version").tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("per_agent", [False, True])
@pytest.mark.parametrize(
    ("cause", "actions"),
    [
        ("action: unknown agent 'spy'", {"scout": 0, "tank": 0, "spy": 0}),
        ("action: nothing for agent 'tank'", {"scout": 0}),
        (r"action\['tank'\]: expected shape \(\), got \(2,\)", {"scout": 0, "tank": [0, 1]}),
        ("action: expected a dict by agent, got list", [0, 0]),
    ],
)
def test_bad_actions_are_named_before_the_env_moves(cause, actions, per_agent):
    buffers = buffers_for(Arena())
    env = record(Arena(), buffers if per_agent else buffers["scout"])
    env.reset()
    with pytest.raises(relive.SchemaError, match=cause):
        env.step(actions)
    assert (env.unwrapped.time, len(buffers["scout"])) == (0, 0)
    env.step({"scout": 0, "tank": 0, "medic": 0})  # an absent agent's action is ignored
    assert len(buffers["scout"]) == 1


def test_a_bad_move_changes_nothing():
    env = record(TURNS["tic-tac-toe"][0](), buffer := relive.Buffer(9))
    play_moves(env, 0)
    with pytest.raises(relive.SchemaError, match=r"action\['player_2'\]: expected shape"):
        env.step([3, 4])
    with pytest.raises(AssertionError, match="not in action space"):  # the env's own refusal
        env.step(9)
    for move in (3, 1, 4):
        env.step(move)
    assert buffer.get(buffer.ids(), n_step=9, gamma=1).steps.tolist() == [2, 1, 1]


def test_no_window_bridges_a_step_that_failed():
    class Failing(pettingzoo.utils.BaseParallelWrapper):
        def step(self, actions):
            result = self.env.step(actions)
            if actions["agent_0"] == 4:
                raise ConnectionError("lost")
            return result

    buffer = relive.Buffer(9, check_continuity=False)
    env = record(Failing(simple_spread_v4.parallel_env()), buffer)
    env.reset(seed=0)
    env.step(idle := dict.fromkeys(env.agents, 0))
    with pytest.raises(ConnectionError, match="lost"):
        env.step(idle | {"agent_0": 4})
    with pytest.raises(RuntimeError, match=r"didn't finish.* Call reset\(\)"):
        env.step(idle)
    play_moves(env, idle)
    assert buffer.num_episodes == 0
    assert buffer.get(buffer.ids(), n_step=9, gamma=1).steps.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (TypeError, "ParallelEnv or AECEnv, got str", lambda b: record("arena", b)),
        (TypeError, "expected a buffer, got a NoneType", lambda b: record(Arena(), None)),
        (
            ValueError,
            "'scout' and 'tank' share a buffer",
            lambda b: record(Arena(), b, per_agent=True),
        ),
        (ValueError, "buffer: unknown agent 'spy'", lambda b: record(Arena(), {"spy": b})),
        (ValueError, "buffer: nothing for agent 'tank'", lambda b: record(Arena(), {"scout": b})),
        (
            ValueError,
            "need a parallel env",
            lambda b: record(TURNS["arena"][0](), b, per_agent=False),
        ),
        (
            ValueError,
            "state: a key of info would replace",
            lambda b: record(Arena(), b, obs_info="state"),
        ),
        (
            ValueError,
            "mood: missing from the info of 'scout'",
            lambda b: record(Arena(), b, obs_info="mood").reset(),
        ),
        (RuntimeError, r"call reset\(\)", lambda b: record(Arena(), b).step({})),
    ],
)
def test_refusals(error, cause, call):
    with pytest.raises(error, match=cause):
        call(relive.Buffer(9))
