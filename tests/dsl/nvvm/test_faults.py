"""One correct kernel, with one mistake planted at a time."""

import linecache

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import KernelFault
from flydsl.expr import nvvm
from tests.support.nvidia import copy_elements, hopper, needs_simulator, new_mbarrier, run, small_integers, static, wait

TILE = nvvm.swizzled_layout((64, 16), fx.Float16)
RESULT = fx.make_layout((64, 64), (64, 1))


@flyc.kernel
def square(load, source, store, destination, mistake: fx.Constexpr):
    """x xᵀ: in by TMA, through wgmma, and out by TMA."""
    allocator, thread = fx.SharedAllocator(), fx.thread_idx.x
    tile, result = nvvm.allocate_tile(allocator, TILE, fx.Float16), nvvm.allocate_tile(allocator, RESULT, fx.Float32)
    landed = new_mbarrier(allocator)
    mma = fx.make_tiled_mma(fx.make_mma_atom(nvvm.WGMMA(64, 64, 16, fx.Float16)), fx.make_layout((1, 1, 1)))
    mine, sums = mma.get_slice(thread), mma.make_fragment_C(result)
    if thread == 0:
        nvvm.mbarrier_arrive(landed, expect_tx=2048 + 16 * (mistake == "too many bytes"))
        fx.copy(load, source, tile, mbarrier=landed)
    fx.barrier()
    if mistake != "no wait for the load":
        wait(landed)
    nvvm.wgmma_fence(sums)
    if thread < (96 if mistake == "three warps" else 128):
        fx.gemm(mma, sums, mine.partition_A(tile), mine.partition_B(tile), sums, accumulate=mistake == "unset sums")
    if mistake != "no commit":
        nvvm.wgmma_commit()
    if mistake == "operand overwritten":
        fx.barrier()
        tile[thread] = 0
    if mistake == "operand loaded again" and thread == 0:
        fx.copy(load, source, tile, mbarrier=landed)  # again
    nvvm.wgmma_wait(int(mistake == "wait leaves one group"), *[sums] * (mistake != "sums not passed"))
    mine.partition_C(result).store(sums.load())
    if mistake != "no proxy fence":
        nvvm.fence_proxy_async()
    if mistake != "no barrier":
        fx.barrier()
    if thread == 0:
        fx.copy(store, result, destination)
        nvvm.bulk_commit()
        if mistake == "result overwritten":
            result[5] = 0
        if mistake != "exit while storing":
            nvvm.bulk_wait(0)


@flyc.jit
def launch(x, out, mistake: fx.Constexpr):
    square(*nvvm.make_tma_atom(x, TILE), *nvvm.make_tma_atom(out, RESULT), mistake).launch(block=128)


def arrays():
    return small_integers((64, 16), fx.Float16, 0), np.full((64, 64), np.nan, np.float32)


@hopper
def test_without_a_mistake(target):
    x, out = arrays()
    launch(static(x), static(out), "")
    np.testing.assert_array_equal(out, x.astype(float) @ x.T)


@hopper
@pytest.mark.parametrize(
    ("mistake", "kind", "line", "message"),
    [
        ("no wait for the load", "missing wait", "fx.gemm", "may still be writing"),
        ("too many bytes", "deadlock", "mbarrier_wait", "no thread can go on"),
        ("three warps", "deadlock", "fx.gemm", "warpgroup"),
        ("unset sums", "undefined value", "fx.copy(store", "an unwritten register"),
        ("no commit", "missing wait", "fx.copy(store", "has not been waited for"),
        ("wait leaves one group", "missing wait", "fx.copy(store", "has not been waited for"),
        ("sums not passed", "missing wait", "fx.copy(store", "has not been waited for"),
        ("operand overwritten", "missing wait", "tile[thread]", "may still be reading"),
        ("operand loaded again", "missing wait", "# again", "may still be reading"),
        ("no proxy fence", "race", "fx.copy(store", "no fence_proxy_async"),
        ("no barrier", "race", "fx.copy(store", "no barrier between"),
        ("result overwritten", "missing wait", "result[5]", "may still be reading"),
        ("exit while storing", "missing wait", "fx.copy(store", "when its block exits"),
    ],
)
def test_planted(target, mistake, kind, line, message):
    needs_simulator(target)
    with pytest.raises(KernelFault, match=message) as caught:
        launch(*map(static, arrays()), mistake)
    assert caught.value.kind == kind
    assert line in linecache.getline(*caught.value.location)


