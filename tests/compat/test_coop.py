"""`fx.coop`: reductions and scans across a wave and a block."""

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError
from tests.support.one_kernel import random, run

OPERATIONS = {fx.ReductionOp.ADD: np.add, fx.ReductionOp.MAX: np.maximum, fx.ReductionOp.MIN: np.minimum}


def scans(function, rows, init):
    """Inclusive, exclusive and the aggregate, along each row."""
    running = function.accumulate(np.insert(rows, 0, init, axis=1), axis=1, dtype=rows.dtype)
    total = np.broadcast_to(function.reduce(rows, axis=1, keepdims=True, dtype=rows.dtype), rows.shape)
    return np.stack([running[:, 1:], running[:, :-1], total]).reshape(3, -1)


@pytest.mark.parametrize("op", OPERATIONS)
def test_groups_of_lanes(target, op):
    def body(x, out):
        thread = fx.thread_idx.x
        results = fx.coop.warp_scan_with_aggregate(x[thread], op, width=16, init=3)
        for row, result in enumerate((*results, fx.coop.warp_reduce(x[thread], op, width=16))):
            out[row, thread] = result

    x = random(64, "int16") - 50
    run(body, x, out := np.full((4, 64), -999, np.int16), block=64)
    np.testing.assert_array_equal(out, scans(OPERATIONS[op], x.reshape(4, 16), 3)[[0, 1, 2, 2]])


@pytest.mark.parametrize(("op", "block"), [(fx.ReductionOp.ADD, (16, 8, 1)), (fx.ReductionOp.MIN, (8, 1, 1))])
def test_a_block_with_several_items_in_each_thread(target, op, block):
    def body(x, out):
        scan, reduce = (kind[fx.Float32, fx.known_block_size()] for kind in (fx.coop.BlockScan, fx.coop.BlockReduce))
        storage = fx.SharedAllocator().allocate(scan.SharedStorage).peek()
        thread = fx.thread_idx.y * block[0] + fx.thread_idx.x
        items = x[thread, None].load()
        out[0, thread, None].store(scan.inclusive(items, op, storage=storage, init=2))
        fx.barrier()
        out[1, thread, None].store(scan.exclusive(items, op, storage=storage, init=2))
        fx.barrier()
        out[2, thread, None].store(reduce(items, op, storage=storage))

    x = random((block[0] * block[1], 3), "float32").round()
    run(body, x, out := np.full((3, *x.shape), np.nan, np.float32), block=block)
    np.testing.assert_array_equal(out.reshape(3, -1), scans(OPERATIONS[op], x.reshape(1, -1), 2))


def test_a_block_size_that_is_not_the_launchs_is_refused():
    def body(x):
        x[0] = fx.coop.BlockReduce[fx.Int32, 128](x[0], fx.ReductionOp.ADD, storage=None)

    with pytest.raises(ArgumentError, match=r"the kernel is launched with \(64, 1, 1\)"):
        run(body, np.zeros(1, np.int32), block=64)


def test_an_algorithm_of_another_collective_is_refused():
    raking = fx.coop.BlockReduceAlgorithm.RAKING
    assert fx.coop.BlockReduce[fx.Int32, 64, raking].algorithm is raking
    with pytest.raises(ArgumentError, match="is not a BlockScanAlgorithm"):
        fx.coop.BlockScan[fx.Int32, 64, raking]
