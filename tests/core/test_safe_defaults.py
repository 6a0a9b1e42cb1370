"""What would silently lose data, or give wrong rows, is done rightly or refused."""

import copy
import pickle

import numpy as np
import pytest
import torch

import relive
from support.devices import DEVICE
from support.helpers import add_run, assert_frequencies, assert_same, filled, varying_buffer


@pytest.mark.parametrize("place", [{}, {"device": DEVICE}])
def test_a_buffer_that_must_not_evict_refuses_a_whole_add_and_changes_nothing(place):
    buffer, rows = filled(3, 5, when_full="raise", **place), np.zeros(3, np.float32)
    before = buffer.stats(), buffer.get(buffer.ids())
    with pytest.raises(relive.BufferFull, match=r'holds 3 of 5 .* adding 3 .* when_full="evict"'):
        buffer.extend(rows, [0] * 3, rows, rows, rows, rows)
    assert (buffer.stats(), buffer.get(buffer.ids())) == before
    add_run(buffer, [1, 2])
    with pytest.raises(relive.BufferFull, match="larger capacity="):
        add_run(buffer.writer(), [3])
    buffer.drop_before(1)
    assert add_run(buffer, [3]) == [5]


def test_when_full_is_checked_and_has_no_place_in_an_archive():
    with pytest.raises(ValueError, match="when_full must be one of 'evict', 'raise'"):
        relive.Buffer(3, when_full="drop")
    with pytest.raises(TypeError, match="an archive takes no when_full="):
        relive.Archive(3, when_full="raise")


def test_an_archive_is_not_opened_in_place(tmp_path):
    relive.Archive(3).save(tmp_path / "a")
    with pytest.raises(TypeError, match="an archive takes no in_place="):
        relive.Archive.load(tmp_path / "a", in_place=True)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_abandoned_episode_is_cut_until_an_update_ends_it(ending):
    buffer = relive.Buffer(9, seed=0)
    writer = buffer.writer()
    add_run(writer, [1, 1], stream=0)
    add_run(writer, [2, 2], stream=1)
    writer.end_episode(1)
    writer.close() if ending == "close" else (writer := None)
    assert buffer.episodes().total_reward.tolist() == [4]
    assert buffer.get(0, n_step=9, gamma=1).discount.tolist() == [1]  # it still bootstraps
    assert copy.deepcopy(buffer).num_episodes == 1
    buffer.update(1, terminated=True)
    assert buffer.episodes().total_reward.tolist() == [2, 4]


@pytest.mark.parametrize(
    "sampler", [relive.Prioritized(alpha=1), relive.Prioritized(alpha=1, eps=0)]
)
def test_small_errors_starve_no_new_step_while_older_ones_are_untouched(sampler):
    buffer = filled(4, 8, sampler=sampler)
    buffer.update_priorities([0, 1], [0, 0])
    add_run(buffer, [0] * 2)
    assert_frequencies(buffer.sample(400).id, dict.fromkeys(range(2, 6), 1))

    buffer.update_priorities([2, 3], [0.5, 0.25])  # now no step holds a first priority
    assert buffer.priorities(add_run(buffer, [0])) == pytest.approx([0.5], abs=1e-5)


def test_no_step_inherits_a_priority_of_zero():
    buffer = filled(2, 4, sampler=relive.Prioritized(eps=0))
    buffer.update_priorities([0, 1], [0, 0])
    assert buffer.priorities(add_run(buffer, [0] * 5)[-4:]).tolist() == [1] * 4


def test_a_sampler_s_subclass_is_refused_before_it_can_spoil_a_checkpoint():
    class Tuned(relive.Prioritized):
        pass

    with pytest.raises(TypeError, match="Tuned derives from a sampler"):
        relive.Buffer(3, sampler=Tuned())


