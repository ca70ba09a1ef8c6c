"""What each mnemonic of inline AMD assembly does, in terms of `fx` and the instruction table."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flydsl.compat import matrix
from flydsl.compat.raw import rocdl
from flydsl.dsl import arithmetic, atomics, gpu, trace
from flydsl.dsl.elements import words
from flydsl.dsl.math.functions import fma
from flydsl.dsl.numeric import Boolean, Float32, Int32, Int64, Numeric, Uint32, Uint64, integer_type
from flydsl.dsl.pointer import AddressSpace, Pointer, PointerType, allocate_registers, inttoptr, loaded_type
from flydsl.dsl.rocdl import cross_lane, hints
from flydsl.dsl.vector import Vector
from flydsl.errors import TraceError
from flydsl.isa.amd_matrix import INSTRUCTIONS

_SCALARS: dict[str, type[Numeric]] = {"i32": Int32, "u32": Uint32, "b32": Uint32, "f32": Float32}
_BYTES = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16, "b32": 4, "b64": 8, "b96": 12, "b128": 16}
_SIZE = "|".join(_BYTES)
_CACHE_BITS = {"glc": 1, "sc0": 1, "slc": 2, "nt": 2, "dlc": 4, "sc1": 16}


@dataclass
class Line:
    text: str
    mnemonic: str
    operands: list[str]
    modifiers: dict[str, str]  # those that no handler has read yet

    def take(self, name: str, default: Any = 0) -> Any:
        return int(self.modifiers.pop(name), 0) if name in self.modifiers else default

    def take_list(self, name: str) -> list[int]:
        return [int(text) for text in self.modifiers.pop(name, "0,0").split(",")]

    def take_cache_bits(self) -> int:
        return sum(bit * self.take(name) for name, bit in _CACHE_BITS.items())


def reinterpreted(value: Any, type: Any) -> Any:
    """The bits of a register as another type. A narrow scalar is the low part of a word."""
    if str(getattr(value, "type", "")).startswith("!") or str(type).startswith("!"):
        if value.type == type:
            return value
        return (
            trace.op("llvm.inttoptr", type, value.ir_value())
            if str(type).startswith("!")
            else reinterpreted(Int64.wrap(trace.op("llvm.ptrtoint", Int64.ir_type, value)), type)
        )
    dtype, count = loaded_type(type)
    have, want = value.dtype.width * getattr(value, "numel", 1), dtype.width * (count or 1)
    if have != want and max(have, want) <= 64:
        bits = value.bitcast(integer_type(have, False))
        value = (bits[0] if isinstance(bits, Vector) else bits).to(integer_type(want, False))
    elif have != want:
        raise TraceError(f"inline assembly uses a register of {have} bits as one of {want}")
    if count is None and not isinstance(value, Vector):
        return value.bitcast(dtype)
    vector = (value if isinstance(value, Vector) else Vector.from_elements([value])).bitcast(dtype)
    return vector if count else vector[0]


@dataclass
class Registers:
    """Those of one statement, by name. A lane mask is a Boolean. `m0` outlives the statement, in a register tensor."""

    result_types: dict[int, Any]
    aliases: dict[str, str] = field(default_factory=dict)  # an input that is tied to an output
    values: dict[str, Any] = field(default_factory=dict)

    def _m0(self) -> Pointer:
        state = trace.current().state
        if "m0" not in state:
            state["m0"] = allocate_registers(Int32, 1)
        return state["m0"]

    def __getitem__(self, name: str) -> Any:
        if name == "m0":
            return self._m0().load()
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", name):
            return Int32(int(name, 0))
        if re.fullmatch(r"-?\d+\.\d*", name):
            return Float32(float(name))
        if (name := self.aliases.get(name, name)) not in self.values:
            raise TraceError(f"inline assembly reads {name}, which is no operand, or which it has not written")
        return self.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "m0":
            return self._m0().store(reinterpreted(value, Int32))
        if not re.fullmatch(r"\$\d+|vcc(_lo)?|scc", name):
            raise TraceError(f"inline assembly can write only its operands, vcc and m0, not {name}")
        self.values[self.aliases.get(name, name)] = value

    def read(self, name: str, dtype: Any = Int32) -> Any:
        return reinterpreted(self[name], dtype)

    def mask(self, name: str) -> Any:
        bits = self[name]
        return bits if bits.dtype is Boolean else reinterpreted(bits, Uint64) >> gpu.lane_id() & 1 != 0

    def pointer(self, name: str, space: AddressSpace, offset: Any) -> Pointer:
        address = self.read(name, Uint32 if space is AddressSpace.Shared else Int64)
        return inttoptr(PointerType.get(integer_type(8), space), address) + offset


Handler = Callable[..., Any]
_HANDLERS: list[tuple[re.Pattern[str], Handler, bool]] = []


def _handles(pattern: str, *, writes: bool = True) -> Callable[[Handler], Handler]:
    """`handler(line, registers, *the pattern's groups, *operands)`. If it `writes`, operand 0 gets its result."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.append((re.compile(pattern), handler, writes))
        return handler

    return register


