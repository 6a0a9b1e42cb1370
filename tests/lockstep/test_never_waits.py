"""No hot call needs a value from the device, or has a shape that depends on one."""

import os
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import relive
from relive.lockstep import jax as in_jax
from relive.lockstep import torch as in_torch
from support.devices import DEVICE
from support.helpers import run_python
from support.lockstep_turns import (
    ENVS,
    OFFSETS,
    SCHEMA,
    SETUPS,
    assert_follows_eager,
    every_call_in_torch,
    step_at,
    twins,
)


@SETUPS
def test_torch_compiles_every_call_into_one_graph_once(options):
    """Generating code takes minutes, and is left to `make test-inductor`."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(os.environ.get("COMPILE_BACKEND", "aot_eager"))
    compiled = torch.compile(every_call_in_torch, fullgraph=True, backend=counter)
    assert_follows_eager(compiled, *twins(options))
    assert counter.frame_count == 1


@SETUPS
def test_every_call_runs_on_the_meta_device_which_has_no_values(options):
    buffer = in_torch.LockstepBuffer(25, ENVS, SCHEMA, **options, device="meta")
    batch, sequences, _, size = every_call_in_torch(buffer, torch.tensor(1, device="meta"))
    assert (batch.obs["x"].shape, sequences.valid.shape) == ((8, 2, 2), (3, 3))
    assert size.is_meta


def every_call_in_jax(buffer, inputs):
    (time, key), envs = inputs, jnp.arange(ENVS)
    step, options = step_at(time, envs)
    buffer = buffer.add_batch(*step, **options).end_episode((time + envs) % 11 == 0)
    beta = time / 30 if isinstance(buffer.sampler, relive.Prioritized) else None
    batch = buffer.sample(key, 8, n_step=3, gamma=0.5, beta=beta)
    if beta is not None:
        buffer = buffer.update_priorities(batch.id, batch.reward)
    return buffer, (
        batch,
        buffer.sample_sequences(key, 3, 2, burn_in=1),
        buffer.get(batch.id, offsets=OFFSETS),
    )


def inputs_for(seed):
    return jnp.arange(1, 30), jax.random.split(jax.random.key(seed), 29)


def scanned(options, seed):
    buffer = in_jax.LockstepBuffer(25, ENVS, SCHEMA, **options)
    return jax.lax.scan(every_call_in_jax, buffer, inputs_for(seed))


def assert_close(actual, expected):
    assert all(jax.tree.leaves(jax.tree.map(jnp.allclose, actual, expected)))


@SETUPS
def test_jax_jit_scan_and_vmap_agree(options):
    buffers, results = jax.vmap(lambda seed: scanned(options, seed))(jnp.arange(2))
    assert not (results[0].id[0] == results[0].id[1]).all()

    traces = []
    step = jax.jit(lambda *given: traces.append(1) or every_call_in_jax(*given), donate_argnums=0)
    buffer = in_jax.LockstepBuffer(25, ENVS, SCHEMA, **options)
    for turn, inputs in enumerate(zip(*inputs_for(1), strict=True)):
        buffer, result = step(buffer, inputs)
        assert_close(result, jax.tree.map(lambda array, turn=turn: array[1, turn], results))
    assert len(traces) == 1

    assert buffers.stats().added == 2 * buffer.stats().added == 2 * 29 * 3
    buffers.check()
    with pytest.raises(ValueError, match=r"stacked buffers, of shape \(2,\): take one with"):
        buffers.to_buffer()
    copy = jax.tree.map(lambda array: array[1], buffers).to_buffer()
    assert copy.get(copy.ids()) == buffer.to_buffer().get(copy.ids())


def test_each_jax_device_has_its_own_buffer_under_shard_map():
    code = """
        import jax
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 3)
        import jax.numpy as jnp, relive
        from relive.lockstep.jax import LockstepBuffer

        def on_each_device(buffer, rewards):
            buffer = jax.tree.map(lambda array: array[0], buffer)
            def turn(buffer, time):
                obs = jnp.full(2, time)
                buffer = buffer.add_batch(obs, obs, rewards, obs + 1, obs < 0, obs < 0)
                key = jax.random.key(time)
                batch = buffer.sample(key, 4, n_step=2, gamma=1)
                anchors = buffer.sample_sequences(key, 4, 3)[:, 0]
                totals = anchors.reward + batch.reward / batch.steps
                return buffer.update_priorities(batch.id, batch.reward), totals
            buffer, totals = jax.lax.scan(turn, buffer, jnp.arange(9))
            return jax.tree.map(lambda array: array[None], (buffer, totals))

        schema = relive.Schema.from_example(0, 0)
        make = lambda: LockstepBuffer(5, 2, schema, sampler=relive.Prioritized())
        mesh, split = jax.sharding.Mesh(jax.devices(), "devices"), jax.P("devices")
        run = jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=split, out_specs=split))
        buffers, totals = run(jax.vmap(make, axis_size=3)(), jnp.array([1.0, 1, 2, 2, 3, 3]))
        buffers.check()
        print(len(buffers.size.devices()), buffers.stats().added, *map(jnp.unique, totals))
    """
    assert run_python(code) == "3 54 [2.] [4.] [6.]\n"


@SETUPS
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_donated_jax_buffer_is_never_copied(options, in_a_loop):
    def run(buffer, times, keys):
        if in_a_loop:
            return jax.lax.scan(every_call_in_jax, buffer, (times, keys))
        return every_call_in_jax(buffer, (times[0], keys[0]))

    buffer = jax.eval_shape(lambda: in_jax.LockstepBuffer(999_998, ENVS, SCHEMA, **options))
    compiled = jax.jit(run, donate_argnums=0).lower(buffer, *inputs_for(0)).compile()
    assert "[1000000" in compiled.as_text()
    assert re.findall(r"\[(?:1000\d\d\d|62500|62512)\b\S* copy\(", compiled.as_text()) == []
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000


@SETUPS
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_jax_lowers_for_accelerators_with_every_array_donated(options, platform):
    buffer = jax.eval_shape(lambda: in_jax.LockstepBuffer(1000, ENVS, SCHEMA, **options))
    turn = jax.jit(every_call_in_jax, donate_argnums=0, keep_unused=True)
    traced = turn.trace(buffer, (jnp.array(1), jax.random.key(0)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(buffer))
    assert re.findall(r"custom_call|f64", text) == []


def test_torch_compiles_a_turn_that_changes_only_static_tensors():
    """`mode="reduce-overhead"` makes no CUDA graph of a function that changes any other."""
    movable = []

    def look(graph, inputs):
        facts = torch._guards.TracingContext.get().fw_metadata
        changed = {at for at, given in enumerate(facts.input_info) if given.mutates_data}
        movable.append((len(changed) > 9, changed - set(facts.static_input_indices)))
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=look, keep_inference_input_mutations=True)
    turn = torch.compile(every_call_in_torch, fullgraph=True, backend=backend)
    turn(twins({"max_episodes": 9})[0], torch.tensor(1, device=DEVICE))
    assert movable == [(True, set())]
