"""The tensor cores: `mma.sync` and `wgmma`, with the fragments and descriptors of the PTX manual.

Products are summed in float64 and rounded once. The hardware keeps fewer bits and truncates, so the last bits differ.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.dtypes import as_dtype
from flydsl.isa import build
from flydsl.isa.meaning import Array, Bulk, Effect, Wavewide, as_tf32
from flydsl.isa.nvidia_copies import register_list, swizzled
from flydsl.isa.nvidia_engine import Data, Engine
from flydsl.isa.nvidia_roles import WARPGROUP
from flydsl.isa.table import HOPPER, NVIDIA, NVIDIA_FP8, Instruction, define, ptx
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

TYPES = {
    "f16": as_dtype("float16"),
    "bf16": as_dtype("bfloat16"),
    "tf32": as_dtype("float32"),
    "f64": as_dtype("float64"),
    "e4m3": as_dtype("float8_e4m3fn"),
    "e5m2": as_dtype("float8_e5m2"),
    "s8": as_dtype("int8"),
    "u8": as_dtype("uint8"),
}
_QUEUE = "wgmma"
_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # by the top two bits of a descriptor


def _numbers(elements: Array, name: str) -> Array:
    return (as_tf32(elements) if name == "tf32" else elements).astype(np.float64)


def _rounded(sums: Array, dtype: Any) -> Array:
    return (sums.astype(np.int64) if np.dtype(dtype).kind == "i" else sums).astype(dtype)


# These give the (row, column) of each (thread, element). A register holds `packed` neighbours along K.


def _threads(count: int) -> tuple[Array, Array]:
    """Each thread's first row, and its place among the four threads that share it."""
    thread = np.arange(count)[:, None]
    return thread // 32 * 16 + thread % 32 // 4, thread % 4


