"""Each mistake is an exception of ours, at the line that made it."""

import numpy as np
import pytest
import torch

import flydsl.graph as fg
from flydsl.errors import ArgumentError, BoundsError, TraceError

MISTAKES = [
    (lambda x: x + x.T, ArgumentError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda x: x + "1", ArgumentError, "operand 2: .* got str"),
    (lambda x: x + torch.ones(3), TraceError, "pass it as an argument"),
    (lambda x: x & 1, ArgumentError, "not float32"),
    (lambda x: x + x.to(fg.float8_e5m2), ArgumentError, "do not mix"),
    (lambda x: x.to(fg.uint8) < 300, ArgumentError, "300 is outside the range of uint8"),
    (lambda x: x.to(np.complex64), ArgumentError, "dtype: .*complex64"),
    (lambda x: fg.bitcast(x, fg.int8), ArgumentError, "one width"),
    (lambda x: x if x > 0 else -x, TraceError, "fg.where"),
    (lambda x: np.asarray(x), TraceError, "no data"),
    (lambda x: fg.where(x, 1, 0), ArgumentError, "condition: expected bool"),
    (lambda x: x.reshape(4, -1), ArgumentError, "shape: cannot reshape"),
    (lambda x: fg.broadcast_to(x, (3,)), ArgumentError, "cannot broadcast"),
    (lambda x: fg.permute_dims(x, (0, 0)), ArgumentError, "twice"),
    (lambda x: fg.concat([x, x.T]), ArgumentError, r"arrays\[1\]"),
    (lambda x: fg.split(x, 2, axis=1), ArgumentError, "sizes: 2"),
    (lambda x: fg.pad(x, -1), ArgumentError, "pad_width"),
    (lambda x: x[2], BoundsError, "index 2 is out of range for axis 0"),
    (lambda x: x[:, [0, 3]], BoundsError, "index 3 is out of range for axis 1"),
    (lambda x: x[fg.arange(5)], BoundsError, "index 2 is out of range for axis 0"),
    (lambda x: x[0, 0, 0], BoundsError, "too many"),
    (lambda x: x[x > 0], TraceError, "depends on the data"),
    (lambda x: x[::0], ArgumentError, "step"),
    (lambda x: fg.sum(x, axis=2), BoundsError, "axis: 2"),
    (lambda x: fg.max(x[:0], axis=0), ArgumentError, "empty"),
    (lambda x: fg.reduce(x, fg.add, 10), ArgumentError, "not an identity"),
    (lambda x: fg.reduce((x, x), fg.add, 0), ArgumentError, "init: expected one number for each"),
    (lambda x: fg.reduce(x, fg.less, 0), TraceError, "must return a float32"),
    (lambda x: fg.reduce(x, lambda a, b: a + b + x[0, 0], 0), TraceError, "belongs to the graph"),
    (lambda x: fg.cross_entropy(x, x), ArgumentError, "target: expected integers"),
    (lambda x: x @ x, ArgumentError, r"matrices of shapes \(2, 3\) and \(2, 3\)"),
    (lambda x: fg.dot_general(x, x, ((0,), (1,))), ArgumentError, "contract: axes"),
    (lambda x: fg.matmul(x, x.T, precision="high"), ArgumentError, "precision"),
    (lambda x: fg.einsum("ij,jk", x, x), ArgumentError, "'j' is 3 in one place and 2 in another"),
    (lambda x: fg.einsum("ij->k", x), ArgumentError, "no operand has"),
    (lambda x: fg.conv(x[None], x[None, :1]), ArgumentError, "weight: shape"),
    (lambda x: fg.max_pool(x[None], 4), ArgumentError, "does not fit"),
    (lambda x: fg.cumulative_sum(x), ArgumentError, "along which axis"),
    (lambda x: fg.scan(x, lambda a, b: a, 0, exclusive=True), ArgumentError, "needs init="),
    (lambda x: fg.iterate(lambda v: v - fg.sum(v), x, max_steps=3), TraceError, "not reduce"),
    (lambda x: fg.iterate(lambda v: v + x, 0, max_steps=3), TraceError, "from int64 into float32"),
    (lambda x: x.at[0].set(x), ArgumentError, "updates: shape"),
    (lambda x: x.at[fg.arange(3)].add(1), BoundsError, "index 2 is out of range"),
    (lambda x: fg.dropout(x, 1.5, 0), ArgumentError, "probability"),
    (lambda x: fg.grad(fg.exp)(x), ArgumentError, "rank 0"),
    (lambda x: fg.vjp(fg.exp, x)[1](x.T), ArgumentError, "cotangents: shape"),
    (lambda x: x.named(""), ArgumentError, "name"),
]


@pytest.mark.parametrize(("function", "kind", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes(function, kind, message):
    with pytest.raises(kind, match=message) as caught:
        fg.jit(function).reference(np.zeros((2, 3), np.float32))
    assert caught.value.location == (__file__, function.__code__.co_firstlineno)


def test_mistakes_in_the_call():
    function, x = fg.jit(lambda x, y: x + y), np.zeros(3)
    with pytest.raises(ArgumentError, match="missing a required argument: 'y'"):
        function(x)
    with pytest.raises(ArgumentError, match=r"y\['bias'\]: a set cannot"):
        function(x, {"bias": set()})
    with pytest.raises(ArgumentError, match="returns no tensor"):
        fg.jit(lambda x: None)(x)
    with pytest.raises(TraceError, match=r"inside an @fg\.jit function"):
        fg.exp(x)
    with pytest.raises(ArgumentError, match="strides"):
        fg.spec((2, 3), fg.float32, strides=(1,))


def test_a_constant_combiner_is_refused():
    with pytest.raises(ArgumentError, match="combine: one of its results is a constant"):
        fg.jit(lambda x: fg.reduce((x, x), lambda a, b: (a[0] + b[0], 0.0), (0, 0))).trace(fg.spec((9,), fg.float32))
