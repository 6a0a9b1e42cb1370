import gc
import pickle
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import relive
from relive._util.nests import map_leaves
from support.helpers import add_run, assert_same, filled, run_python, varied_buffer


def test_importing_loads_numpy_and_nothing_else():
    printed = run_python("""
        import sys, numpy, numpy.random, numpy.typing
        before = set(sys.modules)
        import relive
        new = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*new - sys.stdlib_module_names - {"__mp_main__"})  # multiprocessing's alias
    """)
    assert printed.split() == ["relive"]


def test_one_write_larger_than_the_buffer_keeps_the_newest():
    buffer = relive.Buffer(4)
    rows = np.arange(1, 10)
    assert buffer.extend(rows, rows, rows, rows + 1, rows < 0, rows < 0).tolist() == list(range(9))
    assert buffer.get(buffer.ids()).reward.tolist() == [6, 7, 8, 9]


def test_capacity_is_exact_whatever_the_number_of_streams():
    buffer, rows = relive.Buffer(10), np.zeros(4)
    for _ in range(7):
        buffer.add_batch(rows, rows, rows, rows, rows, rows)
    assert len(buffer) == buffer.capacity == 10


def test_eviction_is_step_by_step():
    buffer = relive.Buffer(6)
    add_run(buffer, [1] * 4, end="terminated")
    add_run(buffer, [1] * 4, end="terminated")
    assert buffer.get(buffer.ids(), n_step=3, gamma=1).steps.tolist() == [2, 1, 3, 3, 2, 1]


def test_the_buffer_copies_and_batches_own_their_memory():
    buffer, value = relive.Buffer(4), np.ones(50_000)
    buffer.add(0.0, value, 0, 0.0, False, False)
    value[:] = 2
    buffer.add(0.0, value, 0, 0.0, False, False)
    kept = buffer.get([0, 1]).action[:, :1]  # a view, which alone keeps the memory in use
    for _ in range(20):
        buffer.get([0, 1]).action[:] = 9
    assert buffer.get([0, 1]).action[:, 0].tolist() == [1, 2]
    buffer.close()
    assert kept.tolist() == [[1], [2]]


def test_normalising_is_left_to_the_moment_of_the_draw():
    buffer = relive.Buffer(4)
    add_run(buffer, [10], start=10)
    batch = buffer.sample(1, reward_transform=lambda reward: (reward - 8) / 2)
    assert (batch.reward[0], batch.obs[0]) == (1, 10)


def test_ids_are_never_reused():
    buffer = filled(5, 4)
    assert buffer.drop_before(3) == 2
    assert buffer.ids().tolist() == [3, 4]
    buffer.clear()
    with pytest.raises(relive.NotEnoughData, match="the buffer is empty"):
        buffer.sample(1)
    assert add_run(buffer, [0]) == [5]
    with pytest.raises(ValueError, match="id must be at most 6, got 7"):
        buffer.drop_before(7)


@pytest.mark.parametrize("id", [0, 5, -2, 2**63 - 1])
def test_get_refuses_an_id_that_is_not_stored(id):
    with pytest.raises(KeyError, match=f"id {id} is not stored.*1 to 4"):
        filled(5, 4).get([1, id])
    with pytest.raises(KeyError, match=f"id {id} was never issued: nothing has been added yet"):
        relive.Buffer(4).get([id])


def test_get_takes_ids_in_the_usual_forms():
    buffer = filled(5)
    for ids in ([3, 1], np.uint8([3, 1]), torch.tensor([3, 1]), np.arange(5)[3::-2]):
        assert buffer.get(ids).obs.tolist() == [3, 1]
    assert buffer.get([], reward_transform=np.sign).size == 0
    for ids, expected in [
        ([1.0], "integers"),
        ([True, False], "integers"),
    ]:
        with pytest.raises(ValueError, match=f"ids: expected {expected}"):
            buffer.get(ids)


