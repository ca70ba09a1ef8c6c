"""Dots and attention on small matrices whose rows, or batches, lie gigabytes apart, so that whole kernels can run.

Every offset that could wrap at 2**31 or 2**32, in bytes or in elements, does so here.
"""

import mmap

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import schedule as plans
from tests.support.graphs import pinned

NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
# The elements from the first line to the last. Two bytes each: just inside AMD's buffer loads, past them, past all.
REACHES = {"1.9 GiB": 15 << 26, "3.8 GiB": 15 << 27, "9 GiB": 9 << 29}


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")


def spread(array, axis, reach):
    """A copy in which `axis` takes long steps. The pages in between are never touched."""
    strides = list(array.strides)
    strides[axis] = reach // (array.shape[axis] - 1) // 4096 * 4096 * array.itemsize
    size = strides[axis] * (array.shape[axis] - 1) + array.nbytes
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    result = np.ndarray(array.shape, array.dtype, memory, 0, strides)
    result[...] = array
    return result


def whole(seed, *shape):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float16)


DOTS = {
    "mma tile": (64, plans.MmaTile(bm=64, bn=64, bk=32)),
    "block tile": (32, plans.BlockTile(bm=32, bn=32, bk=16)),
    "few rows": (2, None),
}
CASES = [(name, 1, "9 GiB") for name in DOTS] + [("mma tile", 0, "9 GiB")]
CASES += [("mma tile", 1, reach) for reach in ("1.9 GiB", "3.8 GiB")]


@pytest.mark.parametrize(("name", "axis", "reach"), CASES)
def test_a_dot(target, name, axis, reach):
    """The rows of B are K, so its long stride is the one that each step adds."""
    rows, record = DOTS[name]
    a, b, bias, out = whole(0, 2, rows, 96), whole(1, 2, 96, 64), whole(2, 2, rows, 64), whole(3, 2, rows, 64)
    *given, out = (spread(array, axis, REACHES[reach]) for array in (a, b, bias, out))
    product = fg.jit(lambda a, b, bias: (a @ b + bias).named("y"), schedule=record and pinned(record, "y"))
    product(*given, out=out)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b + bias)


@pytest.mark.parametrize("axis", [0, 2], ids=["batches", "rows"])
def test_attention(target, axis):
    q, k, v, out = (whole(seed, 2, 1, 24, 32) / 4 for seed in range(4))
    *given, out = (spread(array, axis, REACHES["9 GiB"]) for array in (q, k, v, out))
    fg.jit(lambda q, k, v: fg.flash_attention(q, k, v, causal=True))(*given, out=out)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / np.sqrt(32)))
    np.testing.assert_allclose(out, weights / weights.sum(3, keepdims=True) @ v, atol=2e-3)
