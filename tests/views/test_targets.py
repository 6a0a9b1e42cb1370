import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import relive

LIBRARIES = {
    "numpy": (np.asarray, lambda batch: batch, np.ndarray),
    "torch": (torch.as_tensor, relive.Batch.to_torch, torch.Tensor),
    "torch, of a NumPy batch": (torch.as_tensor, lambda batch: batch, torch.Tensor),
    "NumPy, of a torch batch": (np.asarray, relive.Batch.to_torch, torch.Tensor),
    "jax": (jnp.asarray, relive.Batch.to_jax, jax.Array),
    "jax, of a NumPy batch": (jnp.asarray, lambda batch: batch, jax.Array),
}


def three_steps(reward):
    buffer = relive.Buffer(3)
    for t in range(3):
        buffer.add(t, 0, reward, t + 1, t == 2, False)
    return buffer


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("reward", "values", "expected"),
    [
        (1, [2, 4, 6], [2, 3, 1]),
        (1, [[2], [4], [-np.inf]], [2, 3, 1]),
        ([1, 2, 3], [[2, 4, 6]] * 3, [[2, 4, 6], [2, 4, 6], [1, 2, 3]]),
    ],
)
def test_the_discount_goes_by_row(library, reward, values, expected):
    array, convert, kind = LIBRARIES[library]
    batch = convert(three_steps(reward).get([0, 1, 2], gamma=0.5))
    target = relive.td_target(batch, array(np.float32(values)))
    assert isinstance(target, kind)
    assert (target.tolist(), np.asarray(target).dtype) == (expected, np.float32)


def test_sequences_single_rows_and_lists():
    batch = three_steps([1, 2]).get_sequences([1], 3, gamma=0.5)
    assert relive.td_target(batch, np.full((1, 3, 2), 2)).tolist() == [[[2, 3], [1, 2], [0, 0]]]
    assert relive.td_target(three_steps(1).get(0, gamma=0.5)[0], 4.0) == 3
    assert relive.td_target(three_steps(1).get(0, gamma=0.5), [4]).tolist() == [3]


def test_gradients_reach_the_value():
    batch, values = three_steps(1).get([0, 1, 2], gamma=0.5), torch.ones(3, requires_grad=True)
    relive.td_target(batch, values).sum().backward()
    by_jax = jax.jit(jax.grad(lambda v, b: relive.td_target(b, v).sum()))(jnp.ones(3), batch)
    assert values.grad.tolist() == by_jax.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("reward", "shape"),
    [(1, ()), (1, (1,)), (1, (1, 3)), (1, (3, 3)), ([1, 2, 3], (3,)), ([1, 2, 3], (3, 1))],
)
def test_no_other_shape_is_broadcast(reward, shape):
    with pytest.raises(ValueError, match="next_value: expected the reward's shape") as error:
        relive.td_target(three_steps(reward).get([0, 1, 2], gamma=0.5), np.ones(shape))
    assert str(error.value).endswith(f"got {shape}")


def test_nor_is_a_discount_that_the_user_has_reshaped():
    batch = three_steps(1).get([0, 1, 2], gamma=0.5)
    with pytest.raises(ValueError, match=r"discount: expected a value for each row .* \(3, 1\)"):
        relive.td_target(batch | {"discount": batch.discount[:, None]}, np.ones(3))


def test_a_batch_without_a_discount_says_why():
    with pytest.raises(KeyError, match="pass gamma="):
        relive.td_target(three_steps(1).get(0), [1])
