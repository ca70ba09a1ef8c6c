"""The tensor cores, against NumPy. Operands reach shared memory by ordinary stores, so that TMA plays no part."""

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError, TargetError
from flydsl.expr import nvvm
from tests.support.nvidia import both, copy_elements, hopper, run, small_integers
from tests.support.one_kernel import traced

F16, BF16, F32, F64, I8, U8 = fx.Float16, fx.BFloat16, fx.Float32, fx.Float64, fx.Int8, fx.Uint8
E4, E5 = fx.Float8E4M3FN, fx.Float8E5M2


def problem(operation, m, n, k):
    a, b = small_integers((m, k), operation.a, 0), small_integers((n, k), operation.b, 1)
    if operation.a.width == 8 and not operation.a.is_float:  # the whole range tells signed from unsigned
        a, b = (np.random.default_rng(x.size).integers(0, 256, x.shape).astype(x.dtype) for x in (a, b))
    c = small_integers((m, n), operation.sums, 2)
    return (a, b, c, np.full_like(c, -999)), a.astype(np.float64) @ b.astype(np.float64).T + c


def tiled(operation, waves=(1, 1, 1)):
    return fx.make_tiled_mma(fx.make_mma_atom(operation), fx.make_layout(waves)).get_slice(fx.thread_idx.x)


def filled(fragment, part):
    fragment.store(part.load())
    return fragment


def in_shared(allocator, tensor, **options):
    layout = nvvm.swizzled_layout(tensor.shape, tensor.dtype, **options)
    tile = nvvm.allocate_tile(allocator, layout, tensor.dtype)
    copy_elements(tensor, tile)
    return tile


def mma_sync_body(operation):
    def body(a, b, c, d):
        mma = tiled(operation, (2, 1, 1))
        sums = filled(mma.make_fragment_C(c), mma.partition_C(c))
        left = filled(mma.make_fragment_A(a), mma.partition_A(a))
        fx.gemm(mma, sums, left, filled(mma.make_fragment_B(b), mma.partition_B(b)), sums)
        mma.partition_C(d).store(sums.load())

    return body


EVERYWHERE = [(16, k, t, t) for t in (F16, BF16) for k in (8, 16)] + [(16, 4, F32, F32), (16, 8, F32, F32)]
EVERYWHERE += [(8, 4, F64, F64), (16, 16, I8, I8), (16, 16, U8, I8), (16, 32, I8, U8), (16, 32, U8, U8)]
ON_HOPPER = [(16, k, F64, F64) for k in (4, 8, 16)] + [(16, 32, a, b) for a in (E4, E5) for b in (E4, E5)]


@pytest.mark.parametrize(
    ("target", "m", "k", "a", "b"),
    [("sm_90", *case) for case in EVERYWHERE + ON_HOPPER] + [("sm_80", *case) for case in EVERYWHERE[3::2]],
    ids=str,
)
def test_mma_sync(target, m, k, a, b):
    operation = nvvm.MmaSync(m, 8, k, a, elem_ty_b=b)
    arrays, expected = problem(operation, 2 * m, 16, 2 * k)
    run(mma_sync_body(operation), *arrays, block=64)
    np.testing.assert_array_equal(arrays[3], expected)


def wgmma_body(operation, groups=1, a_options=None, b_options=None, **fields):
    def body(a, b, c, d):
        mma, allocator = tiled(operation, (groups, 1, 1)), fx.SharedAllocator()
        sums = filled(mma.make_fragment_C(c), mma.partition_C(c))
        right = mma.partition_B(in_shared(allocator, b, **(b_options or {})))
        if operation.a_in_registers:
            left = filled(mma.make_fragment_A(a), mma.partition_A(a))
        else:
            left = mma.partition_A(in_shared(allocator, a, **(a_options or {})))
        nvvm.fence_proxy_async()
        fx.barrier()
        nvvm.wgmma_fence(sums, *[left] * operation.a_in_registers)
        fx.gemm(mma, sums, left, right, sums, **fields)
        nvvm.wgmma_commit()
        nvvm.wgmma_wait(0, sums)
        mma.partition_C(d).store(sums.load())

    return body


