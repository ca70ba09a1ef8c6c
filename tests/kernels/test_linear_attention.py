"""Linear attention and the gated delta rule, against their definitions token by token."""

import numpy as np
import pytest
import torch

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.kernels.linear_attention import gated_delta_rule, linear_attention
from tests.support.graphs import BF16, normal


def by_token(q, k, v, log_decay, beta, state):
    """In float64. Without `beta` it is linear attention."""
    results = []
    for t in range(q.shape[2]):
        state = state * log_decay[:, :, t, None, None].exp()
        written = (
            v[:, :, t, None]
            if beta is None
            else beta[:, :, t, None, None] * (v[:, :, t, None] - k[:, :, t, None] @ state)
        )
        state = state + k[:, :, t, :, None] * written
        results.append(q[:, :, t, None] @ state * q.shape[-1] ** -0.5)
    return torch.cat(results, 2), state


def inputs(dtype, tokens=40, keys=16, values=32):
    """The keys resemble each other, which is the hard case for a triangular solve."""
    k = normal(1, 2, tokens, keys, seed=1) + 2
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    q, v = normal(1, 2, tokens, keys), normal(1, 2, tokens, values, seed=2)
    gates = -abs(normal(1, 2, tokens)) / 20, 1 / (1 + np.exp(-normal(1, 2, tokens, seed=1) - 1))
    return *(x.astype(dtype) for x in (q, k, v)), *gates, normal(1, 2, keys, values)


def wide(arrays):
    return [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]


def assert_near(actual, expected, precision):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x.astype(np.float64), y.detach(), atol=precision * float(y.detach().abs().max()))


@pytest.mark.emulated
def test_gated_delta_rule(target):
    *arrays, state = inputs(BF16)
    actual = gated_delta_rule(*arrays, initial_state=state, return_state=True, chunk=16)
    assert_near(actual, by_token(*wide([*arrays, state])), 2**-6)


@pytest.mark.parametrize("is_gated", [False, True])
def test_linear_attention(target, is_gated):
    q, k, v, log_decay, _, state = inputs(np.float16, tokens=32)
    actual = linear_attention(q, k, v, log_decay if is_gated else None, chunk=16)
    *exact, state = wide([q, k, v, log_decay * is_gated, state * 0])
    assert_near([actual], by_token(*exact, None, state)[:1], 2**-9)


def test_the_gradients_of_the_delta_rule():
    arrays = inputs(np.float32, tokens=12, keys=4, values=4)

    def loss(*xs):
        out, state = gated_delta_rule(*xs[:5], initial_state=xs[5], return_state=True, chunk=8)
        return fg.sum(out * out) + fg.sum(state * state)

    leaves = wide(arrays)
    expected = torch.autograd.grad(sum((x * x).sum() for x in by_token(*leaves)), leaves)
    assert_near(fg.grad(loss, range(6)).reference(*arrays), expected, 1e-5)


def test_a_wrong_shape_is_refused():
    q, k, v, log_decay, beta, _ = inputs(np.float32)
    with pytest.raises(ArgumentError, match=r"beta: expected shape \(1, 2, 40\)"):
        gated_delta_rule(q, k, v, log_decay, beta[..., 1:])
