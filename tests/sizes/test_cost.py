"""Compiling a graph for dynamic sizes takes at most three times the work of compiling it for fixed ones."""

import cProfile

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.runtime.program import steps

STEPS = {
    "halves": lambda x: fg.concat([x[::2], x[1::2]]),
    "uneven pieces": lambda x: fg.concat([x[::2], x[1::3]]),
    "rotation": lambda x: fg.concat([x[x.shape[0] // 2 :], x[: x.shape[0] // 2]]),
    "thinning": lambda x: x[1::2],
}


def calls_to_compile(function, x):
    """Python's and C's, up to the kernels' MLIR. LLVM works in another process."""
    steps._cached.cache_clear()
    with cProfile.Profile() as profile:
        function.compile(x)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", STEPS)
def test_four_steps_that_divide_a_size(name, monkeypatch):
    def function(x):
        for _ in range(4):
            x = STEPS[name](x) + 1
        return x

    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    static, dynamic = fg.jit(function), fg.jit(function, dynamic={"x": 0})
    for size in (100, 111):  # this also loads the modules that compiling needs
        x = np.random.default_rng(size).standard_normal(size, np.float32)
        np.testing.assert_array_equal(dynamic(x), static.reference(x))
    static.compile(x)
    assert calls_to_compile(dynamic, x) <= 3 * calls_to_compile(static, x)
