"""Tiled MMAs, their fragments and copies, and `fx.gemm`."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.errors import ArgumentError
from flydsl.targets import TARGETS
from tests.support.one_kernel import random, run, traced

HALF = fx.make_mma_atom(fx.rocdl.MFMA(16, 16, 16, fx.Float16))
SQUARE = fx.make_tiled_mma(HALF, fx.make_layout((2, 2, 1), (1, 2, 0)))
PERMUTED = fx.make_tiled_mma(
    HALF, fx.make_layout((1, 4, 1), (0, 1, 0)), fx.make_tile(None, None, fx.make_layout((4, 4, 2), (1, 8, 4)))
)


def row_major(*shape):
    return fx.make_ordered_layout(shape, tuple(range(len(shape)))[::-1])


def test_the_layouts_of_atoms():
    assert HALF.layout_A_tv.notation() == HALF.layout_B_tv.notation() == "((16,4),4):((1,64),16)"
    assert HALF.layout_C_tv.notation() == "((16,4),(4,1)):((16,4),(1,16))"
    wide = fx.make_mma_atom(fx.derived.MmaAtomType.get(fx.rocdl.MFMA(32, 32, 8, fx.Float16)))
    assert wide.layout_C_tv.notation() == "((32,2),(4,4)):((32,4),(1,8))"
    assert isinstance(wide, fx.typing.MmaAtom) and wide.type != HALF.type


def test_partitions_and_fragments():
    assert (SQUARE.tile_size_mnk.unpack(), PERMUTED.tile_size_mnk.unpack()) == ((32, 32, 16), (16, 64, 32))
    assert SQUARE.thr_layout_vmnk((5, 1, 1, 0)) == 5 + 64 + 128
    assert isinstance(SQUARE.thr_slice(0), fx.ThrMma) and isinstance(SQUARE.get_slice(0), fx.TiledMma)
    assert (SQUARE.mma_atom, SQUARE.atom_layout.notation(), PERMUTED.permutation_mnk.rank) == (
        HALF,
        "(2,2,1):(1,2,0)",
        3,
    )
    assert SQUARE.get_slice(0).partition_A(row_major(64, 32)).notation() == "(4,2,2):(1,1024,16)"
    assert fx.tiled_mma_partition_shape(fx.MmaOperand.D, SQUARE, (64, 128)).unpack() == ((4, 1), 2, 4)
    found = []

    def body(a):
        permuted = PERMUTED.make_fragment_A(row_major(128, 64))
        reader = fx.make_tiled_copy_A(fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float16), PERMUTED)
        found.extend([SQUARE.make_fragment_A(row_major(64, 32)), SQUARE.make_fragment_C(row_major(64, 128)), permuted])
        found.extend([fx.tiled_copy_retile(reader, permuted), permuted[None, None, (None, 1)]])
        found.append(SQUARE.get_slice(3).make_fragment_B(fx.make_layout((64, 32, 5), (32, 1, 2048))))
        found.append(SQUARE.make_fragment_B(fx.make_layout((64, 32, 5), (32, 1, 2048)), stages=2))

    traced(body, "gfx942", "float16")
    assert [fragment.layout.notation() for fragment in found] == [
        "(4,2,2):(1,8,4)",
        "((4,1),2,4):((1,0),16,4)",
        "(4,8,(2,2)):(1,16,(4,8))",
        "((8,1),8,2):((1,0),16,8)",
        "(4,8,2):(1,16,4)",
        "(4,2,2,5):(1,8,4,16)",
        "(4,2,2,2):(1,8,4,16)",
    ]
    assert [fragment.dtype for fragment in found[:2]] == [fx.Float16, fx.Float32]


@pytest.mark.parametrize("mma", [SQUARE, PERMUTED, fx.make_tiled_mma(HALF, row_major(2, 1, 2), (64, None, None))])
def test_thread_value_layouts_are_the_partitions(mma):
    m, n, k = mma.tile_size_mnk.unpack()
    layouts = (mma.tv_layout_A_tiled, mma.tv_layout_B_tiled, mma.tv_layout_C_tiled)
    for operand, shape, layout in zip(fx.MmaOperand, [(m, k), (n, k), (m, n)], layouts, strict=False):
        for thread in 0, 17, 70, 133, 255:
            part = fx.tiled_mma_partition(operand, mma, fx.make_view(0, fx.make_layout(shape)), thread)
            assert [place.unpack() for place in part] == [layout(thread, v) for v in range(fx.size(layout[1]).unpack())]


def test_drawing():
    picture = ElementTree.fromstring(SQUARE._repr_svg_())
    a, b, c = (
        {(int(g.get("data-row")), int(g.get("data-column"))): "".join(g.itertext()).split() for g in panel[0] if len(g)}
        for panel in picture
    )
    assert (len(a), len(b), len(c)) == (32 * 16, 32 * 16, 32 * 32)
    assert (a[17, 6], b[17, 6], c[21, 18]) == (["T81", "V2"], ["T145", "V2"], ["T210", "V1"])


def multiply(make_mma, a, b, threads, bits, **options):
    """Through tiled copies, which must bring each element to the register where the atom expects it."""

    def body(a, b, c):
        mma, thread = make_mma(), fx.thread_idx.x
        left, right, sums = mma.make_fragment_A(a), mma.make_fragment_B(b), mma.make_fragment_C(c)
        load = fx.make_copy_atom(fx.UniversalCopy(bits), a.dtype)
        for make, matrix, fragment in (fx.make_tiled_copy_A, a, left), (fx.make_tiled_copy_B, b, right):
            reader = make(load, mma)
            fx.copy(load, fx.tiled_copy_partition_src(reader, matrix, thread), reader.retile(fragment))
        sums.fill(0)
        fx.gemm(mma, sums, left, right, sums, **options)
        writer = fx.make_tiled_copy_C(fx.make_copy_atom(fx.UniversalCopy32b(), c.dtype), mma)
        fx.copy(writer, writer.retile(sums), fx.tiled_copy_partition_dst(writer, c, thread))

    run(body, a, b, c := np.full((len(a), len(b)), 99, "int32" if a.dtype == "int32" else "float32"), block=threads)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64).T, 1e-5, 1e-3)
    return c


def scalar_mma(dtype=fx.Float32):
    return fx.make_tiled_mma(fx.make_mma_atom(fx.UniversalFMA(dtype)), row_major(4, 8, 1))


@pytest.mark.emulated
@pytest.mark.parametrize("name, dtype", [("float32", fx.Float32), ("int32", fx.Int32)])
def test_universal_fma(target, name, dtype):
    multiply(lambda: scalar_mma(dtype), random((8, 3), name, 1), random((24, 3), name, 2), 32, 32)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "target, make, bits",
    [
        ("gfx942", lambda: PERMUTED, 128),
        ("gfx950", lambda: fx.rocdl.MFMA(32, 32, 16, fx.Float16), 128),
        ("gfx1100", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16), 128),
        ("gfx1201", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16), 64),
        ("gfx1250", lambda: fx.rocdl.WMMA(16, 16, 32, fx.Float16), 128),
    ],
)
def test_four_waves(target, make, bits):
    def make_mma():
        made = make()
        return made if made is PERMUTED else fx.make_tiled_mma(fx.make_mma_atom(made), row_major(2, 2, 1))

    multiply(make_mma, random((64, 64), "float16", 1), random((128, 64), "float16", 2), 4 * TARGETS[target].wave, bits)


@pytest.mark.parametrize("target", ["gfx942"])
def test_traversal_changes_only_the_order(target):
    a, b, results, orders = random((8, 2), "float32", 1), random((24, 2), "float32", 2), [], {}
    options = {order.name: {"traversal_order": order} for order in fx.GemmTraversalOrder}
    options["layout"] = {"traversal_layout": fx.make_layout((2, 3, 2), (6, 2, 1))}
    for name, option in options.items():
        calls = orders[name] = []
        results.append(
            multiply(scalar_mma, a, b, 32, 32, atom_callback=lambda _, at, to=calls: to.append(at), **option)
        )
        assert sorted(calls) == list(itertools.product(range(2), range(3), range(2)))
        if name != "layout":
            assert calls[1] == tuple(int(axis == name[0]) for axis in "MNK")
    np.testing.assert_array_equal(results, [results[0]] * 13)
    assert orders["layout"] == orders["KNM"] == sorted(orders["KNM"])
    assert orders["MNK_Serpentine"][:7] == [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 2, 0), (1, 2, 0), (1, 2, 1)]


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942"])
def test_every_rank_of_operand(target):
    def body(a, b, d):
        mma = SQUARE.get_slice(fx.thread_idx.x)
        left, right = mma.make_fragment_A(a), mma.make_fragment_B(b)
        left.store(mma.partition_A(a).load())
        right.store(mma.partition_B(b).load())
        ones, sums = (mma.make_fragment_C(d) for _ in range(2))
        ones.fill(1)
        fx.gemm(mma, sums, left[None, None, 0], right[None, None, 0], ones)
        for row in fx.range_constexpr(2):
            fx.mma_atom_call(HALF, sums[None, row, 0], left[None, row, 1], right[None, 0, 1], sums[None, row, 0])
        mma.partition_C(d).store(sums.load() + ones.load())

    a, b = random((64, 32), "float16", 1), random((32, 32), "float16", 2)
    run(body, a, b, d := np.full((64, 32), np.nan, np.float32), block=256)
    np.testing.assert_allclose(d, a.astype(np.float64) @ b.astype(np.float64).T + 2, 1e-5, 1e-3)


def product(a=(4, 2, 2), b=(4, 3, 2), c=(4, 2, 3), dtype=fx.Float16, **options):
    sums = fx.make_rmem_tensor(c, fx.Float32)
    fx.gemm(HALF, sums, fx.make_rmem_tensor(a, dtype), fx.make_rmem_tensor(b, dtype), sums, **options)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: product(dtype=fx.BFloat16), "a: its elements are BFloat16"),
        (lambda: product(dtype=fx.Int16), "a: its elements are Int16"),
        (lambda: product(b=(8, 3, 1)), r"b: .* needs the shape \(4, repeats in N"),
        (lambda: product(b=(4, 3, 1)), r"b has \(3,1\)"),
        (lambda: product(c=(4, 3, 2)), r"c has \(3,2\)"),
        (lambda: product(scale_a=1), "scale_a: .* has no such field"),
        (lambda: product(traversal_order="KMN"), "traversal_order: 'KMN'"),
        (lambda: product(traversal_layout=fx.make_layout(12, 0)), "each of the 12 calls once"),
        (lambda: fx.make_mma_atom(fx.UniversalCopy32b()), "mma_op_type"),
        (lambda: fx.UniversalFMA(fx.Float8E5M2), "no arithmetic in Float8E5M2"),
        (lambda: fx.make_tiled_mma(HALF, fx.make_layout((2, 2, 1), (1, 1, 0))), "atom_layout"),
        (lambda: fx.make_tiled_mma(HALF, row_major(2, 2, 1), (16, None, None)), "its M extent is 16"),
        (lambda: SQUARE.make_fragment_A(fx.make_layout(64)), "a: .* at least two modes"),
        (lambda: SQUARE.make_fragment_A(row_major(64, 32), stages=0), "stages: 0"),
    ],
)
def test_mistakes(mistake, message):
    def body(a):
        mistake()

    with pytest.raises(ArgumentError, match=message):
        traced(body, "gfx942", "float32")
