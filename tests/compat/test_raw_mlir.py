"""`flydsl._mlir` and `fx.arith`: MLIR's builders, whose values mix with those of `fx`."""

import ml_dtypes
import numpy as np
import pytest
from flydsl._mlir.dialects import arith, fly, llvm, math, memref, rocdl, scf, vector
from flydsl._mlir.dialects._arith_ops_gen import MulFOp
from flydsl._mlir.dialects.fly_rocdl import TargetAddressSpace
from flydsl._mlir.extras import types

import flydsl.expr as fx
from flydsl import ArgumentError, CompileError, KernelFault, TargetError, TraceError
from flydsl._mlir import ir
from flydsl.compiler.ast_rewriter import ASTRewriter, ReplaceIfWithDispatch
from flydsl.expr import T
from flydsl.expr.utils.arith import ArithValue
from tests.support.one_kernel import compiled, random, run
from tests.support.raw_kernels import marked_line


def on(*targets):
    return pytest.mark.parametrize("target", targets)


def words(*shape):
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape).astype(np.int32)


def address_of(tensor, space=1):
    return fly.extract_aligned_pointer_as_index(ir.Type.parse(f"!llvm.ptr<{space}>"), tensor)


@pytest.mark.emulated
def test_builders_take_and_give_values_that_mix_with_scalars(target):
    def body(x, out):
        lane = fx.thread_idx.x
        element = llvm.getelementptr(address_of(x).type, address_of(x[1:]), [lane], [-(2**31)], types.f32(), None)
        loaded = llvm.LoadOp(fx.Float32, element, alignment=4).result
        doubled = MulFOp(loaded, 2.0, fastmath=fx.FastMathFlags.nsz).result
        out[0, lane] = 1 + doubled - x[0]
        out[1, lane] = fx.arith.select(arith.remui(lane, 3) == 0, math.absf(loaded), 7)
        pair = vector.from_elements(T.f32x2, [loaded, x[0]])
        out[2, lane] = (pair * pair)[0] + vector.extract(pair, [], [1])
        place = arith.IndexCastOp(types.index(), lane).result + fx.arith.index(3 * 8)
        vector.store(vector.broadcast(T.vec(1, T.f32), loaded), fx.as_ir_value(out.iter + 1), [place - 1])
        assert not isinstance(place.type, ir.IndexType) and place.type == T.i64

    x = random(9, "float32").round()
    run(body, x, out := np.full((4, 8), np.nan, np.float32), block=8)
    rest = x[1:]
    expected = [1 + 2 * rest - x[0], np.where(np.arange(8) % 3, 7, abs(rest)), rest * rest + x[0], rest]
    np.testing.assert_array_equal(out, expected)


def test_casts_and_shifts_have_mlirs_meaning(target):
    def body(x, out):
        lane = fx.thread_idx.x
        value = ArithValue(x[lane].ir_value())
        results = [value.extui(T.i64), value.extsi(T.i64), value.trunci(T.i8), value >> 4, x[lane].extui(T.i64)]
        results += [value.with_signedness(True) >> 4, value.bitcast(T.i16x2)[1], value.trunci(T.i1).extsi(T.i32)]
        for row, result in enumerate(results):
            out[row, lane] = result

    run(body, x := words(16), out := np.full((8, 16), 7, np.int64), block=16)
    unsigned = x.view(np.uint32)
    expected = [unsigned, x, x.astype(np.int8), unsigned >> 4, unsigned, x >> 4, x >> 16, -(x & 1)]
    np.testing.assert_array_equal(out, expected)


@ASTRewriter.transform
def clipped(value):
    if value > 5:
        return fx.arith.constant(5, type=T.i32)
    return value


