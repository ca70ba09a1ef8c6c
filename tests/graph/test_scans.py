"""Scans and loops through the reference evaluator."""

import numpy as np
import pytest
import torch

import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.simplify import simplify

X = np.random.default_rng(0).standard_normal((3, 11, 4))


def run(function, *arrays):
    return evaluate(simplify(fg.jit(function).trace(*arrays)), *arrays)


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize("x", [X, X[:, :0], (X * 9).astype(np.int8), X > 0], ids=["float", "empty", "int8", "bool"])
def test_cumulative(name, x):
    (result,) = run(lambda x: getattr(fg, name)(x, axis=1, include_initial=True), x)
    np.testing.assert_allclose(result, getattr(np, name)(x, axis=1, include_initial=True), strict=True)


def test_narrow_floats_accumulate_in_float32():
    np.testing.assert_array_equal(run(fg.cumulative_sum, np.ones(5000, np.float16))[0], np.float16(np.arange(1, 5001)))


@pytest.mark.parametrize("name", ["cummax", "cummin", "logcumsumexp"])
def test_running_extremes(name):
    x = np.random.default_rng(1).choice([np.nan, -np.inf, -np.inf, np.inf, 0.0, 1.0, 1.0, 2.0], (200, 5))
    expected = getattr(torch, name)(torch.from_numpy(x), 1)
    np.testing.assert_allclose(
        run(lambda x: getattr(fg, name)(x, 1), x)[0], expected[0] if "cumm" in name else expected
    )
    if "cumm" in name:
        np.testing.assert_array_equal(run(lambda x: getattr(fg, name)(x, 1, return_indices=True), x), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_combiner_that_does_not_commute(reverse):
    def then(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def function(a, b, start):
        plain = fg.scan((a, b), then, 1, reverse)[1]
        before = fg.scan((a, b), then, 1, reverse, init=(1, 0), exclusive=True)[1]
        return plain, a * before + b, fg.linear_recurrence(a, b, 1, initial=start, reverse=reverse)

    expected = np.empty((2, *X.shape))
    state = np.stack([np.zeros((3, 4)), X[:, 0]])
    for t in range(11)[:: -1 if reverse else 1]:
        state = expected[:, :, t] = X[:, t] * state + np.cos(X[:, t])
    np.testing.assert_allclose(run(function, X, np.cos(X), X[:, 0]), expected[[0, 0, 1]])


def test_a_function_of_the_table_needs_no_init():
    x = np.int32([5, 3, 6, 1])
    results = run(lambda x: [fg.scan(x, f, 0, exclusive=True) for f in (fg.add, fg.bitwise_and, fg.minimum)], x)
    assert [result.tolist() for result in results] == [[0, 5, 8, 14], [-1, 5, 1, 0], [2**31 - 1, 5, 3, 3]]


def test_segments():
    x, starts = np.arange(1, 7), np.array([0, 0, 1, 1, 0, 0], bool)
    results = run(lambda x, s: [fg.segmented_scan(x, s, f, 0) for f in (fg.add, lambda a, b: a)], x, starts)
    assert [result.tolist() for result in results] == [[1, 3, 3, 4, 9, 15], [1, 1, 3, 4, 4, 4]]


def test_mandelbrot_closes_over_tensors_and_exits_early():
    def escape_time(real, imaginary):
        def step(state):
            x, y, count = state
            return x * x - y * y + real, x * y * 2 + imaginary[:, None], count + 1

        zero = fg.zeros((), dtype=real.dtype)
        return fg.iterate(step, (zero, zero, 0), max_steps=30, until=lambda s: s[0] * s[0] + s[1] * s[1] > 4)[2]

    def by_hand(c):
        z = 0
        for count in range(30):
            if abs(z) > 2:
                return count
            z = z * z + c
        return 30

    real, imaginary = np.linspace(-2.1, 0.6, 9), np.linspace(-1.2, 1.1, 7)
    assert run(escape_time, real, imaginary)[0].tolist() == [[by_hand(complex(x, y)) for x in real] for y in imaginary]


@pytest.mark.parametrize(("steps", "expected"), [(0, X**2), (40, np.abs(X))])
def test_newtons_method(steps, expected):
    (result,) = run(lambda a: fg.iterate(lambda x: (x + a / x) / 2, a, max_steps=steps), X**2)
    np.testing.assert_allclose(result, expected)
