"""Scatters of many updates onto few places, which combine in shared memory."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import KernelFault
from tests.support.graphs import run

RANDOM = np.random.default_rng(0)
equal = np.testing.assert_array_equal


def is_on_chip(program):
    return any("blocks.Bins" in kernel.source for kernel in program.kernels)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("combine", "dtype"), [("add", np.float32), ("add", np.int64), ("maximum", np.int32), ("minimum", np.float32)]
)
def test_updates_combine_with_what_was_there(combine, dtype, target):
    base, updates = (RANDOM.integers(-900, 900, shape).astype(dtype) for shape in ((60, 3), (2801, 3)))
    index = RANDOM.integers(-20, 30, 2801)
    program, found = run(lambda x, i, u: fg.scatter(x, i, u, combine=combine), base, index, updates, target=target)
    getattr(np, combine).at(base, index, updates)
    equal(found, base)
    assert is_on_chip(program)


def test_bincount_leaves_out_what_has_no_bin(target):
    dynamic = {name: {0: fg.Dim(max=20000)} for name in "xw"}
    count = fg.jit(lambda x, w: (fg.bincount(x, length=20), fg.bincount(x, w, length=20)), dynamic=dynamic)
    program = count.compile(fg.spec((50,), fg.int32), fg.spec((50,), fg.float32), target=target)
    for size in (3, 9001):
        x, weights = RANDOM.integers(-3, 24, size, np.int32), RANDOM.integers(-9, 9, size).astype(np.float32)
        inside, (counts, sums) = (x >= 0) & (x < 20), program(x, weights)
        equal(counts, np.bincount(x[inside], minlength=20), strict=True)
        equal(sums, np.bincount(x[inside], weights[inside], 20))
    assert is_on_chip(program)


def test_an_index_out_of_range_is_still_an_error():
    index = np.zeros(9000, np.int32)
    index[-1] = 8
    with pytest.raises(KernelFault, match="out of range"):
        run(lambda i: fg.zeros(8, dtype=fg.int32).at[i].add(1), index, target="gfx942")
