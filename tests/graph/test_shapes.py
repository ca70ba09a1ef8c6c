"""Manipulation, indexing and creation against NumPy, before and after simplification."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ir.verify import verify
from flydsl.graph.passes.simplify import simplify

X = np.random.default_rng(0).standard_normal((4, 5, 6)).astype(np.float32)
INDEX = np.array([[0, -1, 2], [3, 3, -4]], np.int16)

CASES = {
    "reshape": lambda xp, x, i: xp.reshape(x.T, (-1, 4)).reshape(6, 20),
    "transposes": lambda xp, x, i: xp.moveaxis(xp.permute_dims(x, (1, 2, 0)), (0, 1), (-1, 0)).mT,
    "broadcast": lambda xp, x, i: xp.broadcast_to(xp.broadcast_to(x[:, :1, :1], (4, 3, 1)), (2, 4, 3, 2)),
    "squeeze": lambda xp, x, i: xp.squeeze(xp.expand_dims(x, (0, -1)), 0),
    "flip": lambda xp, x, i: xp.flip(x, (0, 2))[1:, ::-2, 5:0:-3][::-1],
    "concat": lambda xp, x, i: xp.concat([x, x[:, :0], -x[:, 1:3]], axis=1),
    "long concat": lambda xp, x, i: xp.concat([x[k % 4] + k for k in range(129)], axis=-1),
    "flat concat": lambda xp, x, i: xp.concat([x, x[0]], axis=None),
    "stack": lambda xp, x, i: xp.stack(xp.unstack(x, axis=1)[::-1], axis=-1),
    "split": lambda xp, x, i: xp.split(x, 3, axis=2)[1],
    "pad": lambda xp, x, i: xp.pad(xp.pad(x, ((0, 1), (2, 0), (1, 1))), 1),
    "pad nothing": lambda xp, x, i: xp.pad(x[:0], (1, 2)),
    "roll": lambda xp, x, i: xp.roll(xp.roll(x, (1, -7), axis=(0, 2)), 11),
    "repeat": lambda xp, x, i: xp.tile(xp.repeat(x, 2, axis=1), (2, 1, 1, 3)),
    "triangles": lambda xp, x, i: xp.tril(x, 1) - xp.triu(x, -2),
    "integers": lambda xp, x, i: x[-1, ..., None, 2],
    "rank 0": lambda xp, x, i: x[1, 2, -1][None][0],
    "array": lambda xp, x, i: x[:, i],
    "adjacent arrays": lambda xp, x, i: x[1:, i, i[0]],
    "separated arrays": lambda xp, x, i: x[i, ::2, i],
    "integer apart from array": lambda xp, x, i: x[2, :, i],
    "integer beside array": lambda xp, x, i: x[:, 1, i, None],
    "empty ellipsis separates": lambda xp, x, i: x[:, i, ..., i],
    "lists": lambda xp, x, i: x[None, [1, -1], [0, 4]],
    "take": lambda xp, x, i: xp.take(x, i, axis=2),
    "flat take": lambda xp, x, i: xp.take(x, i),
    "take along": lambda xp, x, i: xp.take_along_axis(x[:2], i[:, :, None], axis=1),
    "arange": lambda xp, x, i: xp.arange(17, -4, -5),
    "float arange": lambda xp, x, i: xp.arange(0.5, 2, 0.25, dtype=xp.float32),
    "linspace": lambda xp, x, i: xp.linspace(-1, 2, 7, dtype=xp.float32),
    "eye": lambda xp, x, i: xp.eye(3, 5, k=1, dtype=xp.int8) + xp.ones((5,), dtype=xp.int8),
    "literal": lambda xp, x, i: X[0] * xp.full_like(x, 4) + xp.asarray([1, 2, 3, 4, 5, 6], dtype=xp.float32),
}


@pytest.mark.parametrize("name", CASES)
def test_as_numpy(name):
    function = fg.jit(lambda x, i: CASES[name](fg, x, i)).trace(X, INDEX)
    verify(function)
    for each in (function, simplify(function)):
        np.testing.assert_array_equal(evaluate(each, X, INDEX)[0], CASES[name](np, X, INDEX), strict=True)
