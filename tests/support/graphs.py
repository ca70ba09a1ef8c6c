"""Helpers for tests that run graphs."""

import ml_dtypes
import numpy as np

import flydsl.graph as fg

BF16 = ml_dtypes.bfloat16


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def pinned(record, name="out"):
    return lambda s: s[name].plan(record)


def run(fn, *arrays, target, schedule=None):
    """The program of `fn`, whose (first) result is the stage "out", and its result on the arrays."""

    def named(*tensors):
        result = fn(*tensors)
        return (result[0].named("out"), *result[1:]) if isinstance(result, tuple) else result.named("out")

    program = fg.jit(named).compile(*arrays, target=target, schedule=schedule)
    return program, program(*arrays)


def plans(program):
    return [type(kernel.plan).__name__ for kernel in program.kernels]


def assert_close(actual, expected, terms=1):
    """Holds a result to its own dtype's precision, given `expected` in float64 from sums of `terms` unit terms."""
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    precision = float(ml_dtypes.finfo(actual.dtype).eps)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if terms == 1 else terms**0.5
    slack = 2e-6 * scale + float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=max(precision, 4e-6), atol=slack)


def softmax(x, axis=-1):
    x = x.astype(np.float64)
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
