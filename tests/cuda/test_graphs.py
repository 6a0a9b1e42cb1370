"""CUDA graphs, which only a real GPU has."""

import pytest
import torch
from torch._dynamo.utils import counters

from support.helpers import filled
from support.lockstep_turns import SETUPS, assert_follows_eager, every_call_in_torch, twins


@SETUPS
def test_every_call_replays_as_a_cuda_graph(options):
    (buffer, eager), now = twins(options), torch.tensor(0, device="cuda")
    every_call_in_torch(twins(options)[0], now)  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = every_call_in_torch(buffer, now)

    def replay(buffer, time):
        now.copy_(time)
        graph.replay()
        return results

    assert_follows_eager(replay, buffer, eager)


@SETUPS
def test_the_compiler_keeps_its_cuda_graph(options):
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(every_call_in_torch, fullgraph=True, mode="reduce-overhead")
    assert_follows_eager(compiled, *twins(options))
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}], ids=["host", "device"])
def test_a_graph_is_captured_while_batches_are_drawn_ahead(options):
    with filled(9, **options).batches(4, prefetch=500, device="cuda") as batches:
        static = next(batches).reward.clone()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            doubled = static * 2
        static.copy_((batch := next(batches)).reward)
        graph.replay()
        assert doubled.tolist() == (2 * batch.id).tolist()
