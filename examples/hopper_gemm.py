"""C = A Bᵀ in bfloat16 on Hopper, for any M, and for N and K that are multiples of 8.

A block has three warpgroups. The first only starts TMA loads into a ring of stages; the other two each multiply 64
rows with `wgmma`. Blocks are persistent and come in pairs, which work on the same columns and so share B: each block
fetches half of it for both. Results leave through shared memory, 64 columns at a time.
"""

import ml_dtypes
import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

M, N, K, STAGES = 128, 256, 64, 4  # one block's tile
CHUNK = 64  # the rows and columns that a warpgroup stores at once
BAND = 8  # pairs of tiles down that run before the next column does, which keeps A in the cache
STAGE_BYTES = (M + N) * K * 2
TIMEOUT_MS = 10_000  # a wait that never ends becomes an error


def tile_layout(rows, stages=None):
    return nvvm.swizzled_layout((rows, K), fx.BFloat16, stages=stages)


def place(number, down, across):
    """This block's (row, column), in tiles, of the pair's tile with this number."""
    first, within = number // (BAND * across) * BAND, number % (BAND * across)
    height = fx.min(down - first, BAND)
    return (first + within % height) * 2 + fx.cluster_rank(), within // height


def stage_and_parity(count):
    return count & (STAGES - 1), count // STAGES & 1


@flyc.jit
def release(empty, count):
    """Tells both blocks that this warpgroup has finished with a stage."""
    thread = fx.thread_idx.x % 128
    if thread < 2:
        nvvm.mbarrier_arrive_remote(empty + stage_and_parity(count)[0], thread, publish=False)


