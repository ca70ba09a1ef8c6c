"""The rarer members, keywords and import paths that programs for ROCm/FlyDSL may use."""

import importlib
import typing

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError
from flydsl.compiler import protocol
from flydsl.expr import rocdl
from tests.support.one_kernel import compiled, random, run, traced

L = fx.make_layout


def values_of(function, dtype="int64", **options):
    """What one thread gets from `function(x)`, where x holds 0 to 15."""
    helper, count = flyc.jit(function), []

    def body(x, out):
        count[:] = results = helper(x)
        for k, value in enumerate(results):
            out[k] = value

    run(body, np.arange(16, dtype=np.int32), out := np.full(64, -77, dtype), **options)
    return out[: len(count)].tolist()


@pytest.mark.emulated
def test_answers_that_other_compilers_have_got_wrong(target):
    def body(bytes_, out):
        t = fx.thread_idx.x
        x = [t, t]
        if t < 2:
            x = [item + 10 for item in x]
        out[0, t], out[1, t] = x[1], bytes_[0].to(fx.Int32)
        out[2, t], out[3, t] = (t * 0 - fx.Int32(bytes_[1])) % 3, -fx.Int32(bytes_[1]) // 3

    run(body, np.uint8([240, 7]), out := np.zeros((4, 4), np.int32), block=4)
    assert out.tolist() == [[10, 11, 2, 3], [240] * 4, [2] * 4, [-3] * 4]
    assert (int(fx.Int32(-7) % 3), int(fx.Int32(-7) // 3)) == (2, -3)


def test_every_vector_alias_is_what_its_name_says():
    aliases = {name: value for name, value in vars(fx.typing).items() if isinstance(value, fx.VectorAlias)}
    assert {"Float32x4", "BFloat16x8", "Int8x16", "Float8E4M3FNUZx32"} <= set(aliases)
    for name, alias in aliases.items():
        scalar, _, lanes = name.rpartition("x")
        assert (alias.dtype, alias.lanes) == (getattr(fx, scalar), int(lanes))
        assert {alias} == {fx.VectorAlias(alias_dtype=alias.dtype, lanes=alias.lanes)}


def test_keywords_of_scalars_and_vectors(target):
    def function(x):
        v = fx.Int8x16(x.load().to(fx.Int8))[1:5].to(fx.Int32)
        unsigned = fx.as_dsl_value(fx.as_ir_value(-x[8]), exemplar=fx.Uint32(0))
        assert x[0].ir_type == fx.T.i32
        reductions = [v.reduce(op, init_val=fx.Int32(2), reduction_profile=0) for op in fx.ReductionOp]
        return [*reductions, unsigned >> 28, fx.shrui(x[8], 2, is_exact=True), x[0].select(true_value=1, false_value=9)]

    assert [op.name for op in fx.ReductionOp] == ["ADD", "MUL", "MAX", "MIN"]
    assert values_of(function) == [12, 48, 4, 1, 15, 2, 9]


@pytest.mark.parametrize("flag", ["reassoc", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "fast"])
def test_each_fastmath_flag_reaches_the_operation(flag):
    def body(x):
        x[0] = x[1].addf(x[2], fastmath=getattr(fx.FastMathFlags, flag) | fx.FastMathFlags.none)

    assert f"fastmath<{flag}>" in traced(body, "gfx942", "float32").text


def test_128_bit_and_4_bit_division(target):
    def function(x):
        big, small = (fx.Int128(x[7]) << 80) + 5, fx.Int4(-x[7])
        return [(-big // (1 << 40)) >> 40, big % 11, fx.Uint128(big) % 13, small // fx.Int4(2), small % fx.Int4(3)]

    big = (7 << 80) + 5
    assert values_of(function) == [(-big // 2**40) >> 40, big % 11, big % 13, -4, 2]


def test_members_of_pointers(target):
    def function(x):
        pointer = x.iter
        assert (pointer.element_type, pointer.memspace) == (fx.Int32, fx.AddressSpace.Global)
        assert pointer.type == fx.PointerType.get(elem_ty=fx.T.i32, address_space=1, alignment=pointer.alignment)
        swizzled = fx.apply_swizzle(pointer, fx.static(fx.SwizzleType.get(2, 0, 2)))
        swizzled[5] = 50
        (swizzled + 11 - 2).store(90)
        return [x[5 ^ 1], x[9 ^ 2], x[5]]

    assert values_of(function) == [50, 90, 5]


def test_run_time_tuples_and_layouts_are_carried(target):
    def function(x):
        layout, coordinate = L((x[2], 4), (4, 1)), fx.make_coord(x[1], x[2])
        for _ in range(x[2]):
            layout = L((layout.shape[0].unpack() + 1, 4), (4, 1))
            coordinate = fx.int_tuple_add(coordinate, (1, 0))
        size = fx.size(layout)
        return [size.unpack(), size + 1, *coordinate.unpack(), fx.get_scalar(fx.crd2idx(coordinate, layout))]

    assert values_of(function) == [16, 17, 3, 2, 14]


def test_aligned_storage_and_arrays(target):
    def function(x):
        allocator = fx.SharedAllocator(base_alignment=32)
        array = allocator.allocate(storable_or_int=fx.Array[fx.Int32, 3]).peek()
        cell = allocator.allocate(fx.Align[fx.Int32, 32])
        assert isinstance(cell, fx.Storage)
        cell.poke(x[9])
        protocol.poke_into_ptr(fx.Align[fx.Int32, 4], array.ptr, x[4])
        array[1], array[2] = 5, protocol.peek_from_ptr(fx.Align[fx.Int32, 4], array.ptr) + 2
        return [cell.peek(), len(array), *array]

    assert values_of(function) == [9, 3, 4, 5, 6]


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx942"])
def test_a_tiled_copy_takes_its_atoms_state(target):
    def body(x, out):
        atom = fx.make_copy_atom(copy_op_type=rocdl.BufferCopy32b(), elem_type=fx.Int32)
        tiled = fx.make_tiled_copy(copy_atom=atom, layout_thr_val=L((4, 1), (1, 0)), tile_mn=(4, 1))
        mine = tiled.thr_slice(thr_idx=fx.thread_idx.x)
        assert isinstance(mine, fx.ThrCopy) and isinstance(mine, fx.TiledCopy)
        source = mine.partition_S(src=rocdl.make_buffer_tensor(x).iter.view(L((4, 1))))
        registers = fx.make_fragment_like(source)
        fx.copy(tiled.set_value("soffset", 3), source, registers)
        out[mine.thr_idx] = registers[0]

    run(body, x := random(8, "int32"), out := np.full(4, -7, np.int32), block=4)
    np.testing.assert_array_equal(out, x[3:7])


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_90"])
def test_every_named_scope_is_taken(target):
    narrow = ("Agent", "Workgroup", "Wavefront")
    scopes = [fx.SyncScope.System, fx.SyncScope.SingleThread]
    scopes += [getattr(rocdl.enum.SyncScope, name + ending) for name in narrow for ending in ("", "OneAs")]

    def body(x):
        for scope in scopes:
            fx.atomic_add(x.iter, 1, syncscope=scope)

    run(body, x := np.zeros(1, np.int32))
    assert x[0] == 8 and fx.SyncScope.System == ""
    assert compiled(body, target, "int32").image


def test_wait_counts_by_bits_and_for_exports():
    def body(x):
        x[0] = 1
        rocdl.s_waitcnt(bitfield=0xC07F)
        x[1] = 1
        rocdl.cdna3.s_waitcnt(expcnt=2)

    assembly = compiled(body, "gfx942", "int32").assembly
    assert "s_waitcnt expcnt(2)" in assembly and "s_waitcnt lgkmcnt(0)" in assembly


def test_a_class_as_an_argument_and_the_unsafe_hint(target):
    @flyc.kernel
    def kernel(x, kind):
        x[0] = x[1].to(kind) * 1.5 + x[2]

    @flyc.jit
    def launch(x: fx.Tensor, kind: typing.Type[fx.Numeric]):  # noqa: UP006
        kernel(x, kind).launch()

    x = np.float32([0, 2.75, 1])
    flyc.compile[{"unsafe_fp_math": True}](launch, x, fx.Int32)
    assert x[0] == 4
    launch(x, fx.Float16)
    assert x[0] == 5.125


@pytest.mark.parametrize(
    "path",
    [
        *(f"typing.{name}" for name in ["Vector", "ReductionOp", "full", "T", "Float32", "MmaAtom", "Tensor"]),
        *("derived.CopyAtomType", "derived.MmaAtomType", "derived.local_tile", "derived.local_partition"),
        *("struct.struct", "arith.addf", "arith.ArithValue", "enum.AtomicOrdering", "llvm.atomic_add"),
    ],
)
def test_a_childs_name_is_the_one_on_fx(path):
    child, name = path.split(".")
    assert getattr(importlib.import_module(f"flydsl.expr.{child}"), name) is getattr(fx, name)


def test_a_register_tensor_too_large_for_any_gpu_is_refused():
    def body(x):
        fx.make_rmem_tensor(1 << 28, fx.Float32)

    with pytest.raises(ArgumentError, match=r"test_spellings.py:\d+: a register tensor of 268,435,456 Float32"):
        traced(body, "gfx942", "float32")
