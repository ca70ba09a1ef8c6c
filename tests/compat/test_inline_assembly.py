"""Inline AMD assembly, which becomes entries of the instruction table."""

import ml_dtypes
import numpy as np
import pytest
from flydsl._mlir.dialects import llvm

import flydsl.expr as fx
from flydsl import ArgumentError, TargetError, TraceError
from flydsl._mlir import ir
from flydsl.expr import T
from tests.support.one_kernel import compiled, run, traced
from tests.support.raw_kernels import shared

on_gfx942 = pytest.mark.parametrize("target", ["gfx942"])


def asm(result, text, constraints="", *operands):
    return llvm.inline_asm(result, list(operands), text, constraints, has_side_effects=True)


WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 64)).astype(np.int32)
A, B = WORDS
LANE = np.arange(64)
ON_WORDS = {
    "v_lshrrev_b32_e32 $0, 4, $1 ; a comment": A.view(np.uint32) >> 4,
    "v_ashrrev_i32 $0, 36, $1": A >> 4,
    "v_sub_u32 $0, $1, $2\n\tv_xor_b32 $0, 0xff, $0": (A - B) ^ 255,
    "v_max_u32 $0, $1, $2": np.maximum(*WORDS.view(np.uint32)).view(np.int32),
    "v_cmp_lt_i32 vcc, $1, $2\nv_cndmask_b32 $0, $1, -3, vcc": np.where(A < B, -3, A),
    "v_readlane_b32 $0, $2, 9": B[[9] * 64],
    "v_mbcnt_lo_u32_b32 $0, -1, 0": LANE.clip(0, 32),
    "v_perm_b32 $0, $1, $2, 0x07060100": A & -65536 | B & 65535,
    "ds_swizzle_b32 $0, $1 offset:0x041F\ns_waitcnt lgkmcnt(0)": A[LANE ^ 1],
    "ds_bpermute_b32 $0, 8, $1 offset:4": A[[3] * 64],
    "v_mov_b32 $0, 2.0\nv_rcp_f32 $0, $0\nv_fma_f32 $0, $0, 4.0, 1.0": np.full(64, 3, np.float32).view(np.int32),
    "v_mov_b32 $0, $1\ns_cmp_eq_u32 1, 1\ns_cbranch_scc1 1f\nv_mov_b32 $0, $2\n1:\ns_nop 1": A,
}


@pytest.mark.emulated
@on_gfx942
def test_arithmetic_and_lanes(target):
    def body(x, out):
        for row, text in enumerate(ON_WORDS):
            out[row, fx.thread_idx.x] = asm(T.i32, text, "=v,v,v", x[0, fx.thread_idx.x], x[1, fx.thread_idx.x])

    run(body, WORDS, out := np.full((len(ON_WORDS), 64), 7, np.int32), block=64)
    for found, (text, expected) in zip(out, ON_WORDS.items(), strict=True):
        np.testing.assert_array_equal(found, expected, text)


@pytest.mark.emulated
@on_gfx942
def test_several_results_and_tied_operands(target):
    def body(x, out):
        a, b = x[0, fx.thread_idx.x], x[1, fx.thread_idx.x]
        pair = ir.Type.parse("!llvm.struct<(i64, i32)>")
        both = asm(pair, "v_cmp_gt_i32_e64 $0, $3, 0\nv_cndmask_b32_e64 $1, $2, 0, $0", "=s,=v,1,v,~{vcc}", a, b)
        out[0, fx.thread_idx.x] = llvm.extractvalue(T.i64, both, [0])
        out[1, fx.thread_idx.x] = asm(T.i32, "", "=v,0", llvm.extractvalue(T.i32, both, [1]))

    run(body, WORDS, out := np.full((2, 64), 7, np.int64), block=64)
    np.testing.assert_array_equal(out, [np.packbits(B > 0, bitorder="little").view(np.int64).repeat(64), A * (B <= 0)])


