"""Turns tensors of any shape and dtype into the operands that an operation needs."""

import math
import random

import numpy as np

import flydsl.graph as fg
from tests.support.random_programs.arrays import FLOAT8S


class Source(random.Random):
    """The choices of one operation. `input(shape, dtype, values=)` gives the graph a further input, in any layout."""

    def __init__(self, seed, add_input):
        super().__init__(seed)
        self._add_input = add_input

    def input(self, shape, dtype, **options):
        return self._add_input(self.getrandbits(32), tuple(shape), dtype, **options)


def as_number(x):
    return x.to(fg.float32) if x.dtype in FLOAT8S else x.to(fg.int32) if x.dtype == fg.bool else x


def as_integer(x):
    return x if x.dtype.is_integer else x.to(fg.int32)


def summable(x):
    x = as_number(x)
    return fg.where(fg.isfinite(x), x.to(fg.int8).to(x.dtype), x) if x.dtype.is_float else x


def tiny(x, dtype):
    return (x.to(fg.int8) // 16).to(dtype)


def with_axis(rng, x):
    x = x if x.ndim else x[None]
    return x, rng.choice([rng.randrange(x.ndim), x.ndim - 1])


def some_axes(rng, x):
    x, axis = with_axis(rng, x)
    return x, (axis,) if rng.random() < 0.6 else tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))


def fit(rng, y, shape):
    """Something of this shape, made from y."""
    size = math.prod(shape)
    if y.ndim <= len(shape) and all(a in (1, b) for a, b in zip(y.shape[::-1], shape[::-1], strict=False)):
        return fg.broadcast_to(y, shape)
    if y.shape[::-1] == shape:
        return fg.permute_dims(y, tuple(reversed(range(y.ndim))))
    if y.size in shape and y.size != size:
        axis = shape.index(y.size)
        return fg.broadcast_to(y.reshape([n if k == axis else 1 for k, n in enumerate(shape)]), shape)
    flat = y.reshape(y.size)
    if y.size >= size:
        return flat[:size].reshape(shape)
    if y.size and rng.random() < 0.7:
        return fg.tile(flat, (-(-size // y.size),))[:size].reshape(shape)
    return fg.pad(flat, ((size - y.size, 0),), 1).reshape(shape)


def like(rng, y, x):
    return fit(rng, y.to(x.dtype), x.shape)


def some_slice(rng, extent):
    def bound():
        return rng.choice([None, None, rng.randint(-extent, extent), min(4, extent // 2)])

    key = slice(bound(), bound(), rng.choice([1, 1, 1, 2, 3, -1, -1, -2]))
    return key if len(range(extent)[key]) or rng.random() < 0.05 else slice(None, None, key.step)


def some_indices(rng, y, shape, extent):
    """Indices in range, some of them negative: from data, from a literal, or from arithmetic on positions."""
    kind, shift = rng.randrange(3), rng.choice([0, extent, extent // 2])
    if kind == 0:
        return fit(rng, y, shape).to(rng.choice([fg.int32, fg.int64])) % extent - shift
    if kind == 1:
        return fg.asarray(np.random.default_rng(rng.getrandbits(32)).integers(-extent, extent, shape))
    if len(shape) == 1 and shape[0] <= extent and rng.random() < 0.6:  # in range only by the extent of the positions
        return fg.arange(shape[0]) * (extent // shape[0]) - shift
    return some_ramp(rng, shape, fg.int32) % extent - shift


def some_ramp(rng, shape, dtype):
    ramp = fg.zeros(shape, dtype=dtype)
    signs = (1,) if dtype.kind == "uint" else (1, -1)
    for axis, extent in enumerate(shape):
        steps = fg.arange(extent).to(dtype).reshape([n if k == axis else 1 for k, n in enumerate(shape)])
        ramp = (ramp - steps if rng.random() < 0.3 else ramp + steps) * (rng.choice([1, 1, 2, 5]) * rng.choice(signs))
        ramp = rng.choice([ramp, ramp - rng.randint(0, 9), ramp // rng.randint(1, 9), ramp % rng.randint(1, 100)])
    return ramp
