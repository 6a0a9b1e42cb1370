"""The kernel trusts nothing that Python hands it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relive import _kernel

F32, BOOL = np.dtype("f4"), np.dtype("?")
HEADER = _kernel.HEADER_BYTES
TYPES = [(F32, ()), (F32, (2,)), (BOOL, ()), (BOOL, ())]
PATTERNS = ((), 1, 0, (), 2, 3, {})


STACKED = {
    "row_bytes": HEADER + 32,
    "columns": [(HEADER, 4), (HEADER + 4, 12), (HEADER + 16, 12)],
    "frame_fields": [(1, 2, 1, 1, 8)],
}


def store(capacity=4, sampler=None, seed=(1, 2, 3, 4), **changes):
    row_format = {
        "row_bytes": HEADER + 16,
        "columns": [(HEADER, 4), (HEADER + 4, 8)],
        "inline_observations": [],
        "frame_fields": [],
        "compressed": False,
        "check_continuity": True,
    }
    row_format = _kernel.RowFormat(**row_format | changes)
    return _kernel.Store({}, capacity, row_format, sampler or _kernel.uniform(True), seed)


def catalogue(firsts, lengths, evicted=0):
    _kernel.Catalogue().replace_lowest(evicted, np.zeros(2), np.int64(firsts), np.int64(lengths))


def snapshot(own=None):
    return _kernel.Snapshot(store(), own, [], 0, False, False)


def write_frames(start=0, size=8, count=1):
    frames = np.zeros(8, np.uint8), np.int64([start] * count), np.int64([size] * count)
    arrays = np.float32([0]), frames, frames, np.bool_([0]), np.bool_([0])
    return _kernel.write(_kernel.Streams(store(**STACKED)), 1, arrays, np.int64([0]), None)


def one_step(action=8):
    return tuple(np.zeros(size, np.uint8) for size in (4, action, 1, 1))


def write(count=1, action=8, streams=1, priorities=None, breaks=None):
    own, numbers = _kernel.Streams(store()), np.zeros(streams, np.int64)
    return _kernel.write(own, count, one_step(action), numbers, priorities, breaks)


def fast_writer(types=TYPES, patterns=PATTERNS):
    return _kernel.FastWriter(_kernel.Streams(store()), types, patterns)


def restore(slot=0, stream=0, marks=1, priorities=None, kept=0, usage=None):
    restorer, flags = _kernel.Restorer(restored := store(), 7, slot), np.ones(marks, bool)
    restorer.append(
        1, one_step(), np.int64([stream]), flags, flags * np.uint8(8), priorities, usage
    )
    restorer.finish([(kept, 0, False)], _kernel.ResumeState())
    return restored


def join_frames(count=1, number=0, depth=1):
    return _kernel.join_frames(np.zeros(8, np.uint8), count, np.int64([number]), 1, depth, 8)


def discounted_sums(start=0, steps=1, width=1):
    return _kernel.discounted_sums(np.ones(2), width, np.int64([start]), np.int64([steps]), 0.5)


def never_built(kind):
    return kind.__new__(kind)


def stacked(*field):
    return store(**STACKED | {"frame_fields": [field]})


def reader(column=1, dtype=F32, shape=(2,), pattern=0, offsets=None):
    rows = _kernel.RowSet.FIRST if offsets is None else _kernel.RowSet.OFFSET
    output = rows, _kernel.OutputKind.COLUMN, column, dtype, shape, 0
    lists = [(_kernel.Timeline.FROM_OBS, values) for values in offsets or ()]
    return _kernel.Reader(store(), [output], pattern, lists)


def selection(*ids):
    return _kernel.Selection(restore(), np.int64(ids), (1, 2, 3, 4))


def test_the_unspoilt_calls_work():
    assert write() == write_frames() == 0
    assert reader().read(np.zeros(0, np.int64), 1, 1.0, 0.0, None).shape == (0, 2)
    assert restore().ids().tolist() == [7]
    assert len(join_frames()) == 8


def sequences(burn_in, length):
    return reader().read(1, 1, 1.0, 0.0, _kernel.SequenceShape(burn_in, length, False, True, False))


def update(column, size, **row_format):
    return store(**row_format).update(np.int64([-1]), [(column, np.zeros(size, np.uint8))])


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("capacity 0 is out of range", lambda: store(capacity=0)),
        ("capacity .* is out of range", lambda: store(capacity=2**40)),
        ("outside the row", lambda: store(row_bytes=HEADER + 8)),
        ("a row can't have", lambda: store(row_bytes=2**63)),
        ("first column must be the reward", lambda: store(columns=[])),
        ("overlaps another", lambda: store(columns=[(HEADER, 4), (0, 4)])),
        ("outside the row", lambda: store(columns=[(HEADER, 4), (HEADER + 4, 2**64 - 8)])),
        ("paired columns don't match", lambda: store(inline_observations=[(0, 1)])),
        ("there is no column 5", lambda: store(inline_observations=[(5, 5)])),
        ("stack's columns don't match", lambda: stacked(1, 2, 1, 2, 8)),
        ("stack's columns don't match", lambda: stacked(1, 1, 1, 1, 8)),
        ("stack's size is out of range", lambda: stacked(1, 2, 2**40, 1, 2**40)),
        ("observations can't be rewritten", lambda: update(1, 12, **STACKED)),
        (
            "dictionary's size",
            lambda: store(**STACKED, compressed=True).prepend_to_dictionary(0, b"?"),
        ),
        ("there is no dictionary 0", lambda: store().dictionary(0)),
        ("outside the rewards", lambda: discounted_sums(start=1, steps=2)),
        ("outside the rewards", lambda: discounted_sums(start=-1)),
        ("a start and a length", lambda: discounted_sums(width=0)),
        ("lies outside its array", lambda: write_frames(start=1)),
        ("lies outside its array", lambda: write_frames(start=-1)),
        ("can't have 7 bytes", lambda: write_frames(size=7)),
        ("a stack lacks frames", lambda: write_frames(count=2)),
        ("frame 1 is out of range", lambda: join_frames(number=1)),
        ("array of 16 bytes", lambda: join_frames(count=2, number=1)),
        ("stack's size is out of range", lambda: join_frames(depth=0)),
        ("must not be all zeros", lambda: store(seed=[0] * 4)),
        ("alpha", lambda: store(sampler=_kernel.proportional(np.nan, 0, 0, False))),
        ("can't drop before id 1", lambda: store().drop_before(1)),
        ("has no priorities", lambda: store().priorities(np.zeros(1, np.int64))),
        ("don't match the store's columns", lambda: fast_writer(TYPES[1:])),
        ("a field's size is off", lambda: fast_writer(TYPES[::-1])),
        ("leaf 9 is out of range", lambda: fast_writer(patterns=(9, *PATTERNS[1:]))),
        ("malformed call", lambda: fast_writer().try_add(1)),
        (
            "malformed call",
            lambda: never_built(_kernel.FastWriter).try_add(*[0] * 9),
        ),
        ("array of 8 bytes", lambda: write(count=2)),
        ("too many steps", lambda: write(count=2**62 + 1)),
        ("array of 8 bytes", lambda: write(action=7)),
        ("differ in length", lambda: write(streams=0)),
        ("has no priorities", lambda: write(priorities=np.ones(1))),
        ("array of 1 bytes", lambda: write(breaks=np.ones(2, bool))),
        ("can't start at id", lambda: restore(slot=4)),
        ("can't start at id", lambda: _kernel.Restorer(restore(), 0, 0)),
        ("stream: expected a number from 0 to 3", lambda: restore(stream=4)),
        ("array of 1 bytes", lambda: restore(marks=0)),
        ("differ in length", lambda: restore(priorities=np.ones(2, np.int64))),
        ("has no priorities", lambda: restore(priorities=np.ones(1, np.int64))),
        ("stream .* is out of range", lambda: restore(kept=2**40)),
        ("another store", lambda: snapshot(_kernel.Streams(store()))),
        ("two pieces overlap", lambda: catalogue([0, 1], [2, 1])),
        ("place or length is out of range", lambda: catalogue([0, 2**63 - 1], [1, 1])),
        ("differ in length", lambda: catalogue([0], [1, 1])),
        ("there aren't 1 pieces", lambda: catalogue([0, 1], [1, 1], evicted=1)),
        ("can't move there", lambda: _kernel.Catalogue().move_oldest(1, 0)),
        ("left to read", lambda: snapshot().steps(0, 1, 9, [], None)),
        ("left to read", lambda: snapshot().rows(np.int64([2**63 - 1]), [])),
        ("left to read", lambda: snapshot().measure(-1, 0, _kernel.LogExporter())),
        ("left to read", lambda: snapshot().release_before(1)),
        ("has no priorities", lambda: snapshot().priorities(0, 0)),
        ("there is no column 2", lambda: snapshot().steps(0, 0, 9, [2], None)),
        ("contiguous array", lambda: _kernel.write_pieces(None, [(np.zeros(4)[::2], 0, 0)])),
        ("there is no column 2", lambda: reader(column=2)),
        ("an output's size is off", lambda: reader(shape=(3,))),
        ("an axis is out of range", lambda: reader(shape=(-2, -1))),
        ("numeric dtype", lambda: reader(dtype=np.dtype(object), shape=())),
        ("leaf 1 is out of range", lambda: reader(pattern=1)),
        ("int64 array", lambda: reader().read(np.zeros(1, np.int32), 1, 1.0, 0.0, None)),
        ("past the limit", lambda: reader().read(2**63, 1, 1.0, 0.0, None)),
        ("length is out of range", lambda: sequences(2**32 - 1, 1)),
        ("length is out of range", lambda: sequences(0, 0)),
        ("there is no column 2", lambda: update(2, 8)),
        ("array of 8 bytes", lambda: update(1, 7)),
        ("differ in length", lambda: restore(usage=np.ones(2, np.int64))),
        ("no such list of offsets", lambda: reader(offsets=[])),
        ("offsets are out of range", lambda: reader(offsets=[[]])),
        ("must ascend", lambda: selection(7, 7)),
        ("id 8 was never issued", lambda: selection(7, 8)),
        ("another store's selection", lambda: reader().read(selection(7), 1, 1.0, 0.0, None)),
        (
            "expected a draw",
            lambda: _kernel.pick_episodes(store(), np.int64([0]), False, False, 9, True),
        ),
        ("differ in length", lambda: _kernel.shift(restore(), np.int64([7]), np.int64([]))),
        ("id 8 was never issued", lambda: restore().retire(np.int64([8]))),
        ("steps must be positive", lambda: store(sampler=_kernel.per_episode(0))),
    ],
)
def test_a_malformed_call_is_an_exception(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


def test_rows_are_joined_as_if_the_parts_lay_end_to_end():
    parts = [
        {"a": (np.arange(6).reshape(3, 2),), "b": np.float32([0, 1, 2]), "only here": np.ones(3)},
        {"a": (np.arange(6, 10).reshape(2, 2),), "b": np.float32([3, 4])},
    ]
    joined = _kernel.join_rows(parts, np.int64([4, 0, 3, 0]))
    assert list(joined) == ["a", "b"]
    assert joined["a"][0].tolist() == [[8, 9], [0, 1], [6, 7], [0, 1]]
    assert joined["b"].tolist() == [4, 0, 3, 0]
    assert _kernel.join_rows([{"text": np.array(["a"], object)}], np.int64([0])) is None


@pytest.mark.parametrize(
    ("second", "rows", "message"),
    [
        (np.zeros(2), [5], "out of range"),
        (np.zeros(2), [-1], "out of range"),
        (np.zeros(2, np.float32), [0], "bytes"),
        (np.zeros((2, 2)), [0], "bytes"),
    ],
)
def test_a_join_checks_its_rows_and_parts(second, rows, message):
    with pytest.raises(ValueError, match=message):
        _kernel.join_rows([np.zeros(3), second], np.int64(rows))


@given(
    mask=st.lists(st.booleans(), min_size=1, max_size=9), row=st.sampled_from([(), (3,), (2, 40)])
)
def test_rows_are_put_in_place_as_numpy_would(mask, row):
    mask = np.array(mask)
    old, new = np.random.default_rng(0).random((2, len(mask), *row), np.float32)
    copied, put, expected = old.copy(), old.copy(), old.copy()
    expected[mask] = new[mask]
    unfit = [new[mask].astype("d"), new[mask][..., None], np.concatenate([new, new]), None]
    for values in [*unfit, new[mask] * np.inf] if mask.any() else unfit:
        assert not _kernel.put_rewards(put, mask, values)
    assert (put == old).all()
    assert _kernel.copy_rows(copied, mask, new)
    assert _kernel.put_rewards(put, mask, new[mask])
    assert (copied == expected).all()
    assert (put == expected).all()
