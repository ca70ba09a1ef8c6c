"""The engines of flydsl.blocks.matmul in a hand-written kernel."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import blocks
from flydsl.blocks import matmul
from tests.support.dots import operands, wide
from tests.support.graphs import assert_close

M, N, K = 70, 40, 72
TILING = matmul.Tiling((1, M, N, K), (64, 32, 32))


@flyc.kernel
def relu_product(a: fx.Tensor, b: fx.Tensor, out: fx.Tensor):
    left, right = (matmul.Operand.of(matmul.Strided(fx.get_iter(x), (K, 1)), width=8) for x in (a, b))

    def store(at, value):
        blocks.store(fx.get_iter(out), at.row * N + at.col * 4, value, at.live)

    epilogue = matmul.Epilogue(4, lambda at, sums: [fx.max(sums, 0.0)], [store])
    matmul.mma_tile(TILING, left, [right], epilogue, operation=fx.rocdl.MFMA(16, 16, 16, fx.Float16), warps=(2, 2))


@flyc.jit
def launch(a: fx.Tensor, b: fx.Tensor, out: fx.Tensor):
    relu_product(a, b, out).launch(grid=TILING.places, block=256)


def test_a_hand_written_kernel(monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    (a, b), out = operands(M, N, K, np.float16), np.full((M, N), np.nan, np.float32)
    launch(a, b.T, out)
    assert_close(out, np.maximum(np.matmul(*wide(a, b)), 0), terms=K)
