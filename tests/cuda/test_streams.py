"""A learner may change its stream at any time. The pretend device fails a test that has a race."""

import numpy as np
import pytest
import torch

import relive
from support.devices import keep_the_stream_busy


def counting(steps=64, **options):
    buffer, zeros = relive.Buffer(steps, seed=0, **options), np.zeros(steps, np.float32)
    obs = np.arange(steps + 1, dtype=np.float32)
    buffer.extend(obs[:-1], zeros, zeros, obs[1:], zeros, zeros)
    return buffer


def slowly_doubled(batch):
    keep_the_stream_busy()
    return {"doubled": [batch.obs * 2], "batch": batch}


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}], ids=["host", "device"])
@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_prefetched_batch_is_written_before_any_stream_reads_it(options, prefetch):
    """As when the first batch is taken in the warm-up before a graph's capture."""
    streams, errors = [torch.cuda.Stream(), torch.cuda.current_stream()], []
    given = {"prefetch": prefetch, "device": "cuda", "transform": slowly_doubled}
    with counting(**options).batches(16, **given) as batches:
        for turn in range(12):
            with torch.cuda.stream(stream := streams[turn // 2 % 2]):
                result = next(batches)
                errors.append((stream, (result["doubled"][0] - 2 * result["batch"].id).abs().sum()))
    for stream, error in errors:
        with torch.cuda.stream(stream):
            assert error.item() == 0


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_draw_on_another_stream_outlives_its_buffer(is_closed):
    buffer = counting(device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        buffer.sample(1)  # the first launch of a kernel may wait
        keep_the_stream_busy()
        batch = buffer.sample(16)
    if is_closed:
        buffer.close()
    del buffer
    reused = [torch.full((65,), -1.0, device="cuda") for _ in range(8)]
    with torch.cuda.stream(side):
        assert batch.obs.tolist() == batch.id.tolist()
    assert len(reused) == 8


def test_an_add_waits_for_a_draw_of_the_rows_that_it_overwrites():
    buffer = counting(device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        keep_the_stream_busy()
        batch = buffer.sample(16)
    buffer.extend_from(counting())
    with torch.cuda.stream(side):
        assert batch.obs.tolist() == batch.id.tolist()
