import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

layout = nvvm.swizzled_layout((128, 64), fx.Float16)


@flyc.kernel
def kernel(atom, coordinates, out):
    """The first 64 rows of a matrix times all its rows."""
    thread, allocator, row = fx.thread_idx.x, fx.SharedAllocator(), 0
    tile, full = nvvm.allocate_tile(allocator, layout, fx.Float16), nvvm.allocate_mbarriers(allocator, 1)
    if thread == 0:
        nvvm.mbarrier_init(full, 1)
        nvvm.fence_mbarrier_init()
    mma = fx.make_tiled_mma(fx.make_mma_atom(nvvm.WGMMA(64, 128, 16, fx.Float16)), fx.make_layout((1, 1, 1)))
    mine, sums = mma.get_slice(thread), mma.make_fragment_C(out)
    tile_a, tile_b = fx.local_tile(tile, (64, 64), (0, 0)), tile
    for step in fx.range_constexpr(2):
        parity = step
        fx.barrier()
        # block: if thread == 0:
        # block: nvvm.wgmma_fence
    mine.partition_C(out).store(sums.load())


a, out = np.random.default_rng(0).standard_normal((128, 128)).astype(np.float16), np.full((64, 128), np.nan, np.float32)
flyc.jit(lambda a, out: kernel(*nvvm.make_tma_atom(a, layout), out).launch(block=128))(a, flyc.from_dlpack(out))
np.testing.assert_allclose(out, a[:64].astype(float) @ a.T, atol=1e-3)
