"""Arithmetic instructions: operand and output modifiers, around the manual's pseudo-code."""

import re

import numpy as np

from tests.amd_emulator.isa_manual import manual
from tests.amd_emulator.isa_state import EXEC, M0
from tests.amd_emulator.isa_syntax import Operand
from tests.amd_emulator.pcode import (
    I64,
    U64,
    Unsupported,
    Val,
    bits,
    compile_pcode,
    const,
    integer,
    view,
)


def dpp_source(mods, lane):
    """(source lane, whether there is one) for a DPP control, or None."""
    row, col, everywhere = lane & ~15, lane & 15, lane >= 0
    for key, x in mods.items():
        if key == "quad_perm":
            return lane & ~3 | np.array(x)[lane & 3], everywhere
        if key == "dpp8":
            return lane & ~7 | np.array(x)[lane & 7], everywhere
        if key in ("row_shl", "row_shr"):
            col = col + (x if key == "row_shl" else -x)
            return row | col & 15, (col >= 0) & (col < 16)
        if key in ("wave_shl", "wave_shr", "wave_rol", "wave_ror"):
            source = lane + (1 if key[-1] == "l" else -1)
            return source % 64, everywhere if "_ro" in key else (source >= 0) & (source < 64)
        if key == "row_bcast":
            return ((row - 1) % 64, lane >= 16) if x == 15 else (np.full_like(lane, 31), lane >= 32)
        if key in ("row_mirror", "row_half_mirror"):
            return row | col ^ (15 if key == "row_mirror" else 7), everywhere
        if key in ("row_share", "row_newbcast"):
            return row | x, everywhere
        if key in ("row_ror", "row_xmask"):
            return row | ((col - x) & 15 if key == "row_ror" else col ^ x), everywhere


def _sdwa_field(select):
    return (0, 32) if select == "DWORD" else (int(select[-1]) * (n := 8 if select[0] == "B" else 16), n)


