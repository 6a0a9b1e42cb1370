"""What outlasts the death of an actor."""

import signal

import pytest
import ray
from remote_helpers import ask, kill, stopped, wait_until

import relive
from relive.integrations.ray import RemoteBuffer, writer
from support.helpers import add_run


def is_named(name):
    return name in ray.util.list_named_actors()


def test_the_directory_and_a_shard_die_together_and_no_step_is_lost_or_repeated(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "WAIT_PER_SHARD", -1)  # each add sends the step before it
    monkeypatch.setattr(writer.Sender, "send_if_due", lambda _: None)
    buffer = RemoteBuffer(12, name="phoenix", seed=0)
    found, directory = RemoteBuffer.find("phoenix"), ray.get_actor("phoenix")
    add_run(buffer, range(20), end="terminated")
    buffer.flush()
    early = found.writer()
    add_run(early, [20, 21])  # the first is sent, and its reply is never read
    wait_until(lambda: found.stats().added == 21)
    found.sample(5)
    late_save = ray.get(directory.number_save.remote())
    with monkeypatch.context() as patch:  # as if `early` were in another process
        patch.setattr("relive.integrations.ray.buffer.flush_writers_of", lambda _: None)
        buffer.save(tmp_path)
    assert not ray.get(directory.saved.remote(late_save, "a folder that is gone"))

    kill(directory)
    with stopped(buffer, 0, then=signal.SIGKILL):
        del early  # it sends both steps, and the checkpoint holds the first
    with pytest.warns(relive.ReliveWarning, match="shard 0 died, losing at least 0 steps.* from"):
        wait_until(lambda: found.stats().added >= 22)
    with found.writer() as later:  # with an earlier writer's id, its steps would be skipped
        with pytest.raises(relive.SchemaError, match=r"obs: expected shape \(\), got \(2,\)"):
            later.add([0.0, 0.0], 0, 0, [0.0, 0.0], False, False)
        add_run(later, [22, 23])
    stats = found.stats()
    assert (stats.added, stats.sampled, stats.restarts) == (24, 5, 1)
    assert sorted(set(found.sample(200).reward)) == list(range(12, 24))
    assert RemoteBuffer.find("phoenix").schema == relive.Schema.from_example(0.0, 0)

    starts = [ray.get(directory.register_start.remote(0, "one token"))[0] for _ in range(2)]
    assert starts == [2, 2]

    record = ask(directory, lambda directory: directory._file)
    assert record.exists()
    del buffer
    wait_until(lambda: not is_named("phoenix"))
    with RemoteBuffer.load(tmp_path) as loaded:
        add_run(loaded, [30])  # its writers are new, whatever their ids
        assert loaded.stats().added == 22
        records = record, ask(loaded._cluster.directory, lambda directory: directory._file)
    wait_until(lambda: not any(record.exists() for record in records))  # dropped, and closed