@pytest.mark.parametrize("shape", [(1, 4), (4, 1), (1, 1, 4), (1,), (1, 1)])
def test_the_shape_of_the_ids_leads_even_where_an_axis_is_1(shape):
    buffer = varying_buffer()
    ids = buffer.ids()[: np.prod(shape)].reshape(shape)
    batch, sequences = buffer.get(ids), buffer.get_sequences(ids, 3)
    assert batch.reward.shape == batch.action.shape == batch.note.shape == shape
    assert (sequences.reward.shape, sequences.anchor_id.shape) == ((*shape, 3), shape)
    assert buffer.get(ids.flat[0]).reward.shape == (1,)


def test_a_python_float_in_an_extra_keeps_all_its_digits():
    buffer, when = relive.Buffer(9), 1_800_000_000.125
    buffer.add(0.5, 0.5, 0.5, 0.5, True, False, at=when, span={"ends": [when, when + 1]})
    buffer.add_batch([0], [0], [0], [0], [1], [0], at=[when + 2], span={"ends": [[0, 0]]})
    batch = buffer.get([0, 1])
    assert (batch.at - when).tolist() == [0, 2]
    assert (batch.span["ends"][0] - when).tolist() == [0, 1]
    assert batch.obs.dtype == batch.action.dtype == np.float32
    assert relive.Schema.from_example(0.0, 0.0, at=np.float32(0)).fields["at"].dtype == np.float32


@pytest.mark.parametrize("kind", [lambda batch: batch, relive.Batch.to_torch])
def test_an_ellipsis_stands_for_rows_or_time_and_never_for_features(kind):
    buffer = relive.Buffer(9, seed=0)
    for t in range(9):
        buffer.add([t] * 5, 0, t, [t + 1] * 5, False, False)
    batch = kind(buffer.sample_sequences(3, 6) | {"state": np.ones((3, 4))})
    assert batch[..., 2:] == batch[:, 2:] == batch[:, 2:, ...]
    assert batch[1:, ...] == batch[1:]
    assert (batch[..., 2:].obs.shape, batch[..., 2:].state.shape) == ((3, 4, 5), (3, 4))
    for index in (None, (None, 0), (0, 0, 0), (..., ...), batch.valid):
        with pytest.raises(IndexError, match="one index for its rows"):
            batch[index]
    with pytest.raises(IndexError, match="one index for its rows"):
        kind(buffer.sample(3))[..., 2:]

    grouped = kind(buffer.get_sequences(np.arange(6).reshape(2, 3), 4))
    assert_same(grouped[:, 1:].anchor_id, grouped.anchor_id[:, 1:])
    assert (grouped[..., 1:].obs.shape, grouped[..., 1:].weight.shape) == ((2, 3, 3, 5), (2, 3))


class Windowed(relive.Buffer):
    __slots__ = ("seen",)

    def __init__(self, window):
        super().__init__(10 * window)
        self.window, self.seen = window, [self]


class Named(relive.Archive):
    pass


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_copy_of_a_subclass_keeps_its_attributes(copied):
    buffer, archive = Windowed(7), Named(9)
    add_run(buffer, [1, 2], end="terminated")
    archive.collect(buffer)
    archive.name = "best"
    twin, kept = copied(buffer), copied(archive)
    assert (type(twin), twin.window, twin.capacity, len(twin)) == (Windowed, 7, 70, 2)
    assert twin.seen[0] is twin
    assert (type(kept), kept.name, len(kept)) == (Named, "best", 2)


def test_idle_writers_of_compressed_frames_hold_little_and_that_is_counted():
    buffer = relive.Buffer(10_000, frame_stack=4, compress=True)
    frames, writers = np.zeros((4, 84, 84), np.uint8), []
    for _ in range(2000):
        writers.append(buffer.writer())
        writers[-1].add(frames, 0, 0, frames, False, False)
    held = buffer.nbytes
    writers.clear()
    assert 15 << 20 < held - buffer.nbytes <= 16 << 20
    assert torch.equal(buffer.get(0).to_torch().obs[0], torch.from_numpy(frames))
