"""Steps reach the shards without a further add, and a save has all that this process has added."""

import pytest
import ray
from remote_helpers import wait_until

import relive
from relive.integrations.ray import RemoteBuffer, writer
from support.helpers import add_run


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, buffer):
        self.buffer = buffer

    def collect(self):
        for t in range(5):  # a worker can't import the tests' helpers
            self.buffer.add(t, 0, 1, t + 1, False, False)

    def end(self):
        self.buffer.end_episode()


def test_an_idle_actor_s_steps_and_ends_arrive():
    with RemoteBuffer(100) as buffer:
        actor = Actor.remote(buffer)
        ray.get(actor.collect.remote())
        wait_until(lambda: len(buffer) == 5)
        ray.get(actor.end.remote())
        wait_until(lambda: buffer.stats().episodes == 1)
        ray.kill(actor)
        with pytest.raises(ValueError, match="can't take when_full"):
            RemoteBuffer(9, when_full="raise")


def test_a_save_flushes_this_process_s_writers_and_a_failed_one_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "WAIT_PER_SHARD", 1000)
    buffer = RemoteBuffer(100, name="saved")
    others = buffer.writer(), RemoteBuffer.find("saved")
    for other in others:
        add_run(other, [1] * 3)
    buffer.save(tmp_path)
    assert len(relive.Buffer.load(next(tmp_path.glob("*/shard-0.relive")))) == 6

    def fail(*arguments):
        raise OSError("on purpose")

    monkeypatch.setattr("relive.integrations.ray.saves._commit", fail)
    buffer.save(tmp_path, wait=False)
    with pytest.raises(OSError, match="on purpose"):
        buffer.close()
