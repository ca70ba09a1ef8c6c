"""Seeded random graphs over int32, whose wrapping arithmetic makes every order of evaluation give the same bits.

Each step applies one operation to NumPy arrays and to graph tensors alike, so NumPy itself is the reference.
"""

import math
import random

import numpy as np

import flydsl.graph as fg

EXTENTS = (1, 2, 3, 4, 6, 8, 12, 16, 17, 40, 130)


def _input(rng, data):
    shape = tuple(rng.choice(EXTENTS) for _ in range(rng.randint(1, 3)))
    if math.prod(shape) > 5000:
        return _input(rng, data)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    slack = rng.choice([0, 0, 0, 1, 4])
    base = data.integers(-50, 50, [shape[axis] + slack for axis in order], dtype=np.int32)
    return base[tuple(slice(slack, None) for _ in shape)].transpose(np.argsort(order))


def _factors(rng, size):
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
        size //= shape[-1]
    return (*shape, size)


def _operation(rng, x):
    """A function of (namespace, x, y) that suits x. y may be any value, and is brought to x's shape if it can be."""
    shape, axis = x.shape, rng.randrange(x.ndim)
    axes = tuple(sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim))))
    order, new_shape = tuple(rng.sample(range(x.ndim), x.ndim)), _factors(rng, x.size)
    start, step = rng.randrange(shape[axis]), rng.choice([1, 1, 2, -1])
    widths = tuple((rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 3])) for _ in shape)
    picks = np.array([rng.randrange(-shape[axis], shape[axis]) for _ in range(rng.choice([1, 4, 9]))])
    reduce, binary = rng.choice(["sum", "max", "min"]), rng.choice(["add", "multiply", "maximum", "bitwise_xor"])

    def reduced(xp, x):
        return xp.astype(getattr(xp, reduce)(x, axis=axes, keepdims=True), xp.int32)

    def pair(xp, x, y):
        other = y.reshape(shape) if math.prod(y.shape) == math.prod(shape) else xp.max(y)
        return getattr(xp, binary)(x, other)

    return rng.choice(
        [
            pair,
            pair,
            lambda xp, x, y: xp.where(x > 3, x * 3, 7 - x),
            lambda xp, x, y: reduced(xp, x),
            lambda xp, x, y: getattr(xp, binary)(x, reduced(xp, x)),
            lambda xp, x, y: getattr(xp, binary)(x, reduced(xp, x * x)),
            lambda xp, x, y: xp.astype(xp.argmax(x, axis=axis, keepdims=True), xp.int32) + x,
            lambda xp, x, y: xp.permute_dims(x, order),
            lambda xp, x, y: x.reshape(new_shape),
            lambda xp, x, y: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda xp, x, y: xp.concat([x, reduced(xp, x) - x][::step], axis=axis),
            lambda xp, x, y: np.pad(x, widths, constant_values=5) if xp is np else fg.pad(x, widths, 5),
            lambda xp, x, y: xp.take(x, xp.asarray(picks), axis=axis),
        ]
    )


def random_graph(seed):
    """A function for `fg.jit`, its inputs, and its results by NumPy."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    inputs = [_input(rng, data) for _ in range(rng.randint(1, 2))]
    values, steps = list(inputs), []
    for _ in range(rng.randint(2, 9)):
        x, y = rng.randrange(max(len(values) - 3, 0), len(values)), rng.randrange(len(values))
        operation = _operation(rng, values[x])
        if (result := operation(np, values[x], values[y])).size <= 8000:
            steps.append((operation, x, y))
            values.append(result)
    outputs = [len(values) - 1, *(rng.randrange(len(values)) for _ in range(rng.randint(0, 2)))]

    def fn(*tensors):
        tensors = list(tensors)
        for operation, x, y in steps:
            tensors.append(operation(fg, tensors[x], tensors[y]))
        return tuple(tensors[k] for k in outputs)

    return fn, inputs, [values[k] for k in outputs]
