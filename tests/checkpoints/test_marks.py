"""Checkpoints of last rows, flags in mid-episode, retirements, uses and rewritten items."""

import io

import numpy as np
import pytest

import relive
from support.helpers import assert_same, filled, marked_history
from support.paths import DATA


def everything(buffer):
    stats = buffer.stats()
    steps = buffer.get(buffer.ids(), n_step=3, gamma=0.5)
    return dict(steps), buffer.select(buffer.ids()).ids(), stats.sampled, stats.drawable


@pytest.mark.parametrize("name", ["version-3-marked.relive", "folder-2-marked"])
def test_the_first_files_of_these_versions_open_whole(name, tmp_path):
    loaded, expected = relive.Buffer.load(DATA / name), marked_history(tmp_path / "twin")
    assert_same(everything(loaded), everything(expected))
    assert loaded.sample(4) == expected.sample(4)


def test_a_buffer_without_marks_saves_no_columns_for_them(tmp_path):
    filled(9).save(tmp_path / "a")
    with np.load(io.BytesIO((tmp_path / "a").read_bytes())) as file:
        assert not {"uses", "is_retired", "lacks_next_obs"} & set(file)


def test_a_load_may_change_max_uses(tmp_path):
    buffer = filled(12, 8, max_uses=2, sampler=relive.Oldest())
    for size in (3, 1):
        buffer.sample(size)
    buffer.retire(11)
    buffer.save(path := tmp_path / "a")
    for overrides, first in [({}, 5), ({"max_uses": 1}, 7), ({"max_uses": None}, 4)]:
        loaded = relive.Buffer.load(path, **overrides)
        assert loaded.select(loaded.ids()).ids().tolist() == list(range(first, 11))


def test_a_rewritten_item_leaves_the_segments_before_it(tmp_path):
    buffer, folder, segments = relive.Buffer(99, ragged=["action"]), tmp_path / "run", []
    for t in range(3):
        buffer.add(t, [t], 0, t + 1, False, False)
        buffer.save(folder, incremental=True)
        segments += set(folder.glob("*steps")) - set(segments)
    buffer.update(1, action=[7, 8, 9])
    buffer.save(folder, incremental=True)
    assert [segment.exists() for segment in segments] == [True, False, False]
    assert relive.Buffer.load(folder).column("action").values.tolist() == [0, 7, 8, 9, 2]
