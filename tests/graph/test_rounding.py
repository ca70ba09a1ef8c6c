"""Results that a rounding in the wrong place would spoil."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.kernels import norm
from flydsl.schedule import FlashAttention, ReductionAtomic, RowPipeline
from tests.support.answers import Case, each, ones
from tests.support.graphs import BF16, normal

F16, F32 = np.float16, np.float32
STREAMING = RowPipeline(residence="streaming")
FAR = (50000 + normal(3, 700).round()).astype(F32)
HUGE = np.pad(F32([[3e10], [-3e10]]), ((0, 0), (300, 2)), constant_values=-4e10)
PEAK = (HUGE > -4e10).astype(F32)


def standardised(x):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


CANCELLING = {
    "variance by cancellation": Case(
        fg.layer_norm, F32([50000, 50001, 50002, 50003]), [-1.3416, -0.4472, 0.4472, 1.3416], everywhere=True
    ),
    "streamed norm": Case(fg.layer_norm, FAR, standardised(FAR), STREAMING, 1e-2),
    "variance of columns": Case(lambda x: fg.var(x, 0), FAR.T.copy(), FAR.astype(float).var(1)),
    "norm before a dot": Case(
        lambda x, w: fg.layer_norm(x) @ w, (FAR, np.eye(700, 8, dtype=F32)), standardised(FAR)[:, :8], None, 1e-2
    ),
}


@each(CANCELLING)
def test_a_large_mean_costs_the_variance_no_precision(case, target):
    case.check()


def constant_rows(*shape):
    """Their sums round, so their means are a little off."""
    return np.broadcast_to(F32([54321.1, -1e10 / 3, 7.1e28])[:, None], (3, *shape)).copy()


def norm_gradient(x):
    return fg.grad(lambda y: fg.sum(fg.layer_norm(y) * fg.arange(768)))(x)


ZEROS = np.zeros((3, 768))
RAMP = np.tile((np.arange(768) - 383.5) / np.sqrt(1e-5), (3, 1))
NEARLY_CONSTANT = np.where(normal(3, 768) > 0, F32(54321.1), np.nextafter(F32(54321.1), F32(0)))


CONSTANT = {
    "norm": Case(fg.layer_norm, constant_rows(768), ZEROS, everywhere=True),
    "streamed norm": Case(fg.layer_norm, constant_rows(768), ZEROS, STREAMING, 0),
    "norm of columns": Case(lambda x: fg.layer_norm(x, axis=0), constant_rows(768).T.copy(), ZEROS.T, None, 0),
    "deviation": Case(lambda x: fg.std(x, 1), constant_rows(768)[:2], [0, 0], None, 0),
    "streamed variance": Case(lambda x: fg.var(x, 1), constant_rows(768)[:2], [0, 0], STREAMING, 0),
    "long row of halves": Case(fg.var, np.full(50001, 2047, F16), 0, None, 0),
    "gradient": Case(norm_gradient, constant_rows(768)[:2], RAMP[:2]),
    "library gradient": Case(
        lambda x, g: norm.layer_norm_backward(g, x, g[0] * 0 + 1, g[0])[0],
        (constant_rows(768)[:2], np.tile(np.arange(768, dtype=F32), (2, 1))),
        RAMP[:2],
    ),
    "two neighbouring floats": Case(lambda x: fg.layer_norm(x, eps=0), NEARLY_CONSTANT, standardised(NEARLY_CONSTANT)),
    "the same, streamed": Case(
        lambda x: fg.layer_norm(x, eps=0), NEARLY_CONSTANT, standardised(NEARLY_CONSTANT), STREAMING
    ),
}


@each(CONSTANT)
def test_a_constant_row_has_no_spread(case, target):
    case.check()


def huge_scores(dtype, record=None, **options):
    """The second of 70 keys scores 3e10 or -3e10, above the others."""
    q, k, v = np.zeros((3, 1, 1, 70, 16), dtype)
    q[..., 0], k[..., 0], v[..., 1, :] = 1e5, -4e5, 1
    k[..., 1, 0] = options.pop("best")
    return Case(lambda *xs: fg.flash_attention(*xs, scale=0.3, **options), (q, k, v), np.ones(q.shape), record, 1e-2)


CONTRACTED = {
    "a product contracted in one use": Case(lambda x: fg.softmax(0.3 * x), F32([3e10, 0]), [1, 0], everywhere=True),
    "streamed softmax": Case(lambda x: fg.softmax(0.3 * x), HUGE, PEAK, STREAMING),
    "softmax with a bias": Case(lambda x: fg.softmax(x * 0.3 + 1), HUGE, PEAK),
    "softmax of a quotient": Case(lambda x: fg.softmax(x / 3), HUGE, PEAK),
    "cross entropy": Case(lambda x, t: fg.cross_entropy(0.3 * x, t), (HUGE, np.int32([300, 300])), [0, 0]),
    "the peak scaled apart": Case(lambda x: fg.exp(x * 0.3 - fg.max(x, 1, keepdims=True) * 0.3), HUGE, PEAK),
    "attention": huge_scores(BF16, best=3e5),
    "attention below zero": huge_scores(BF16, best=-3e5),
    "float32 attention": huge_scores(F32, best=3e5),
    "split attention": huge_scores(BF16, FlashAttention(bc=32, splits=2), best=3e5),
}


@each(CONTRACTED)
def test_a_product_is_rounded_alike_in_all_its_uses(case, target):
    case.check()


NARROW = {
    "narrow accumulator": Case(fg.mean, np.ones(70000, np.float16), 1, everywhere=True),
    "atomic sum": Case(fg.sum, ones(4096, dtype=BF16), 4096, ReductionAtomic(blocks=7)),
    "scan": Case(lambda x: fg.cumulative_sum(x)[-1], ones(1024, dtype=BF16), 1024),
    "recurrence": Case(lambda x: fg.linear_recurrence(x, x, 0)[-1], ones(1024, dtype=BF16), 1024),
    "variance": Case(fg.var, np.tile(F16([200, -200]), 500), 40000),
    "norm": Case(fg.rms_norm, 300 * ones(2, 64), ones(2, 64)),
    "pool": Case(lambda x: fg.avg_pool(x, 4), 30000 * ones(1, 1, 4), [[[30000]]]),
    "scatter": Case(lambda x, i: x[:1].at[i].add(x), (ones(511, dtype=BF16), np.zeros(511, int)), [512]),
    "a broadcast's gradient": Case(
        lambda b, x: fg.grad(lambda b: fg.sum(x * b))(b), (ones(1, dtype=BF16), ones(512, dtype=BF16)), [512]
    ),
    "integers": Case(lambda x: fg.sum(x) + fg.mean(x), np.full(300, 127, np.int8), 127 * 301),
}


@each(NARROW)
def test_narrow_types_accumulate_widely(case, target):
    case.check()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_an_integer_is_rounded_once_to_bfloat16_whether_folded_or_not(target, dtype):
    power = 8 * np.dtype(dtype).itemsize - 3
    number = 2**power + 2 ** (power - 8) + 1  # just above a tie, which a first rounding would make of it
    cast = fg.jit(lambda x: fg.concat([x.to(fg.bfloat16), fg.full_like(x, number).to(fg.bfloat16)]))
    for result in (cast.reference(np.array([number], dtype)), cast(np.array([number], dtype))):
        assert result.astype(np.float64).tolist() == [2**power + 2 ** (power - 7)] * 2
