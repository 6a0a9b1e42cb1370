"""`extend_from`: merging, filtering and resizing."""

from functools import partial

import numpy as np
import pytest

import relive
from support.drawing import STORED, add_steps, episode_of, episodic, without
from support.helpers import add_run, assert_same, varied_buffer, varying_buffer


def contents(buffer, ids):
    """All that shows of these steps, of their flags and of the links between them."""
    windows = without(buffer.get(ids, n_step=4, gamma=0.5), "id", "probability", "uses")
    return windows | {"place": buffer.locate(ids)[1:]}


FRAMES = {"frame_stack": {"pixels": 3}}


@pytest.mark.parametrize("at_once", [1, 4 << 20])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (episodic, {}),
        (varied_buffer, {}),
        (varied_buffer, FRAMES | {"compress": True}),
        (partial(varied_buffer, compress=True), FRAMES),
        (partial(varied_buffer, frame_stack=None), FRAMES),
        (varying_buffer, {}),
    ],
)
def test_a_copy_reads_as_its_source_does(make, options, at_once, monkeypatch):
    monkeypatch.setattr("relive._core.copying.COPIED_AT_ONCE", at_once)
    source, target = make(), relive.Buffer(70, **options)
    before = source.stats()
    for copy in range(3):  # on past a wrap
        ids = target.extend_from(source)
        assert ids.tolist() == list(range(copy * len(source), (copy + 1) * len(source)))
        assert_same(contents(target, ids), contents(source, source.ids()))
        whole = target.episodes().first_id
        assert_same(whole[whole >= ids[0]] - ids[0], source.episodes().first_id - source.ids()[0])
    assert (target.schema, source.stats()) == (source.schema, before)
    assert target.stats().breaks == 0


@pytest.mark.parametrize(("home", "away"), [("cpu", None), (None, "cpu"), ("cpu", "cpu")])
def test_steps_go_to_and_from_a_device(home, away):
    source, target = episodic(device=home), relive.Buffer(60, device=away)
    ids = target.extend_from(source, task=3)
    copies = contents(target, ids)
    assert copies.pop("task").tolist() == target.column("task").tolist() == [3] * 60
    assert_same(copies, contents(episodic(), STORED))


def test_a_smaller_buffer_keeps_the_newest_steps():
    source, target = episodic(), relive.Buffer(25)
    assert len(target.extend_from(source)) == 60
    assert target.column("action").tolist() == list(range(75, 100))
    assert target.num_episodes == 4


def test_a_part_of_an_episode_becomes_a_cut_one():
    source, target = episodic(), relive.Buffer(60)
    ids = target.extend_from(source.select([*episode_of(51), 60, 62, 66, 68, 70]))
    windows = target.get(ids, n_step=9, gamma=1)
    assert windows.steps.tolist() == [5, 4, 3, 2, 1, 2, 1, 2, 1, 1]
    assert windows.next_obs.tolist() == [61] * 5 + [64, 64, 70, 70, 72]
    assert windows.discount.tolist() == [0] * 5 + [1, 1, 0, 0, 1]
    assert target.episodes().first_id.tolist() == [0]


def test_copies_neither_join_nor_end_the_buffers_open_episode():
    source, target = relive.Buffer(9), relive.Buffer(9)
    add_run(source, [1, 1], start=2)
    add_run(target, [1, 1])
    target.extend_from(source)
    add_run(target, [1], start=2, end="terminated")
    assert [target.get_episode(id).id.tolist() for id in (0, 2)] == [[0, 1, 4], [2, 3]]


def test_flags_in_mid_episode_and_last_rows_are_kept():
    source, target = episodic(), relive.Buffer(70)
    source.update([52, 63], terminated=[True, False], truncated=[False, True])
    source.add(0.0, 0, 0.0, 1.0, False, False)
    source.add(1.0, 0, 0.0, None, False, True)
    ids = target.extend_from(source)
    assert_same(contents(target, ids), contents(source, source.ids()))
    assert ids[-1] not in target.sample(1000).id


def test_retirements_are_kept_but_uses_and_priorities_start_afresh():
    options = {"sampler": relive.Prioritized(), "max_uses": 1}
    source, target = episodic(**options), relive.Buffer(200, **options)
    source.update_priorities(STORED, STORED)
    source.select([60, 61]).sample(2)
    source.retire(50)
    ids = target.extend_from(source)
    assert np.setdiff1d(ids, target.select(ids).ids()).tolist() == [10]
    assert not target.get(ids).uses.any()
    assert set(target.priorities(ids)) == {1}
    assert len(target.extend_from(source.select(STORED))) == 57


def test_each_keyword_is_an_extra_with_one_value():
    target = relive.Buffer(200, ragged=["tokens"])
    for task in 1, 2:
        extras = {"note": "é" * task, "tokens": np.arange(task), "pose": {"xy": [task, 0.5]}}
        target.extend_from(episodic(), task=task, **extras)
    steps = target.get([59, 60])
    assert (steps.task.tolist(), steps.note.tolist()) == ([1, 2], ["é", "éé"])
    assert [row.tolist() for row in steps.tokens] == [[0], [0, 1]]
    assert steps.pose["xy"].tolist() == [[1, 0.5], [2, 0.5]]
    ids = target.extend_from(target.select([0, 60]), task=7)  # replaces the source's
    assert (target.get(ids).task.tolist(), target.get(ids).note.tolist()) == ([7, 7], ["é", "éé"])


def tagged(**options):
    buffer = relive.Buffer(70, check_collection=False, **options)
    add_steps(buffer, 20, task=1)
    return buffer


@pytest.mark.parametrize(
    ("copy", "error", "cause"),
    [
        (lambda to: to.extend_from(episodic()), relive.SchemaError, "task.*as a keyword"),
        (lambda to: to.extend_from(tagged(), more=1), relive.SchemaError, "more"),
        (lambda to: to.extend_from(episodic(), task=0.5), relive.SchemaError, "task"),
        (lambda to: to.extend_from(episodic(), task=[1, 2]), relive.SchemaError, "task"),
        (lambda to: to.extend_from(tagged(), reward=1), relive.SchemaError, "only be extras"),
        (lambda to: to.extend_from(varied_buffer()), relive.SchemaError, "the source has"),
        (lambda to: to.extend_from(episodic(), task=1), relive.BufferFull, "20 of 70"),
        (lambda to: to.extend_from(relive.Mixture({"a": (to, 1)})), TypeError, "got Mixture"),
    ],
)
def test_a_refusal_changes_nothing(copy, error, cause):
    target = tagged(when_full="raise")
    before = target.stats()
    with pytest.raises(error, match=cause):
        copy(target)
    assert target.stats() == before


@pytest.mark.parametrize("name", ["priority", "stream", "id", "weight"])
def test_a_keyword_cannot_have_a_name_that_no_extra_can(name):
    target = relive.Buffer(9)
    with pytest.raises(relive.SchemaError, match=name):
        target.extend_from(episodic(), **{name: 1})
    assert target.schema is None


def test_a_buffer_cannot_evict_what_it_copies_from_itself():
    buffer = episodic()
    with pytest.raises(ValueError, match="being copied"):
        buffer.extend_from(buffer)
    assert buffer.stats().added == 100


def test_an_empty_source_adds_nothing():
    target = relive.Buffer(9)
    for source in relive.Buffer(5), episodic().select([]):
        assert_same(target.extend_from(source), np.int64([]))
