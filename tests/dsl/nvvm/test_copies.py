"""`cp.async`, TMA and bulk copies. The other side of each copy is made with ordinary loads and stores."""

import itertools

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, TargetError
from flydsl.expr import nvvm
from tests.support.nvidia import both, call, cluster_barrier, copy_elements, hopper, new_mbarrier, run, static, wait


def numbered(shape, dtype=np.int32):
    return np.random.default_rng(0).integers(1, 2**15, shape).astype(dtype)


@both
@pytest.mark.parametrize("bits", [32, 64, 128])
def test_cp_async(target, bits):
    """Plain, predicated, zero-filled, cut short at each byte, and never read."""
    size = bits // 8

    def body(x, out):
        thread = fx.thread_idx.x
        tile = nvvm.allocate_tile(fx.SharedAllocator(), out.layout, fx.Int8)
        tile[None, thread, None].fill(7)
        plain, filling = (fx.make_copy_atom(nvvm.CpAsync(bits, fills), fx.Int8) for fills in (False, True))
        source = x[thread, None]
        fx.copy(plain, source, tile[0, thread, None])
        nvvm.cp_async_commit()
        fx.copy(plain, source, tile[1, thread, None], pred=thread % 3 == 0)
        fx.copy(filling, source, tile[2, thread, None], pred=thread % 3 == 0)
        fx.copy(plain, source, tile[3, thread, None], src_bytes=thread % (size + 1))
        fx.copy(filling, source, tile[4, thread, None], pred=False)
        nvvm.cp_async_commit()
        nvvm.cp_async_wait(1)
        out[0, thread, None] = tile[0, thread, None]
        nvvm.cp_async_wait(0)
        for row in fx.range_constexpr(1, 5):
            out[row, thread, None] = tile[row, thread, None]

    x, thread = numbered((32, size), np.int8), np.arange(32)[:, None]
    run(body, x, out := np.full((5, 32, size), -1, np.int8), block=32)
    cut = x * (np.arange(size) < thread % (size + 1))
    np.testing.assert_array_equal(out, [x, np.where(thread % 3, 7, x), np.where(thread % 3, 0, x), cut, 0 * x])


def tile_at(corner, shape, modes=None):
    shape = shape if isinstance(shape, tuple) else (shape,)
    modes = range(len(corner) - len(shape), len(corner)) if modes is None else modes
    return fx.make_view(corner, fx.make_layout(shape, tuple(fx.E(mode) for mode in modes)))