@flyc.jit
def store(atom, c, row, column, sums, staging, group):
    """Two buffers take turns, so that TMA reads one while the warpgroup fills the other."""
    thread = fx.thread_idx.x % 128
    mma = fx.make_tiled_mma(fx.make_mma_atom(nvvm.WGMMA(64, CHUNK, 16, fx.BFloat16)), fx.make_layout((1, 1, 1)))
    copy = fx.make_tiled_copy_C(fx.make_copy_atom(nvvm.StMatrix(4), fx.BFloat16), mma).get_slice(thread)
    chunks = fx.make_view(fx.get_iter(sums), fx.make_layout((CHUNK // 2, N // CHUNK)))
    for chunk in fx.range_constexpr(N // CHUNK):
        buffer = staging[None, None, 2 * group + chunk % 2]
        rounded = fx.make_fragment_like(mma.make_fragment_C(buffer), fx.BFloat16)
        rounded.store(chunks[None, chunk].load())
        if thread == 0:
            nvvm.bulk_wait(1, read=True)
        nvvm.named_barrier(1 + group, 128)
        fx.copy(copy, copy.retile(rounded), copy.partition_D(buffer))
        nvvm.fence_proxy_async()
        nvvm.named_barrier(1 + group, 128)
        if thread == 0:
            fx.copy(atom, buffer, fx.local_tile(c, (CHUNK, CHUNK), (2 * row + group, column * (N // CHUNK) + chunk)))
            nvvm.bulk_commit()


@flyc.kernel
def gemm_kernel(load_a, a, load_b, b, store_c, c):
    thread, rank = fx.thread_idx.x, fx.cluster_rank()
    role = nvvm.warp_uniform(thread // 128)
    allocator = fx.SharedAllocator(static=False)
    tiles_a = nvvm.allocate_tile(allocator, tile_layout(M, STAGES), fx.BFloat16)
    tiles_b = nvvm.allocate_tile(allocator, tile_layout(N, STAGES), fx.BFloat16)
    staging = nvvm.allocate_tile(allocator, tile_layout(CHUNK, 4), fx.BFloat16)
    full, empty = nvvm.allocate_mbarriers(allocator, STAGES), nvvm.allocate_mbarriers(allocator, STAGES)
    if thread == 0:
        for slot in fx.range_constexpr(STAGES):
            nvvm.mbarrier_init(full + slot, 1)
            nvvm.mbarrier_init(empty + slot, 4)  # two warpgroups in each of two blocks
        nvvm.fence_mbarrier_init()
    fx.cluster_arrive()
    fx.cluster_wait()

    sizes = (*c.shape.unpack(), a.shape.unpack()[1])
    down, across, steps = ((fx.Int32(size) + tile - 1) // tile for size, tile in zip(sizes, (2 * M, N, K), strict=True))
    pair, pairs = fx.block_idx.x // 2, fx.grid_dim.x // 2
    if role == 0:
        nvvm.setmaxnreg_dec(40)
        if thread == 0:
            loaded = fx.Int32(0)
            for number in range(pair, down * across, pairs):
                row, column = place(number, down, across)
                for step in range(steps):
                    stage, parity = stage_and_parity(loaded)
                    nvvm.mbarrier_wait(empty + stage, parity ^ 1, timeout_ms=TIMEOUT_MS)
                    nvvm.mbarrier_arrive(full + stage, expect_tx=STAGE_BYTES)
                    rows = fx.local_tile(a, (M, K), (row, step))
                    fx.copy(load_a, rows, tiles_a[None, None, stage], mbarrier=full + stage)
                    columns = fx.local_tile(b, (N // 2, K), (2 * column + rank, step))
                    half = fx.local_tile(tiles_b[None, None, stage], (N // 2, K), (rank, 0))
                    fx.copy(load_b, columns, half, mbarrier=full + stage, multicast=0b11)
                    loaded += 1
    else:
        nvvm.setmaxnreg_inc(232)
        mma = fx.make_tiled_mma(fx.make_mma_atom(nvvm.WGMMA(64, N, 16, fx.BFloat16)), fx.make_layout((2, 1, 1)))
        mine = mma.get_slice((role - 1) * 128)  # the whole warpgroup has the same part of A and B
        parts_a, parts_b = mine.partition_A(tiles_a), mine.partition_B(tiles_b)
        used = fx.Int32(0)
        for number in range(pair, down * across, pairs):
            sums = mma.make_fragment_C(fx.make_layout((M, N)))
            for step in range(steps):
                stage, parity = stage_and_parity(used)
                nvvm.mbarrier_wait(full + stage, parity, timeout_ms=TIMEOUT_MS)
                nvvm.wgmma_fence(sums)
                here = (None, None, None, stage)
                fx.gemm(mma, sums, parts_a[here], parts_b[here], sums, accumulate=step > 0)
                nvvm.wgmma_commit()
                nvvm.wgmma_wait(1, sums)
                if step > 0:
                    release(empty, used - 1)
                used += 1
            nvvm.wgmma_wait(0, sums)
            release(empty, used - 1)
            store(store_c, c, *place(number, down, across), sums, staging, role - 1)
        nvvm.bulk_wait(0)
    # No block may leave while its partner can still signal it.
    fx.cluster_arrive()
    fx.cluster_wait()


@flyc.jit
def gemm(a: fx.Tensor, b: fx.Tensor, c: fx.Tensor, pairs: fx.Int32):
    """`pairs` of blocks share the work; half the number of multiprocessors is best."""
    gemm_kernel(
        *nvvm.make_tma_atom(a, tile_layout(M)),
        *nvvm.make_tma_atom(b, tile_layout(N // 2)),
        *nvvm.make_tma_atom(c, tile_layout(CHUNK)),
    ).launch(grid=2 * pairs, block=384, cluster=(2, 1, 1), value_attrs={"min_blocks_per_unit": 1})


def main():
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal((rows, 328)).astype(ml_dtypes.bfloat16) for rows in (300, 520))
    c = np.full((300, 520), np.nan, ml_dtypes.bfloat16)
    gemm(a, b, c, 2)
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_allclose(c.astype(np.float64), expected, rtol=2**-8, atol=1e-3)
    print("hopper_gemm: correct")


if __name__ == "__main__":
    main()
