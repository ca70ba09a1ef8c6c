"""Scatters and results written in place, on the graph's side."""

import math

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl import dtypes
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ir.rounding import cast_array
from flydsl.graph.passes.simplify import simplify

RANDOM = np.random.default_rng(0)
X, INDEX = RANDOM.standard_normal((4, 5, 6)), np.array([[0, -1, 2], [3, 3, -4]])
KEYS = {
    "slices": lambda i: (slice(1, None), None, slice(None, None, -2), -1),
    "element": lambda i: (1, 2, 3),
    "everything": lambda i: ...,
    "nothing": lambda i: slice(2, 2),
    "array": lambda i: (slice(None, 2), i),
    "separated arrays": lambda i: (i, slice(1, 4), i[0]),
    "integer apart from array": lambda i: (2, slice(None), i),
}


def run(function, *arrays):
    return evaluate(simplify(fg.jit(function).trace(*arrays)), *arrays)


@pytest.mark.parametrize("name", KEYS)
def test_keys(name):
    key = KEYS[name]
    updates = np.asarray(X[key(INDEX)] * 3)  # equal wherever an element is overwritten twice
    overwritten, added = X.copy(), X.copy()
    overwritten[key(INDEX)] = updates
    np.add.at(added, key(INDEX), updates)
    results = run(lambda x, i, u: (x.at[key(i)].set(u), x.at[key(i)].add(u)), X, INDEX, updates)
    np.testing.assert_allclose(results, [overwritten, added])


def test_put_along_axis():
    index, expected = np.argsort(X, 1)[:, :2], X.copy()
    np.put_along_axis(expected, index, 7.0, 1)
    np.testing.assert_array_equal(run(lambda x, i: fg.put_along_axis(x, i, 7.0, 1), X, index)[0], expected)


@pytest.mark.parametrize("dtype", [fg.bool, fg.int8, fg.uint64, fg.bfloat16, fg.float32, fg.float64], ids=str)
@pytest.mark.parametrize("combine", ["add", "maximum", "minimum"])
def test_combining_in_every_dtype(dtype, combine):
    numbers = RANDOM.choice([-3, -1, 0, 0, 2, 5, 0.5, -np.inf, np.nan], (2, 60))
    (base, updates), index = cast_array(numbers, dtypes.float64, dtype), RANDOM.integers(0, 50, 60)
    expected = base.copy()
    with np.errstate(invalid="ignore"):
        getattr(np, combine).at(expected, index, updates)
    for repeatable in (False, True):
        (result,) = run(
            lambda x, i, u, r=repeatable: fg.scatter(x, i, u, combine=combine, repeatable=r), base, index, updates
        )
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(result.astype(float), expected.astype(float))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_repeatable_sum_ignores_the_order_and_is_accurate(dtype):
    index = RANDOM.integers(0, 4, 5000)
    updates = (RANDOM.standard_normal(5000) * np.array([1e-30, 1, 1e30, 1e-41])[index]).astype(dtype)
    function = fg.jit(lambda i, u: fg.zeros(5, dtype=dtype).at[i].add(u, repeatable=True))
    result = function.reference(index, updates)
    np.testing.assert_array_equal(result, function.reference(index[::-1], updates[::-1]))
    np.testing.assert_allclose(result, [math.fsum(updates[index == k]) for k in range(5)], rtol=2 * np.finfo(dtype).eps)


def destinations(function, *args, **kwargs):
    return [output.into and output.into.name for output in simplify(function.trace(*args, **kwargs)).outputs]


def test_which_results_go_into_which_arguments():
    def update(state, gradient):
        return fg.sum(gradient), state["p"] - gradient, state["m"] + gradient

    state, gradient, other = {"p": X.copy(), "m": X.copy()}, X.copy(), X.copy()
    assert destinations(fg.jit(update, donate="state"), state, gradient) == [None, "state['p']", "state['m']"]
    assert destinations(fg.jit(update, donate={"gradient": 2}), state, gradient) == [None, None, "gradient"]
    assert destinations(fg.jit(update), state, gradient, out=(None, other, gradient)) == [None, "out[1]", "gradient"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.jit(lambda x: x, donate="y"), "donate: expected names among x"),
        (lambda: fg.jit(lambda x: x[0], donate="x").trace(X), "donate: no result"),
        (lambda: fg.jit(lambda x: x[0]).trace(X, out=X.copy()), "out: .* cannot hold"),
        (lambda: fg.jit(lambda x: (x, x)).trace(X, out=X.copy()), "each of 2 results"),
        (lambda: fg.jit(lambda x: (x, -x)).trace(X, out=(X, X)), "x: two results"),
        (lambda: fg.jit(lambda x: x).trace(X, out=np.broadcast_to(X[0], X.shape)), "share their memory"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(flydsl.ArgumentError, match=message):
        call()
