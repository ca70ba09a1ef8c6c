"""Universal copies, tiled copies, gathers and scatters; and the machine code that they become."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault
from flydsl.backend.nvidia import ptxas
from flydsl.dtypes import BY_NAME
from tests.support.one_kernel import compiled, random, run, traced
from tests.support.targets import ISAS

L = fx.make_layout


def guarded_copy(bits, cache, limit):
    """Thread t loads its run if t < limit, else has ones; and stores it unless t is 1."""

    def body(x, out):
        t, count = fx.thread_idx.x, bits // max(x.dtype.width, 8)
        atom = fx.make_copy_atom(fx.UniversalCopy(bits, cache), x.dtype)
        held, leaving = fx.make_rmem_tensor(count, x.dtype), fx.make_rmem_tensor(count, x.dtype)
        held.fill(1)
        fx.copy_atom_call(atom, fx.make_view(x.iter + t * count, L(count, 1)), held, pred=t < limit)
        leaving.store(held.load())
        fx.copy_atom_call(atom, leaving, fx.make_view(out.iter + t * count, L(count, 1)), pred=t != 1)

    return body


def check_guarded_copy(dtype, bits, cache):
    count = bits // BY_NAME[dtype].bits
    x, out = random(5 * count, dtype), random(8 * count, dtype, seed=1)
    wanted = np.concatenate([x[:count], out[count : 2 * count], x[2 * count :], np.ones(3 * count, x.dtype)])
    run(guarded_copy(bits, cache, 5), x, out, block=8, static=False)
    assert out.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", BY_NAME)
def test_predicated_copies_of_every_dtype(target, dtype):
    check_guarded_copy(dtype, 128, None)


@pytest.mark.parametrize("cache", [None, "streaming", "readonly"])
@pytest.mark.parametrize("bits", [8, 16, 32, 64, 256])
@pytest.mark.emulated
def test_predicated_copies_of_every_width(target, bits, cache):
    check_guarded_copy("int8", bits, cache)


@pytest.mark.parametrize("cache", [None, "streaming", "readonly"])
def test_named_widths_without_a_predicate(target, cache):
    x, out = random(80, "int8"), np.full(80, -7, np.int8)
    operations = [
        fx.UniversalCopy8b,
        fx.UniversalCopy16b,
        fx.UniversalCopy32b,
        fx.UniversalCopy64b,
        fx.UniversalCopy128b,
    ]

    def body(x, out):
        for k, operation in enumerate(operations):
            atom, registers = fx.make_copy_atom(operation(cache), 8), fx.make_rmem_tensor(16, fx.Int8)
            fx.copy(atom, x[16 * k : 16 * k + 16], registers)
            fx.copy(atom, registers, out[16 * k : 16 * k + 16])

    run(body, x, out)
    np.testing.assert_array_equal(out, x)
    assert [operation().bit_size for operation in operations] == [8, 16, 32, 64, 128]


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", ["gfx942", "gfx1201", "sm_90"])
def test_a_predicated_copy_is_one_wide_access_without_scratch(name, dtype):
    assembly = compiled(guarded_copy(128, None, 5), name, dtype, dtype).assembly
    accesses = re.findall(r"\b(?:global|scratch|flat|buffer)_\w+(?= )|\b(?:ld|st)\.(?:global|local)\S*", assembly)
    wanted = {"gfx942": "global_{}_dwordx4", "gfx1201": "global_{}_b128", "sm_90": "{}.global.v4.b32"}[name]
    assert accesses == [wanted.format(verb) for verb in (("ld", "st") if name == "sm_90" else ("load", "store"))]


@pytest.mark.parametrize("name", ISAS)
def test_cache_policies_reach_the_instructions(name):
    assembly = compiled(guarded_copy(128, "streaming", 5), name, "float32", "float32").assembly
    patterns = {"gfx90a": " slc", "gfx9": " nt", "gfx11": " slc", "gfx12": "_NT"}
    patterns["sm"] = r"ld.global.nc.L1::no_allocate|st.global.cs"
    assert len(re.findall(next(text for prefix, text in patterns.items() if name.startswith(prefix)), assembly)) == 2


@pytest.mark.parametrize("cache", [None, "streaming", "readonly"])
@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_ptxas_accepts_every_width(name, cache):
    bodies = [guarded_copy(bits, cache, 5) for bits in (8, 16, 32, 64, 128)]

    def body(x, out):
        for copy in bodies:
            copy(x, out)

    usage = ptxas.assemble(compiled(body, name, "int8", "int8").assembly, "body_0")
    if usage is None:
        pytest.skip("needs ptxas")
    assert (usage.scratch_bytes, usage.spills) == (0, 0)


def test_a_misaligned_atom_is_a_fault(monkeypatch):
    def body(x):
        fx.copy(fx.make_copy_atom(fx.UniversalCopy128b(), 32), x[1:5], fx.make_rmem_tensor(4, fx.Float32))

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="align"):
        run(body, np.zeros(8, np.float32))


@pytest.mark.emulated
def test_strided_leaves_are_copied_to_the_right_places(target):
    x, out = random((4, 4), "float32"), np.full((3, 4, 4), -7, np.float32)

    def body(x, out):
        atom, t = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32), fx.thread_idx.x
        registers = fx.make_rmem_tensor(L(4, 3), fx.Float32)
        fx.copy(atom, x[None, t], registers)
        fx.copy(atom, registers, out[0, t, None])
        fx.copy(atom, x[t, None], registers, pred=t < 2)
        fx.copy(atom, registers, out[1, None, t])
        fx.copy(atom, x[t, None], out[2, t, None], pred=t != 2)

    run(body, x, out, block=4)
    np.testing.assert_array_equal(out, [x.T, np.vstack([x[:2], x.T[2:]]).T, np.where([[1], [1], [0], [1]], x, -7)])


@pytest.mark.parametrize("pred_shape", [(2, 3), (3,)])
def test_a_predicate_has_an_entry_for_each_call(target, pred_shape):
    x, out = random(12, "float32"), np.full(12, -7, np.float32)
    flags = np.array([1, 0, 1, 0, 0, 1], bool)[: np.prod(pred_shape)]

    def body(x, flags, out):
        pred, layout = fx.make_rmem_tensor(pred_shape, fx.Boolean), L(((2, 2), 3))
        pred.store(flags.load())
        fx.copy(
            fx.make_copy_atom(fx.UniversalCopy64b(), fx.T.f32), x.iter.view(layout), out.iter.view(layout), pred=pred
        )

    run(body, x, flags, out)
    np.testing.assert_array_equal(out, np.where(np.repeat(flags, 12 // flags.size), x, -7))


def example_copy():
    atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
    return fx.make_tiled_copy_tv(atom, L((8, 16), (16, 1)), L((1, 8), (1, 1)))


def test_a_partition_has_the_documented_layout():
    tiled = example_copy()
    part = tiled.thr_slice(17).partition_S(fx.make_view(0, L((16, 256), (256, 1))))
    assert (str(tiled.tile_mn), tiled.layout_tv_tiled) == ("Tile<[8|128]>", L(((16, 8), 8), ((64, 1), 8)))
    assert (part.iter, part.layout) == (256 + 8, L(((4, 2), 2, 2), ((1, 4), 2048, 128)))
    assert fx.make_fragment_layout_like(part) == L(((4, 2), 2, 2), ((1, 4), 16, 8))
    assert tiled.layout_src_tv_tiled == tiled.layout_dst_tv_tiled == L(((16, 8), (4, 2)), ((64, 1), (8, 32)))
    atom = tiled.copy_atom
    assert (atom.val_bits, fx.size(atom.thr_layout)) == (32, 1)
    assert atom.layout_src_tv == atom.layout_dst_tv == atom.layout_ref_tv == L((1, 4), (1, 1))
    assert fx.make_copy_atom(fx.derived.CopyAtomType.get(fx.UniversalCopy128b(), 32)).type == atom.type


@pytest.mark.parametrize("static", [True, False])
def test_a_tiled_copy_gives_each_thread_its_block(target, static):
    x, out = random((16, 256), "float32"), np.full((16, 256), -7, np.float32)

    def body(x, out):
        tiled, t = example_copy(), fx.thread_idx.x
        for row in fx.range_constexpr(2):
            source = fx.tiled_copy_partition_src(tiled, fx.local_tile(x, (8, 256), (row, 0)), t)
            registers = fx.make_fragment_like(source)
            fx.copy(tiled, source, registers)
            registers.store(registers.load() + fx.Float32(t))
            fx.copy(tiled, registers, tiled.get_slice(t).partition_D(fx.local_tile(out, (8, 256), (row, 0))))

    run(body, x, out, block=128, static=static)
    owners = np.arange(128, dtype=np.float32).reshape(8, 16).repeat(8, axis=1)
    np.testing.assert_array_equal(out, x + np.tile(owners, (2, 2)))


def test_retile_matches_a_matrix_fragment_to_a_wider_copy():
    # Four waves share A, and K is permuted so that two instructions' values are neighbours.
    layout_tv = L(((16, 4, 4), (4, (1, 2))), ((1, 128, 0), (16, (0, 64))))
    mma = SimpleNamespace(tile_size_mnk=(16, 64, 32), tv_layout_A_tiled=layout_tv)
    tiled = fx.make_tiled_copy_A(fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float16), mma)
    fragment = fx.make_view(0, L((4, 8, (2, 2)), (1, 16, (4, 8))))
    assert fx.tiled_copy_retile(tiled, fragment).layout == L(((8, 1), 8, 2), ((1, 0), 16, 8))


def test_copies_for_b_and_c_take_their_own_tiles():
    mma = SimpleNamespace(tile_size_mnk=(2, 4, 8), tv_layout_B_tiled=L((8, 4)), tv_layout_C_tiled=L((4, 2)))
    atom = fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32)
    b, c = fx.make_tiled_copy_B(atom, mma), fx.make_tiled_copy_C(atom, mma)
    assert (b.tile_mn.unpack(), b.layout_tv_tiled) == ((4, 8), L((8, 4)))
    assert (c.tile_mn.unpack(), c.layout_tv_tiled) == ((2, 4), L((4, 2)))


@dataclass(frozen=True)
class PairTranspose(fx.CopyOp):
    """Two threads each read a row of a 2x2 block, and each receives a column."""

    bit_size: int = 64

    def layouts(self, val_bits):
        return fx.AtomLayouts(L((2, 2), (2, 1)), L((2, 2), (1, 2)), L((2, 2), (1, 2)))

    def emit(self, atom, source, destination, pred):
        mine, odd = source.load(fx.Int32x2), fx.thread_idx.x % 2 == 1
        theirs = fx.shuffle_xor(mine, 1, 2)
        destination[0], destination[1] = odd.select(theirs[1], mine[0]), odd.select(mine[1], theirs[0])


def test_another_file_can_define_an_operation_of_several_threads(target):
    x, out = random((4, 32), "int32"), np.full((4, 32), -7, np.int32)

    def body(x, out):
        tiled = fx.make_tiled_copy(fx.make_copy_atom(PairTranspose(), fx.Int32), L((32, 4), (4, 1)), (4, 32))
        dest = fx.tiled_copy_partition_dst(tiled, out, fx.thread_idx.x)
        registers = fx.make_fragment_like(dest)
        fx.copy(tiled, tiled.get_slice(fx.thread_idx.x).partition_S(x), registers)
        dest.store(registers.load())

    run(body, x, out, block=32)
    np.testing.assert_array_equal(out, x)


@pytest.mark.emulated
def test_gather_and_scatter(target):
    x, out = random((16, 4), "float32"), np.full((16, 4), -7, np.float32)
    rows = np.random.default_rng(1).permutation(16).astype(np.int32).reshape(2, 4, 2)

    def body(x, rows, out):
        atom, t = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32), fx.thread_idx.x
        data, offsets = fx.make_rmem_tensor((4, 2), fx.Float32), fx.make_rmem_tensor(2, fx.Int32)
        offsets.store(rows[0, t, None].load() * 4)
        fx.gather(atom, x.iter, offsets, data)
        offsets.store(rows[1, t, None].load() * 4)
        pred = fx.make_fragment_like(offsets, fx.Boolean)
        pred[0], pred[1] = True, t != 3
        fx.scatter(atom, data, out.iter, offsets, pred=pred)

    run(body, x, rows, out, block=4)
    wanted = np.full((16, 4), -7, np.float32)
    wanted[rows[1].ravel()[:7]] = x[rows[0].ravel()[:7]]
    np.testing.assert_array_equal(out, wanted)


def wide():
    return fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fx.copy(wide(), x[:4], x[:8]), "src has 128 bits and dst has 256"),
        (lambda x: fx.copy(wide(), x[:6], x[:6]), "cannot move 128 at a time"),
        (lambda x: fx.copy(wide(), x[:4], fx.make_rmem_tensor(8, fx.Float16)), "Float32 and dst Float16"),
        (lambda x: fx.copy(wide(), x[:12], x[:12], pred=[True, False]), "pred: it has 2 entries"),
        (lambda x: fx.copy(wide(), x[:4], x[:4], soffset=1), "soffset: .* no such field"),
        (lambda x: fx.copy(fx.UniversalCopy32b(), x[:4], x[:4]), "make_copy_atom"),
        (lambda x: fx.make_copy_atom(fx.UniversalCopy16b(), fx.Float32), "whole number"),
        (lambda x: fx.UniversalCopy(24), "bit_size: 24"),
        (lambda x: fx.UniversalCopy(32, "hot"), "cache: 'hot'"),
        (lambda x: fx.make_tiled_copy_tv(wide(), L(8), L(2)), "it has 2 values"),
        (lambda x: example_copy().get_slice(0).partition_S(x), "too few modes"),
    ],
)
def test_mistakes_raise_at_the_users_line(mistake, message):
    def body(x):
        mistake(x)

    with pytest.raises(ArgumentError, match=rf"test_copies.py:\d+: .*{message}"):
        traced(body, "gfx942", "float32")


def test_one_element_of_memory_is_the_address_of_a_wide_call(target):
    def body(x, out):
        atom, registers = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32), fx.make_rmem_tensor(4, fx.Float32)
        source, destination = (fx.logical_divide(tensor, fx.make_layout(1, 1)) for tensor in (x, out))
        fx.copy(atom, source[None, 4 * fx.thread_idx.x], registers)
        fx.copy(atom, registers, destination[None, 28 - 4 * fx.thread_idx.x])
        with pytest.raises(ArgumentError, match="src has 32 bits and dst has 256"):
            fx.copy(atom, source[None, 0], fx.make_rmem_tensor(8, fx.Float32))

    run(body, x := random(32, "float32"), out := np.full(32, np.nan, np.float32), block=8)
    np.testing.assert_array_equal(out, x.reshape(8, 4)[::-1].ravel())