def execute(line: Line, registers: Registers) -> None:
    for pattern, handler, writes in _HANDLERS:
        if match := pattern.fullmatch(line.mnemonic):
            arguments = (line, registers, *match.groups(), *line.operands[writes:])
            try:
                inspect.signature(handler).bind(*arguments)
            except TypeError:
                raise TraceError(f"inline assembly has the wrong operands in {line.text!r}") from None
            result = handler(*arguments)
            if line.modifiers:
                raise TraceError(f"inline assembly cannot have the modifier {min(line.modifiers)} in {line.text!r}")
            if writes:
                registers[line.operands[0]] = arithmetic.as_operand(result)
            return
    raise TraceError(f"inline assembly cannot hold {line.mnemonic}, which is not in the instruction table")


def _entry(operation: str) -> str:
    return rocdl.entry_name(operation) or operation


def _emit(name: str, *operands: Any, **immediates: Any) -> Any:
    values = (
        operand if trace.is_ir_value(operand) else arithmetic.as_operand(operand).ir_value() for operand in operands
    )
    return next(iter(trace.instruction(name, *values, **immediates)), None)


# Waits and hints


@_handles("s_waitcnt", writes=False)
def _wait(line: Line, registers: Registers, bitfield: str | None = None) -> None:
    counts = {name: line.take(name, None) for name in ("vmcnt", "lgkmcnt", "expcnt")}
    hints.s_waitcnt(None if bitfield is None else int(bitfield, 0), **counts)


@_handles("s_barrier", writes=False)
def _barrier(line: Line, registers: Registers) -> None:
    hints.s_barrier()


@_handles(r"(s_nop|s_setprio|s_wait_[a-z]+cnt|s_barrier_wait|s_barrier_signal|s_sleep)", writes=False)
def _with_immediate(line: Line, registers: Registers, name: str, immediate: str) -> None:
    bits = 32 if name in ("s_barrier_signal", "s_sleep") else 16
    _emit(name.replace("s_sleep", "sleep"), integer_type(bits)(int(immediate, 0)))


@_handles("buffer_(inv|wbl2)", writes=False)
def _cache_control(line: Line, registers: Registers, action: str) -> None:
    scope = {0: "wavefront", 1: "workgroup", 16: "agent"}.get(line.take_cache_bits(), "")
    ordering = atomics.AtomicOrdering.Acquire if action == "inv" else atomics.AtomicOrdering.Release
    atomics.memory_fence(ordering=ordering, syncscope=scope)


# Arithmetic

_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "mul_lo": operator.mul}
_BINARY |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BINARY |= {"lshl": lambda a, b: a << (b & 31), "lshr": lambda a, b: a >> (b & 31), "ashr": lambda a, b: a >> (b & 31)}
_BINARY |= {"max": lambda a, b: arithmetic.binary("maxnum" if a.is_float else "max", a, b)}
_BINARY |= {"min": lambda a, b: arithmetic.binary("minnum" if a.is_float else "min", a, b)}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "gt", "ge", "ne")}
_COMPARISONS |= {"lg": lambda a, b: (a < b) | (a > b), "neq": operator.ne}


@_handles("(?:[sv]_mov|v_accvgpr_read|v_accvgpr_write)_b32")
def _move(line: Line, registers: Registers, source: str) -> Any:
    return registers.read(source)


@_handles(f"([sv])_({'|'.join(_BINARY)})(rev)?(?:_nc)?_([iubf]32)")
def _binary(line: Line, registers: Registers, unit: str, name: str, reverse: Any, type: str, a: str, b: str) -> Any:
    if unit == "s":
        registers.values.pop("scc", None)  # it is overwritten with a flag that is not modelled
    return _BINARY[name](*(registers.read(operand, _SCALARS[type]) for operand in ((b, a) if reverse else (a, b))))