def test_the_shape_of_the_ids_leads_every_array():
    buffer, ids = varied_buffer(), np.arange(20, 44).reshape(2, 3, 4)
    options = {"n_step": 2, "gamma": 0.5, "reward_transform": np.sign}
    for read in (buffer.get, partial(buffer.get_sequences, length=3)):
        flat = dict(read(ids.ravel(), **options))
        expected = map_leaves(lambda array: array.reshape(2, 3, 4, *array.shape[1:]), flat)
        assert_same(read(torch.tensor(ids), **options), expected)
    assert buffer.get(np.zeros((2, 0, 3), int)).reward.shape == (2, 0, 3, 2)
    assert buffer.get_sequences(20, 3).id.shape == (1, 3)
    assert buffer.get_sequences([], 3, align="arrival").obs["pixels"].shape == (0, 3, 3, 400)


@pytest.mark.parametrize("sampler", [relive.Uniform(), relive.Prioritized()])
def test_a_seed_settles_the_batches_whatever_else_goes_on(sampler):
    one, same, other = (filled(99, sampler=sampler, seed=seed) for seed in (1, 1, 2))
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    with pytest.raises(ValueError, match=r"a batch of 1000000000000 steps .* is past the limit"):
        same.sample(10**12)
    assert one.sample(20) == same.sample(20) != other.sample(20)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "capacity must be at least 1", lambda: relive.Buffer(0)),
        (ValueError, "capacity must be at most", lambda: relive.Buffer(10**12)),
        (TypeError, "capacity must be an integer", lambda: relive.Buffer(1e6)),
        (ValueError, "seed must be at least 0", lambda: relive.Buffer(1, seed=-1)),
        (TypeError, "schema must be a relive.Schema", lambda: relive.Buffer(1, schema={})),
        (ValueError, "batch_size must be at least 1", lambda: filled(3).sample(0)),
        (ValueError, "batch_size must be at most", lambda: filled(3).sample(10**30)),
        (TypeError, "batch_size must be an integer", lambda: filled(3).sample(True)),
        (ValueError, "n_step must be at least 1", lambda: filled(3).sample(1, n_step=0)),
        (ValueError, "gamma .* from 0 to 1, got 99", lambda: filled(3).sample(1, gamma=99)),
        (ValueError, "gamma must be a finite number", lambda: filled(3).sample(1, gamma=np.nan)),
        (ValueError, "fields: 'ob' is not one of", lambda: filled(3).sample(1, fields=["ob"])),
        (ValueError, "stream must be at least 0", lambda: filled(3).end_episode(-1)),
        (TypeError, "a new buffer.* relive.Buffer.load", lambda: filled(3).load("file")),
        (relive.NotEnoughData, "the buffer is empty", lambda: relive.Buffer(3).sample(1)),
    ],
)
def test_bad_options_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("ignore::relive.ReliveWarning")
def test_a_buffer_past_the_address_space_is_an_error():
    schema = relive.Schema.from_example(obs=0.0, action=np.broadcast_to(0.0, 10**7))
    with pytest.raises(MemoryError, match="can't reserve"):
        relive.Buffer(2 * 10**9, schema=schema)


def test_stats_and_repr():
    assert relive.Buffer(3).stats() == relive.Stats()
    buffer = filled(2000, 1000)
    buffer.sample(500)
    buffer.get([1500])
    stats = buffer.stats()
    assert (stats.size, stats.added, stats.sampled, stats.replay_ratio) == (1000, 2000, 500, 0.25)
    assert 20_000 < stats.nbytes == buffer.nbytes < 60_000
    assert "1,000 of 1,000 steps" in repr(buffer)


def test_memory_does_not_grow_with_turnover_or_with_writers_that_come_and_go():
    buffer, sizes = relive.Buffer(50), []
    for _ in range(10):
        for _ in range(100):
            add_run(buffer.writer(), [1, 1])
        sizes.append(buffer.nbytes)
    assert len(set(sizes)) == 1


