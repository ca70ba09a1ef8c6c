"""The faults of `test_known_faults.py`, wherever else their kind could arise. Each case runs on one of the targets."""

import ml_dtypes
import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import schedule as plans
from tests.support.graphs import normal, pinned

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
STREAMING = plans.RowPipeline(residence="streaming")
FAR = (50000 + normal(3, 700).round()).astype(F32)
HUGE = np.pad(F32([[3e10], [-3e10]]), ((0, 0), (300, 2)), constant_values=-4e10)
PEAK = (HUGE > -4e10).astype(F32)
BELOW = -200 - abs(normal(5, 37)).round()


def case(function, arrays, expected, record=None, tolerance=1e-4):
    return function, arrays if isinstance(arrays, tuple) else (arrays,), expected, record, tolerance


def standardised(x):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def huge_scores(dtype, record=None, **options):
    """The second of 70 keys scores 3e10 or -3e10, above the others."""
    q, k, v = np.zeros((3, 1, 1, 70, 16), dtype)
    q[..., 0], k[..., 0], v[..., 1, :] = 1e5, -4e5, 1
    k[..., 1, 0] = options.pop("best")
    return case(lambda *xs: fg.flash_attention(*xs, scale=0.3, **options), (q, k, v), np.ones(q.shape), record, 1e-2)


def with_nans(dtype, length=300):
    """A NaN first in one row, and last in the other."""
    x = np.ones((2, length), dtype)
    x[0, 0] = x[1, -1] = np.nan
    return x


def ones(*shape, dtype=F16):
    return np.ones(shape, dtype)


def empty(*shape, dtype=F32):
    return np.zeros(shape, dtype)


