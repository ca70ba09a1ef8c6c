"""Ready kernels inside a graph with a dynamic axis give what they give alone."""

import warnings

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.kernels import attention, conv, gemm, moe, norm
from tests.support.dynamic import programs_of
from tests.support.graphs import BF16, normal

# Drawn here, since a function that draws random numbers is traced at every call, and lists only its latest program.
SHAPES = (64,), (32, 1), (32, 64), (64, 4), (4, 64, 64), (4, 64, 32)
WEIGHTS = {shape: normal(*shape, dtype=BF16, seed=len(shape)) / BF16(8) for shape in SHAPES}


def weights(*shape):
    return WEIGHTS[shape]


def heads(x):
    return x.reshape(1, 1, -1, 64)


def int4(x):
    packed = gemm.pack_int4(fg.asarray(np.arange(32 * 128, dtype=np.int32).reshape(32, 128) % 13))
    return gemm.int4_linear(fg.concat([x, x], 1), packed, fg.asarray(weights(32, 1)))


@pytest.mark.parametrize(
    ("function", "programs"),
    [
        (lambda x: norm.rms_norm(x, fg.asarray(weights(64))), 1),
        (lambda x: norm.cross_entropy(x, fg.arange(x.shape[0])), 1),
        (lambda x: gemm.linear(x, fg.asarray(weights(32, 64)), activation="silu"), 1),
        (lambda x: attention.prefill(heads(x), heads(x), heads(-x), window=3), 1),
        (int4, 2),
        (lambda x: conv.causal_conv1d(x[None], fg.asarray(weights(64, 4))), 2),
        (lambda x: moe.moe(x, x[:, :4], fg.asarray(weights(4, 64, 64)), fg.asarray(weights(4, 64, 32)), k=2), 2),
    ],
    ids=["rms_norm", "cross_entropy", "linear", "prefill", "int4_linear", "causal_conv1d", "moe"],
)
def test_in_a_dynamic_graph(function, programs):
    dynamic, static = fg.jit(function, dynamic={"x": [0]}), fg.jit(function)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if programs == 1 else "ignore", RuntimeWarning)
        for rows in (5, 12):
            x = normal(rows, 64, dtype=BF16)
            np.testing.assert_allclose(dynamic(x).astype(float), static(x).astype(float), rtol=2**-6, atol=2**-8)
    assert len(programs_of(dynamic)) == programs