@_handles("v_fma_f32")
def _fma(line: Line, registers: Registers, a: str, b: str, c: str) -> Any:
    return fma(*(registers.read(operand, Float32) for operand in (a, b, c)))


@_handles(f"v_cmp_({'|'.join(_COMPARISONS)})_([iuf]32)")
def _compare(line: Line, registers: Registers, name: str, type: str, a: str, b: str) -> Any:
    return _COMPARISONS[name](registers.read(a, _SCALARS[type]), registers.read(b, _SCALARS[type]))


@_handles(f"s_cmp_({'|'.join(_COMPARISONS)})_([iu]32)", writes=False)
def _compare_scalars(line: Line, registers: Registers, name: str, type: str, a: str, b: str) -> None:
    registers["scc"] = _compare(line, registers, name, type, a, b)


@_handles("v_cndmask_b32")
def _select(line: Line, registers: Registers, if_clear: str, if_set: str, mask: str) -> Any:
    return arithmetic.where(registers.mask(mask), registers.read(if_set), registers.read(if_clear))


@_handles("v_(exp|log|rcp|rsq|sqrt)_f32")
def _approximate(line: Line, registers: Registers, name: str, source: str) -> Any:
    return _emit({"exp": "exp2", "log": "log2", "rsq": "rsqrt"}.get(name, name), registers.read(source, Float32))


@_handles("v_cvt_pk_bf16_f32")
def _pack_bf16(line: Line, registers: Registers, low: str, high: str) -> Any:
    return rocdl.pack_bf16(registers.read(low, Float32), registers.read(high, Float32))


@_handles("v_cvt_pk_(fp8|bf8)_f32", writes=False)
def _pack_bytes(line: Line, registers: Registers, format: str, destination: str, low: str, high: str) -> None:
    is_tied = destination in registers.values
    old, upper = registers.read(destination) if is_tied else Int32(0), line.take_list("op_sel")[-1]
    name = _entry(f"cvt_pk_{format}_f32")
    word = _emit(name, registers.read(low, Float32), registers.read(high, Float32), old, bool(upper))
    registers[destination] = Int32(word)


@_handles("v_(cvt_off_f32_i4|perm|mbcnt_lo|mbcnt_hi)(?:_u32)?(?:_b32)?")
def _of_words(line: Line, registers: Registers, name: str, *sources: str) -> Any:
    return _emit(_entry(name), *map(registers.read, sources))


# Other lanes


@_handles("v_read(first)?lane_b32")
def _read_lane(line: Line, registers: Registers, first: Any, source: str, *lane: str) -> Any:
    return _emit("readfirstlane" if first else "readlane", registers.read(source), *map(registers.read, lane))


@_handles("v_(permlane(?:16|32)_swap)_b32", writes=False)
def _swap(line: Line, registers: Registers, name: str, first: str, second: str) -> None:
    registers[first], registers[second] = getattr(cross_lane, name)(None, registers.read(first), registers.read(second))


@_handles("ds_bpermute_b32")
def _permute(line: Line, registers: Registers, address: str, source: str) -> Any:
    return _emit("ds_bpermute", registers.read(address) + line.take("offset"), registers.read(source))


@_handles("ds_swizzle_b32")
def _swizzle(line: Line, registers: Registers, source: str) -> Any:
    return _emit("ds_swizzle", registers.read(source), line.take("offset"))


@_handles(r"v_((?:mfma|wmma)_\w+)")
def _multiply(line: Line, registers: Registers, name: str, a: str, b: str, c: str, *scales: str) -> Any:
    # The product of any 8-, 6- and 4-bit floats without scales is the scaled one with both scales a literal zero.
    wanted = name.replace("mfma_f32", "mfma_scale_f32") if name.endswith("f8f6f4") else name
    entries = {entry.target: entry for entry in INSTRUCTIONS if wanted in (entry.name, matrix.llvm_name(entry))}
    if not entries:
        raise TraceError(f"inline assembly cannot hold v_{name}, which is not in the instruction table")
    entry = matrix.entry_for(name, entries)
    given = {"a": registers[a], "b": registers[b]} | dict(
        zip(("scale_a", "scale_b"), map(registers.read, scales), strict=False)
    )
    if entry.family == "mfma_scale":
        low, high = line.take_list("op_sel"), line.take_list("op_sel_hi")
        given |= {"format_a": line.take("cbsz"), "format_b": line.take("blgp")}
        given |= {"select_a": low[0] + 2 * high[0], "select_b": low[1] + 2 * high[1]}
    given["c"] = registers[c]
    if not isinstance(given["c"], Vector):  # a literal, for every element
        dtype, count = loaded_type(registers.result_types[int(line.operands[0][1:])])
        given["c"] = Vector.filled(count, reinterpreted(given["c"], dtype), dtype)
    return matrix.multiply(entry, given)


