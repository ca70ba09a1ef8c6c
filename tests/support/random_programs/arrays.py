"""Random input arrays: every dtype, special values, and awkward layouts."""

import math
import random

import ml_dtypes
import numpy as np

import flydsl.graph as fg

INTEGERS = (fg.int8, fg.int16, fg.int32, fg.int64, fg.uint8, fg.uint16, fg.uint32, fg.uint64)
FLOATS = (fg.float16, fg.bfloat16, fg.float32, fg.float64)
FLOAT8S = (fg.float8_e4m3fn, fg.float8_e5m2, fg.float8_e4m3fnuz, fg.float8_e5m2fnuz)
DTYPES = (*[fg.int32, fg.float32] * 5, fg.bool, *INTEGERS, *FLOATS * 2, *FLOAT8S)
EXTENTS = (1, 1, 2, 3, 4, 5, 6, 8, 8, 12, 16, 17, 32, 33, 40, 64, 65, 130, 257, 1024, 1031, 4100, 9001, 20000)
MOST_ELEMENTS = 40000


def random_shape(rng):
    most = rng.choice([100, 2000, 2000, MOST_ELEMENTS])
    rank = rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4])
    while math.prod(shape := [rng.choice(EXTENTS) for _ in range(rank)]) > most:
        pass
    if shape and rng.random() < 0.02:
        shape[rng.randrange(rank)] = 0
    return tuple(shape)


def _values(data, count, dtype, special, kind):
    """`kind` is "any", "bits", "unit" (finite, of about that size) or "tiny" (whole, so that sums are exact)."""
    if dtype == fg.bool:
        return data.random(count) < 0.5
    if kind == "bits":
        return np.frombuffer(data.bytes(count * dtype.itemsize), dtype.numpy).copy()
    if kind == "unit":
        return data.standard_normal(count).astype(dtype.numpy)
    if kind == "tiny":
        values = data.integers(-8, 8, count).astype(dtype.numpy)
        if special and count and dtype.is_float:
            values[data.integers(0, count, 2)] = data.choice([np.inf, -np.inf, np.nan], 2).astype(dtype.numpy)
        return values
    if dtype.is_float:
        limits = ml_dtypes.finfo(dtype.numpy)
        values = (data.standard_normal(count) * 20).astype(dtype.numpy)
        odd = [0.0, -0.0, np.inf, -np.inf, np.nan, float(limits.max), float(limits.smallest_subnormal)]
    else:
        limits = np.iinfo(dtype.numpy)
        values = data.integers(-100, 100, count).astype(dtype.numpy)
        odd = [0, limits.min, limits.max]
    if special and count:
        places = data.integers(0, count, 1 + count // 200)
        values[places] = data.choice(np.array(odd, dtype.numpy), len(places))
    return values


def random_array(seed, shape, dtype, plain=False, values="any"):
    """An array, and the flat memory that it is a view of."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    special, awkward = rng.random() < 0.4, rng.random() < 0.5 and not plain
    values = "bits" if values == "any" and rng.random() < 0.1 else values
    order, steps, slack, offset = list(range(len(shape))), [1] * len(shape), 0, 0
    if awkward:
        order = rng.sample(order, len(order))
        steps = [rng.choice([1, 1, 1, 1, -1, 2, -3, 0]) for _ in shape]
        slack, offset = rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 1, 2, 4])
    outer = [shape[axis] * abs(steps[axis]) + slack or 1 for axis in order]
    memory = _values(data, math.prod(outer) + offset, dtype, special, values)
    array = memory[offset:].reshape(outer).transpose(np.argsort(order))
    array = array[(*(slice(None, None, step or 1) for step in steps), ...)]
    array = array[
        (*(slice(extent if step else min(extent, 1)) for extent, step in zip(shape, steps, strict=True)), ...)
    ]
    return (np.broadcast_to(array, shape) if 0 in steps else array), memory
