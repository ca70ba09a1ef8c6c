"""C = A Bᵀ in bfloat16 on CDNA's matrix cores, through swizzled tiles in shared memory."""

import os

import numpy as np
from ml_dtypes import bfloat16

import flydsl.compiler as flyc
import flydsl.expr as fx

M, N, K = 128, 128, 64  # of one block's tile


def shared_tile(allocator, rows):
    """Row-major, with each row's 16-byte pieces in another order, so that a column is spread over the banks."""
    layout = fx.make_composed_layout(fx.SwizzleType.get(3, 3, 3), fx.make_layout((rows, K), (K, 1)))
    return allocator.allocate(fx.Array[fx.BFloat16, rows * K, 16]).peek().view(layout)


def tiled_mma():
    """2 x 2 waves. K is permuted so that a lane's values for two instructions are 16 neighbouring bytes."""
    atom = fx.make_mma_atom(fx.rocdl.MFMA(16, 16, 16, fx.BFloat16))
    k_order = fx.make_layout((4, 4, 2), (1, 8, 4))
    return fx.make_tiled_mma(atom, fx.make_layout((2, 2, 1), (1, 2, 0)), (None, None, k_order))


@flyc.kernel
def gemm_kernel(a: fx.Tensor, b: fx.Tensor, c: fx.Tensor):
    thread, i, j = fx.thread_idx.x, fx.block_idx.x, fx.block_idx.y
    a_tiles, b_tiles = fx.local_tile(a, (M, K), (i, None)), fx.local_tile(b, (N, K), (j, None))
    c_tile = fx.local_tile(c, (M, N), (i, j))
    allocator = fx.SharedAllocator()
    a_shared, b_shared = shared_tile(allocator, M), shared_tile(allocator, N)

    mma = tiled_mma().get_slice(thread)
    wide = fx.make_copy_atom(fx.UniversalCopy128b(), fx.BFloat16)
    loader = fx.make_tiled_copy_tv(wide, fx.make_layout((32, 8), (8, 1)), fx.make_layout((1, 8))).get_slice(thread)
    a_reader = fx.make_tiled_copy_A(wide, mma).get_slice(thread)
    b_reader = fx.make_tiled_copy_B(wide, mma).get_slice(thread)

    a_part, b_part, c_part = mma.make_fragment_A(a_shared), mma.make_fragment_B(b_shared), mma.make_fragment_C(c_tile)
    c_part.fill(0)
    for k in range(a.shape[1].unpack() // K):
        fx.copy(wide, loader.partition_S(a_tiles[None, None, k]), loader.partition_D(a_shared))
        fx.copy(wide, loader.partition_S(b_tiles[None, None, k]), loader.partition_D(b_shared))
        fx.gpu.barrier()
        fx.copy(wide, a_reader.partition_S(a_shared), a_reader.retile(a_part))
        fx.copy(wide, b_reader.partition_S(b_shared), b_reader.retile(b_part))
        fx.gemm(mma, c_part, a_part, b_part, c_part)
        fx.gpu.barrier()
    mma.partition_C(c_tile).store(c_part.load())


@flyc.jit
def gemm(a: fx.Tensor, b: fx.Tensor, c: fx.Tensor):
    """For row-major matrices of whole tiles."""
    rows, columns = c.shape.unpack()
    gemm_kernel(a, b, c).launch(grid=(rows // M, columns // N), block=256)


def main():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((256, 128)).astype(bfloat16), rng.standard_normal((128, 128)).astype(bfloat16)
    c = np.full((256, 128), np.nan, np.float32)
    gemm(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64).T, 1e-5, 1e-4)
    print("The results match NumPy.")


if __name__ == "__main__":
    os.environ.setdefault("FLYDSL_GPU_ARCH", "gfx942")  # on any other GPU, or none, the simulator stands in
    main()
