"""The kernel trusts nothing that Python hands it."""

import numpy as np
import pytest

from relive import _kernel

F32, BOOL = np.dtype("f4"), np.dtype("?")
HEADER = _kernel.HEADER_BYTES
TYPES = [(F32, ()), (F32, (2,)), (BOOL, ()), (BOOL, ())]
PATTERNS = ((), 1, 0, (), 2, 3, {})


def store(**changes):
    options = {
        "file_for": lambda name: -1,
        "capacity": 4,
        "row_bytes": HEADER + 16,
        "columns": [(HEADER, 4), (HEADER + 4, 8)],
        "continuity": [],
        "sampler": _kernel.uniform(True),
        "seed": [1, 2, 3, 4],
    }
    return _kernel.Store(**options | changes)


def write(count=1, action=8, streams=1, priorities=None):
    leaves = [np.zeros(size, np.uint8) for size in (4, action, 1, 1)]
    writer = _kernel.Writer(store(), TYPES, PATTERNS)
    return writer.write(count, leaves, np.zeros(streams, np.int64), priorities)


def reader(column=1, dtype=F32, shape=(2,), pattern=0):
    output = _kernel.Rows.FIRST, _kernel.Quantity.COLUMN, column, dtype, shape
    return _kernel.Reader(store(), [output], pattern)


def test_the_unspoilt_calls_work():
    assert write() == 0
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
        lambda: store(continuity=[(0, 1)]),
        lambda: store(continuity=[(5, 5)]),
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