def test_raw_values_pass_through_control_flow(target):
    def body(out):
        lane = fx.thread_idx.x
        total, kept = fx.arith.constant(0, type=T.i32), lane.ir_value()
        for step in range(lane):
            total, kept = fx.Int32(total) + step, kept
        if lane % 2 == 0:
            total = 100
        (out[0, lane], out[1, lane]) = total + kept, clipped(lane)
        moved = ReplaceIfWithDispatch.scf_if_dispatch(
            lane < 3, lambda names, a, b: {"b": a + b}, state_names=("a", "b"), state_values=(lane, fx.Int32(10))
        )
        out[2, lane] = moved[1]
        with ir.InsertionPoint(scf.IfOp(lane == 4).then_block):
            out[3, lane] = lane * 2  # `fx` writes where raw MLIR has put the insertion point
            scf.YieldOp([])

    run(body, out := np.full((4, 8), -7, np.int32), block=8)
    lane = np.arange(8)
    sums = np.where(lane % 2, lane * (lane - 1) // 2, 100) + lane
    expected = [sums, lane.clip(0, 5), 10 + lane * (lane < 3), np.where(lane == 4, 8, -7)]
    np.testing.assert_array_equal(out, expected)


@on("gfx942")
def test_mistakes_are_reported_at_the_users_line(target):
    def stray(x):
        far = memref.extract_aligned_pointer_as_index(x) + 64
        x[0] = llvm.load(T.i32, llvm.inttoptr(ir.Type.parse("!llvm.ptr<1>"), far))  # stray

    def mistyped(x):
        arith.addi(x[0], x[1].to(fx.Int64))  # mistyped

    def unknown(x):
        x[0] = rocdl.fmed3(T.f32, x[0], x[1], 1.0)  # unknown

    for body, error in (stray, KernelFault), (mistyped, TraceError), (unknown, CompileError):
        with pytest.raises(error) as caught, pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLYDSL_DEVICE", "simulator")
            run(body, np.zeros(4, np.float32 if body is unknown else np.int32))
        assert caught.value.location.line == marked_line(body.__name__)
    assert "v_med3_f32" in compiled(unknown, target, "float32").assembly
    with pytest.raises(TraceError, match="a Python condition"):
        run(lambda x: x.iter.store(max(x[0].ir_value(), 1)), words(1))
    with pytest.raises(TargetError, match="needs gfx950"):
        run(lambda x: x.iter.store(fx.rocdl.cvt_scalef32_pk_f32_fp4(T.f32x2, x[0], 1.0, 0)), words(2))


@on("gfx942")
def test_buffer_descriptors_made_by_hand(target):
    def body(x, out):
        lane, descriptor_type = fx.thread_idx.x, ir.Type.parse("!llvm.ptr<8>")
        source = rocdl.MakeBufferRsrcOp(descriptor_type, address_of(x, 0), fx.Int16(0), fx.Int64(24), 0x27000).result
        out[0, lane] = rocdl.RawPtrBufferLoadOp(T.f32, source, 4 * lane, 0).result
        as_words = llvm.bitcast(T.i32x4, llvm.ptrtoint(T.i128, source))
        out[1, lane] = llvm.call_intrinsic(T.f32, "llvm.amdgcn.s.buffer.load.f32", [as_words, 8, 0], [], [])
        pointer_type = fx.PointerType.get(T.f32, TargetAddressSpace.BufferDesc, fx.PointerType(x.iter.type).alignment)
        short = fx.make_ptr(pointer_type, [x.iter, fx.Int16(0), fx.Int64(12), 0x27000]).view(fx.make_layout(8, 1))
        atom = fx.make_copy_atom(fx.rocdl.BufferCopy32b(), fx.Float32)
        value = fly.copy_atom_call_ssa([T.f32], atom, fx.logical_divide(short, 1)[None, lane])
        destination = fx.rocdl.get_buffer_rsrc(fx.rocdl.make_buffer_tensor(out).iter)
        rocdl.raw_ptr_buffer_store(value, destination, 4 * lane, 64)
        fx.rocdl.raw_ptr_buffer_atomic_fadd(fx.Float32(1), destination, 96, 0)

    x = random(8, "float32")
    run(body, x, out := np.full((4, 8), 9, np.float32), block=8)
    lane = np.arange(8)
    np.testing.assert_array_equal(out, [x * (lane < 6), x[[2] * 8], x * (lane < 3), 9 + 8 * (lane == 0)])
    assert "s_buffer_load_dword" in compiled(body, target, "float32", "float32", shape=(4, 8)).assembly


@pytest.mark.emulated
@on("gfx942", "gfx1201")
def test_matrix_instructions_on_values(target):
    def body(a, b, d):
        operation = (fx.rocdl.MFMA if target == "gfx942" else fx.rocdl.WMMA)(16, 16, 16, fx.Float16)
        mma = fx.make_tiled_mma(fx.make_mma_atom(operation), fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x)
        left, right, part = mma.partition_A(a).load(), mma.partition_B(b).load(), mma.partition_C(d)
        sums = fx.Vector.filled(fx.size(part).unpack(), 0, fx.Float32)
        once = fly.mma_atom_call_ssa([sums.type], mma, left.bitcast(fx.Int32), right.ir_value(), sums)
        if target == "gfx942":
            part.store(rocdl.mfma_f32_16x16x16f16(sums.type, left, right, once, 0, 0, 0).result)
        else:
            part.store(fx.rocdl.wmma_f32_16x16x16_f16(sums.type, left, right, once).result)

    a, b = random((2, 16, 16), "float16").round()
    run(body, a, b, d := np.full((16, 16), np.nan, np.float32), block=64 if target == "gfx942" else 32)
    np.testing.assert_array_equal(d, 2 * a.astype(np.float32) @ b.astype(np.float32).T)


@on("gfx942")
def test_a_nibble_in_sixteenths(target):
    def body(x, out):
        out[fx.thread_idx.x] = fx.rocdl.cvt_off_f32_i4(x[fx.thread_idx.x], byte_sel=2)

    run(body, x := words(16), out := np.full(16, 7, np.float32), block=16)
    np.testing.assert_array_equal(out, (x << 12 >> 28) / 16)


@pytest.mark.emulated
@on("gfx942")
def test_bytes_and_eight_bit_floats(target):
    def body(x, out):
        lane = fx.thread_idx.x
        out[0, lane] = fx.rocdl.perm_b32(x[0, lane], x[1, lane], 0x0C090502)
        out[1, lane] = fx.rocdl.cvt_pk_fp8_f32(T.i32, lane.to(fx.Float32), -2.0, x[0, lane], 1)
        out[2, lane] = fx.rocdl.cvt_pk_f32_fp8(res=T.f32x2, src=out[1, lane], word_sel=True)[0]
        out[3, lane] = fx.rocdl.ds_bpermute(T.i32, 4 * (15 - lane), x[0, lane])

    run(body, x := words(2, 16), out := np.full((4, 16), 7, np.int32), block=16)
    high, low = x.view(np.uint8).reshape(2, 16, 4)
    permuted = np.stack([low[:, 2], high[:, 1], (x[1] >> 31).astype(np.uint8), 0 * low[:, 0]], 1)
    narrow = np.stack([np.arange(16), [-2] * 16], 1).astype(ml_dtypes.float8_e4m3fnuz).view(np.uint8)
    packed = np.concatenate([high[:, :2], narrow], 1)
    expected = [permuted.view(np.int32)[:, 0], packed.view(np.int32)[:, 0], range(16), x[0, ::-1]]
    np.testing.assert_array_equal(out, expected)


@on("gfx950")
def test_scaled_and_stochastic_conversions(target):
    def body(x, out):
        lane, ops = fx.thread_idx.x, fx.rocdl
        a, b = x[0, lane], x[1, lane]
        nibbles = ops.cvt_scalef32_pk_fp4_f32(T.i32, -1, a, b, 5.0, 2)  # only the scale's exponent counts
        out[0, lane, None].store(ops.cvt_scalef32_pk_f32_fp4(T.f32x2, nibbles, 4.0, 2))
        out[1, lane, None].store(ops.cvt_scalef32_pk_bf16_fp4(T.bf16x2, nibbles, 1.0, 3))
        halves = fx.Vector.from_elements([a, b]).to(fx.BFloat16)
        octets = ops.cvt_scalef32_pk_fp8_bf16(T.i16x2, fx.Int16x2(0), halves, 0.5, 1)
        out[2, lane, None].store(ops.cvt_scalef32_pk_f32_fp8(T.f32x2, octets.bitcast(T.i32)[0], 0.5, 1))
        out[3, lane, 0], out[3, lane, 1] = (ops.cdna4.cvt_sr_f32_to_bf16(a, bits) for bits in (0x70000, 0xFFFF))

    x = random((2, 64), "float32") * 2
    run(body, x, out := np.full((4, 64, 2), np.nan, np.float32), block=64)
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * 4
    np.testing.assert_array_equal(out[0], np.copysign(grid[abs(abs(x.T)[..., None] - grid).argmin(-1)], x.T))
    assert (out[1] == -6).all()
    doubled = x.T.astype(ml_dtypes.bfloat16).astype(np.float32) * 2
    np.testing.assert_array_equal(out[2], doubled.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2)
    toward_zero = x[0].view(np.int32) & -65536
    np.testing.assert_array_equal(out[3].view(np.int32).T, [toward_zero, toward_zero + 65536])


def test_arith_value_keeps_the_rules_of_a_scalar(target):
    def body(x, out):
        lane = fx.thread_idx.x
        out[0, lane] = ArithValue(x[lane]) >> 4
        out[1, lane] = ArithValue(x[lane].to(fx.Int8)) + 200

    run(body, x := words(16), out := np.full((2, 16), 7, np.int32), block=16)
    np.testing.assert_array_equal(out, [x >> 4, x.astype(np.int8).astype(np.int32) + 200])


@on("gfx1100")
def test_an_argument_that_would_be_ignored_is_refused(target):
    def positional(x):
        halves = fx.Vector.filled(16, 1, fx.Float16)
        rocdl.wmma_f16_16x16x16_f16(halves.type, halves, halves, halves, True)

    def keyword(x):
        buffer = fx.buffer_ops.create_buffer_resource(x)
        x[0] = rocdl.raw_ptr_buffer_load(T.i32, buffer, 4, 0, tbaa=None, cache_modifier=2)

    with pytest.raises(ArgumentError, match="takes 0 scales after c"):
        run(positional, words(2), block=32)
    with pytest.raises(TypeError, match="cache_modifier"):
        run(keyword, words(2), block=32)
