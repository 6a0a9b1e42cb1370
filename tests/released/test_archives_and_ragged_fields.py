"""What commit 6ed8fcf was the first to write. Only the public API may be used to tell."""

import pickle

import numpy as np
import pytest

import relive
from support import releases as release
from support.archives import episode, kept, total_reward
from support.helpers import add_run, assert_same, filled, varying_buffer
from support.releases import LATER, unpickled


@pytest.fixture(params=["as released", "pickled again"])
def load(request):
    if request.param == "as released":
        return lambda name: unpickled(LATER, name)
    return lambda name: pickle.loads(pickle.dumps(unpickled(LATER, name)))


def assert_collects_on(archive, buffer):
    assert (type(archive), archive.capacity, archive.scores().tolist()) == (
        relive.Archive,
        6,
        [3, 7],
    )
    assert kept(archive) == [[0, 1], [10, 11]]
    assert archive.sample(8) == release.collecting_archive()[0].sample(8)
    assert archive.collect(buffer) == 0  # it knows which episodes it has seen
    add_run(buffer, [6], start=21, end="terminated")
    assert archive.collect(buffer) == 1
    assert kept(archive) == [[0, 1], [10, 11], [20, 21]]
    assert archive.scores().tolist() == [3, 7, 11]


def test_a_pickled_archive_and_the_buffer_that_it_collects_from(load):
    assert_collects_on(*load("archive"))


def test_a_saved_archive_and_the_buffer_that_it_collects_from():
    archive = relive.Archive.load(LATER / "archive.relive", score=total_reward)
    assert_collects_on(archive, relive.Buffer.load(LATER / "collected.relive"))


def test_an_empty_archive_keeps_its_options(load):
    archive, twin = load("archive-empty"), relive.Archive(5, piece=2, seed=1)
    assert (len(archive), archive.capacity, archive.schema) == (0, 5, None)
    for one in (archive, twin):
        one.offer(episode(0, 9))
    assert max(map(len, kept(archive))) == 2
    assert (kept(archive), archive.scores().tolist()) == (kept(twin), twin.scores().tolist())


def test_a_mixture_with_an_archive_and_a_member_to_skip(load):
    mixture, archive = load("mixture-with-an-archive")
    batch = mixture.sample(6)
    assert batch == release.mixture_with_an_archive()[0].sample(6)
    assert (batch.id - 2**30).tolist() == [0, 1, 7, 6, 9, 3]
    assert (batch.reward >= 100).tolist() == (batch.source == 1).tolist()
    assert mixture.update(batch.id, reward=np.full(6, -1)) == 6
    assert -1 in archive.sample_episodes(1)[0].reward


def test_a_buffer_with_ragged_fields_and_text(load):
    buffer, twin = load("buffer-ragged"), release.drawn_from(varying_buffer())
    assert (buffer.schema, buffer.ids().tolist()) == (twin.schema, list(range(7, 19)))
    assert buffer.get(buffer.ids()) == twin.get(twin.ids())
    assert buffer.get(16).obs["mission"].tolist() == ["go to \0éé"]
    assert buffer.sample(8) == twin.sample(8)


def test_a_batch_with_ragged_fields_and_text(load):
    batch = load("batch-ragged")
    assert batch == varying_buffer().get_sequences([9, 16], 2)
    assert type(batch.action) is relive.Ragged
    assert batch.id.tolist() == [[9, 11], [16, 18]]


def test_a_schema_with_a_namedtuple_a_ragged_field_and_text(load):
    schema = load("schema-named")
    assert schema == release.named_schema()
    buffer = relive.Buffer(2, schema=schema)
    obs = {"pose": release.Pose(2.0, 3), "cloud": np.ones((4, 3))}
    buffer.add(obs, "left", 0, obs, False, False)
    assert_same(buffer.get(0).obs["pose"], (np.float32([2]), np.int64([3])))
    assert buffer.get(0).obs["cloud"].values.shape == (4, 3)
    assert buffer.get(0).action.tolist() == ["left"]


def test_the_checkpoint_of_a_shared_and_limited_buffer():
    buffer = relive.Buffer.load(LATER / "shared-and-limited.relive")
    assert buffer.sample(64) == filled(5).sample(64)
