import math

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import FlyError, KernelFault
from flydsl.expr import vector
from flydsl.expr.typing import BFloat16x8, Int8x16, ReductionOp, T, Vector, full
from tests.support.one_kernel import random, run, traced

X = random(12, "float32")


def evaluate(function, x=X):
    """The lanes of `function(vector of x)`, and its shape."""
    seen = {}

    def body(x, out):
        result = function(x.load())
        lanes = list(result) if isinstance(result, Vector | list | tuple) else [result]
        seen.update(count=len(lanes), shape=getattr(result, "shape", None))
        for k, lane in enumerate(lanes):
            out[k] = lane

    out = np.full(64, -777, np.float64)
    run(body, x, out)
    return out[: seen["count"]], seen["shape"]


CASES = {
    "scalars broadcast": (lambda v: 2 - v * v[0], 2 - X * X[0]),
    "promotion": (lambda v: v.to(fx.Int8) / 2, X.astype(np.int8) / 2),
    "select": (lambda v: (v > 0).select(v, 0), np.maximum(X, 0)),
    "where with a scalar condition": (lambda v: fx.where(v[0] > v[1], v, 1), X if X[0] > X[1] else np.ones(12)),
    "where with scalar arms": (lambda v: fx.where(v > 0, 1, v[0]), np.where(X > 0, 1, X[0])),
    "masks": (lambda v: ~(v > 0) | (v > 5), ~(X > 0) | (X > 5)),
    "max": (lambda v: fx.max(0, v, v[3]), np.maximum(X, max(0, X[3]))),
    "filled": (lambda v: Vector.filled((2, 2), v[1], fx.Int32), np.full((2, 2), int(X[1]))),
    "like": (lambda v: fx.full_like(v, 3) + fx.ones_like(v, fx.Int8) + fx.zeros_like(v), np.full(12, 4)),
    "filled_like": (lambda v: Vector.filled_like(fx.empty_like(v), 2.5, fx.Int32), np.full(12, 2)),
    "from_elements": (lambda v: Vector.from_elements([v[-1], 2, True]), np.array([X[-1], 2, 1])),
    "aliases": (lambda v: fx.Float32x2([1, v[2]]) + fx.Float32x2(v[:2]), np.array([1, X[2]], np.float32) + X[:2]),
    "new alias": (lambda v: fx.VectorAlias(fx.Int16, 3)(7), np.full(3, 7)),
    "constant_vector": (lambda v: fx.constant_vector(1.5, T.f32x4) + full(4, 1, fx.Int8), np.full(4, 2.5)),
    "bitcast": (lambda v: v.reshape((3, 4)).bitcast(fx.Uint16), X.view(np.uint16)),
    "shuffle": (lambda v: v.shuffle(-v, [11, 12, 0]), np.array([X[11], -X[0], X[0]])),
    "slice": (lambda v: Vector(v)[9:1:-3], X[9:1:-3]),
    "numpy broadcast": (lambda v: v[:3].reshape((3, 1)) * v[:4], X[:3, None] * X[:4]),
    "broadcast_to": (lambda v: v[:3].broadcast_to((2, 3)), np.broadcast_to(X[:3], (2, 3))),
    "column": (lambda v: v.reshape((3, 4))[None, 1], X.reshape(3, 4)[:, 1]),
    "older spellings": (
        lambda v: vector.insert(vector.extract(v, [2]), vector.broadcast(T.f32x2, v[0]), static_position=[1]),
        X[[0, 2]],
    ),
    "more older spellings": (
        lambda v: vector.bitcast(T.i32x2, vector.shuffle(v, vector.from_elements(T.f32x1, [v[5]]), [12, 1])),
        X[[5, 1]].view(np.int32),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_vectors_behave_like_arrays(name, target):
    function, expected = CASES[name]
    lanes, shape = evaluate(function)
    np.testing.assert_array_equal(lanes.reshape(shape), expected, strict=False)
    assert shape == expected.shape


def test_inspection_and_iteration():
    def function(v):
        nested = v.reshape(((2, 3), 2))
        assert (v.dtype, v.element_type, nested.shape, nested.numel) == (fx.Float32, fx.Float32, ((2, 3), 2), 12)
        assert isinstance(v[:8].to(fx.BFloat16), BFloat16x8) and not isinstance(v, Int8x16)
        return [len(v), len(list(v[:4])), nested[(1, 2), 0], nested[4, 1]]

    assert evaluate(function)[0].tolist() == [12, 4, X[10], X[9]]


def test_a_loaded_vector_has_its_tensors_coordinates(target):
    x = X.reshape(3, 4)
    lanes, _ = evaluate(lambda v: [v[1, 0], v[2, 3], *v[None, 2], (v * v[0, None])[2, 1]], x)
    assert lanes.tolist() == [x[1, 0], x[2, 3], *x[:, 2], x[2, 1] * x[0, 1]]


def test_run_time_indices(target):
    def body(x, out):
        t = fx.thread_idx.x
        out[t] = x.load()[t - 12] + x.load().reshape((3, 4))[t % 3, -1]

    out = np.full(24, np.nan, np.float32)
    run(body, X, out, block=24)
    np.testing.assert_array_equal(out, np.tile(X, 2) + np.tile(X[3::4], 8))


def test_a_run_time_index_out_of_range_faults(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="out of range"):
        evaluate(lambda v: v[fx.thread_idx.x + 12])


@pytest.mark.parametrize("length", [1, 2, 7, 12])
def test_reductions(length, target):
    x = np.array([3, -1, 2, 1, -2, 4, -3, 1, 5, 2, -1, 1], np.float32)[:length]

    def function(v):
        return [
            *(v.reduce(op) for op in (ReductionOp.ADD, "mul", ReductionOp.MAX, "min")),
            *(v.to(fx.Int16).reduce("add", 100), (v > 0).reduce("add"), (v > 0).reduce("min")),
            vector.reduction(T.f32, "maximumf", v, acc=3.5),
        ]

    expected = [x.sum(), x.prod(), x.max(), x.min(), x.sum() + 100, (x > 0).sum(), (x > 0).all(), max(x.max(), 3.5)]
    assert evaluate(function, x)[0].tolist() == expected


def test_max_and_min_both_propagate_nan(target):
    lanes, _ = evaluate(lambda v: [v.reduce("max"), v.reduce("min")], np.array([1, math.nan, 2, 0], np.float32))
    assert np.isnan(lanes).all()


def test_loads_and_stores_of_neighbours(target):
    def body(x, out):
        Vector.load(T.f32x2, x, [1, 1]).store(out, [0], alignment=4)
        vector.store(vector.load(fx.Float32x2, fx.get_iter(x), 9), fx.get_iter(out), [3])

    out = np.full(6, -1, np.float32)
    run(body, X.reshape(3, 4), out)
    assert out.tolist() == [X[5], X[6], -1, X[9], X[10], -1]


def test_one_operation_serves_all_lanes():
    def body(x):
        x.store(x.load() * 2.0)

    assert traced(body, "sm_90", "float32", shape=(8,)).text.count("arith.mulf") == 1


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda v: v[:4][4], IndexError, "index 4 is out of range"),
        (lambda v: v[1, 2], IndexError, "does not match"),
        (lambda v: v.shuffle(v, [24]), IndexError, "mask"),
        (lambda v: v[0.5], TypeError, "integers"),
        (lambda v: v + v[:5], ValueError, r"\(12,\) and \(5,\)"),
        (lambda v: v.reshape(5), ValueError, "12 elements"),
        (lambda v: v.broadcast_to((2, 6)), ValueError, "cannot broadcast"),
        (lambda v: v[:3].bitcast(fx.Int64), ValueError, "96 bits"),
        (lambda v: v.reduce("mean"), ValueError, "mean"),
        (lambda v: fx.Float32x4(v), ValueError, "4 lanes, not 12"),
        (lambda v: Vector([1, 2]), ValueError, "from_elements"),
        (lambda v: Vector.filled(0, 1, fx.Int8), ValueError, "positive"),
        (lambda v: v.__setitem__(0, 1), TypeError, "immutable"),
    ],
)
def test_mistakes(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        evaluate(mistake)
    assert isinstance(caught.value, FlyError) and caught.value.location.file == __file__
