"""Instructions in which lanes work together: moves between them, and matrix products by AMD's lane maps."""

import functools
import json
from pathlib import Path

import numpy as np

from tests.amd_emulator.isa_state import MASK32, Fault
from tests.amd_emulator.pcode import (
    I64,
    UINT,
    Unsupported,
    small_float,
)


def cross_lane(program, inst):
    name, ops, offset = inst.name, inst.ops, inst.mods.get("offset", 0)

    def gather(w, data, source):
        w.write(ops[0], np.where(w.active[source], w.read(data)[source], 0))

    def swizzle_source(lane):
        mode, *args = offset[8:-1].split(",") if isinstance(offset, str) else ("QUAD_PERM", 0, 0, 0, 0)
        if mode == "BITMASK_PERM":
            keep, one, flip = (
                int("".join("01"[c in chosen] for c in args[0].strip('"')), 2) for chosen in ("pi", "1", "i")
            )
            return (lane & (keep | 32) | one) ^ flip
        if not isinstance(offset, str) or mode not in ("QUAD_PERM", "SWAP", "REVERSE", "BROADCAST"):
            raise Unsupported("swizzle mode")
        n = [int(a) for a in args]
        return (
            lane & ~3 | np.array(n)[lane & 3]
            if mode == "QUAD_PERM"
            else lane ^ n[0]
            if mode == "SWAP"
            else lane ^ n[0] - 1
            if mode == "REVERSE"
            else lane & -n[0] | n[1]
        )

    def step(w):
        if name == "v_readfirstlane_b32":
            w.write(ops[0], w.read(ops[1])[w.active.argmax()])
        elif name == "v_readlane_b32":
            w.write(ops[0], w.read(ops[1])[w.read(ops[2]) % w.size])
        elif name == "v_writelane_b32":
            w.write(ops[0], w.read(ops[1]), w.lane == w.read(ops[2]) % w.size)
        elif name == "ds_bpermute_b32":
            gather(w, ops[2], (w.read(ops[1]) + offset) // 4 % w.size)
        elif name == "ds_permute_b32":
            moved = np.zeros(w.size, I64)
            moved[((w.read(ops[1]) + offset) // 4 % w.size)[w.active]] = w.read(ops[2])[w.active]
            w.write(ops[0], moved)
        elif name == "ds_swizzle_b32":
            gather(w, ops[1], swizzle_source(w.lane))
        elif name in ("v_permlane16_b32", "v_permlanex16_b32"):
            table = w.read(ops[2]) & MASK32 | w.read(ops[3]) << 32
            source = (w.lane & ~15 ^ (16 if "x16" in name else 0)) | table >> 4 * (w.lane & 15) & 15
            fetch_inactive, bound = inst.mods.get("op_sel", [0, 0])[:2]
            found = w.active[source] | bool(fetch_inactive)
            w.write(ops[0], np.where(found, w.read(ops[1])[source], 0), w.active & (found | bool(bound)))
        elif name in ("v_permlane16_swap_b32", "v_permlane32_swap_b32"):
            n, x, y = int(name[10:12]), w.read(ops[0]), w.read(ops[1])
            w.write(ops[0], np.where(w.lane & n, y[w.lane ^ n], x))
            w.write(ops[1], np.where(w.lane & n, y, x[w.lane ^ n]))
        elif name == "v_swap_b32":
            x, y = w.read(ops[0]), w.read(ops[1])
            w.write(ops[0], y)
            w.write(ops[1], x)
        else:
            raise Unsupported("instruction")

    return step


@functools.cache
def lane_maps():
    return json.loads(Path(__file__).with_name("mma-lane-maps.json").read_text())


def matrix(program, inst):
    entry = (
        lane_maps()["instructions"]
        .get({"gfx11": "gfx1100"}.get(program.family, program.arch.replace("1200", "1201")), {})
        .get(inst.name)
    )
    signs = inst.mods.get("neg_lo", [0, 0]) if "iu8" in inst.name else None
    if not entry or set(inst.mods) - {"matrix_a_reuse", "matrix_b_reuse"} - ({"neg_lo"} if signs else set()):
        raise Unsupported("matrix instruction or modifier")
    (m, n, k), (d, a, b, c), (_, _, out, _, *inputs) = entry["mnk"], inst.ops, inst.name.split("_")
    index = {key: tuple(np.moveaxis(np.array(lane_maps()["maps"][entry[key]]), 2, 0)) for key in ("A", "B", "CD")}

    def dtype(kind, which=0):
        kind = "ui"[signs[which]] + "8" if kind == "iu8" else kind
        return np.dtype(small_float(kind, program.env) or f"{kind[0]}{int(kind[1:]) // 8}")

    spread = slice(None, None, 2 if "cd_note" in entry else 1)

    def gather(w, op, key, shape, kind, pick=slice(None)):
        full = np.empty(shape)
        if op.file != "v":
            return np.full(shape, float(np.array([op.constant(out)]).astype(UINT[8 * kind.itemsize]).view(kind)[0]))
        full[index[key]] = held = w.read_bytes(op).view(kind)[:, pick].astype(np.float64)
        if not np.array_equal(full[index[key]], held, equal_nan=True):
            raise Fault(f"the two half-waves hold different copies of {key}")
        return full

    def step(w):
        total = gather(w, a, "A", (m, k), dtype(inputs[0], 0)) @ gather(
            w, b, "B", (k, n), dtype(inputs[-1], 1)
        ) + gather(w, c, "CD", (m, n), dtype(out), spread)
        result = w.read_bytes(d).view(dtype(out)).copy()
        result[:, spread] = (total.astype(I64) if out == "i32" else total)[index["CD"]]
        w.v[d.index : d.index + d.count] = result.view(np.uint32).T

    return step
