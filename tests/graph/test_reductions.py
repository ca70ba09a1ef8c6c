"""Reductions and composites through the reference evaluator."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg

X = np.random.default_rng(0).standard_normal((3, 7, 5))


def run(function, *arrays):
    return fg.jit(function).reference(*arrays)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "count_nonzero"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (1, True), ((-1, 0), False), ((), False)])
def test_statistics(name, axis, keepdims):
    x = np.maximum(X, 0) if name in ("any", "all", "count_nonzero") else X
    result = run(lambda x: getattr(fg, name)(x, axis=axis, keepdims=keepdims), x)
    np.testing.assert_allclose(result, getattr(np, name)(x, axis=axis, keepdims=keepdims), rtol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_first_nan_wins_and_then_the_first_extreme(name, axis):
    floats = np.random.default_rng(1).choice([np.nan, -np.inf, np.inf, 0.0, -0.0, 1.0], (300, 4))
    for x in (floats, np.nan_to_num(floats).clip(-128, 127).astype(np.int8), floats > 0):
        np.testing.assert_array_equal(run(lambda x: getattr(fg, name)(x, axis), x), getattr(np, name)(x, axis))


def test_a_combiner_that_does_not_commute_sees_row_major_order():
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    _, offset = run(lambda a, b: fg.reduce((a, b), compose, (1, 0), (2, 0)), X, X + 1)
    expected = np.zeros(7)
    for i, k in np.ndindex(3, 5):
        expected = expected * X[i, :, k] + X[i, :, k] + 1
    np.testing.assert_allclose(offset, expected)


@pytest.mark.parametrize(
    ("combine", "given", "commutative", "builtin"),
    [
        (lambda a, b: b + a, None, True, "add"),
        (lambda a, b: a + b - a * b, None, True, None),
        (lambda a, b: fg.maximum(abs(a), abs(b)), None, True, None),
        (lambda a, b: fg.where(b != 0, b, a), None, False, None),
        (lambda a, b: fg.where(a > b, a, b), True, True, None),
    ],
)
def test_commutativity(combine, given, commutative, builtin):
    function = fg.jit(lambda x: fg.reduce(x, combine, 0, commutative=given)).trace(X)
    combiner = function.outputs[0].value.node.attrs["combiner"]
    assert (combiner.commutative, combiner.builtin) == (commutative, builtin)


def test_two_empty_states_combine_to_an_empty_one():
    def online(left, right):
        peak = fg.maximum(left[0], right[0])
        return peak, left[1] * fg.exp(left[0] - peak) + right[1] * fg.exp(right[0] - peak)

    peaks, sums = np.array([-np.inf, -np.inf, -np.inf, 1.0, 2.0]), np.array([0.0, 0, 0, 1, 1])
    result = run(lambda m, s: fg.reduce((m, s), online, (-fg.inf, 0)), peaks, sums)
    np.testing.assert_allclose(result, (2, 1 + np.exp(-1)))


COMPOSITES = {
    "softmax": (lambda x, w: fg.softmax(x, 1), lambda x, w: x.softmax(1)),
    "log_softmax": (lambda x, w: fg.log_softmax(x), lambda x, w: x.log_softmax(-1)),
    "logsumexp": (lambda x, w: fg.logsumexp(x, (0, 2)), lambda x, w: x.logsumexp((0, 2))),
    "layer_norm": (lambda x, w: fg.layer_norm(x, w, -w), lambda x, w: F.layer_norm(x, (5,), w, -w)),
    "rms_norm": (lambda x, w: fg.rms_norm(x, w), lambda x, w: F.rms_norm(x, (5,), w, 1e-6)),
    "gelu": (lambda x, w: fg.gelu(x), lambda x, w: F.gelu(x)),
    "tanh gelu": (lambda x, w: fg.gelu(x, "tanh"), lambda x, w: F.gelu(x, approximate="tanh")),
    "silu": (lambda x, w: fg.silu(x), lambda x, w: F.silu(x)),
    "softplus": (lambda x, w: fg.softplus(x), lambda x, w: F.softplus(x)),
    "var": (lambda x, w: fg.var(x, 1, correction=1), lambda x, w: x.var(1)),
    "cross_entropy": (
        lambda x, w: fg.cross_entropy(x[0], np.array([0, 4, -100, 1, 2, 2, 3]), ignore_index=-100),
        lambda x, w: F.cross_entropy(x[0], torch.tensor([0, 4, -100, 1, 2, 2, 3]), reduction="none"),
    ),
}


@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-12), (torch.bfloat16, 2.0**-8 * 1.01)], ids=str)
def test_composites_round_once(name, dtype, rtol):
    ours, theirs = COMPOSITES[name]
    x, w = torch.from_numpy(X).to(dtype), torch.from_numpy(X[0, 0]).to(dtype)
    result = run(ours, x, w)
    assert f"torch.{result.dtype}" == str(dtype)
    np.testing.assert_allclose(result.astype(np.float64), theirs(x.double(), w.double()).numpy(), rtol=rtol)


def test_logsumexp_of_infinities():
    x = np.array([[-np.inf, -np.inf], [np.inf, 1], [-np.inf, 0]], np.float32)
    assert run(lambda x: fg.logsumexp(x, 1), x).tolist() == [-np.inf, np.inf, 0]
