"""Kinds of wrong answers that users of other compilers have met, through the reference and through kernels."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import BoundsError
from flydsl.schedule import FlashAttention
from tests.support.graphs import pinned

F32 = np.float32
STRIDED = np.lib.stride_tricks.as_strided(np.arange(12, dtype=F32), (2, 2, 2), (32, 8, 4))

CASES = {
    "variance by cancellation": (fg.layer_norm, F32([50000, 50001, 50002, 50003]), [-1.3416, -0.4472, 0.4472, 1.3416]),
    "a product contracted in one use": (lambda x: fg.softmax(0.3 * x), F32([3e10, 0]), [1, 0]),
    "padding in chained reductions": (fg.var, F32([1, 2, 3]), 2 / 3),
    "max swallows NaN": (lambda x: fg.max(x, 1), F32([[1, np.nan], [np.nan, 1]]), [np.nan, np.nan]),
    "folded max swallows NaN": (lambda x: fg.maximum(fg.ones_like(x), fg.nan), F32([0]), [np.nan]),
    "narrow accumulator": (fg.mean, np.ones(70000, np.float16), 1),
    "reshape assumes contiguity": (lambda x: x.reshape(2, 4) + 1, STRIDED, [[1, 2, 3, 4], [9, 10, 11, 12]]),
    "sum of nothing": (lambda x: fg.sum(x, 0), np.zeros((0, 3), F32), [0, 0, 0]),
    "no sums": (lambda x: fg.sum(x, 1), np.zeros((0, 3), F32), []),
    "rank 0": (lambda x: fg.sum(x) * 2, np.array(1.5, F32), 3),
    "unsigned read as signed": (lambda x: x.to(fg.int32), np.uint8([240]), [240]),
    "signs of integer division": (lambda x: fg.concat([x % 3, x // 3]), np.int32([-7]), [2, -3]),
}


@pytest.mark.parametrize("name", CASES)
def test_right_answer(name, target):
    function, x, expected = CASES[name]
    compiled = fg.jit(function)
    for result in (compiled.reference(x), compiled(x)):
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, F32])
def test_a_fully_masked_attention_row_is_zero(target, dtype):
    q, v, mask = np.ones((1, 1, 2, 1), dtype), np.array([[[[2], [4]]]], dtype), np.array([[True, False], [False] * 2])
    attend = fg.jit(lambda q, v, mask: fg.flash_attention(q, q, v, mask=mask))
    for result in (attend.reference(q, v, mask), attend(q, v, mask)):
        assert result.tolist() == [[[[2], [0]]]]


@pytest.mark.parametrize("splits", [1, 2])
def test_attention_with_its_first_key_tile_masked(target, splits):
    q, k, v = np.zeros((1, 1, 2, 16), np.float16), *np.zeros((2, 1, 1, 128, 16), np.float16)
    v[..., 0], mask = np.arange(128), np.arange(128) >= np.array([[64], [0]])  # one row needs the tile, so it is run
    schedule = pinned(FlashAttention(bc=64, splits=splits))
    attend = fg.jit(lambda q, k, v, mask: fg.flash_attention(q, k, v, mask=mask).named("out"), schedule=schedule)
    assert attend(q, k, v, mask)[0, 0, :, 0].tolist() == [95.5, 63.5]


def test_an_empty_result_launches_nothing():
    assert not fg.jit(lambda x: fg.sum(x, 1)).compile(fg.spec((0, 3), fg.float32)).kernels


def test_a_scan_of_a_broadcast_sum(target):
    x, ones = np.zeros((1, 129, 64), F32), np.ones(64, F32)
    result = fg.jit(lambda x, ones: fg.cumulative_sum(x + ones, 1))(x, ones)
    np.testing.assert_array_equal(result, np.broadcast_to(np.arange(1, 130)[:, None], x.shape))


@pytest.mark.parametrize("factor", range(1, 7))
@pytest.mark.parametrize("directive", ["split", "rfactor"])
def test_a_sum_is_the_same_under_every_split(target, directive, factor):
    def schedule(s):
        getattr(s["total"], directive)(s["total"].reduce_axes[0], factor)

    assert fg.jit(lambda x: fg.sum(x).named("total"), schedule=schedule)(np.arange(1, 6)) == 15


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_an_integer_is_rounded_once_to_bfloat16_whether_folded_or_not(target, dtype):
    power = 8 * np.dtype(dtype).itemsize - 3
    number = 2**power + 2 ** (power - 8) + 1  # just above a tie, which a first rounding would make of it
    cast = fg.jit(lambda x: fg.concat([x.to(fg.bfloat16), fg.full_like(x, number).to(fg.bfloat16)]))
    for result in (cast.reference(np.array([number], dtype)), cast(np.array([number], dtype))):
        assert result.astype(np.float64).tolist() == [2**power + 2 ** (power - 7)] * 2


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    with pytest.raises(BoundsError):
        fg.jit(lambda x, index: x[index]).reference(np.arange(4), np.uint64([2**64 - 1]))
