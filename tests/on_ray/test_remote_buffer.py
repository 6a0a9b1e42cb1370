import os
import signal
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
from ray._private.node import Node
from ray._private.parameter import RayParams
from remote_helpers import ask, draws, fill_unevenly, process_of

import relive
from relive.integrations.gymnasium import record
from relive.integrations.ray import RemoteBuffer, writer
from support.helpers import add_run, assert_frequencies, assert_same, run_python
from support.pages import program
from support.paths import ROOT


def test_uniform_draws_are_global_however_uneven_the_shards():
    with RemoteBuffer(36, shards=3, seed=0) as buffer:
        with pytest.raises(relive.NotEnoughData, match="the buffer is empty"):
            buffer.sample(1)
        stored = fill_unevenly(buffer)
        assert_frequencies(draws(buffer, 20, 128), dict.fromkeys(stored, 1))
        assert_frequencies(draws(buffer, 150, 1) < 100, {True: 12, False: 3})
        assert_frequencies([buffer.sample(9).reward[0] < 100 for _ in range(99)], {1: 12, 0: 3})
        stats = buffer.stats()
        assert (stats.size, stats.added, stats.sampled) == (15, 23, 2560 + 150 + 891)
        assert (buffer.capacity, len(buffer), stats.restarts) == (36, 15, 0)


@pytest.mark.parametrize(("shards", "normalize"), [(3, "batch"), (3, "buffer"), (1, "buffer")])
def test_chances_and_weights_are_those_of_one_buffer(shards, normalize):
    sampler = relive.Prioritized(alpha=0.5, beta=0.7, eps=0, normalize=normalize)
    with RemoteBuffer(12 * shards, shards=shards, sampler=sampler, seed=0) as buffer:
        stored = fill_unevenly(buffer)[-12 * shards :]
        batch = buffer.sample(300).to_torch()
        assert buffer.update_priorities(batch.id, batch.reward.requires_grad_() ** 2) == 300
        for beta, size in [(None, 2), (0.3, 200)] * 3:  # the first finds the shares changed
            batch = buffer.sample(size, beta=beta)
            least = batch.reward.min() if normalize == "batch" else min(stored)
            assert batch.probability == pytest.approx(batch.reward / sum(stored), rel=1e-5)
            assert batch.weight == pytest.approx((batch.reward / least) ** -(beta or 0.7), rel=1e-5)
        assert_frequencies(draws(buffer, 20, 128), {reward: reward for reward in stored})

        with pytest.raises(relive.SchemaError, match="errors: expected finite values"):
            buffer.update_priorities(batch.id, np.where(batch.reward == 100, np.nan, 1))
        with pytest.raises(ValueError, match="never issued"):
            buffer.update_priorities([*batch.id, 10**6 + 1], np.ones(201))
        batch = buffer.sample_sequences(50, 3, burn_in=1)
        assert batch.probability == pytest.approx(batch.reward[:, 1] / sum(stored), rel=1e-5)
        assert (batch.anchor_id == batch.id[:, 1]).all()
        assert ((batch.id == -1) == ~batch.valid).all()


def test_distinct_steps_and_episodes_are_global_too():
    with RemoteBuffer(36, shards=3, sampler=relive.Uniform(replace=False), seed=0) as buffer:
        stored = fill_unevenly(buffer)
        assert sorted(buffer.sample(15).reward) == stored
        with pytest.raises(
            relive.NotEnoughData, match=r"can't draw 16 distinct steps: .* holds 15"
        ):
            buffer.sample(16)
    with RemoteBuffer(40, shards=2, sampler=relive.PerEpisode(2), seed=0) as buffer:
        for episode, (stream, length) in enumerate([(0, 1), (0, 2), (0, 3), (1, 9)]):
            add_run(buffer, [episode] * length, stream=stream, end="truncated")
        pairs = draws(buffer, 30, 10).reshape(-1, 2)
        assert (pairs[:, 0] == pairs[:, 1]).all()
        assert_frequencies(pairs[:, 0], dict.fromkeys(range(4), 1))
        assert sorted(episode.size for episode in buffer.sample_episodes(4)) == [1, 2, 3, 9]


