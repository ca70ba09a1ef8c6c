"""Warps and blocks that hand work to each other, up to the whole example."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.support.nvidia import both, call, cluster_barrier, hopper, new_mbarrier, run, wait


def words(allocator, count):
    return nvvm.allocate_tile(allocator, fx.make_layout(count), fx.Int32)


@both
def test_named_barriers_and_uniform_values(target):
    def body(x, out):
        thread, slots = fx.thread_idx.x, words(fx.SharedAllocator(), 32)
        if nvvm.warp_uniform(thread) == 0:
            slots[thread] = x[thread]
            nvvm.named_barrier_arrive(3, 64)
        elif thread >= 64:
            nvvm.named_barrier(3, 64)
            out[thread - 64] = slots[95 - thread] + nvvm.warp_uniform(x[thread - 64])

    x = np.random.default_rng(0).integers(0, 999, 32).astype(np.int32)
    run(body, x, out := np.full_like(x, -1), block=96)
    np.testing.assert_array_equal(out, x[::-1] + x[0])


@hopper
def test_one_thread_of_each_warp_is_elected(target):
    def body(out):
        out[fx.thread_idx.x] = nvvm.elect_one()

    run(body, out := np.full(96, 9, np.int32), block=96)
    np.testing.assert_array_equal(out.reshape(3, 32).sum(axis=1), 1)


@hopper
def test_two_blocks_exchange_through_several_phases(target):
    def body(x, out):
        allocator, thread, other = fx.SharedAllocator(), fx.thread_idx.x, fx.cluster_rank() ^ 1
        inbox, full, empty = words(allocator, 64), new_mbarrier(allocator, 64), new_mbarrier(allocator, 64)
        cluster_barrier()
        for turn in range(5):
            wait(empty, turn & 1 ^ 1)
            fx.cluster_map(fx.get_iter(inbox), other)[63 - thread] = x[fx.block_idx.x, turn, thread]
            nvvm.mbarrier_arrive_remote(full, other)
            wait(full, turn & 1, cluster=True)
            out[fx.block_idx.x, turn, thread] = inbox[thread]
            nvvm.mbarrier_arrive_remote(empty, other, publish=False)
        cluster_barrier()

    x = np.random.default_rng(0).integers(0, 999, (4, 5, 64)).astype(np.int32)
    run(body, x, out := np.full_like(x, -1), grid=4, block=64, cluster=(2, 1, 1))
    np.testing.assert_array_equal(out, x[[1, 0, 3, 2], :, ::-1])


@hopper
def test_remote_stores_count_at_the_other_block_s_mbarrier(target):
    def body(x, out):
        allocator, thread = fx.SharedAllocator(), fx.thread_idx.x
        inbox, full = words(allocator, 64), new_mbarrier(allocator, 64)
        cluster_barrier()
        nvvm.store_remote(fx.get_iter(inbox) + (63 - thread), x[fx.block_idx.x, thread], full, fx.cluster_rank() ^ 1)
        nvvm.mbarrier_arrive(full, expect_tx=4)
        wait(full, 0)
        out[fx.block_idx.x, thread] = inbox[thread]

    x = np.random.default_rng(0).integers(0, 999, (4, 64)).astype(np.int32)
    run(body, x, out := np.full_like(x, -1), grid=4, block=64, cluster=(2, 1, 1))
    np.testing.assert_array_equal(out, x[[1, 0, 3, 2], ::-1])


@hopper
@pytest.mark.parametrize(("m", "n", "k", "pairs"), [(300, 264, 328, 3), (3, 8, 8, 1)])
def test_the_warp_specialised_gemm(target, m, n, k, pairs):
    gemm = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "hopper_gemm.py"))["gemm"]
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal((rows, k)).astype(ml_dtypes.bfloat16) for rows in (m, n))
    call(gemm, a, b, c := np.full((m, n), np.nan, ml_dtypes.bfloat16), pairs)
    np.testing.assert_allclose(c.astype(float), a.astype(float) @ b.astype(float).T, rtol=2**-8, atol=1e-3)
