"""Hand-written scalar functions and launchers as nodes: the graph's side, through the reference evaluator."""

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.simplify import simplify
from flydsl.graph.printer import format_function

X = np.random.default_rng(0).standard_normal(32, np.float32)


@flyc.jit
def halvings(n, scale):
    count = fx.Int32(0)
    while n > 1:
        n, count = n // 2, count + 1
    return count.to(fx.Float32) * scale


@flyc.kernel
def scale_and_pick(x, factor, scaled, first):
    t = fx.thread_idx.x
    scaled[t] = x[t] * factor
    if t == 0:
        first[0] = x[0].to(fx.Int32)


@flyc.jit
def launch(x: fx.Tensor, factor: fx.Float32, scaled: fx.Tensor, first: fx.Tensor, stream: fx.Stream):
    scale_and_pick(x, factor, scaled, first).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


OUT = fg.spec(32, fg.float32), fg.spec(1, fg.int32)


def test_a_scalar_function_with_control_flow_and_mixed_dtypes():
    n = np.int32([[1], [9], [64]])
    result = fg.jit(lambda n, x: fg.apply(halvings, n, x, dtype=fg.float32)).reference(n, X)
    np.testing.assert_array_equal(result, np.float32([[0], [3], [6]]) * X, strict=True)


def test_only_the_same_scalar_function_is_shared():
    first, second = (lambda v: fx.exp(v)), (lambda v: v + 1)
    function = simplify(fg.jit(lambda x: [fg.apply(each, x) for each in (first, second, first)]).trace(X))
    assert format_function(function).count("custom(") == 2
    np.testing.assert_allclose(evaluate(function, X), [np.exp(X), X + 1, np.exp(X)], rtol=1e-6)


def test_a_function_that_needs_a_kernel_has_no_reference():
    with pytest.raises(flydsl.TraceError, match=r"test_handwritten.py:\d+: the reference evaluator cannot run"):
        fg.jit(lambda x: fg.apply(lambda v: v + fx.thread_idx.x, x)).reference(X)


def test_a_launcher_with_two_results(target):
    def function(x):
        fg.kernel_call(launch, x, 5.0, out=OUT)
        scaled, first = fg.kernel_call(launch, x[::-1] * 9, 3.0, out=OUT)
        return scaled + 1, first

    simplified = simplify(fg.jit(function).trace(X))
    assert format_function(simplified).count("kernel_call(") == 1
    scaled, first = evaluate(simplified, X)
    np.testing.assert_allclose(scaled, X[::-1] * 27 + 1, atol=1e-5)
    assert first.tolist() == [int(X[-1] * 9)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fg.kernel_call(print, x, out=OUT), "expected a @flyc.jit function"),
        (lambda x: fg.kernel_call(scale_and_pick, x, 1.0, out=OUT), "expected a @flyc.jit function"),
        (lambda x: fg.kernel_call(launch, x, 1.0, out=(32,)), "out: expected fg.spec"),
        (lambda x: fg.kernel_call(launch, x, out=OUT), "cannot take 1 inputs and 2 outputs"),
        (lambda x: fg.apply(x, x), "function: expected"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(flydsl.ArgumentError, match=message):
        fg.jit(function).trace(X)


@pytest.mark.parametrize("function", [lambda v: None, lambda v: (v, v), lambda v: "a", lambda v, w: v])
def test_a_scalar_function_that_does_not_fit_names_the_users_line(function):
    with pytest.raises(TypeError, match=r"test_handwritten.py:\d+: function: "):
        fg.jit(lambda x: fg.apply(function, x))(np.ones(4, np.float32))
