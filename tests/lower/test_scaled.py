"""Block-scaled products, against the scaled matrices in float64."""

import ml_dtypes
import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from tests.support.graphs import normal, plans, run

FP8 = ml_dtypes.float8_e4m3fn


def operands(m, k, n, block1, block2):
    """Scales that are powers of two lose nothing in bfloat16."""
    rng, matrices = np.random.default_rng(k), (normal(m, k, dtype=FP8), normal(n, k, dtype=FP8, seed=1).T)
    scales, exact = [], []
    for x, (height, width) in zip(matrices, (block1, block2), strict=True):
        scales.append(np.exp2(rng.integers(-2, 3, (-(-x.shape[0] // height), -(-x.shape[1] // width)))).astype("f"))
        exact.append(x.astype(np.float64) * scales[-1].repeat(height, 0).repeat(width, 1)[: len(x), : x.shape[1]])
    return (*matrices, *scales), exact[0] @ exact[1]


@pytest.mark.parametrize(
    ("shape", "block2", "scales_sums"),
    [((70, 272, 136), (128, 128), True), ((5, 256, 16), (128, 128), True), ((8, 144, 16), (128, 1), False)],
)
def test_the_epilogue_joins_the_product(shape, block2, scales_sums, target):
    def layer(a, b, of_a, of_b, bias):
        return fg.relu(fg.scaled_matmul(a, b, of_a, of_b, block2=block2, out_dtype=fg.float32) + bias)

    (arrays, exact), bias = operands(*shape, (1, 128), block2), normal(shape[2])
    program, found = run(layer, *arrays, bias, target=target)
    np.testing.assert_allclose(found, np.maximum(exact + bias, 0), atol=2e-3 * np.abs(exact).max())
    if str(target) == "sm_90":
        assert ("lambda patch, step" in program.kernels[-1].source) == scales_sums
        assert plans(program) == ["MmaTile"] or not scales_sums


def test_operands_that_tma_cannot_read_are_scaled_instead():
    arrays, exact = operands(40, 130, 24, (128, 128), (128, 128))
    _, found = run(lambda *x: fg.scaled_matmul(*x, block1=(128, 128), out_dtype=fg.float32), *arrays, target="sm_90")
    np.testing.assert_allclose(found, exact, atol=1e-3)


def test_a_scale_of_the_wrong_shape_is_refused():
    (a, b, of_a, of_b), _ = operands(4, 256, 8, (1, 128), (128, 128))
    with pytest.raises(flydsl.errors.ArgumentError, match=r"scale2: expected floats of shape \(2, 1\)"):
        fg.jit(fg.scaled_matmul).trace(a, b, of_a, of_b.T)
