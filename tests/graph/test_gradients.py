"""Gradients against central differences in float64, and at the points where differences say nothing."""

import numpy as np
import pytest

import flydsl
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.graph.autodiff.derivatives import DERIVATIVES
from flydsl.graph.ir.functions import FUNCTIONS, PRECISE
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.simplify import simplify
from tests.graph import test_shapes

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(0.1, 0.9, (2, 4, 5, 6))
INDEX = test_shapes.INDEX
UNARY = """negative abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh
tanh asinh atanh erf erfc floor sigmoid silu softplus gelu relu softmax log_softmax layer_norm rms_norm"""
BINARY = "add subtract multiply divide pow atan2 copysign maximum minimum fmod remainder hypot logaddexp vecdot"
ALONG_AN_AXIS = "sum prod max min mean var std logsumexp cumulative_sum cumulative_prod cummax logcumsumexp"


def online_softmax(left, right):
    peak = fg.maximum(left[0], right[0])
    return peak, left[1] * fg.exp(left[0] - peak) + right[1] * fg.exp(right[0] - peak)


def then(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def loop(x, y):
    def step(state):
        return fg.sin(state[0]) * y + state[1], state[0] * state[1], state[2] + 1

    first, second, _ = fg.iterate(step, (x, x * y[0], 0), max_steps=5, until=lambda state: state[1] < 0.05)
    return first - second


CASES = {
    **{name: lambda x, y, f=getattr(fg, name): f(x) for name in UNARY.split()},  # noqa: B008
    **{name: lambda x, y, f=getattr(fg, name): f(x, y[0] - 0.45) for name in BINARY.split()},  # noqa: B008
    **{f"{name} along": lambda x, y, f=getattr(fg, name): f(x, axis=1) for name in ALONG_AN_AXIS.split()},  # noqa: B008
    **{name: lambda x, y, f=f: f(fg, x, INDEX).to(x.dtype) * y[0, 0, 0] for name, f in test_shapes.CASES.items()},
    "others": lambda x, y: fg.fma(fg.acosh(x + 1), y, fg.where(x > y, x, fg.gelu(y, "tanh"))),
    "cross entropy": lambda x, y: fg.cross_entropy(x[:2, :3], INDEX % 6),
    "matmul": lambda x, y: x @ y[0].T + fg.einsum("bij,bkj->bik", x, y),
    "conv": lambda x, y: fg.max_pool(fg.conv(x, y[:, :, :3], y[:, 0, 0], padding=1), 2),
    "tuple reduce": lambda x, y: fg.stack(fg.reduce((x, y), online_softmax, (-fg.inf, 0), (0, 2))),
    "ordered reduce": lambda x, y: fg.stack(fg.reduce((x, y), then, (1, 0), (2, 1))),
    "scan without init": lambda x, y: fg.stack(fg.scan((x, y), then, 1, reverse=True)),
    "exclusive scans": lambda x, y: fg.scan(x, fg.multiply, 2, exclusive=True) + fg.scan(y, fg.add, 0, exclusive=True),
    "indexed extreme": lambda x, y: fg.cummin(x, 1, return_indices=True)[0],
    "segments": lambda x, y: fg.segmented_scan(x, y > 0.7, fg.multiply, 2),
    "recurrences": lambda x, y: (
        fg.linear_recurrence(x, y, 1, initial=y[:, 0]) * fg.linear_recurrence(x, y, 2, reverse=True)
    ),
    "overwrite": lambda x, y: x.at[1:3, [4, 0]].set(y[:2, :2]),
    "scatter add": lambda x, y: x.at[INDEX].add(y[:3]) * x.at[INDEX].add(y[:3], repeatable=True),
    "scatter extremes": lambda x, y: x.at[INDEX[1]].max(y[:3]) * x.at[INDEX[1]].min(y[1:]),
    "iterate": loop,
    "dropout": lambda x, y: fg.dropout(x, 0.5, 3),
    "second derivative": lambda x, y: fg.grad(lambda z: fg.sum(fg.silu(z * y) @ x[0].T) ** 2)(x),
}


@pytest.mark.parametrize("name", CASES)
def test_against_differences(name):
    def loss(x, y):
        result = CASES[name](x, y).to(fg.float64)
        return fg.sum(result * fg.cos(fg.arange(result.size).to(fg.float64)).reshape(result.shape))

    gradients = evaluate(simplify(fg.grad(loss, (0, 1)).trace(X, Y)), X, Y)
    function = fg.jit(loss).trace(X, Y)
    for step in np.random.default_rng(1).standard_normal((2, 2, *X.shape)) * 1e-7:
        above, below = (evaluate(function, X + sign * step[0], Y + sign * step[1])[0] for sign in (1, -1))
        np.testing.assert_allclose(np.sum(gradients * step), (above - below) / 2, rtol=1e-4, atol=1e-11)


def test_every_function_of_floats_has_a_derivative():
    assert {*DERIVATIVES, *PRECISE} == {
        name for name, f in FUNCTIONS.items() if "float" in f.kinds and f.result != "bool"
    }


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (fg.sigmoid, [-200, 0, 200], [0, 0.25, 0]),
        (lambda x: fg.gelu(x, "tanh") + fg.silu(x) + fg.softplus(x), [-200, 0, 200], [0, 1.5, 3]),
        (fg.relu, [-1, 0, 1], [0, 0, 1]),
        (fg.max, [2, 1, 2], [0.5, 0, 0.5]),
        (fg.prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: x**0 + x**2, [0, -3], [0, -6]),
        (fg.logsumexp, [-np.inf, 1e30], [0, 1]),
        (lambda x: x * fg.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: fg.argmax(x) * 1.0, [2, 3], [0, 0]),
    ],
)
def test_awkward_points(function, x, expected):
    np.testing.assert_allclose(fg.grad(lambda x: fg.sum(function(x))).reference(np.float32(x)), expected, atol=1e-6)


