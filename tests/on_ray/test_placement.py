"""The memory that shards reserve. None of it is ever touched."""

import numpy as np
import pytest
import ray
from ray._private import state
from remote_helpers import kill, wait_until

import relive
from relive.integrations._internal import bytes_when_full
from relive.integrations.ray import RemoteBuffer, cluster, placement
from relive.integrations.ray.shard import shard_file
from support.helpers import add_run

OBS = np.zeros((4, 1000), np.float32)
SCHEMA = relive.Schema.from_example(OBS, 0)

# A shard that is larger than the machine's free memory says so.
pytestmark = pytest.mark.filterwarnings("ignore:.*when full:relive.ReliveWarning")


def free():
    return ray.available_resources().get("memory", 0)


@pytest.mark.parametrize(
    "options", [{}, {"frame_stack": 4}, {"frame_stack": 4, "sampler": relive.Prioritized()}]
)
def test_the_size_of_a_full_shard_is_known_from_its_schema(options):
    options = {"capacity": 4000, "schema": SCHEMA, **options}
    buffer, frames = relive.Buffer(**options), np.arange(4, dtype=np.float32)[:, None] + OBS
    for t in range(5000):
        buffer.add(frames + t, 0, 0, frames + t + 1, False, False)
    assert bytes_when_full(options) == pytest.approx(buffer.nbytes, rel=0.1)


def test_shards_reserve_their_memory_and_one_without_room_is_an_error(monkeypatch):
    monkeypatch.setattr(placement, "SECONDS_TO_FIND_ROOM", 1)
    total = ray.cluster_resources()["memory"]
    capacity = int(0.6 * total / OBS.nbytes)
    with pytest.raises(MemoryError, match=r"2 shard\(s\) can't be placed: .* Lower the capacity"):
        RemoteBuffer(2 * capacity, shards=2, schema=SCHEMA)

    with RemoteBuffer(capacity, schema=SCHEMA) as buffer:
        wait_until(lambda: 0.35 * total < free() <= 0.4 * total)
        # Another actor waits for the shard's memory, and gets it when the shard dies.
        other = ray.remote(num_cpus=0, memory=int(0.5 * total))(type("Other", (), {})).remote()
        wait_until(lambda: state.actors(other._actor_id.hex()).get("State") == "PENDING_CREATION")
        kill(buffer._cluster.shards[0])
        ray.get(other.__ray_ready__.remote(), timeout=60)
        monkeypatch.setattr(cluster, "SECONDS_BETWEEN_CHECKS", 0.05)
        with pytest.raises(MemoryError, match=r"shard 0 is down, .* a shard needs .* GB"):
            len(buffer)
        monkeypatch.undo()
        ray.kill(other)
        with pytest.warns(relive.ReliveWarning, match="shard 0 died"):
            assert len(buffer) == 0


def test_room_that_is_taken_before_a_shard_starts_is_an_error_too(monkeypatch):
    capacity = int(1.1 * ray.cluster_resources()["memory"] / OBS.nbytes)
    answers = iter([True, False])
    monkeypatch.setattr(placement, "has_room", lambda *_: next(answers))
    monkeypatch.setattr(placement, "SECONDS_TO_START", 0.5)
    with pytest.raises(MemoryError, match=r"1 shard\(s\) can't be placed"):
        RemoteBuffer(capacity, schema=SCHEMA, name="too late")
    assert "too late" not in ray.util.list_named_actors()


def test_a_save_opens_where_its_steps_fit_and_its_capacity_does_not(tmp_path):
    capacity = int(1.1 * ray.cluster_resources()["memory"] / OBS.nbytes)
    local = relive.Buffer(capacity)
    add_run(local, [1], extra=OBS)
    (folder := tmp_path / "save-000000000-1-shards").mkdir()
    local.save(shard_file(folder, 0))
    with RemoteBuffer.load(tmp_path) as buffer:
        assert (len(buffer), buffer.capacity) == (1, capacity)
