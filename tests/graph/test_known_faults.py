"""Kinds of wrong answers that users of other compilers have met, through the reference and through kernels."""

import numpy as np
import pytest

import flydsl.graph as fg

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


def test_an_empty_result_launches_nothing():
    assert not fg.jit(lambda x: fg.sum(x, 1)).compile(fg.spec((0, 3), fg.float32)).kernels
