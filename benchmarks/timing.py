"""Interleaved timing, and the tables that report it."""

import os
import platform
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import distributions
from typing import TypeAlias

import psutil
import torch

torch.set_num_threads(1)  # more threads only slow down work this small

Work: TypeAlias = Callable[[], object]

ROUNDS = 15
SECONDS_PER_TURN = 0.04


def race(
    contenders: Mapping[str, Work], rounds: int = ROUNDS, best: bool = False
) -> dict[str, float]:
    """Median microseconds per call. The contenders take turns, so that noise hits all alike.

    With `best`, each turn is two tries and the quickest of all counts.
    """
    calls = {name: _calls_per_turn(work) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            tries = timeit.repeat(work, number=calls[name], repeat=1 + best)
            times[name].append(min(tries) / calls[name])
    summary = min if best else statistics.median
    return {name: summary(seconds) * 1e6 for name, seconds in times.items()}


def _calls_per_turn(work: Work) -> int:
    work()  # compiles, where a peer does that
    calls, deadline = 0, time.perf_counter() + SECONDS_PER_TURN
    while calls == 0 or time.perf_counter() < deadline:
        work()
        calls += 1
    return calls


def on_one_thread(work: Work) -> Work:
    """relive's work, without the threads that it uses for batches above 1 MB."""

    def limited() -> None:
        os.putenv("OMP_NUM_THREADS", "1")
        work()
        os.unsetenv("OMP_NUM_THREADS")

    return limited


def on_all_cores(work: Work) -> Work:
    """torch's work, with a thread for each core."""

    def unlimited() -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        work()
        torch.set_num_threads(1)

    return unlimited


def show(title: str, figures: Mapping[str, float], unit: str = "us") -> None:
    """Prints figures, each also as a multiple of the first."""
    print(f"\n{title}")
    reference = next(iter(figures.values()))
    for name, figure in figures.items():
        print(f"  {name:<34}{figure:>13,.2f} {unit:<6}{figure / reference:>8.2f}x", flush=True)


def at_least(label: str, ratio: float, target: float) -> None:
    _verdict(label, ratio, f"at least {target:g}", ratio >= target)


def at_most(label: str, ratio: float, target: float) -> None:
    _verdict(label, ratio, f"at most {target:g}", ratio <= target)


def _verdict(label: str, figure: float, target: str, met: bool) -> None:
    print(f"  -> {label}: {figure:,.2f} ({target}: {'met' if met else 'MISSED'})", flush=True)


def lead_over(times: Mapping[str, float], peers: Iterable[str], target: float) -> None:
    fastest = min((peer for peer in peers if peer in times), key=times.__getitem__)
    at_least(f"speed against {fastest}", times[fastest] / times["relive"], target)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def describe_machine() -> str:
    peers = "rlox", "cpprb", "stable-baselines3", "tianshou", "torchrl", "flashbax"
    packages = "numpy", "torch", *peers
    installed = {one.name.lower().replace("_", "-"): one.version for one in distributions()}
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n"
        + ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    )