def loader(layout, corner, **options):
    @flyc.kernel
    def kernel(atom, out):
        allocator = fx.SharedAllocator()
        tile, landed = nvvm.allocate_tile(allocator, layout, out.dtype), new_mbarrier(allocator)
        if nvvm.elect_one():
            nvvm.prefetch_descriptor(atom)
            nvvm.mbarrier_arrive(landed, expect_tx=out.static_size("") * out.dtype.width // 8)
            fx.copy(atom, tile_at(corner, out.layout.extents, options.get("modes")), tile, mbarrier=landed)
        wait(landed)
        copy_elements(tile, out)

    @flyc.jit
    def launcher(x, out):
        kernel(nvvm.make_tma_atom(x, layout, **options)[0], out).launch(block=32)

    return launcher


def window(x, corner, shape, fill=0):
    padded = np.pad(x, [(16, extent) for extent in shape], constant_values=fill)
    return padded[tuple(slice(16 + first, 16 + first + extent) for first, extent in zip(corner, shape, strict=True))]


@hopper
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", [fx.Int8, fx.Int16, fx.Int64], ids=str)
def test_tma_load_swizzles_and_fills(target, dtype, swizzle):
    """The tile is two strips wide, and hangs over the top and the right."""
    piece, strip = 128 // dtype.width, 8 * swizzle // dtype.width
    x, shape, corner = numbered((20, 2 * strip), dtype.numpy_dtype), (16, 2 * strip), (-3, piece)
    out = np.full(shape, -1, x.dtype)
    call(loader(nvvm.swizzled_layout(shape, dtype, swizzle=swizzle), corner), x, static(out))
    np.testing.assert_array_equal(out, window(x, corner, shape))


@hopper
@pytest.mark.parametrize("dtype", [fx.BFloat16, fx.Float32], ids=str)
def test_tma_load_fills_with_nan(target, dtype):
    x, out = numbered((5, 16), dtype.numpy_dtype)[:, :13], np.zeros((8, 16), dtype.numpy_dtype)
    call(loader(fx.make_layout((8, 16), (16, 1)), (0, 0), fill=np.nan), x, static(out))
    np.testing.assert_array_equal(out.astype(float), window(x.astype(float), (0, 0), (8, 16), np.nan))


@hopper
def test_tma_load_of_one_head_of_a_transposed_tensor(target):
    x = numbered((2, 32, 3, 40)).transpose(0, 3, 2, 1).copy().transpose(0, 3, 2, 1)
    layout, out = nvvm.swizzled_layout((32, 16), fx.Int32, contiguous=0), np.full((32, 16), -1, np.int32)
    call(loader(layout, (1, 0, 2, 9), modes=(1, 3)), x, static(out))
    np.testing.assert_array_equal(out, x[1, :, 2, 9:25])


def storer(layout, corner):
    @flyc.kernel
    def kernel(atom, x):
        tile = nvvm.allocate_tile(fx.SharedAllocator(), layout, x.dtype)
        copy_elements(x, tile)
        nvvm.fence_proxy_async()
        fx.barrier()
        place = tile_at(corner, x.layout.extents)
        fx.copy(atom, tile, place, pred=fx.thread_idx.x == 5)
        nvvm.bulk_commit()
        nvvm.bulk_wait(0)

    @flyc.jit
    def launcher(x, out):
        kernel(nvvm.make_tma_atom(out, layout)[0], x).launch(block=32)

    return launcher


@hopper
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_in_every_rank(target, rank):
    shape, corner, whole = (2, 3, 2, 4, 8)[-rank:], (1, 0, 2, 3, 4)[-rank:], (3, 2, 5, 6, 16)[-rank:]
    layout = fx.make_ordered_layout(shape, tuple(reversed(range(rank))))
    x, tile, out = numbered(whole), np.full(shape, -1, np.int32), np.full(whole, -1, np.int32)
    call(loader(layout, corner, modes=tuple(range(rank))), x, static(tile))
    inside = tuple(slice(first, first + extent) for first, extent in zip(corner, shape, strict=True))
    missing = [(0, full - have) for full, have in zip(shape, x[inside].shape, strict=True)]
    np.testing.assert_array_equal(tile, np.pad(x[inside], missing))
    call(storer(layout, corner), static(tile), out)
    expected = np.full_like(x, -1)
    expected[inside] = x[inside]
    np.testing.assert_array_equal(out, expected)


@hopper
@pytest.mark.parametrize("swizzle", [32, 128])
def test_tma_store_stays_inside_its_tensor(target, swizzle):
    x, room = numbered((16, 128), np.int16), np.full((24, 160), -1, np.int16)
    call(storer(nvvm.swizzled_layout(x.shape, fx.Int16, swizzle=swizzle), (7, 8)), static(x), room[:20, :104])
    expected = np.full_like(room, -1)
    expected[7:20, 8:104] = x[:13, :96]
    np.testing.assert_array_equal(room, expected)


@hopper
@pytest.mark.parametrize("rows", [1, 5])
def test_tiles_larger_than_a_static_tensor(target, rows):
    layout = nvvm.swizzled_layout((512, 16), fx.Int16)  # too tall for one box

    @flyc.kernel
    def kernel(load, source, store, destination):
        allocator = fx.SharedAllocator()
        tile, landed = nvvm.allocate_tile(allocator, layout, fx.Int16), new_mbarrier(allocator)
        nvvm.mbarrier_arrive(landed, expect_tx=512 * 16 * 2)
        fx.copy(load, fx.local_tile(source, (512, 16), (0, fx.block_idx.x)), tile, mbarrier=landed)
        wait(landed)
        fx.copy(store, tile, fx.local_tile(destination, (512, 16), (0, fx.block_idx.x)))
        nvvm.bulk_commit()
        nvvm.bulk_wait(0, read=True)

    @flyc.jit
    def launcher(x, out):
        kernel(*nvvm.make_tma_atom(x, layout), *nvvm.make_tma_atom(out, layout)).launch(grid=2)

    x = numbered((rows, 24), np.int16)
    call(launcher, static(x), static(out := np.full_like(x, -1)))
    np.testing.assert_array_equal(out, x)


@hopper
@pytest.mark.parametrize("described", [True, False], ids=["tma", "bulk"])
def test_multicast(target, described):
    """Each of a cluster's four blocks fetches a quarter for all."""
    quarter = fx.make_layout((4, 32), (32, 1))

    @flyc.kernel
    def kernel(atom, source, out):
        allocator, block = fx.SharedAllocator(), fx.block_idx.x
        tile = nvvm.allocate_tile(allocator, fx.make_layout((16, 32), (32, 1)), fx.Int32)
        landed = new_mbarrier(allocator)
        cluster_barrier()
        if fx.thread_idx.x == 0:
            nvvm.mbarrier_expect_tx(landed, 2048)
            nvvm.mbarrier_arrive(landed)
            mine = fx.local_tile(tile, (4, 32), (fx.cluster_rank(), 0))
            fx.copy(atom, fx.local_tile(source, (4, 32), (block, 0)), mine, mbarrier=landed, multicast=15)
        wait(landed)
        copy_elements(tile, out[block, None, None])
        cluster_barrier()

    @flyc.jit
    def launcher(x, out):
        atom, source = nvvm.make_tma_atom(x, quarter) if described else (fx.make_copy_atom(nvvm.BulkCopy(), 32), x)
        kernel(atom, source, out).launch(grid=8, block=32, cluster=(4, 1, 1))

    x, out = numbered((32, 32)), np.full((8, 16, 32), -1, np.int32)
    call(launcher, static(x), static(out))
    np.testing.assert_array_equal(out, x.reshape(2, 16, 32).repeat(4, axis=0))


@hopper
def test_bulk_copies_of_a_run_time_size(target):
    def body(x, out):
        allocator, block, atom = fx.SharedAllocator(), fx.block_idx.x, fx.make_copy_atom(nvvm.BulkCopy(), fx.Int32)
        tile, landed = nvvm.allocate_tile(allocator, fx.make_layout(64), fx.Int32), new_mbarrier(allocator)
        some = fx.make_layout(4 + 20 * block, 1)
        source, buffer, result = (fx.get_iter(t).view(some) for t in (x[block, None], tile, out[block, None]))
        nvvm.mbarrier_arrive(landed, expect_tx=16 + 80 * block)
        fx.copy(atom, source, buffer, mbarrier=landed)
        wait(landed)
        fx.copy(atom, buffer, result)
        nvvm.bulk_commit()
        nvvm.bulk_wait()

    x = numbered((4, 64))
    run(body, x, out := np.full_like(x, -1), grid=4)
    np.testing.assert_array_equal(out, np.where(np.arange(64) < 4 + 20 * np.arange(4)[:, None], x, -1))


@hopper
def test_blocks_add_to_the_same_run(target):
    def body(x, out):
        tile = nvvm.allocate_tile(fx.SharedAllocator(), fx.make_layout(16), fx.Float32)
        copy_elements(x[fx.block_idx.x, None], tile)
        nvvm.fence_proxy_async()
        nvvm.bulk_add(fx.get_iter(tile), fx.get_iter(out), 12)
        nvvm.bulk_commit()
        nvvm.bulk_wait()

    x = numbered((3, 16), np.float32)
    run(body, x, out := np.ones(16, np.float32), grid=3)
    np.testing.assert_array_equal(out, 1 + x.sum(0) * (np.arange(16) < 12))


@hopper
def test_descriptors_follow_the_arguments(target):
    launcher = loader(fx.make_layout((8, 16), (16, 1)), (0, 0))
    for rows, columns in itertools.product((3, 9), (12, 20)):
        x, out = numbered((rows, columns)) + rows, np.full((8, 16), -1, np.int32)
        launcher(x, static(out))
        np.testing.assert_array_equal(out, window(x, (0, 0), (8, 16)))


@hopper
@pytest.mark.gpu
def test_a_cuda_graph_keeps_its_descriptors(target):
    import torch

    launcher = loader(fx.make_layout((8, 16), (16, 1)), (0, 0))
    x, other, out = (torch.rand(8, 16, device="cuda") for _ in range(3))
    launcher(other, static(out))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launcher(x, static(out))
    launcher(other, static(out))
    x += 1
    graph.replay()
    assert torch.equal(out, x)


@hopper
@pytest.mark.parametrize(
    ("x", "layout", "options", "message"),
    [
        (numbered((8, 18)), fx.make_layout((8, 16), (16, 1)), {}, "strides that are multiples of 16 B.*not 72 B"),
        (numbered((16, 8)).T, fx.make_layout((8, 16), (16, 1)), {}, "fastest mode contiguous"),
        (numbered((8, 16)), fx.make_layout((8, 2), (2, 1)), {}, "are 8 contiguous bytes"),
        (numbered((8, 16)), fx.make_layout((8, 16), (20, 1)), {}, "each starting on 128 bytes"),
        (numbered((8, 16)), fx.make_layout((8, 16), (16, 1)), {"fill": np.nan}, "fill: .*not nan in Int32"),
        (numbered((8, 16)), fx.make_layout((8, 16), (16, 1)), {"modes": (1, 1)}, "a mode for each"),
    ],
    ids=["pitch", "transposed", "narrow", "padded", "nan", "modes"],
)
def test_what_tma_cannot_describe(target, x, layout, options, message):
    with pytest.raises(ArgumentError, match=message):
        loader(layout, (0, 0), **options)(x, static(np.zeros((8, 16), np.int32)))


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_tma_is_refused_by_name(target):
    with pytest.raises(TargetError, match=f"{target} has no fx.nvvm.make_tma_atom; it needs sm_90"):
        loader(fx.make_layout((8, 16), (16, 1)), (0, 0))(numbered((8, 16)), static(numbered((8, 16))))
