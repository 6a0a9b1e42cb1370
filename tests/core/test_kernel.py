"""The kernel trusts nothing that Python hands it."""

import numpy as np
import pytest

from relive import _kernel

F32, BOOL = np.dtype("f4"), np.dtype("?")
HEADER = _kernel.HEADER_BYTES
TYPES = [(F32, ()), (F32, (2,)), (BOOL, ()), (BOOL, ())]
PATTERNS = ((), 1, 0, (), 2, 3, {})


STACKED = {
    "row_bytes": HEADER + 32,
    "columns": [(HEADER, 4), (HEADER + 4, 12), (HEADER + 16, 12)],
    "channels": [(1, 2, 1, 1, 8)],
}


def store(capacity=4, sampler=None, seed=(1, 2, 3, 4), **changes):
    layout = {
        "row_bytes": HEADER + 16,
        "columns": [(HEADER, 4), (HEADER + 4, 8)],
        "small_leaves": [],
        "channels": [],
        "compressed": False,
        "check_continuity": True,
    }
    layout = _kernel.Layout(**layout | changes)
    return _kernel.Store({}, capacity, layout, sampler or _kernel.uniform(True), seed)


def write_frames(start=0, size=8, count=1):
    frames = np.zeros(8, np.uint8), np.int64([start] * count), np.int64([size] * count)
    leaves = [np.float32([0]), frames, frames, np.bool_([0]), np.bool_([0])]
    writer = _kernel.Writer(store(**STACKED), [*TYPES[:2], *TYPES[1:]], PATTERNS)
    return writer.write(1, leaves, np.int64([0]), None)


def write(count=1, action=8, streams=1, priorities=None):
    leaves = [np.zeros(size, np.uint8) for size in (4, action, 1, 1)]
    writer = _kernel.Writer(store(), TYPES, PATTERNS)
    return writer.write(count, leaves, np.zeros(streams, np.int64), priorities)


def reader(column=1, dtype=F32, shape=(2,), pattern=0):
    output = _kernel.Rows.FIRST, _kernel.Quantity.COLUMN, column, dtype, shape
    return _kernel.Reader(store(), [output], pattern)


def test_the_unspoilt_calls_work():
    assert write() == write_frames() == 0
    assert reader().read(np.zeros(0, np.int64), 1, 1.0, 0.0, None).shape == (0, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: store(capacity=0),
        lambda: store(capacity=2**40),
        lambda: store(row_bytes=HEADER + 8),
        lambda: store(row_bytes=2**63),
        lambda: store(columns=[]),
        lambda: store(columns=[(HEADER, 4), (0, 4)]),
        lambda: store(columns=[(HEADER, 4), (HEADER + 4, 2**64 - 8)]),
        lambda: store(small_leaves=[(0, 1)]),
        lambda: store(small_leaves=[(5, 5)]),
        lambda: store(**STACKED | {"channels": [(1, 2, 1, 2, 8)]}),
        lambda: store(**STACKED | {"channels": [(1, 1, 1, 1, 8)]}),
        lambda: store(**STACKED | {"channels": [(1, 2, 2**40, 1, 2**40)]}),
        lambda: store(**STACKED).update(np.int64([-1]), [(1, np.zeros(12, np.uint8))]),
        lambda: store(**STACKED).settle_dictionary(b"too long by far"),
        lambda: write_frames(start=1),
        lambda: write_frames(start=-1),
        lambda: write_frames(size=7),
        lambda: write_frames(count=2),
        lambda: _kernel.join_frames(np.zeros(8, np.uint8), 1, np.int64([1]), 1, 1, 8),
        lambda: _kernel.join_frames(np.zeros(8, np.uint8), 2, np.int64([1]), 1, 1, 8),
        lambda: _kernel.join_frames(np.zeros(8, np.uint8), 1, np.int64([0]), 1, 0, 8),
        lambda: store(seed=[0] * 4),
        lambda: store(sampler=_kernel.proportional(np.nan, 0, 0, False)),
        lambda: store().drop_before(1),
        lambda: store().priorities(np.zeros(1, np.int64)),
        lambda: _kernel.Writer(store(), TYPES[1:], PATTERNS),
        lambda: _kernel.Writer(store(), TYPES[::-1], PATTERNS),
        lambda: _kernel.Writer(store(), TYPES, (9, *PATTERNS[1:])),
        lambda: _kernel.Writer(store(), TYPES, PATTERNS).try_add(1),
        lambda: _kernel.Writer.__new__(_kernel.Writer).try_add(*[0] * 9),
        lambda: write(count=2),
        lambda: write(count=2**62 + 1),
        lambda: write(action=7),
        lambda: write(streams=0),
        lambda: write(priorities=np.ones(1)),
        lambda: reader(column=2),
        lambda: reader(shape=(3,)),
        lambda: reader(shape=(-2, -1)),
        lambda: reader(dtype=np.dtype(object), shape=()),
        lambda: reader(pattern=1),
        lambda: reader().read(np.zeros(1, np.int32), 1, 1.0, 0.0, None),
        lambda: reader().read(2**63, 1, 1.0, 0.0, None),
        lambda: reader().read(1, 1, 1.0, 0.0, _kernel.SequenceShape(2**32 - 1, 1, False, True)),
        lambda: reader().read(1, 1, 1.0, 0.0, _kernel.SequenceShape(0, 0, False, True)),
        lambda: store().update(np.int64([-1]), [(2, np.zeros(8, np.uint8))]),
        lambda: store().update(np.int64([-1]), [(1, np.zeros(7, np.uint8))]),
        lambda: store(sampler=_kernel.per_episode(0)),
    ],
)
def test_a_malformed_call_is_an_exception(call):
    with pytest.raises(ValueError):  # noqa: PT011
        call()