NANS = [np.nan, np.nan]
KINDS = {
    "cancellation": {
        "streamed norm": case(fg.layer_norm, FAR, standardised(FAR), STREAMING, 1e-2),
        "variance of columns": case(lambda x: fg.var(x, 0), FAR.T.copy(), FAR.astype(float).var(1)),
        "norm before a dot": case(
            lambda x, w: fg.layer_norm(x) @ w, (FAR, np.eye(700, 8, dtype=F32)), standardised(FAR)[:, :8], None, 1e-2
        ),
    },
    "contraction": {
        "streamed softmax": case(lambda x: fg.softmax(0.3 * x), HUGE, PEAK, STREAMING),
        "softmax with a bias": case(lambda x: fg.softmax(x * 0.3 + 1), HUGE, PEAK),
        "softmax of a quotient": case(lambda x: fg.softmax(x / 3), HUGE, PEAK),
        "cross entropy": case(lambda x, t: fg.cross_entropy(0.3 * x, t), (HUGE, np.int32([300, 300])), [0, 0]),
        "the peak scaled apart": case(lambda x: fg.exp(x * 0.3 - fg.max(x, 1, keepdims=True) * 0.3), HUGE, PEAK),
        "attention": huge_scores(BF16, best=3e5),
        "attention below zero": huge_scores(BF16, best=-3e5),
        "float32 attention": huge_scores(F32, best=3e5),
        "split attention": huge_scores(BF16, plans.FlashAttention(bc=32, splits=2), best=3e5),
    },
    "padding": {
        "log-sum-exp": case(lambda x: fg.logsumexp(x, 1), BELOW, np.logaddexp.reduce(BELOW.astype(float), 1)),
        "a minimum after a maximum": case(
            lambda x: fg.min(fg.max(x, 1, keepdims=True) - x, 1), BELOW, np.zeros(5), plans.RowPipeline(width=4)
        ),
        "a maximum of a dot": case(lambda x, w: fg.max(x @ w, 1), (-ones(33, 40), ones(40, 37)), [-40] * 33),
        "argmax of minus infinity": case(lambda x: fg.argmax(x, 1), np.full((2, 37), -np.inf, F32), [0, 0]),
        "a dot's prologue": case(lambda x, w: (x + 1) @ (1 / w), (ones(33, 37), ones(37, 9)), np.full((33, 9), 74)),
    },
    "NaN": {
        "minimum": case(lambda x: fg.min(x, 1), with_nans(BF16), NANS),
        "split maximum": case(lambda x: fg.max(x, 1), with_nans(F32), NANS, plans.ReductionTree(blocks=2)),
        "running maximum": case(lambda x: fg.cummax(x, 1)[:, -1], with_nans(np.float64), NANS),
        "argmin": case(lambda x: fg.argmin(x, 1), with_nans(F16), [0, 299]),
        "pool": case(lambda x: fg.max_pool(x[None], 4), with_nans(F16, 4), [[[np.nan], [np.nan]]]),
        "relu and clip": case(lambda x: fg.clip(fg.relu(x), -1, 2), with_nans(F16, 2), with_nans(F16, 2)),
        "scatter": case(
            lambda x, i: x[:, :1].at[:, i].max(x[:, 1:])[:, 0], (with_nans(F32, 9), np.zeros(8, int)), NANS
        ),
        "maximum of a dot": case(lambda x, w: fg.max(x @ w, 0), (with_nans(F16, 32), ones(32, 2)), NANS),
    },
    "narrow accumulator": {
        "atomic sum": case(fg.sum, ones(4096, dtype=BF16), 4096, plans.ReductionAtomic(blocks=7)),
        "scan": case(lambda x: fg.cumulative_sum(x)[-1], ones(1024, dtype=BF16), 1024),
        "recurrence": case(lambda x: fg.linear_recurrence(x, x, 0)[-1], ones(1024, dtype=BF16), 1024),
        "variance": case(fg.var, np.tile(F16([200, -200]), 500), 40000),
        "norm": case(fg.rms_norm, 300 * ones(2, 64), ones(2, 64)),
        "pool": case(lambda x: fg.avg_pool(x, 4), 30000 * ones(1, 1, 4), [[[30000]]]),
        "scatter": case(lambda x, i: x[:1].at[i].add(x), (ones(511, dtype=BF16), np.zeros(511, int)), [512]),
        "a broadcast's gradient": case(
            lambda b, x: fg.grad(lambda b: fg.sum(x * b))(b), (ones(1, dtype=BF16), ones(512, dtype=BF16)), [512]
        ),
        "integers": case(lambda x: fg.sum(x) + fg.mean(x), np.full(300, 127, np.int8), 127 * 301),
    },
    "nothing": {
        "a dot of no terms": case(lambda a, b: a @ b + 1, (empty(2, 0), empty(0, 3)), np.ones((2, 3))),
        "reductions": case(
            lambda x: fg.stack([fg.prod(x), fg.mean(x), fg.logsumexp(x)]), empty(0), [1, np.nan, -np.inf]
        ),
        "a scan": case(lambda x: fg.cumulative_sum(x, 1, include_initial=True), empty(2, 0), [[0], [0]]),
        "a softmax": case(fg.softmax, empty(2, 0), empty(2, 0)),
        "padding": case(lambda x: fg.pad(x, ((1, 1),), 7), empty(0), [7, 7]),
        "a scatter": case(lambda x, i: x.at[i].add(x[i]), (ones(2), empty(0, dtype=int)), [1, 1]),
    },
}
CASES = [
    pytest.param(*each, ("gfx942", "sm_90", "gfx1100")[number % 3], id=f"{kind}: {name}")
    for kind, cases in KINDS.items()
    for number, (name, each) in enumerate(cases.items())
]


@pytest.mark.parametrize(("function", "arrays", "expected", "record", "tolerance", "target"), CASES)
def test_right_answer(function, arrays, expected, record, tolerance, target):
    result = fg.jit(lambda *xs: function(*xs).named("out"), schedule=record and pinned(record))(*arrays)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result.astype(float), np.asarray(expected, float), tolerance, tolerance)
