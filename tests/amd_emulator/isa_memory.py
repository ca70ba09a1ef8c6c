"""Loads, stores and atomics."""

import re

import numpy as np

from tests.amd_emulator.isa_state import M0, MASK32, Fault
from tests.amd_emulator.pcode import (
    I64,
    Unsupported,
    integer,
    small_float,
)

SIZES = {
    "byte": 1,
    "ubyte": 1,
    "sbyte": -1,
    "short": 2,
    "ushort": 2,
    "sshort": -2,
    "dword": 4,
    "i8": -1,
    "i16": -2,
    **{f"dwordx{n}": 4 * n for n in (2, 3, 4, 8, 16)},
    "u8": 1,
    "u16": 2,
    **{f"b{8 * n}": n for n in (1, 2, 4, 8, 12, 16, 32, 64)},
}
ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
}


def scalar_load(program, inst):
    size, (dest, base, offset) = SIZES[inst.name.rsplit("_")[-1]], inst.ops
    scale = abs(size) if "scale_offset" in inst.mods else 1

    def step(w):
        address = w.read(base) + w.read(offset) * scale + inst.mods.get("offset", 0)
        data = w.memory.data[w.memory.locate(np.array([address & -min(abs(size), 4)]), abs(size))]
        w.set_scalar(dest.index, dest.count, int.from_bytes(data.tobytes(), "little", signed=size < 0))

    return step


def buffer_address(program, w, mods, vaddr, resource, soffset):
    """(address, bytes left before the end of the buffer) per lane; raw buffers only."""
    words = sum(w.s[resource.index + i] << 32 * i for i in range(4))
    if program.arch == "gfx1250":
        base, records, stride, word3 = words % 2**57, words >> 57 & 2**45 - 1, words >> 108 & 0x3FFF, None
    else:
        base, records, stride, word3 = words % 2**48, words >> 64 & MASK32, words >> 48 & 0xFFFF, words >> 96
    if "idxen" in mods or stride or (word3 and word3 >> 23 & 1):
        raise Unsupported("structured or swizzled buffer")
    if word3 is not None and not (word3 >> 15 & 15 if program.family == "gfx9" else word3 >> 12 & 63):
        raise Fault("buffer descriptor has format 0, which hardware treats as unbound")
    offset = ((w.read(vaddr) if "offen" in mods else 0 * w.lane) + mods.get("offset", 0) & MASK32) + (
        w.read(soffset) & MASK32
    )
    check = 3 if word3 is None or program.family == "gfx9" else word3 >> 28 & 3
    return base + offset, records - offset if check == 3 else np.full(w.size, 64 if check and records else 0)