@pytest.mark.emulated
@on_gfx942
def test_memory_with_m0_kept_between_statements(target):
    def body(x, out):
        lane, slots = fx.thread_idx.x, shared(192)
        start, source = fx.ptrtoint(slots), fx.rocdl.get_buffer_rsrc(fx.rocdl.make_buffer_tensor(x).iter)
        asm(None, "s_mov_b32 m0, $0\nbuffer_load_dword $1, $2, 0 offen lds", "s,v,s", start, 4 * lane, source)
        asm(
            None,
            "s_add_u32 m0, 128, m0\nbuffer_load_dword $0, $1, $2 offen offset:128 lds",
            "v,s,s",
            4 * lane,
            source,
            128,
        )
        asm(None, "ds_write_b32 $0, $1 offset:512", "v,v", start + 4 * lane, lane)
        asm(None, "s_waitcnt vmcnt(0) & lgkmcnt(0)\n\ts_barrier")
        for row in fx.range_constexpr(3):
            value = asm(T.i32, f"ds_read_b32 $0, $1 offset:{256 * row}", "=v,v", start + 4 * (63 - lane))
            asm(None, "global_store_dword $0, $1, off sc0 sc1", "v,v", out.iter + (64 * row + lane), value)

    run(body, WORDS, out := np.full((3, 64), 7, np.int32), block=64)
    np.testing.assert_array_equal(out[:, ::-1], [A, B, LANE])


@pytest.mark.parametrize("target", ["gfx950"])
def test_a_scaled_product_with_selected_scales(target):
    def body(a, d):
        lane = fx.thread_idx.x
        rows = a[lane % 16, lane // 16, None].load()
        text = "v_mfma_scale_f32_16x16x128_f8f6f4 $0, $1, $1, {}, $2, $2 op_sel:[1,0,0] op_sel_hi:[0,1,0] cbsz:4 blgp:4"
        once = asm(T.f32x4, text.format("0"), "=a,v,v", rows, 0x7F818000)
        d[lane // 16, None, lane % 16].store(asm(T.f32x4, text.format("$0"), "=a,v,v,0", rows, 0x7F7F7F7F, once))

    codes = np.random.default_rng(0).integers(0, 16, (16, 128)).astype(np.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32).reshape(16, 4, 4)
    run(body, packed, d := np.full((4, 4, 16), np.nan, np.float32), block=64)
    a = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    np.testing.assert_array_equal(d.reshape(16, 16), (2 * 4 + 1) * a @ a.T)


@pytest.mark.parametrize(
    ("text", "constraints", "error", "words"),
    [
        ("v_sad_u8 $0, $1, $1, $1", "=v,v", TraceError, "cannot hold v_sad_u8"),
        ("v_add_f32 $0, $1, $1 clamp", "=v,v", TraceError, "the modifier clamp"),
        ("v_mov_b32 $0, $1 row_shr:1", "=v,v", TraceError, "the modifier row_shr"),
        ("v_mov_b32 $0, $1 row_mirror", "=v,v", TraceError, "wrong operands"),
        ("v_add_f32 $0, -$1, $1", "=v,v", TraceError, "reads -.1"),
        ("v_mov_b32 v7, $1", "=v,v", TraceError, "not v7"),
        ("s_nop 0", "=v,v", TraceError, "has not written"),
        ("1:\ns_cmp_eq_u32 $1, 0\ns_cbranch_scc0 1b", "=v,s", TraceError, "only to a later label"),
        ("v_mov_b32 $0, $1", "=v", ArgumentError, "is not for 1 results and 1 operands"),
        ("ds_read_b64_tr_b16 $0, $1", "=v,v", TargetError, "needs gfx950"),
    ],
)
def test_what_cannot_be_translated_is_refused(text, constraints, error, words):
    with pytest.raises(error, match=words):
        traced(lambda x: x.iter.store(asm(T.i32, text, constraints, x[0])), "gfx942", "int32")


def test_ptx_goes_to_the_code_generator_as_it_is():
    code = compiled(lambda x: x.iter.store(asm(T.i32, "brev.b32 $0, $1;", "=r,r", x[0])), "sm_90", "int32").assembly
    assert "brev.b32 %r" in code
