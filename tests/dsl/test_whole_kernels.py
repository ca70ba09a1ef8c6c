"""Kernels as a user of ROCm/FlyDSL writes them, in which many parts of the language meet."""

import ml_dtypes
import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.compiler.kernel_function import CompilationContext
from flydsl.expr import arith, as_ir_value, const_expr, gpu, math, range_constexpr, rocdl
from flydsl.expr.typing import BFloat16, Float32, Int32, ReductionOp, T, Vector, full
from flydsl.runtime.device import get_warp_size

pytestmark = pytest.mark.emulated
BLOCK, WIDTH = 128, 8


def build_rmsnorm(columns, has_bias):
    wave, tiles = get_warp_size(), -(-columns // (BLOCK * WIDTH))

    @fx.struct
    class Partials:
        sums: fx.Array[Float32, BLOCK // wave, 16]

    @flyc.kernel(known_block_size=[BLOCK, 1, 1])
    def kernel(x: fx.Tensor, weight: fx.Tensor, out: fx.Tensor, epsilon: Float32):
        row, thread = Int32(gpu.block_id("x")), fx.thread_idx.x
        partials = fx.SharedAllocator().allocate(Partials).peek().sums.view(fx.make_layout(BLOCK // wave, 1))
        atom = fx.make_copy_atom(rocdl.BufferCopy128b(), 16)

        def chunks(line):
            limited = rocdl.make_buffer_tensor(line, num_records_bytes=2 * columns)
            return fx.logical_divide(limited, fx.make_layout(WIDTH, 1))

        def load(line, tile):
            registers = fx.make_rmem_tensor(WIDTH, BFloat16)
            fx.copy_atom_call(atom, fx.slice(chunks(line), (None, thread + tile * BLOCK)), registers)
            return Vector(fx.memref_load_vec(registers)).to(Float32)

        def block_sum(value):
            for step in range_constexpr(wave.bit_length() - 1):
                value = value.addf(value.shuffle_xor(wave >> (step + 1), wave), fastmath=arith.FastMathFlags.fast)
            if thread % wave == 0:
                fx.memref_store(value, partials, thread // wave)
            gpu.barrier()
            return partials.load().reduce(ReductionOp.ADD)

        values, squares = [], full(WIDTH, 0.0, Float32)
        for tile in range_constexpr(tiles):
            values.append(load(x[row, None], tile))
            squares = squares + values[-1] * values[-1]
        scale = math.rsqrt(block_sum(squares.reduce("add")) / columns + epsilon, fastmath="afn")
        for tile, value in enumerate(values):
            result = value * scale * load(weight, tile)
            if const_expr(has_bias):
                result = result + 1
            registers = fx.make_rmem_tensor(WIDTH, BFloat16)
            registers.store(result.to(BFloat16))
            fx.copy_atom_call(atom, registers, chunks(out[row, None])[None, thread + tile * BLOCK])

    @flyc.jit
    def launch(x: fx.Tensor, weight: fx.Tensor, out: fx.Tensor, rows: Int32, stream: fx.Stream = fx.Stream(None)):
        CompilationContext.get_current()
        pending = kernel(x, weight, out, 1e-5, value_attrs={"rocdl.waves_per_eu": None})
        pending.launch(grid=(rows, 1, 1), block=(BLOCK, 1, 1), stream=stream)

    return launch


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_a_ragged_norm_through_buffer_tensors(target):
    rng, columns = np.random.default_rng(0), 1048
    x, weight = (rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((3, columns), columns))
    padded = np.full((3, columns + 16), -7, x.dtype)
    build_rmsnorm(columns, has_bias=True)(x, weight, padded[:, :columns], 3)
    wide = x.astype(np.float64)
    expected = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * weight.astype(np.float64) + 1
    np.testing.assert_allclose(padded[:, :columns].astype(np.float64), expected, rtol=2**-8, atol=1e-5)
    assert (padded[:, columns:] == -7).all()


@flyc.kernel
def histogram_kernel(x: fx.Tensor, counts: fx.Tensor, extremes: fx.Tensor, bins: fx.Constexpr[int]):
    thread, local = fx.thread_idx.x, fx.get_dyn_shared(Int32)
    for slot in range(thread, bins, fx.block_dim.x):
        local[slot] = 0
    fx.barrier()
    low, high = float("inf"), float("-inf")
    for i in range(fx.block_idx.x * BLOCK + thread, x.shape.unpack(), fx.grid_dim.x * BLOCK):
        value = x[i]
        if fx.isnan(value):
            continue
        low, high = fx.min(low, value), fx.max(high, value)
        if 0 <= (slot := Int32(fx.floor(value * 4)) + bins // 2) < bins:
            fx.atomic_add(local + slot, 1, syncscope=rocdl.SyncScope.Workgroup)
    fx.barrier()
    if thread < bins and local[thread] != 0:
        fx.atomic_add(counts.iter + thread, fx.Int64(local[thread]), syncscope=rocdl.SyncScope.Agent)
    fx.atomic_fmin(extremes.iter, low)
    fx.atomic_fmax(extremes.iter + 1, high)


def test_a_histogram_with_atomics(target):
    @flyc.jit
    def launch(x, counts, extremes, bins: fx.Constexpr[int]):
        histogram_kernel(x, counts, extremes, bins).launch(grid=2, block=BLOCK, smem=4 * bins)

    x = np.random.default_rng(0).standard_normal(700, np.float32)
    x[::50] = np.nan
    launch(x, counts := np.zeros(12, np.int64), extremes := np.float32([np.inf, -np.inf]), 12)
    np.testing.assert_array_equal(counts, np.histogram(x[~np.isnan(x)], 12, (-1.5, 1.5))[0])
    assert extremes.tolist() == [np.nanmin(x), np.nanmax(x)]


@flyc.jit
def first_not_below(table, size, key):
    low, high = 0, size
    while True:
        if low >= high:
            return low
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[middle] < key else (low, middle)


@flyc.kernel
def sort_and_search(x: fx.Tensor, places: fx.Tensor):
    """Each thread sorts its row in registers that it indexes at run time."""
    row, size = fx.thread_idx.x, fx.size(x.shape[1]).unpack()
    items = fx.make_fragment_like(x[row, None])
    items.store(x[row, None].load())
    for i in range(1, size):
        item = items[i]
        for j in range(i - 1, -1, -1):
            if not items[j] > item:
                items[j + 1] = item
                break
            items[j + 1] = items[j]
        else:
            items[0] = item
    x[row, None].store(items.load())
    for _, (total,) in range(0, 3, 1, init=[as_ir_value(Int32(0))]):
        found = yield [Int32(total) + first_not_below(items, size, 200)]
    places[row] = arith.index_cast(T.index, found)


def test_sorting_and_searching_in_registers(target):
    @flyc.jit
    def launch(x, places):
        sort_and_search(x, places).launch(block=20)

    x = np.random.default_rng(0).integers(0, 256, (20, 7)).astype(np.uint8)
    expected = np.sort(x)
    launch(flyc.from_dlpack(x), places := np.full(20, -7, np.int64))
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(places, 3 * (expected < 200).sum(1))
