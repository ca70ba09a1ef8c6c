"""Helpers for tests of dots."""

import ml_dtypes
import numpy as np

import flydsl.graph as fg
from flydsl.targets import TARGETS
from tests.support.graphs import assert_close, normal, pinned, run

ORDERS = ["nn", "nt", "tn", "tt"]  # "t" marks an operand that is stored transposed


def matrix(*shape, dtype=np.float32, order="n", seed=0):
    stored = (*shape[:-2], shape[-1], shape[-2]) if order == "t" else shape
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        data = np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, stored, dtype, endpoint=True)
    else:
        data = normal(*stored, dtype=dtype, seed=seed)
    return data.swapaxes(-1, -2) if order == "t" else data


def operands(m, n, k, dtype=np.float32, order="nt", batch=()):
    return matrix(*batch, m, k, dtype=dtype, order=order[0]), matrix(*batch, k, n, dtype=dtype, order=order[1], seed=1)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def check_product(a, b, target, record=None):
    """Holds a @ b, unrounded, to float64 or to exact integers. Returns the program."""
    is_integer = np.issubdtype(a.dtype, np.integer)
    sums = a.dtype if a.dtype.itemsize == 8 else np.int32 if is_integer else np.float32
    schedule = record if record is None or callable(record) else pinned(record)
    program, result = run(lambda x, y: fg.matmul(x, y, out_dtype=sums), a, b, target=target, schedule=schedule)
    if is_integer:
        np.testing.assert_array_equal(result, (a.astype(np.int64) @ b.astype(np.int64)).astype(sums))
    elif sums == np.float64:
        np.testing.assert_allclose(result, a @ b, rtol=0, atol=1e-13 * a.shape[-1])
    else:
        assert_close(result, np.matmul(*wide(a, b)), terms=16 * a.shape[-1])
    return program


def native_fp8(target):
    """The target's E4M3 and E5M2."""
    flavour = "fnuz" if TARGETS[target].fp8 == "fnuz" else ""
    return getattr(ml_dtypes, f"float8_e4m3{flavour or 'fn'}"), getattr(ml_dtypes, f"float8_e5m2{flavour}")