def fault_of(target, body, **options):
    needs_simulator(target)
    with pytest.raises(KernelFault) as caught:
        run(body, np.ones((32, 8), np.float16), **{"block": 32, **options})
    return str(caught.value)


def rows():
    return nvvm.allocate_tile(fx.SharedAllocator(), fx.make_layout((32, 8), (8, 1)), fx.Float16)


@hopper
def test_ldmatrix_before_cp_async_has_finished(target):
    def body(x):
        thread, tile = fx.thread_idx.x, rows()
        fx.copy(fx.make_copy_atom(nvvm.CpAsync128b(), 16), x[thread, None], tile[thread, None], src_bytes=16)
        nvvm.cp_async_commit()
        nvvm.cp_async_wait(1)
        fx.barrier()
        fx.copy(fx.make_copy_atom(nvvm.LdMatrix(), 16), tile[thread, None], fx.make_rmem_tensor(8, fx.Float16))

    assert "missing wait: this reads shared memory that the asynchronous copy" in fault_of(target, body)


@hopper
def test_ldmatrix_hands_an_unwritten_row_to_the_lanes_that_receive_it(target):
    def body(x):
        thread, tile, fragment = fx.thread_idx.x, rows(), fx.make_rmem_tensor(8, fx.Float16)
        if thread != 10:
            tile[thread, None].fill(1)
        fx.barrier()
        fx.copy(fx.make_copy_atom(nvvm.LdMatrix(), 16), tile[thread, None], fragment)
        x[thread, 0] = fragment[0] + fragment[4]
        x[thread, 1] = fragment[2]

    message = fault_of(target, body)
    assert "unwritten shared memory" in message
    assert "thread (8, 0, 0)" in message


@hopper
def test_stmatrix_in_half_a_warp(target):
    def body(x):
        thread, tile, fragment = fx.thread_idx.x, rows(), fx.make_rmem_tensor(8, fx.Float16)
        if thread < 16:
            fx.copy(fx.make_copy_atom(nvvm.StMatrix(), 16), fragment, tile[thread, None])

    assert "divergent barrier: stmatrix.x4 needs 32 threads together" in fault_of(target, body)


@hopper
@pytest.mark.parametrize(
    ("shift", "multicast", "message"),
    [(8, None, "out of bounds: bulk_load spans 512"), (2, None, "misaligned access"), (0, 3, "may not have started")],
)
def test_bulk_copies_gone_wrong(target, shift, multicast, message):
    def body(x):
        allocator = fx.SharedAllocator()
        tile, landed = nvvm.allocate_tile(allocator, x.layout, fx.Float16), new_mbarrier(allocator)
        source, atom = (fx.get_iter(x) + shift).view(x.layout), fx.make_copy_atom(nvvm.BulkCopy(), 16)
        fx.copy(atom, source, tile, mbarrier=landed, multicast=multicast, pred=fx.thread_idx.x == 0)

    assert message in fault_of(target, body, grid=2, cluster=(2, 1, 1))


@hopper
@pytest.mark.parametrize("early", [False, True])
def test_a_wait_frees_only_the_older_group(target, early):
    """As in attention, one product is read while a later one still runs."""

    def body(x, out):
        tile = nvvm.allocate_tile(fx.SharedAllocator(), TILE, fx.Float16)
        copy_elements(x, tile)
        nvvm.fence_proxy_async()
        fx.barrier()
        mma = fx.make_tiled_mma(fx.make_mma_atom(nvvm.WGMMA(64, 64, 16, fx.Float16)), fx.make_layout((1, 1, 1)))
        mine, older, newer = mma.get_slice(fx.thread_idx.x), mma.make_fragment_C(out), mma.make_fragment_C(out)
        nvvm.wgmma_fence(older, newer)
        fx.gemm(mma, older, mine.partition_A(tile), mine.partition_B(tile), older, accumulate=False)
        nvvm.wgmma_commit()
        fx.gemm(mma, newer, mine.partition_A(tile), mine.partition_B(tile), newer, accumulate=False)
        nvvm.wgmma_commit()
        nvvm.wgmma_wait(1, older, newer)
        tripled = (newer if early else older).load() * 3
        nvvm.wgmma_wait(0, newer)
        mine.partition_C(out).store(tripled + newer.load())

    x, out = arrays()
    if early:
        needs_simulator(target)
        with pytest.raises(KernelFault, match="has not been waited for"):
            run(body, x, out, block=128)
    else:
        run(body, x, out, block=128)
        np.testing.assert_array_equal(out, 4 * x.astype(float) @ x.T)