def test_a_closed_buffer_or_writer_says_so():
    with filled(3) as buffer:
        with buffer.writer() as writer:
            add_run(writer, [1])
        with pytest.raises(ValueError, match="writer is closed"):
            add_run(writer, [1])
        other = buffer.writer()
        add_run(other, [1])
    for call in (lambda: buffer.sample(1), lambda: add_run(other, [1]), buffer.__len__):
        with pytest.raises(ValueError, match="buffer is closed"):
            call()
    buffer.close()
    other.close()
    assert "closed" in repr(buffer)


def test_a_dropped_buffer_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        buffer = filled(3)
        buffer.sample(1)
        storage = weakref.ref(buffer._core.storage)
        del buffer
        assert storage() is None
    finally:
        gc.enable()


def nested_batch(**options):
    buffer = relive.Buffer(4)
    rows = np.arange(4)
    obs = {"a": rows * 1.5, "b": (rows.astype(np.uint8),)}
    buffer.add_batch(obs, rows, rows, obs, rows < 0, rows < 0, values=rows)
    return buffer.get(rows, **options)


def test_a_batch_is_a_read_only_mapping():
    batch = nested_batch()
    assert (batch.size, len(batch)) == (4, 10)
    assert batch.obs is batch["obs"]
    assert batch["values"].tolist() == [0, 1, 2, 3]
    assert "discount" not in batch
    assert batch.get("discount") is None
    assert not hasattr(batch, "nothing")
    assert "a: float64[4]" in repr(batch)
    assert_same(pickle.loads(pickle.dumps(batch)), batch)
    with pytest.raises(TypeError, match="does not support item assignment"):
        batch["obs"] = 0
    with pytest.raises(AttributeError, match="read-only, so 'obs' can't be replaced"):
        batch.obs = 0
    batch.reward *= 2
    assert batch[::-1].to_torch().reward.tolist() == [6, 4, 2, 0]


def test_any_other_index_selects_rows():
    batch = nested_batch()
    for index in (slice(2, None), [2, 3], batch.id > 1, torch.tensor([2, 3])):
        assert batch[index].obs["b"][0].tolist() == [2, 3]
    assert batch[torch.tensor([2])].id.shape == (1,)
    assert (batch[2].obs["a"], batch[2].size) == (3, 1)


def test_fields_picks_what_is_fetched():
    always = {"reward", "terminated", "truncated", "steps", "id", "weight"}
    assert set(nested_batch(fields=["obs", "values"])) == always | {"obs", "values"}
    assert set(nested_batch(fields=[])) == always


def test_to_torch_does_not_copy():
    batch = nested_batch(gamma=0.5)
    tensors = batch.to_torch()
    assert tensors.obs["b"][0].data_ptr() == batch.obs["b"][0].ctypes.data
    assert (tensors.discount.dtype, tensors.terminated.dtype) == (torch.float32, torch.bool)
    assert batch.to_torch("meta").obs["a"].is_meta


def test_to_torch_takes_arrays_that_torch_cannot_share():
    frozen = np.arange(4.0)
    frozen.flags.writeable = False
    values = {"weight": frozen, "backwards": np.arange(4)[::-1], "tensor": torch.ones(4)}
    tensors = relive.Batch(values).to_torch()
    assert [tensors[key].tolist() for key in values] == [[0, 1, 2, 3], [3, 2, 1, 0], [1] * 4]
    tensors.weight.zero_()
    assert frozen.tolist() == [0, 1, 2, 3]


def test_to_torch_follows_the_default_device():
    with torch.device("meta"):
        assert nested_batch().to_torch().reward.is_meta
        assert nested_batch().to_torch("cpu").reward.is_cpu


def test_to_tensordict():
    tensors = nested_batch().to_tensordict()
    assert tensors.batch_size == (4,)
    assert tensors[1:3]["obs", "b", "0"].tolist() == [1, 2]