def alu(program, inst):
    name, mods, ops = inst.name, inst.mods, list(inst.ops)
    if (text := manual(program.family).get(name)) is None:
        raise Unsupported("instruction")
    if "clamp" in mods and (m := re.fullmatch(r"v_pk_(add|sub)_([ui])16", name)):
        mods = {key: value for key, value in mods.items() if key != "clamp"}
        text = (
            "".join(
                f"tmp[{h}] = i32_to_{m[2]}16(32'I(S0[{h}].{m[2]}16) {'+-'[m[1] == 'sub']} 32'I(S1[{h}].{m[2]}16)); "
                for h in ("15 : 0", "31 : 16")
            )
            + "D0.b32 = tmp"
        )
    known = (
        r"op_sel(_hi)?|neg_(lo|hi)|clamp|mul|div|bitop3|byte_sel|(dst|src\d)_sel|dst_unused"
        r"|(row|wave)_\w+|quad_perm|dpp8|bank_mask|bound_ctrl|fi"
    )
    if strange := [key for key in mods if not re.fullmatch(known, key)]:
        raise Unsupported(f"modifier {strange[0]}")
    body, vector, compare = compile_pcode(text), name[0] == "v", name.startswith("v_cmp")
    assigned = set(re.findall(r"(?:^|[\s;])(D0|SCC|VCC|EXEC)(?:\.\w+|\[[^=]*?\])* [-+]?= ", text))
    dest = ops.pop(0) if "D0" in assigned else None
    carry_out = ops.pop(0) if vector and "VCC" in assigned else None
    literal = ops.pop(1 if "mk_" in name else 2) if "SIMM32" in text else ops[-1] if "SIMM16" in text else None
    arity = 1 + max(map(int, re.findall(r"\bS(\d)\b", text)), default=-1)
    carry_in = ops.pop() if "VCC" in text and len(ops) > arity else Operand("vcc")
    ops += [Operand("0")] * (arity - len(ops))
    packed, mix, wide = (
        name.startswith(("v_pk_", "v_dot")),
        "_mix" in name,
        name.startswith("v_pk_") and name.endswith("32"),
    )
    kinds = [(re.findall(rf"\bS{i}(?:\[[^\]]*\])?\.(\w+)", text) or ["b32"])[0] for i in range(len(ops))]
    result = (re.findall(r"\bD0\.(\w+) [-+]?= ", text) or ["b32"])[0]
    select = mods.get("op_sel", []) + [0] * 4
    select_hi = mods.get("op_sel_hi", [0 if mix else 1] * 3)
    negate, negate_hi = mods.get("neg_lo", [0] * 3), mods.get("neg_hi", [0] * 3)
    to_high = dest is not None and (dest.high or (not packed and not mix and select[len(ops)]))
    narrow = not compare and (result.endswith("16") or (dest is not None and dest.half))
    # gfx9 clears the upper half after most 16-bit results; for min3/max3/med3 that is LLVM's assumption
    zero_high = program.family == "gfx9" and (inst.suffixed or name.startswith(("v_min3", "v_max3", "v_med3")))
    scale = mods.get("mul", 1) / mods.get("div", 1)
    if (
        (scale != 1 or "clamp" in mods)
        and result[0] != "f"
        and not re.fullmatch(r"v_(add|sub|subrev)(_nc)?_[ui](16|32)", name)
    ):
        raise Unsupported("clamp or output modifier here")
    fixed = {
        **program.env,
        "BITOP": const(mods.get("bitop3", 0), "u", 8),
        "OPSEL": const(
            (select[0] | select[1] << 1) if name == "v_pk_mov_b32" else 8 * (to_high and not narrow), "u", 4
        ),
    }
    if literal:
        fixed["SIMM32"] = fixed["SIMM16"] = Val(literal.constant("f16" if "f16" in name else "b32"), "u", 32)
    reads = [(key, index) for key, index in (("EXEC", EXEC), ("VCC", carry_in.index), ("M0", M0)) if key in text]

    def source(w, i, shuffle):
        op, kind = ops[i], ("bf16" if name.endswith("bf16") else "f16") if mix and select_hi[i] else kinds[i]
        a = w.read(op, kind)
        if shuffle and i == 0:
            a = np.where(shuffle[1], a[shuffle[0]], 0)
        if mix and select_hi[i] and name.endswith("bf16"):
            a, kind = (a >> 16 * select[i] & 0xFFFF) << 16, "f32"
        elif mix and select_hi[i]:
            a, kind = bits(view(view(Val(a >> 16 * select[i], "u", 64), "f", 16), "f", 32)), "f32"
        elif packed and name != "v_pk_mov_b32" and (name.startswith("v_pk_") or kind.endswith("16")):
            n = 32 if wide else 16
            low, high = (
                a >> n * s[i] & (1 << n) - 1 ^ I64(flip[i] << n - 1)
                for s, flip in ((select, negate), (select_hi, negate_hi))
            )
            a = low | high << n
        elif f"src{i}_sel" in mods:
            low, n = _sdwa_field(mods[f"src{i}_sel"])
            a = integer(a >> low, "i" if op.sext else "u", n).a
        elif not packed and not mix and not op.half and (low := 8 * mods.get("byte_sel", 0) + 16 * select[i]):
            a = a >> low
        if op.abs or op.neg:
            sign = I64(1) << (63 if kind.endswith("64") else 15 if kind.endswith("16") else 31)
            a = (a & ~sign if op.abs else a) ^ (sign if op.neg else 0)
        return Val(a, "u", 64)

    def pack_lanes(w, value):
        return int.from_bytes(
            np.packbits((value.a >> w.lane & 1 == 1) & w.active, bitorder="little").tobytes(), "little"
        )

    def step(w):
        enabled, shuffle = w.active, dpp_source(mods, w.lane) if mods else None
        if shuffle:
            shuffle = shuffle[0], shuffle[1] & (True if "fi" in mods else enabled[shuffle[0]])
            enabled = (
                enabled
                & (mods.get("row_mask", 15) >> (w.lane >> 4) & mods.get("bank_mask", 15) >> (w.lane >> 2 & 3) & 1 == 1)
                & (True if "bound_ctrl" in mods or "dpp8" in mods else shuffle[1])
            )
        env = {**fixed, "laneId": Val(w.lane, "u", 32), "SCC": Val(I64(w.scc), "u", 1)}
        for key, index in reads:
            env[key] = Val(U64(w.scalar(index) if key == "M0" else w.lane_mask(index)).astype(I64), "u", 64)
        for i in range(len(ops)):
            env[f"S{i}"] = source(w, i, shuffle)
        if dest:
            old = w.v[dest.index].astype(I64) if dest.half else w.read(dest)
            env["D0"] = Val(old >> 16 if narrow and to_high else old, "u", 64)
        body(env)
        if "SCC" in assigned:
            w.scc = int(env["SCC"].a != 0)
        masks = [
            (op, pack_lanes(w, env[key])) for op, key in ((carry_out, "VCC"), (dest if compare else None, "D0")) if op
        ]
        if dest and not compare:
            value = env["D0"].a
            if result[0] == "f" and (scale != 1 or "clamp" in mods):
                x = view(env["D0"], "f", int(result[1:]))
                x.a = x.a * x.a.dtype.type(scale)
                value = bits(Val(np.fmin(np.fmax(x.a, 0), 1), "f", x.n) if "clamp" in mods else x)
            elif "clamp" in mods:
                kind, n = name.rsplit("_")[-1][0], int(name[-2:])
                x, y = (integer(env[s].a, kind, n).a for s in ("S0", "S1"))
                value = np.clip(
                    x + y if "add" in name else y - x if "rev" in name else x - y,
                    *((0, 2**n - 1) if kind == "u" else (-(2 ** (n - 1)), 2 ** (n - 1) - 1)),
                )
            if mods.get("dst_sel", "DWORD") != "DWORD":
                low, n = _sdwa_field(mods["dst_sel"])
                value = integer(value, "i" if mods["dst_unused"] == "UNUSED_SEXT" else "u", n).a << low
                value = value | old & ~((1 << n) - 1 << low) if mods["dst_unused"] == "UNUSED_PRESERVE" else value
            elif narrow:
                value = value & 0xFFFF
                value = (
                    value << 16 | old & 0xFFFF
                    if to_high
                    else value
                    if zero_high or dest.file == "s"
                    else value | old & ~0xFFFF
                )
            w.write(dest, value, enabled)
        if "EXEC" in assigned:
            w.set_scalar(EXEC, w.size // 32, pack_lanes(w, env["EXEC"]) if vector else int(env["EXEC"].a))
        for op, value in masks:
            w.set_scalar(op.index, w.size // 32, value)

    return step
