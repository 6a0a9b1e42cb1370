"""A change to a worker's copy of a buffer would be lost, so it is refused until `adopt`."""

import multiprocessing

import numpy as np
import pytest

import relive
from support.helpers import add_run, filled

METHODS = [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()]


def outcomes(buffer, writer=None):
    changes = [
        lambda: add_run(buffer, [1]),
        lambda: buffer.extend([0.0], [0], [0], [0.0], [0], [0]),
        lambda: add_run(writer or buffer.writer(), [1]),
    ]
    if buffer.schema:
        changes += [
            lambda: buffer.update([3], reward=[5]),
            lambda: buffer.update_priorities([3], [5]),
            lambda: buffer.drop_before(1),
            buffer.end_episode,
            buffer.clear,
        ]
    results = set()
    for change in changes:
        try:
            change()
            results.add("changed")
        except relive.ReliveError as error:
            results.add(
                "refused" if "shared=True" in str(error) and "adopt()" in str(error) else "?"
            )
    return results


def work(results, buffer, empty, archive, writer):
    before = buffer.stats()
    seen = [outcomes(buffer, writer), outcomes(empty), buffer.stats() == before]
    seen.append(buffer.sample(5).size)
    episode = archive.sample_episodes(1)[0]
    for offer in (lambda: archive.offer(episode, -9), lambda: archive.collect(buffer)):
        try:
            offer()
        except relive.ReliveError as error:
            seen.append("adopt()" in str(error))
    buffer.adopt(), empty.adopt(), archive.adopt()
    results.put([*seen, outcomes(buffer, writer), outcomes(empty), archive.offer(episode)])


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_may_draw_at_once_and_change_only_what_it_has_adopted(method):
    context, buffer = multiprocessing.get_context(method), filled(9, sampler=relive.Prioritized())
    archive, writer = relive.Archive(99), buffer.writer()
    add_run(writer, [1, 2], end="terminated")
    archive.collect(buffer)
    results = context.SimpleQueue()
    given = results, buffer, relive.Buffer(9), archive, writer if method == "fork" else None
    worker = context.Process(target=work, args=given)
    worker.start()
    worker.join()
    refused, changed = {"refused"}, {"changed"}
    assert worker.exitcode == 0
    assert results.get() == [refused, refused, True, 5, True, True, changed, changed, True]
    assert outcomes(buffer, writer) == changed


def draw_and_add(buffer):
    return buffer.sample(20).id.tolist(), outcomes(buffer)


def build(steps):
    return filled(steps, sampler=relive.Prioritized())


def test_a_pool_s_tasks_get_copies_too_and_a_buffer_that_one_returns_is_the_caller_s():
    with multiprocessing.get_context(METHODS[0]).Pool(1) as pool:
        buffer = pool.apply(build, (50,))
        drawn, results = zip(*pool.map(draw_and_add, [buffer] * 3, chunksize=1), strict=True)
    assert len(np.unique(drawn, axis=0)) == 3
    assert results == ({"refused"},) * 3
    assert outcomes(buffer) == {"changed"}
