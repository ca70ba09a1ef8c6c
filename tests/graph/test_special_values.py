"""NaNs, infinities and signs reach a result, and the padding of a ragged vector or tile does not."""

import numpy as np

import flydsl.graph as fg
from flydsl.schedule import ReductionTree, RowPipeline
from tests.support.answers import Case, each, ones
from tests.support.graphs import BF16, normal

F16, F32 = np.float16, np.float32
BELOW = -200 - abs(normal(5, 37)).round()
NANS = [np.nan, np.nan]


def with_nans(dtype, length=300):
    """A NaN first in one row, and last in the other."""
    x = np.ones((2, length), dtype)
    x[0, 0] = x[1, -1] = np.nan
    return x


WITH_NANS = {
    "max swallows NaN": Case(
        lambda x: fg.max(x, 1), F32([[1, np.nan], [np.nan, 1]]), [np.nan, np.nan], everywhere=True
    ),
    "folded max swallows NaN": Case(lambda x: fg.maximum(fg.ones_like(x), fg.nan), F32([0]), [np.nan], everywhere=True),
    "minimum": Case(lambda x: fg.min(x, 1), with_nans(BF16), NANS),
    "split maximum": Case(lambda x: fg.max(x, 1), with_nans(F32), NANS, ReductionTree(blocks=2)),
    "running maximum": Case(lambda x: fg.cummax(x, 1)[:, -1], with_nans(np.float64), NANS),
    "argmin": Case(lambda x: fg.argmin(x, 1), with_nans(F16), [0, 299]),
    "pool": Case(lambda x: fg.max_pool(x[None], 4), with_nans(F16, 4), [[[np.nan], [np.nan]]]),
    "relu and clip": Case(lambda x: fg.clip(fg.relu(x), -1, 2), with_nans(F16, 2), with_nans(F16, 2)),
    "scatter": Case(lambda x, i: x[:, :1].at[:, i].max(x[:, 1:])[:, 0], (with_nans(F32, 9), np.zeros(8, int)), NANS),
    "maximum of a dot": Case(lambda x, w: fg.max(x @ w, 0), (with_nans(F16, 32), ones(32, 2)), NANS),
}


@each(WITH_NANS)
def test_a_nan_is_not_swallowed(case, target):
    case.check()


RAGGED = {
    "padding in chained reductions": Case(fg.var, F32([1, 2, 3]), 2 / 3, everywhere=True),
    "log-sum-exp": Case(lambda x: fg.logsumexp(x, 1), BELOW, np.logaddexp.reduce(BELOW.astype(float), 1)),
    "a minimum after a maximum": Case(
        lambda x: fg.min(fg.max(x, 1, keepdims=True) - x, 1), BELOW, np.zeros(5), RowPipeline(width=4)
    ),
    "a maximum of a dot": Case(lambda x, w: fg.max(x @ w, 1), (-ones(33, 40), ones(40, 37)), [-40] * 33),
    "argmax of minus infinity": Case(lambda x: fg.argmax(x, 1), np.full((2, 37), -np.inf, F32), [0, 0]),
    "a dot's prologue": Case(lambda x, w: (x + 1) @ (1 / w), (ones(33, 37), ones(37, 9)), np.full((33, 9), 74)),
}


@each(RAGGED)
def test_padding_stays_out_of_a_result(case, target):
    case.check()


def test_a_pool_of_floats_without_an_infinity_ignores_its_padding(target):
    x = np.array([[[-3, -1, -2, -8]]]).astype(fg.float8_e4m3fn.numpy)
    result = fg.jit(lambda x: fg.max_pool(x, 2, padding=1), target=target)(x)
    assert result.astype(np.float32).tolist() == [[[-3, -1, -8]]]


SIGNED = {
    "unsigned read as signed": Case(lambda x: x.to(fg.int32), np.uint8([240]), [240], everywhere=True),
    "signs of integer division": Case(lambda x: fg.concat([x % 3, x // 3]), np.int32([-7]), [2, -3], everywhere=True),
}


@each(SIGNED)
def test_integers_keep_their_signs(case, target):
    case.check()