def test_nested_parameters_and_narrow_floats_as_kernels(target):
    def loss(parameters, x, scale=2):
        return fg.sum((x * parameters["weight"] + parameters["bias"]).to(fg.float32)) * scale

    x, weight = np.ones((3000, 2), np.float16), np.float16([1, 2])
    value, gradients = fg.value_and_grad(loss)({"weight": weight, "bias": weight[:1]}, x)
    assert value == 30000
    np.testing.assert_array_equal(gradients["weight"], np.float16([6000, 6000]), strict=True)
    np.testing.assert_array_equal(gradients["bias"], np.float16([12000]), strict=True)


def test_vjp_with_several_results():
    def function(x):
        results, pull_back = fg.vjp(lambda a, b: {"product": a * b * x, "unused": fg.exp(a)}, x, x)
        return results["product"], *pull_back({"product": x + 1, "unused": None})

    np.testing.assert_allclose(fg.jit(function).reference(X), [X**3, (X + 1) * X**2, (X + 1) * X**2])


def test_hand_written_code_needs_a_rule():
    def loss(x, rule):
        return fg.sum(fg.apply(lambda v: v * v * fx.Float64(3), x, vjp=rule))

    np.testing.assert_allclose(fg.grad(loss).reference(X, lambda inputs, y, g: 6 * inputs[0] * g), 6 * X)
    with pytest.raises(flydsl.TraceError, match="give it one with vjp="):
        fg.grad(loss).reference(X, None)
    with pytest.raises(flydsl.TraceError, match=r"which has shape \(4, 5, 6\)"):
        fg.grad(loss).reference(X, lambda inputs, y, g: g[0])
    with pytest.raises(flydsl.TraceError, match="closes over"):
        fg.grad(lambda x: fg.sum(fg.custom_vjp(lambda y: y * x, lambda *_: None)(x + 1))).reference(X)


SMOOTH = {
    "softplus": (fg.softplus, 0, [1 / 2, 1 / 4, 0]),
    "hypot at zero": (lambda x: fg.hypot(x, 1), 0, [0, 1, 0]),
    "hypot of equals": (lambda x: fg.hypot(-1, x), 1, [2**-0.5, 2**-1.5, -3 * 2**-2.5]),
    "logaddexp": (lambda x: fg.logaddexp(x, 3), 3, [1 / 2, 1 / 4, 0]),
    "logaddexp, second operand": (lambda x: fg.logaddexp(3, x), 3, [1 / 2, 1 / 4, 0]),
    "logcumsumexp": (lambda x: fg.logcumsumexp(fg.stack([x * 0, x]))[1], 0, [1 / 2, 1 / 4, 0]),
    "logsumexp": (lambda x: fg.logsumexp(fg.stack([x * 0, x])), 0, [1 / 2, 1 / 4, 0]),
    "silu": (fg.silu, 0, [1 / 2, 1 / 2, 0]),
    "variance of equals": (lambda x: fg.var(fg.stack([x * 0 + 5, x])), 5, [0, 1 / 2, 0]),
    "square": (lambda x: x**2, 0, [0, 2, 0]),
    "a zero exponent": (lambda x: x ** (x - 1), 1, [0, 2, -3]),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_three_first_derivatives_at_a_tie(name):
    function, x, derivatives = SMOOTH[name]
    for expected in derivatives:
        function = fg.grad(function)
        np.testing.assert_allclose(function.reference(np.array(x, np.float64)), expected, atol=1e-12)
