import os
from unittest import mock

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx


@flyc.kernel
def product(a, b, c):
    # block: atom = fx.make_mma_atom
    return


a, b = np.random.default_rng(0).standard_normal((2, 32, 16)).astype(np.float16)
c = np.full((32, 32), np.nan, np.float32)
flyc.jit(lambda a, b, c: product(a, b, c).launch(block=256))(*map(flyc.from_dlpack, (a, b, c)))
np.testing.assert_allclose(c, a.astype(float) @ b.T, atol=1e-4)


@flyc.kernel
def staged(tile, out):
    shared = fx.SharedAllocator().allocate(fx.Array[fx.Float16, 512, 16]).peek().view(tile.layout)
    rows_left, columns_left = 30, 13
    # block: atom = fx.rocdl.make_tdm_atom
    for k in range(fx.thread_idx.x, 512, 128):
        out[k] = shared[k]


with mock.patch.dict(os.environ, FLYDSL_GPU_ARCH="gfx1250"):
    flyc.jit(lambda tile, out: staged(tile, out).launch(block=128))(*map(flyc.from_dlpack, (a, b)))
np.testing.assert_array_equal(b, np.pad(a[:30, :13], ((0, 2), (0, 3))))