def test_it_stores_what_a_local_buffer_does(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_ROWS", 5)
    options = {
        "sampler": relive.Prioritized(alpha=1),
        "frame_stack": {"pixels": 2},
        "compress": True,
    }
    rng, local, clocks = np.random.default_rng(0), relive.Buffer(999, **options), [0, 1000, 2000]

    def obs(t):
        pixels = np.uint8((t[:, None] + [0, 1]) % 256)[..., None].repeat(600, axis=2)
        return {"pixels": pixels, "achieved_goal": t[:, None], "desired_goal": -t[:, None]}

    with RemoteBuffer(999, shards=2, seed=0, **options) as remote:
        for call in range(60):
            streams = rng.integers(3, size=30 if call == 20 else rng.integers(1, 4))
            t = np.zeros(len(streams), np.int64)
            for row, stream in enumerate(streams):
                t[row] = clocks[stream] = clocks[stream] + 1 + (rng.random() < 0.1)
            step = obs(t), t, torch.as_tensor(t), obs(t + 1), t % 7 == 0, t % 11 == 0
            ended = rng.choice([None, 0, 1, 2, *[9] * 8])
            for buffer in (local, remote):
                buffer.add_batch(*step, streams=streams, priority=-(t % 5) - 1, state=(t, t / 2))
                buffer.end_episode(ended)
        hindsight = relive.Hindsight(lambda a, d, info: (d - a)[:, 0], strategy="final", ratio=1)
        view = {"n_step": 3, "gamma": 0.5, "hindsight": hindsight, "reward_transform": np.sqrt}
        batch, whole = remote.sample(3000, **view), local.get(local.ids(), **view)
        assert set(batch.action) == set(whole.action)
        order = whole.action.argsort()
        expected = whole[order[whole.action[order].searchsorted(batch.action)]]
        for key in batch.keys() - {"id", "weight", "probability"}:
            assert_same(batch[key], expected[key])
        assert batch.probability == pytest.approx(expected.probability, rel=1e-5)
        assert (remote.stats().breaks, remote.schema) == (local.stats().breaks, local.schema)

        batch.reward[:] = 0  # arrays from Ray itself would be read-only
        assert remote.update(batch.id, state=(batch.action * 2, torch.zeros(3000))) == 3000
        batch = remote.sample(50)
        assert (batch.state[0] == batch.action * 2).all()


def test_given_and_inherited_priorities_mix_in_one_chunk():
    with RemoteBuffer(9, sampler=relive.Prioritized(alpha=1, eps=0), seed=0) as buffer:
        for reward, priority in [(1, None), (4, 4), (2, 2), (4, None)]:
            buffer.add(0.0, 0, reward, 0.0, True, False, priority=priority)
        batch = buffer.sample(99)
        assert batch.probability == pytest.approx(batch.reward / 11)


def test_tasks_get_it_as_an_argument_or_by_name():
    @ray.remote
    def act(buffer, seed):
        buffer = RemoteBuffer.find(buffer) if isinstance(buffer, str) else buffer
        for t in range(10):
            buffer.add(t, 0, seed, t + 1, False, False)
        buffer.end_episode()
        if seed == 1:  # the other never flushes
            buffer.close()

    with RemoteBuffer(100, shards=2, name="memory") as buffer:
        ray.get([act.remote("memory", 1), act.remote(buffer, 2)])
        deadline = time.monotonic() + 30
        while buffer.stats().episodes < 2:
            assert time.monotonic() < deadline
        assert sorted(episode.reward.sum() for episode in buffer.sample_episodes(2)) == [10, 20]
        with pytest.raises(ValueError, match=r"'memory' is already taken.*find"):
            RemoteBuffer(9, name="memory")
        process, found = psutil.Process(process_of(buffer, 1)), RemoteBuffer.find("memory")
    process.wait(30)
    for call in (
        lambda: buffer.sample(1),
        lambda: add_run(buffer, [1]),
        buffer.writer,
        found.stats,
    ):
        with pytest.raises(ValueError, match="the buffer is closed"):
            call()
    with pytest.raises(ValueError, match="no buffer is named 'memory' in Ray's namespace 't'"):
        RemoteBuffer.find("memory")


def test_record_takes_it_and_a_dropped_one_ends_its_actors():
    buffer = RemoteBuffer(1000, shards=2)
    envs = record(gym.make_vec("CartPole-v1", 4), buffer)
    envs.reset(seed=0)
    for _ in range(5):
        envs.step(np.ones(4, np.int64))
    envs.reset()
    envs.step(np.ones(4, np.int64))
    envs.close()  # which cuts the second episodes
    assert [episode.size for episode in buffer.sample_episodes(4)] == [5] * 4
    with pytest.raises(relive.NotEnoughData, match="holds 4 whole ones"):
        buffer.sample_episodes(5)
    process = psutil.Process(process_of(buffer, 0))
    del buffer, envs
    process.wait(30)


def test_a_slow_shard_holds_its_writer_back(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_ROWS", 10)
    with RemoteBuffer(100) as buffer:
        buffer._cluster.shards[0].__ray_call__.remote(lambda _: time.sleep(1))
        start = time.monotonic()
        add_run(buffer, [1] * 25)
        assert time.monotonic() - start > 0.9
        assert len(buffer) == 25


def test_a_killed_shard_comes_back_from_its_checkpoint(tmp_path):
    with RemoteBuffer(100, shards=2, sampler=relive.Prioritized(), seed=0) as buffer:
        add_run(buffer, [0] * 4, stream=0)
        os.kill((buffer.flush(), process_of(buffer, 0))[1], signal.SIGKILL)
        with pytest.warns(relive.ReliveWarning, match="shard 0 .* at least 4 steps.* empty"):
            assert len(buffer) == 0

        for stream in (0, 1):
            add_run(buffer, [stream + 1] * 5, stream=stream)
            buffer.sample(7)
            buffer.save(tmp_path)
        assert len(list(tmp_path.iterdir())) == 1
        for stream in (0, 1):
            add_run(buffer, [stream + 11] * 3, start=5, stream=stream)
        before = buffer.sample(16)
        os.kill(process_of(buffer, 1), signal.SIGKILL)
        with pytest.warns(relive.ReliveWarning, match="shard 1 .* at least 3 steps.* from"):
            assert set(buffer.sample(99).reward) == {1, 2, 11}
        assert buffer.update_priorities(before.id, np.ones(16)) == 8
        add_run(buffer, [22], start=8, stream=1)
        after = buffer.sample(99, n_step=9, gamma=1)
        assert after.reward[after.obs == 8].tolist() == [22] * (after.obs == 8).sum()
        assert 32 not in after.reward  # no window bridges the gap
        assert buffer.update_priorities(after.id, np.ones(99)) == 99
        stats = buffer.stats()
        assert (stats.size, stats.restarts, stats.stale_updates) == (14, 2, 8)

    with RemoteBuffer.load(tmp_path, capacity=8) as loaded:
        assert (len(loaded), loaded.capacity, loaded.sampler) == (8, 8, relive.Prioritized())
        assert loaded.stats().sampled == 14  # the shards drew more, to spare
        with loaded.batches(8, beta=lambda: 1.0, device="cpu") as batches:
            assert set(next(batches).reward.tolist()) == {1, 2}
        next(tmp_path.glob("*/shard-1.relive")).write_bytes(b"spoilt")
        os.kill(process_of(loaded, 1), signal.SIGKILL)
        with pytest.warns(relive.ReliveWarning, match="5 steps.* empty, since its load failed"):
            assert len(loaded) == 4
    with pytest.raises(
        relive.CheckpointError, match=r"shard-1\.relive: this is not a relive checkpoint"
    ):
        RemoteBuffer.load(tmp_path)
    with pytest.raises(relive.CheckpointError, match="not a folder"):
        RemoteBuffer.load(tmp_path / "nothing")


def test_bad_input_is_refused_at_once_or_by_flush():
    for options, message in [
        ({"shared": True}, "can't take shared"),
        ({"device": 0}, "can't take device"),
        ({"limit": relive.RateLimit(1, 1, 1)}, "can't take limit"),
        ({"shards": 11}, "capacity must be at least 11"),
        ({"shards": 2, "sampler": relive.Recent(5)}, "orders all the steps, so it needs shards=1"),
        ({"stack_axis": 1}, "stack_axis means nothing without frame_stack"),
    ]:
        with pytest.raises(ValueError, match=message):
            RemoteBuffer(10, **options)
    with RemoteBuffer(10, shards=2, frame_stack=2) as buffer:
        buffer.add(np.zeros(3), 0, 0, np.zeros(3), False, False)
        with (
            pytest.raises(relive.SchemaError, match=r"obs: expected shape \(3,\), got \(4,\)"),
            buffer.writer() as other,
        ):
            other.add(np.zeros(4), 0, 0, np.zeros(4), False, False)
        with pytest.raises(ValueError, match=r"frame_stack: .* doesn't divide into 2 frames"):
            buffer.flush()
        with pytest.raises(ValueError, match=r"under pad=False .* needs shards=1"):
            buffer.sample_sequences(1, 2, pad=False)


def test_it_starts_no_cluster_itself():
    code = """
    from relive.integrations.ray import RemoteBuffer
    try:
        RemoteBuffer(10)
    except RuntimeError as error:
        print(error)
    """
    assert "call ray.init() first" in run_python(code)


def test_the_manual_s_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(program(ROOT / "docs/ray.md"), names)
    assert names["batch"].size == 256


def test_shards_spread_over_two_nodes_and_survive_the_loss_of_one(tmp_path):
    """The second node joins the local one, and like it uses the loopback address only."""

    def this_node():
        return ray.get_runtime_context().get_node_id()

    settings = RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        min_worker_port=0,
        max_worker_port=0,
    )
    second = Node(settings, head=False, spawn_reaper=False)
    while len(ray.nodes()) < 2:
        time.sleep(0.1)
    with RemoteBuffer(24, shards=2, seed=0) as buffer:
        stored = fill_unevenly(buffer)
        buffer.save(tmp_path)
        nodes = [ask(shard, lambda _: this_node()) for shard in buffer._cluster.shards]
        assert len(set(nodes)) == 2
        doomed = 1 - nodes.index(this_node())
        add_run(buffer, [7], stream=doomed)
        now = [*stored[1:], 7] if doomed == 0 else [*stored, 7]  # shard 0 is full
        assert_frequencies(draws(buffer, 10, 128), dict.fromkeys(now, 1))
        second.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        with pytest.warns(relive.ReliveWarning, match=f"shard {doomed} died, losing at least 1 st"):
            assert sorted(set(buffer.sample(500).reward)) == stored
