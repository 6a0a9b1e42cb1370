"""A `Batch` in the hands of JAX and of torch's compiler."""

import threading

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree

import relive
from support.helpers import assert_same, filled, run_python, varied_buffer


def clipped(batch):
    return batch | {"reward": relive.td_target(batch, batch.state).clip(0, 30)}


def drawn():
    return varied_buffer().sample(6, gamma=0.5)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_batch_passes_through_jax(transform):
    result = transform(clipped)(drawn().to_jax())
    assert type(result) is relive.Batch
    assert result == clipped(drawn()).to_jax()


@pytest.mark.parametrize(
    "transform", [lambda f: torch.compile(f, fullgraph=True, backend="eager"), torch.vmap]
)
def test_a_batch_passes_through_torch(transform):
    assert transform(clipped)(drawn().to_torch()) == clipped(drawn()).to_torch()


def test_leaves_have_paths_and_the_order_of_keys_is_no_part_of_the_structure():
    batch = drawn()
    reordered = relive.Batch(dict(reversed(list(batch.items()))))
    for trees in (jax.tree_util, _pytree):
        assert trees.tree_structure(batch) == trees.tree_structure(reordered)
        paths = [trees.keystr(path) for path, _ in trees.tree_leaves_with_path(batch)]
        assert "['obs']['joints'][1]" in paths
        assert "reward=12" in repr(trees.tree_map(np.size, batch))


@pytest.mark.parametrize("first", ["relive", "jax, torch"])
def test_it_is_a_tree_whichever_is_imported_first(first):
    code = f"""
        import importlib.util, sys
        import {first}
        import relive
        batch = relive.Batch({{"a": 1, "b": (2, 3)}})
        print("jax" in sys.modules, "torch" in sys.modules)
        importlib.util.find_spec("jax")
        import jax, torch
        print(jax.tree.leaves(batch), torch.utils._pytree.tree_leaves(batch))
        print(type(jax.tree_util.__loader__).__name__)
    """
    loaded = first != "relive"
    assert run_python(code) == f"{loaded} {loaded}\n[1, 2, 3] [1, 2, 3]\nSourceFileLoader\n"


def test_to_jax_takes_a_device_and_any_kind_of_batch():
    batch, device = drawn(), jax.devices("cpu")[0]
    for given in (batch, batch.to_torch(), batch.to_jax()):
        result = given.to_jax(device)
        assert result.obs["pixels"].devices() == {device}
        assert_same(
            result.obs["joints"], (batch.obs["joints"][0], np.int32(batch.obs["joints"][1]))
        )


@pytest.mark.parametrize("value", [np.int64(2**31), np.uint64(2**40), np.float64(1e300)])
def test_to_jax_refuses_what_32_bits_would_change(value):
    batch = filled(3).get(1) | {"stamp": np.array([value])}
    with pytest.raises(relive.SchemaError, match=r"stamp: expected values that .*jax_enable_x64"):
        batch.to_jax()
    with jax.enable_x64():
        assert batch.to_jax().stamp.tolist() == [value]


def test_a_union_is_a_new_batch():
    batch = filled(3).get([1, 2])
    union = batch | {"reward": -batch.reward, "noise": {"x": torch.ones(2)}}
    assert (union.reward.tolist(), batch.reward.tolist()) == ([-1, -2], [1, 2])
    assert union.obs is batch.obs
    assert union[1].noise["x"] == 1
    for value in (np.ones(3), 0.5, [1, 2]):
        with pytest.raises(relive.SchemaError, match="reward: expected an array of 2 rows, got"):
            batch | {"reward": value}
    with pytest.raises(TypeError, match="keys are strings, got 0"):
        batch | {0: batch.obs}


def test_the_thread_transforms_each_batch_after_the_move():
    def describe(batch):
        return type(batch.obs), threading.current_thread().name

    for source in (filled(9), relive.Mixture({"only": (filled(9), 1)})):
        with source.batches(4, device="cpu", transform=describe, length=2) as batches:
            assert next(batches) == (torch.Tensor, "relive batches")
    with pytest.raises(ZeroDivisionError, match="by zero"):
        next(filled(9).batches(4, transform=lambda batch: 1 / 0))
    with pytest.raises(TypeError, match="transform must be a function"):
        filled(9).batches(4, transform="crop")