def _places_in_a(threads: int, elements: int, packed: int) -> tuple[Array, Array]:
    (row, quarter), (register, within) = _threads(threads), np.divmod(np.arange(elements), packed)
    return row + register % 2 * 8, (quarter + register // 2 * 4) * packed + within


def _places_in_b(elements: int, packed: int) -> tuple[Array, Array]:
    (row, quarter), (register, within) = _threads(32), np.divmod(np.arange(elements), packed)
    return row, (quarter + register * 4) * packed + within


def _places_in_c(threads: int, elements: int) -> tuple[Array, Array]:
    (row, quarter), element = _threads(threads), np.arange(elements)
    return row + element // 2 % 2 * 8, element // 4 * 8 + quarter * 2 + element % 2


def _matrices(fragments: Array, places: tuple[Array, Array]) -> Array:
    """From (groups, threads, elements)."""
    rows, columns = places
    matrices = np.empty((len(fragments), rows.max() + 1, columns.max() + 1), fragments.dtype)
    matrices[:, rows, columns] = fragments
    return matrices


def _mma_sync(a_type: str, b_type: str, a_count: int, b_count: int, *registers: Array) -> tuple[Array, ...]:
    def elements(some: Sequence[Array], name: str) -> Array:
        return _numbers(np.ascontiguousarray(np.stack(some, axis=-1)).view(TYPES[name].numpy), name)

    a, b = elements(registers[:a_count], a_type), elements(registers[a_count : a_count + b_count], b_type)
    c, packed = np.stack(registers[a_count + b_count :], axis=-1), a.shape[2] // a_count
    left, right = _matrices(a, _places_in_a(32, a.shape[2], packed)), _matrices(b, _places_in_b(b.shape[2], packed))
    rows, columns = _places_in_c(32, c.shape[2])
    return tuple(_rounded((left @ right.swapaxes(1, 2))[:, rows, columns] + c, c.dtype).transpose(2, 0, 1))


def _define_mma_sync(m: int, k: int, a: str, b: str, sums: str, targets: frozenset[str]) -> None:
    register_bits = max(TYPES[a].bits, 32)
    a_count, b_count = (rows * k * TYPES[a].bits // 32 // register_bits for rows in (m, 8))
    count = m // 4
    starts = 0, count, count + a_count, count + a_count + b_count
    operands = ", ".join(map(register_list, starts, (count, a_count, b_count, count)))
    ptx(
        f"mma.m{m}n8k{k}.{a}.{b}",
        targets,
        f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{a}.{b}.{sums} {operands};",
        (sums.replace("s", "i"),) * count,
        Wavewide(functools.partial(_mma_sync, a, b, a_count, b_count)),
        pure=False,  # LLVM would sink pure assembly into a branch that only some lanes take
    )


for _name, _depths in ("f16", (8, 16)), ("bf16", (8, 16)), ("tf32", (4, 8)):
    for _k in _depths:
        _define_mma_sync(16, _k, _name, _name, "f32", NVIDIA)
_define_mma_sync(8, 4, "f64", "f64", "f64", NVIDIA)
for _k in 4, 8, 16:
    _define_mma_sync(16, _k, "f64", "f64", "f64", HOPPER)
for _first, _second in np.ndindex(2, 2):
    for _k in 16, 32:
        _define_mma_sync(16, _k, ("s8", "u8")[_first], ("s8", "u8")[_second], "s32", NVIDIA)
    _define_mma_sync(16, 32, ("e4m3", "e5m2")[_first], ("e4m3", "e5m2")[_second], "f32", NVIDIA_FP8)


def _shared_operand(engine: Engine, groups: Array, descriptor: Any, rows: int, name: str, mn_major: bool) -> Data:
    """The (groups, rows, K) elements that a descriptor points at. K is always 32 bytes."""
    bits = engine.uniform(descriptor, groups)[:, None, None]
    if np.any(bits >> 49 & 7):
        raise NotImplementedError("a wgmma descriptor with a base offset")
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[bits >> 62 & 3]
    plain = width == 16
    if mn_major:  # each 16 bytes hold eight rows at one K
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        across, down = np.where(plain, stride, leading), np.where(plain, leading, stride)
        offsets = byte % width + byte // width * across + k % 8 * width + k // 8 * down
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * width + row // 8 * stride + half * np.where(plain, leading, 16)
    addresses = swizzled(start + offsets, width).ravel()
    data = engine.read_shared(groups[:, 0].repeat(2 * rows), addresses, TYPES[name].numpy, _QUEUE)
    if mn_major:
        return data.moved(lambda part: part.reshape(-1, 16, rows).swapaxes(1, 2))
    return data.moved(lambda part: part.reshape(len(groups), rows, -1))


def _wgmma(
    engine: Engine, *operands: Any, n: int, sum_type: str, a_type: str, b_type: str, option_list: str, **unused: Any
) -> Data:
    """Operands: the sums, A's descriptor or its four registers, B's descriptor, and whether to add the sums."""
    groups = engine.groups(WARPGROUP)
    *a_operands, b_descriptor, accumulate = operands[n // 2 :]
    a_sign, b_sign, *transposed = [int(option) for option in option_list.split(",")[1:]] or [1, 1]
    a_is_mn_major, b_is_mn_major = (bool(flag) for flag in [0, 0, *transposed][-2:])
    if len(a_operands) == 1:
        a = _shared_operand(engine, groups, a_operands[0], 64, a_type, a_is_mn_major)
    else:
        packed = 32 // TYPES[a_type].bits
        places = _places_in_a(WARPGROUP, 4 * packed, packed)
        fragments = engine.registers(a_operands, TYPES[a_type].numpy)
        a = fragments.moved(lambda part: _matrices(part.reshape(*groups.shape, -1), places))
    b = _shared_operand(engine, groups, b_descriptor, n, b_type, b_is_mn_major)
    adds = engine.uniform(accumulate, groups).repeat(WARPGROUP)[:, None] != 0
    c = engine.registers(operands[: n // 2], np.int32 if sum_type == "s32" else np.float32)
    c = c.moved(lambda part: np.where(adds, part, 0))

    rows, columns = _places_in_c(WARPGROUP, n // 2)
    product = a_sign * b_sign * _numbers(a.values, a_type) @ _numbers(b.values, b_type).swapaxes(1, 2)
    sums = _rounded(product[:, rows, columns].reshape(c.values.shape) + c.values, c.values.dtype)
    origins = c.origins
    for operand, index in zip((a, b), np.broadcast_arrays(rows, columns), strict=True):
        if operand.origins is not None:
            reached = operand.origins.max(axis=2)[:, index].reshape(sums.shape)
            origins = reached if origins is None else np.maximum(origins, reached)
    return engine.pending(Data(sums, origins))


def _tied(text: str, tied: Sequence[ir.Value], others: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """Assembly whose results are in the same registers as its first operands."""
    constraints = [f"={build.ptx_register(value.type)}" for value in tied]
    constraints += [*map(str, range(len(tied))), *(build.ptx_register(value.type) for value in others)]
    return build.assembly(text, constraints, [value.type for value in tied], [*tied, *others], pure=False)


_WGMMA = (
    "{ .reg .pred p; setp.ne.b32 p, $<flag>, 0; "
    "wgmma.mma_async.sync.aligned.m64n<n>k<k>.<sum_type>.<a_type>.<b_type> <operand_list>, p<option_list>; }"
)


def _emit_wgmma(
    target: Target, *operands: ir.Value, n: int, a: str, b: str, a_mn_major: bool, b_mn_major: bool
) -> list[ir.Value]:
    from_registers, last = len(operands) > n // 2 + 3, n // 2 + len(operands) - 1
    is_integer, bits = TYPES[a].is_integer, TYPES[a].bits
    options = [] if is_integer else [1, 1]
    if bits == 16:
        options += [int(b_mn_major)] if from_registers else [int(a_mn_major), int(b_mn_major)]
    a_operand = register_list(n, 4) if from_registers else f"${n}"
    fields = {
        "flag": last,
        "n": n,
        "k": 256 // bits,
        "sum_type": "s32" if is_integer else "f32",
        "a_type": a,
        "b_type": b,
        "operand_list": f"{register_list(0, n // 2)}, {a_operand}, ${last - 1}",
        "option_list": "".join(f", {option}" for option in options),
    }
    text = functools.reduce(lambda text, name: text.replace(f"<{name}>", str(fields[name])), fields, _WGMMA)
    return _tied(text, operands[: n // 2], operands[n // 2 :])


def _fence(engine: Engine, *registers: Any) -> Data:
    engine.groups(WARPGROUP)
    return engine.registers(registers, np.int32)


def _wait(engine: Engine, *registers: Any, pending: int) -> Data:
    return engine.wait(_QUEUE, pending, engine.groups(WARPGROUP), engine.registers(registers, np.int32))


def _define_tying(name: str, text: str, meaning: Callable[..., Data]) -> None:
    """Any 32-bit operands come back as the results, so that LLVM moves no use of them across it."""

    def emitter(target: Target, *registers: ir.Value, pending: int = 0) -> list[ir.Value]:
        return _tied(text.replace("<pending>", str(pending)), registers)

    define(Instruction(name, HOPPER, emitter, "assembly", text, Bulk(meaning)))


define(Instruction("wgmma", HOPPER, _emit_wgmma, "assembly", _WGMMA, Bulk(_wgmma)))
_define_tying("wgmma_fence", "wgmma.fence.sync.aligned;", _fence)
_define_tying("wgmma_wait", "wgmma.wait_group.sync.aligned <pending>;", _wait)
ptx("wgmma_commit", HOPPER, "wgmma.commit_group.sync.aligned;", (), Effect(lambda lanes: lanes.commit(_QUEUE)))
