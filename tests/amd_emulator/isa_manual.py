"""The pseudo-code of each arithmetic instruction: AMD's, and the few in REWRITTEN."""

import functools
import importlib
import re

MANUALS = {"gfx9": ("cdna", "rdna3", "rdna4"), "gfx11": ("rdna3", "rdna4", "cdna"), "gfx12": ("rdna4", "rdna3", "cdna")}
SOURCE_EDITS = {
    "WAVE_MODE.IEEE": "1",
    "TRAPSTS.INVALID": "trap",
    "VGPR[laneId][VDST.u32]": "D0",
    "\nD.b": "\nD0.b",
    "VGPR[laneId][SRC0.u32]": "S0",
    "{ INST.OMOD[1 : 0], INST.ABS[2 : 0], INST.NEG[2 : 0] }": "BITOP",
}
# Where the manual's text is absent, too slow, or only approximates the hardware. Division keeps its result
# (correctly rounded) but not its intermediate scaling.
REWRITTEN = {
    "v_mbcnt_lo_u32_b32": "D0.u32 = S1.u32 + popcount(S0.u32 & ((1LL << laneId) - 1LL))",
    "v_mbcnt_hi_u32_b32": "D0.u32 = S1.u32 + popcount(S0.u32 & (((1LL << laneId) - 1LL) >> 32))",
    "v_accvgpr_read_b32": "D0.u32 = S0.u32",
    "v_accvgpr_write_b32": "D0.u32 = S0.u32",
    "v_accvgpr_mov_b32": "D0.u32 = S0.u32",
    "v_perm_b32": "x = { S0.u32, S1.u32 }; for i in 0 : 3 do s = S2[i * 8 + 7 : i * 8].u32; D0[i * 8 + 7 : i * 8] = "
    "s >= 13U ? 255U : s == 12U ? 0U : s >= 8U ? x[(s - 8U) * 16U + 15U].u32 * 255U : 32'U(x >> s * 8U) endfor",
    **{
        f"v_mad{co}_{t}64_{t}32": f"p = 64'{t.upper()}(S0.{t}32) * 64'{t.upper()}(S1.{t}32); D0.u64 = p + S2.{t}64; "
        + ("VCC.u64[laneId] = D0.u64 < p" if t == "u" else "VCC.u64[laneId] = (p[63] ^ S2[63] ^ (D0.u64 < p.u64))")
        for co in ("", "_co")
        for t in "ui"
    },
    **{
        f"v_mad_nc_{t}64_{t}32": f"D0.u64 = 64'{t.upper()}(S0.{t}32) * 64'{t.upper()}(S1.{t}32) + S2.{t}64"
        for t in "ui"
    },
    "v_add_nc_u64": "D0.u64 = S0.u64 + S1.u64",
    "v_sub_nc_u64": "D0.u64 = S0.u64 - S1.u64",
    **{
        f"v_{op}_{t}": f"D0.{t} = S0.{t} {sign} S1.{t} ? S0.{t} : S1.{t}"
        for op, sign in (("min", "<"), ("max", ">"))
        for t in ("i64", "u64")
    },
    **{
        f"v_pk_{op}_bf16": "; ".join(
            f"tmp[{half}].bf16 = f32_to_bf16({text.format(*(f'bf16_to_f32(S{i}[{half}].bf16)' for i in range(3)))})"
            for half in ("15 : 0", "31 : 16")
        )
        + "; D0.b32 = tmp"
        for op, text in {
            "add": "{} + {}",
            "mul": "{} * {}",
            "fma": "fma({}, {}, {})",
            "min_num": "v_min_num_f32({}, {})",
            "max_num": "v_max_num_f32({}, {})",
        }.items()
    },
    "v_pk_mov_b32": "D0.u64 = (S0.u64 >> OPSEL[0].u32 * 32U & 0xFFFFFFFFULL) | (S1.u64 >> OPSEL[1].u32 * 32U) << 32U",
    "v_fmaak_f64": "D0.f64 = fma(S0.f64, S1.f64, S2.f64)",  # the literal stands among the operands, in this order
    "v_fmamk_f64": "D0.f64 = fma(S0.f64, S1.f64, S2.f64)",
    "v_fma_mix_f32_bf16": "D0.f32 = fma(S0.f32, S1.f32, S2.f32)",
    "v_fma_mixlo_bf16": "D0[15 : 0].bf16 = f32_to_bf16(fma(S0.f32, S1.f32, S2.f32))",
    "v_fma_mixhi_bf16": "D0[31 : 16].bf16 = f32_to_bf16(fma(S0.f32, S1.f32, S2.f32))",
    "v_mul_u64": "D0.u64 = S0.u64 * S1.u64",
    "v_mad_u32": "D0.u32 = S0.u32 * S1.u32 + S2.u32",
    **{
        f"v_{op}_{t}": text.replace("T", t)
        for t in ("f16", "f32", "f64")
        for op, text in {
            "rndne": "D0.T = rint(S0.T)",
            "div_scale": "D0.T = S0.T; unused = S2; VCC.u64[laneId] = 0",
            "div_fmas": "D0.T = fma(S0.T, S1.T, S2.T)",
            "div_fixup": "D0.T = S2.T / S1.T",
            "ldexp": f"D0.T = ldexp(S0.T, S1.i{16 if t == 'f16' else 32})",
        }.items()
    },
    **{f"v_frexp_exp_i32_{t}": f"D0.i32 = frexp_exp(S0.{t})" for t in ("f32", "f64")},
    **{
        f"v_fma_mix{half}": f"D0{part} = fma(S0.f32, S1.f32, S2.f32)"
        for half, part in (("_f32", ".f32"), ("lo_f16", "[15 : 0].f16"), ("hi_f16", "[31 : 16].f16"))
    },
}


@functools.cache
def manual(family):
    texts = {}
    for name in reversed(MANUALS[family]):
        table = importlib.import_module(f"tinygrad.runtime.autogen.amd.{name}.str_pcode").PCODE
        texts.update(
            {re.sub(r"_e(32|64)$", "", op.name.lower()): text for op, text in table.items() if "lambda" not in text}
        )
    texts = {
        name: functools.reduce(lambda t, edit: t.replace(*edit), SOURCE_EDITS.items(), re.sub(r"//.*", "", text))
        for name, text in texts.items()
        if name[:2] in ("s_", "v_")
    }
    return {name: _with_signed_zeros(text) for name, text in texts.items()} | REWRITTEN


def _with_signed_zeros(text):
    """Where CDNA's min and max compare with +0.0 or -0.0, the manual means that zero alone."""

    def exact(match):
        return f"({match[1]} == 0.0) && {'' if match[2] == '-' else '!'}sign({match[1]})"

    return re.sub(r"((?:64'F\()?S\d\.f\d\d\)?) == ([+-])0\.0", exact, text)