@hopper
@pytest.mark.parametrize("registers", [False, True], ids=["shared", "registers"])
@pytest.mark.parametrize(
    ("n", "a", "b"),
    [(8, F16, F16), (40, BF16, BF16), (16, F32, F32), (24, E4, E5), (16, E5, E4), (24, I8, U8), (48, U8, I8)],
    ids=str,
)
def test_wgmma_types(target, n, a, b, registers):
    operation = nvvm.WGMMA(64, n, 256 // a.width, a, elem_ty_b=b, a_in_registers=registers)
    arrays, expected = problem(operation, 64, n, 2 * operation.k)
    run(wgmma_body(operation), *arrays, block=128)
    np.testing.assert_array_equal(arrays[3], expected)


@hopper
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("major", ["a_along_m", "b_along_n"])
def test_wgmma_layouts(target, swizzle, major):
    """Two warpgroups and two strips each way, so that both distances of a descriptor matter."""
    operation, transposed = nvvm.WGMMA(64, 128, 16, F16), major == "a_along_m"
    arrays, expected = problem(operation, 128, 128, max(swizzle // 2, 32))
    options = [{"swizzle": swizzle, "contiguous": int(along_k)} for along_k in (not transposed, transposed)]
    run(wgmma_body(operation, 2, *options), *arrays, block=256)
    np.testing.assert_array_equal(arrays[3], expected)


@hopper
def test_wgmma_can_ignore_c(target):
    """B is as attention's V is, and each instruction takes half of a swizzled row."""
    operation = nvvm.WGMMA(64, 32, 16, BF16, a_in_registers=True)
    (a, b, c, d), expected = problem(operation, 64, 64, 32)
    body = wgmma_body(operation, b_options={"contiguous": 0}, accumulate=False)
    run(body, a, b, np.full_like(c, np.nan), d, block=128)
    np.testing.assert_array_equal(d, expected - c)


@hopper
def test_one_product_feeds_the_next_while_another_runs(target):
    """Attention's loop: scores become the A of a second product, whose sums are rescaled between turns."""

    def body(q, k, v, out):
        allocator = fx.SharedAllocator()
        first, second = tiled(nvvm.WGMMA(64, 32, 16, F16)), tiled(nvvm.WGMMA(64, 64, 16, F16, a_in_registers=True))
        queries = first.partition_A(in_shared(allocator, q))
        keys = first.partition_B(in_shared(allocator, k))
        values = second.partition_B(in_shared(allocator, v, contiguous=0))
        nvvm.fence_proxy_async()
        fx.barrier()
        scores, sums = first.make_fragment_C(fx.make_layout((64, 32))), second.make_fragment_C(out)
        weights = fx.make_rmem_tensor((8, 1, 2), F16)
        sums.fill(0)
        weights.fill(0)
        for turn in range(4):
            nvvm.wgmma_fence(scores, sums, weights)
            fx.gemm(first, scores, queries, keys[None, turn, None], scores, accumulate=False)
            nvvm.wgmma_commit()
            fx.gemm(second, sums, weights, values, sums)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(1, scores)
            clipped = fx.max(scores.load(), 0.0)
            nvvm.wgmma_wait(0, sums, weights)
            weights.store(clipped)
            sums.store(sums.load() * 0.5)
        second.partition_C(out).store(sums.load())

    q, k, v = (small_integers(shape, F16, seed) for seed, shape in enumerate([(64, 16), (128, 16), (64, 32)]))
    run(body, q, k, v, out := np.full((64, 64), np.nan, np.float32), block=128)
    terms = [np.maximum(q.astype(float) @ part.T, 0) @ v.T for part in k.reshape(4, 32, 16)]
    np.testing.assert_array_equal(out, terms[0] / 8 + terms[1] / 4 + terms[2] / 2)


@hopper
@pytest.mark.parametrize("warpgroup", [False, True])
def test_tf32_ignores_the_last_bits(target, warpgroup):
    operation = nvvm.WGMMA(64, 8, 8, F32) if warpgroup else nvvm.MmaSync(16, 8, 8, F32)
    a = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32)
    c, d = np.zeros((64, 8), np.float32), np.full((64, 8), np.nan, np.float32)
    body = wgmma_body(operation) if warpgroup else mma_sync_body(operation)
    run(body, a, np.eye(8, dtype=np.float32), c, d, block=128 if warpgroup else 64)
    mantissa, exponent = np.frexp(a)
    np.testing.assert_array_equal(d, np.ldexp(np.trunc(mantissa * 2**11), exponent - 11))


@both
@pytest.mark.parametrize(
    ("dtype", "count", "transposed"),
    [
        (F16, 4, False),
        (BF16, 4, True),
        (F16, 2, False),
        (F16, 2, True),
        (F16, 1, False),
        (F16, 1, True),
        (I8, 4, False),
        (F32, 2, False),
    ],
    ids=str,
)
def test_ldmatrix_feeds_mma_sync(target, dtype, count, transposed):
    operation = nvvm.MmaSync(16, 8, 256 // dtype.width, dtype)

    def body(a, b, c, d):
        allocator, thread = fx.SharedAllocator(), fx.thread_idx.x
        mma = fx.make_tiled_mma(fx.make_mma_atom(operation), fx.make_layout((2, 1, 1)), (None, 16, None))
        atom = fx.make_copy_atom(nvvm.LdMatrix(count, transposed), dtype)
        tiles = [in_shared(allocator, tensor, contiguous=int(not transposed)) for tensor in (a, b)]
        fragments = mma.make_fragment_A(a), mma.make_fragment_B(b)
        fx.barrier()
        for make, tile, fragment in zip((fx.make_tiled_copy_A, fx.make_tiled_copy_B), tiles, fragments, strict=True):
            copy = make(atom, mma).get_slice(thread)
            fx.copy(copy, copy.partition_S(tile), copy.retile(fragment))
        sums = filled(mma.make_fragment_C(c), mma.get_slice(thread).partition_C(c))
        fx.gemm(mma, sums, *fragments, sums)
        mma.get_slice(thread).partition_C(d).store(sums.load())

    arrays, expected = problem(operation, 32, 16, 2 * operation.k)
    run(body, *arrays, block=64)
    np.testing.assert_array_equal(arrays[3], expected)


@hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix(target, count, transposed):
    def body(x, out):
        mma = tiled(nvvm.WGMMA(64, 32, 16, F16))
        fragment = filled(fx.make_fragment_like(mma.make_fragment_C(x), F16), mma.partition_C(x))
        layout = nvvm.swizzled_layout(x.shape, F16, contiguous=int(not transposed))
        tile = nvvm.allocate_tile(fx.SharedAllocator(), layout, F16)
        copy = fx.make_tiled_copy_C(fx.make_copy_atom(nvvm.StMatrix(count, transposed), F16), mma)
        mine = copy.get_slice(fx.thread_idx.x)
        fx.copy(copy, mine.retile(fragment), mine.partition_D(tile))
        fx.barrier()
        copy_elements(tile, out)

    x = np.random.default_rng(0).permutation(2048).astype(np.float16).reshape(64, 32)
    run(body, x, out := np.full_like(x, np.nan), block=128)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    ("chip", "operation", "message"),
    [
        ("sm_80", nvvm.WGMMA(64, 8, 16, F16), r"sm_80 has no fx.nvvm.WGMMA\(64, 8, 16, Float16\); it needs sm_90"),
        ("sm_80", nvvm.MmaSync(16, 8, 32, E4), r"sm_80 has no fx.nvvm.MmaSync\(16, 8, 32, Float8E4M3FN\)"),
        ("gfx942", nvvm.MmaSync(16, 8, 16, F16), "gfx942 has no fx.nvvm.MmaSync.*sm_80 or .*sm_90"),
    ],
)
def test_a_missing_atom_is_refused_by_name(chip, operation, message):
    def body(x):
        fx.gemm(fx.make_mma_atom(operation), x, x, x, x)

    with pytest.raises(TargetError, match=message):
        traced(body, chip, "float32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nvvm.MmaSync(16, 16, 16, F16), r"has the shapes \[\(16, 8, 8\), \(16, 8, 16\)\]"),
        (lambda: nvvm.WGMMA(64, 40, 32, I8), "a multiple of 16"),
        (lambda: nvvm.WGMMA(64, 8, 16, F16, elem_ty_b=BF16), "elem_ty_b"),
        (lambda: nvvm.WGMMA(64, 8, 32, fx.Float8E4M3FNUZ), "elem_ty_ab"),
        (lambda: nvvm.MmaSync(16, 8, 16, F16, F16), "summed in Float32"),
        (lambda: nvvm.swizzled_layout((64, 24), F16, swizzle=128), r"swizzle: rows of 48 bytes take one of \[16\]"),
    ],
)
def test_impossible_atoms(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    ("dtype", "layout", "shift", "message"),
    [
        (F16, fx.make_layout((64, 16), (16, 1)), 0, "cannot read the layout"),
        (F32, nvvm.swizzled_layout((64, 8), F32, contiguous=0), 0, "needs K contiguous"),
        (F16, nvvm.swizzled_layout((64, 16), F16), 64, "not known to be aligned to 256"),
    ],
)
def test_tiles_that_wgmma_cannot_read(dtype, layout, shift, message):
    def body(x):
        mma = tiled(nvvm.WGMMA(64, 64, 256 // dtype.width, dtype))
        tile, sums = (fx.get_dyn_shared(dtype) + shift).view(layout), mma.make_fragment_C(fx.make_layout((64, 64)))
        fx.gemm(mma, sums, mma.partition_A(tile), mma.partition_B(tile), sums)

    with pytest.raises(ArgumentError, match=message):
        traced(body, "sm_90", "float32", block=128)