def memory(program, inst):
    name, mods, ops = inst.name, inst.mods, list(inst.ops)
    space, _, rest = name.partition("_")
    plain = re.fullmatch(
        r"(load|read|store|write)(_lds)?(2|_2addr)?(st64|_stride64)?(_d16)?(_hi)?_([a-z0-9]+)(_d16)?(_hi)?(_tr_b16)?",
        rest,
    )
    atomic = re.fullmatch(
        r"(?:atomic_)?(pk_)?([su]?)(add|sub|min|max|and|or|xor|swap|cmpswap)(?:_num)?(_rtn)?(?:_(x2|[buif]\d+|bf16))?",
        rest,
    )
    if not (atomic or (plain and plain[7] in SIZES)) or "gds" in mods or "tfe" in mods:
        raise Unsupported("instruction")
    loading, to_lds = bool(plain) and plain[1] in ("load", "read"), "lds" in mods or bool(plain and plain[2])
    returns = (loading and not to_lds) or bool(
        atomic and (atomic[4] or "sc0" in mods or "glc" in mods or "RETURN" in mods.get("th", ""))
    )
    dest = (ops.pop(0) if loading or space != "buffer" else ops[0]) if returns else None
    data = [] if loading else [ops.pop(0 if space == "buffer" else 1) for _ in range(2 if plain and plain[3] else 1)]
    if plain:
        size, signed = abs(SIZES[plain[7]]), SIZES[plain[7]] < 0
        half, high = bool(plain[5] or plain[8]), bool(plain[6] or plain[9])
        parts = [mods.get(f"offset{i}", 0) * size * (64 if plain[4] else 1) for i in (0, 1)] if plain[3] else [0]
    else:
        kind = (
            atomic[5]
            if atomic[5] not in (None, "x2")
            else ("i" if atomic[2] == "s" else "u") + ("64" if atomic[5] else "32")
        )
        dtype = np.dtype(small_float(kind, {}) or f"{kind[0].replace('b', 'u')}{int(kind[1:]) // 8}")
        size = dtype.itemsize * (2 if atomic[1] else 1)

    def resolve(w):
        offset = mods.get("offset", 0)
        if space == "buffer":
            return w.memory, *buffer_address(program, w, mods, *([None] * (3 - len(ops)) + ops))
        values = [w.read(op) for op in ops if op.text != "off"]
        if "scale_offset" in mods:
            values[0] = integer(values[0], "i", 32).a * size
        elif space == "global" and len(values) == 2 and program.arch == "gfx1250":
            values[0] = integer(values[0], "i", 32).a
        address = sum(values) + offset + 0 * w.lane
        if space == "scratch":
            address = address & MASK32
            if (address[w.active] + size > w.scratch_size).any():
                raise Fault("scratch access out of bounds")
            return w.scratch, address + w.lane * w.scratch_size, None
        return (w.lds, address & MASK32, None) if space == "ds" else (w.memory, address, None)

    def pieces(w, room):  # a buffer access is range-checked a dword at a time
        if room is None or (room[w.active] >= size).all():
            return [(0, size, w.active)]
        return [(at, min(size, 4), w.active & (room >= at + min(size, 4))) for at in range(0, size, 4)]

    def load(w):
        memory, address, room = resolve(w)
        out = np.zeros((w.size, size * len(parts)), np.uint8)
        for n, part in enumerate(parts):
            for at, width, lanes in pieces(w, room):
                out[lanes, n * size + at : n * size + at + width] = memory.data[
                    memory.locate(address[lanes] + part + at, width)
                ]
        if plain[10]:
            out = out.view(np.uint16)[
                (w.lane & ~15 | w.lane >> 2 & 3)[:, None] + 4 * np.arange(4), (w.lane & 3)[:, None]
            ]
        if size < 4:
            value = out.view(f"{'ui'[signed]}{size}")[:, 0].astype(I64)
            if half:  # the other half is kept on RDNA; CDNA with SRAM ECC zeroes it
                old = w.v[dest.index].astype(I64) * (program.family != "gfx9" and program.arch != "gfx1250")
                value = (value & 0xFFFF) << 16 | old & 0xFFFF if high else value & 0xFFFF | old & ~0xFFFF
            out = value.astype(np.uint32)[:, None].view(np.uint8)
        if to_lds:
            target = w.s[M0] + mods.get("offset", 0) + w.lane * (16 if size > 4 else 4)
            w.lds.data[w.lds.locate(target[w.active], out.shape[1])] = out[w.active]
        else:
            w.write_bytes(dest, out)

    def store(w):
        memory, address, room = resolve(w)
        for op, part in zip(data, parts, strict=False):
            source = w.read_bytes(op)[:, 2 * (high or op.high) :]
            for at, width, lanes in pieces(w, room):
                memory.data[memory.locate(address[lanes] + part + at, width)] = source[lanes, at : at + width]

    def update(w):
        memory, address, room = resolve(w)
        source, out = w.read_bytes(data[0]), np.zeros((w.size, size), np.uint8)
        lanes = np.flatnonzero(w.active if room is None else w.active & (room >= size))
        for lane, at in zip(lanes, memory.locate(address[lanes], size), strict=False):
            out[lane] = memory.data[at]
            old, new = out[lane].view(dtype), source[lane, :size].view(dtype)
            new = (
                np.where(old == source[lane, size:].view(dtype), new, old)
                if atomic[3] == "cmpswap"
                else ATOMICS[atomic[3]](old, new)
            )
            memory.data[at] = new.view(np.uint8)
        if dest:
            np.copyto(w.v[dest.index : dest.index + size // 4], out.view(np.uint32).T, where=w.active)

    return update if atomic else load if loading else store
