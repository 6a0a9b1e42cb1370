"""Pretend CUDA streams. Work runs at once, and vector clocks say what CUDA would have ordered."""

import contextlib
import itertools
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch

DEVICE = torch.device("cuda", 0)

faults = []  # what could go wrong on a real device
waits = []  # the operations that have waited for the device
_host_clock = Counter()  # for each stream, how much of its work the host has waited for
_this_thread, _numbers = threading.local(), itertools.count()
_lock = threading.RLock()


class Stream:
    device = DEVICE

    def __init__(self, device=None):
        self.number, self.clock = next(_numbers), Counter()

    def record_event(self):
        with _lock:
            return self.clock.copy()

    def wait_event(self, clock):
        with _lock:
            self.clock |= clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def comes_after(self, number, tick):
        return max(self.clock[number], _host_clock[number]) >= tick


_default = Stream()


def current_stream(device=None):
    return getattr(_this_thread, "stream", _default)


def set_stream(stream):
    _this_thread.stream = stream


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen)
    try:
        yield
    finally:
        set_stream(before)


def wait_for_device(reason="synchronize"):
    waits.append(str(reason))
    with _lock:
        _host_clock.__ior__(current_stream().clock)


@dataclass
class _Memory:
    home: Stream  # where it was allocated, and will be used again once it is freed
    last_write: tuple[int, int]
    reads: dict[int, int] = field(default_factory=dict)
    recorded: set[int] = field(default_factory=set)


_memories = weakref.WeakKeyDictionary()  # by storage


def note_operation(name, read, written):
    """Takes the storages that an operation in the current stream reads, and writes or makes."""
    with _lock:
        now = current_stream()
        now.clock[now.number] += 1
        moment = now.number, now.clock[now.number]
        for storage in (*read, *written):
            if storage not in _memories:
                _memories[storage] = memory = _Memory(now, moment)
                weakref.finalize(storage, _check_freeing, memory).atexit = False
            if not now.comes_after(*_memories[storage].last_write):
                faults.append(f"{name} may run before another stream has written its input")
        for storage in written:
            memory = _memories[storage]
            if not all(now.comes_after(*earlier) for earlier in memory.reads.items()):
                faults.append(f"{name} may overwrite what another stream is still reading")
            memory.last_write = moment
        for storage in read:
            _memories[storage].reads[now.number] = moment[1]


def record_stream(storage, user):
    with _lock:
        _memories[storage].recorded.add(user.number)


def _check_freeing(memory):
    for number, tick in list(memory.reads.items()):
        if number not in memory.recorded and not memory.home.comes_after(number, tick):
            faults.append("memory is freed while another stream may still be reading it")
