"""Tensors past 2**31 and 2**32 elements, on the simulator: untouched pages cost nothing, and only the last blocks run.

`test_large.py` runs whole kernels of this size on a GPU.
"""

import mmap
import re
from unittest import mock

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import schedule as plans
from flydsl.lower.module import Module
from tests.support.graphs import pinned

SIZES = [2**31 - 2**14, 2**31 + 2**16, 2**32 + 2**16]
TAIL = 2**14


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")


def sparse(size, seed=None):
    """Zeros, but for random numbers at the end."""
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.int8)
    if seed is not None:
        array[-TAIL:] = np.random.default_rng(seed).integers(-100, 100, TAIL)
    return array


def run_end(fn, *arrays, out, target, share, record=None):
    """Runs the last `share` blocks of the last launch."""
    whole_text = Module.text

    def text(module, blocks, threads, **options):
        before, grid, after = re.fullmatch(
            r"(.*grid=)(\d+)(.*)", whole_text(module, blocks, threads, **options), re.S
        ).groups()
        run = min(int(grid), share)
        before = re.sub(r"    .*\.launch\(.*\n", "", before)  # the launches before the last
        return f"{before}{run}{after}".replace("fx.block_idx.x", f"fx.block_idx.x + {int(grid) - run}")

    with mock.patch.object(Module, "text", text):
        jitted = fg.jit(lambda *xs: fn(*xs).named("y"), target=target, schedule=record and pinned(record, "y"))
        jitted(*arrays, out=out)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("record", [None, plans.Generic(), plans.ElementwiseVector(width=1, unroll=2)], ids=str)
def test_elementwise_with_positions(target, size, record):
    x, out = sparse(size, seed=0), sparse(size)
    run_end(lambda x: x + (fg.arange(size) // 251).to(fg.int8), x, out=out, target=target, record=record, share=64)
    np.testing.assert_array_equal(out[-TAIL:], x[-TAIL:] + (np.arange(size - TAIL, size) // 251).astype(np.int8))


@pytest.mark.parametrize("size", SIZES)
def test_a_padded_reversal(target, size):
    x, out = sparse(size, seed=0), sparse(size + 8)
    run_end(lambda x: fg.pad(x[::-1], ((3, 5),), 7), x[::-1], out=out, target=target, share=8)
    np.testing.assert_array_equal(out[-TAIL - 5 :], [*x[-TAIL:], 7, 7, 7, 7, 7])


@pytest.mark.parametrize("size", SIZES)
def test_a_transpose(target, size):
    x, out = sparse(size, seed=0).reshape(-1, 128), sparse(size).reshape(128, -1)
    run_end(lambda x: x.T + 1, x, out=out, target=target, share=2)
    np.testing.assert_array_equal(out[-1, -128:], x[-128:, -1] + 1)


@pytest.mark.parametrize("size", [2**31 + 8, 2**32 + 8])
def test_the_last_element_counts_in_a_sum(target, size):
    """The blocks meet in atomics, so those that do not run add nothing."""
    x, out = sparse(size), np.array(-1)
    x[-1] = 1
    record = plans.ReductionAtomic(blocks=-(-size // 512), threads=64, width=8, unroll=1)
    run_end(fg.sum, x, out=out, target=target, record=record, share=2)
    assert out == 1


ROWS = {
    "reduction": lambda xp, x: xp.max(x, 1),
    "pipeline": lambda xp, x: x - xp.max(x, 1, keepdims=True),
    "scan": lambda xp, x: xp.cumulative_sum(x, axis=1, dtype=xp.int8),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ROWS)
def test_rows(target, size, name):
    x = sparse(size, seed=0).reshape(-1, 2048)
    expected = ROWS[name](np, x[-8:])
    out = sparse(size // x[-8:].size * expected.size).reshape(-1, *expected.shape[1:])
    run_end(lambda x: ROWS[name](fg, x), x, out=out, target=target, share=8)
    np.testing.assert_array_equal(out[-8:], expected)


@pytest.mark.parametrize("size", SIZES)
def test_small_results_from_far_places(target, size):
    x = sparse(size, seed=0)
    places = np.array([-1, size - 7, 5, -size, size - TAIL])
    arrays = x, places, x[:: -(size // 3)]

    def fn(xp, x, places, strided):
        return x[places], x[-TAIL:] + 1, xp.max(x.reshape(-1, 64)[-100:], 0), strided + x[-2]

    for actual, expected in zip(fg.jit(lambda *xs: fn(fg, *xs), target=target)(*arrays), fn(np, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("size", SIZES)
def test_a_scatter_into_far_places(target, size):
    x, places = sparse(size), np.array([-1, size - 7, 5])
    fg.jit(lambda x, i: x.at[i].set(fg.arange(1, 4)), donate="x", target=target)(x, places)
    np.testing.assert_array_equal(x[places], [1, 2, 3])