# Memory


@_handles("ds_read_b64_tr_b(8|16)")
def _read_transposed(line: Line, registers: Registers, bits: str, address: str) -> Any:
    pointer = registers.pointer(address, AddressSpace.Shared, line.take("offset"))
    return _emit(f"ds_read_tr{bits}_b64", pointer.ir_value())


def _words_of(size: str) -> Any:
    dtype, count = words(_BYTES[size])
    return dtype.ir_type if count is None else Vector.make_type(count, dtype)


@_handles(f"ds_(?:read|load)_({_SIZE})")
def _read_lds(line: Line, registers: Registers, size: str, address: str) -> Any:
    return registers.pointer(address, AddressSpace.Shared, line.take("offset")).fetch(*words(_BYTES[size]), 4)


@_handles(f"ds_(?:write|store)_({_SIZE})", writes=False)
def _write_lds(line: Line, registers: Registers, size: str, address: str, data: str) -> None:
    registers.pointer(address, AddressSpace.Shared, line.take("offset")).put(registers.read(data, _words_of(size)), 4)


def _global_address(line: Line, registers: Registers, address: str, base: str) -> Pointer:
    if base == "off":
        return registers.pointer(address, AddressSpace.Global, line.take("offset"))
    return registers.pointer(base, AddressSpace.Global, line.take("offset")) + registers.read(address, Uint32)


def _coherence(line: Line) -> dict[str, Any]:
    """A volatile access has every bit set that makes it coherent."""
    bits = line.take_cache_bits()
    name = "volatile_" if bits & ~_CACHE_BITS["nt"] else "nontemporal"
    return {name: trace.parse_attribute("unit")} if bits else {}


@_handles(f"global_load_({_SIZE})")
def _load_global(line: Line, registers: Registers, size: str, address: str, base: str) -> Any:
    return _global_address(line, registers, address, base).fetch(*words(_BYTES[size]), 4, **_coherence(line))


@_handles(f"global_store_({_SIZE})", writes=False)
def _store_global(line: Line, registers: Registers, size: str, address: str, data: str, base: str) -> None:
    _global_address(line, registers, address, base).put(registers.read(data, _words_of(size)), 4, **_coherence(line))


def _lds_at_m0(registers: Registers) -> Any:
    return registers.pointer("m0", AddressSpace.Shared, 0).ir_value()


@_handles(f"global_load_lds_({_SIZE})", writes=False)
def _global_to_lds(line: Line, registers: Registers, size: str, address: str, base: str) -> None:
    immediate = line.take("offset")
    source = _global_address(line, registers, address, base).ir_value()
    _emit("global_load_lds", source, _lds_at_m0(registers), _BYTES[size], immediate, line.take_cache_bits())


@_handles(f"buffer_(load|store)_({_SIZE})", writes=False)
def _buffer(line: Line, registers: Registers, action: str, size: str, *operands: str) -> None:
    into_lds, immediate, cache = line.take("lds"), line.take("offset"), line.take_cache_bits()
    if len(operands) != 4 - into_lds or str(registers[operands[-2]].type) != "!llvm.ptr<8>":
        raise TraceError(f"inline assembly needs offsets and a descriptor of type !llvm.ptr<8> in {line.text!r}")
    descriptor, soffset = registers[operands[-2]], registers.read(operands[-1])
    offset = registers.read(operands[-3]) if line.take("offen") else Int32(0)
    if into_lds:
        _emit("buffer_load_lds", descriptor, _lds_at_m0(registers), _BYTES[size], offset, soffset, immediate, cache)
    elif action == "load":
        loaded = _emit("buffer_load", descriptor, offset + immediate, soffset, cache, results=[_words_of(size)])
        registers[operands[0]] = arithmetic.as_operand(loaded)
    else:
        _emit(
            "buffer_store", registers.read(operands[0], _words_of(size)), descriptor, offset + immediate, soffset, cache
        )
