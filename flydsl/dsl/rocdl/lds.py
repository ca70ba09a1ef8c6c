"""CDNA's loads straight into shared memory (LDS), and gfx950's transposing reads from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NoReturn

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.copies.atom import AtomLayouts, CopyAtom, CopyOp, when
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.numeric import Boolean, Int32
from flydsl.dsl.pointer import AddressSpace, Pointer, as_offset
from flydsl.dsl.rocdl.buffer import as_buffer
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa.table import CDNA, GFX950


def _require(operation: CopyOp, targets: frozenset[str]) -> None:
    target = trace.current().target
    if target.isa not in targets:
        raise TargetError(f"{target} has no {operation} atom; it needs {' or '.join(sorted(targets))}")


def _in(space: AddressSpace, pointer: Pointer, argument: str, operation: CopyOp) -> Pointer:
    if pointer.address_space is not space:
        raise ArgumentError(f"{argument}: {operation} needs {space.name.lower()} memory there, not {pointer}")
    return pointer


@dataclass(frozen=True, repr=False)
class _LoadToLDS(CopyOp):
    """The hardware takes the destination of a wave's first active lane, and writes lane i at i slots from there.

    A slot is 4 bytes for 32 bits, and 16 bytes for 96 or 128.
    """

    bit_size: int

    is_asynchronous: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.bit_size not in (32, 96, 128):
            raise ArgumentError(f"bit_size: a load into LDS moves 32, 96 or 128 bits, not {self.bit_size!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.bit_size}b"

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        _require(self, GFX950 if self.is_asynchronous or self.bit_size > 32 else CDNA)
        shared = _in(AddressSpace.Shared, destination, "dst", self).ir_value()
        if pred is not None:
            # Chosen before the branch, where a false predicate in the first lane cannot shift the others' slots.
            (shared,) = trace.instruction("readfirstlane", shared)
        size, zero = Int32(self.bit_size // 8).ir_value(), Int32(0).ir_value()
        if "soffset" in self.fields:
            descriptor, *offsets = as_buffer(source, self).operands(as_offset(atom.state["soffset"]))
            name, operands = "buffer_load_lds", (descriptor, shared, size, *offsets)
        else:
            name, operands = "global_load_lds", (_in(AddressSpace.Global, source, "src", self).ir_value(), shared, size)
        when(pred, lambda: trace.instruction(name, *operands, zero, zero, later=self.is_asynchronous))


class BufferCopyLDS(_LoadToLDS):
    """From a buffer tensor. The data is there after the next barrier."""

    fields: ClassVar[Mapping[str, Any]] = {"soffset": 0}


class BufferLoadAsyncLDS(BufferCopyLDS):
    """From a buffer tensor. The data is there after `wait_asyncmark` or `s_waitcnt(vmcnt=)` covers it."""

    is_asynchronous = True


class GlobalLoadAsyncLDS(_LoadToLDS):
    """From plain global memory. The data is there after `wait_asyncmark` or `s_waitcnt(vmcnt=)` covers it."""

    is_asynchronous = True


def _of_widths(kind: type[_LoadToLDS], *widths: int) -> list[Callable[[], _LoadToLDS]]:
    return [partial(kind, bits) for bits in widths]


BufferCopyLDS32b, BufferCopyLDS128b = _of_widths(BufferCopyLDS, 32, 128)
BufferLoadAsyncLDS32b, BufferLoadAsyncLDS96b, BufferLoadAsyncLDS128b = _of_widths(BufferLoadAsyncLDS, 32, 96, 128)
GlobalLoadAsyncLDS32b, GlobalLoadAsyncLDS96b, GlobalLoadAsyncLDS128b = _of_widths(GlobalLoadAsyncLDS, 32, 96, 128)


def BufferCopyLDS64b() -> NoReturn:
    raise ArgumentError("no chip loads 64 bits into LDS; use BufferCopyLDS32b, or BufferCopyLDS128b on gfx950")


def asyncmark() -> None:
    """Closes a group of asynchronous loads."""
    trace.current_kernel("asyncmark")
    trace.instruction("asyncmark")


def wait_asyncmark(count: int = 0, *, loads: int = 0) -> None:
    """Waits until at most the `count` newest groups are unfinished.

    The hardware counts instructions and not groups. It leaves `loads` of them in flight, so every wave must have
    issued at least that many since the groups that it waits for.
    """
    trace.current_kernel("wait_asyncmark")
    for name, number in (("count", count), ("loads", loads)):
        if not isinstance(number, int) or number < 0:
            raise ArgumentError(f"{name}: {number!r} is not a static, non-negative integer")
    if loads and not count:
        raise ArgumentError(f"loads: {loads} cannot stay in flight when count=0 waits for every group")
    trace.instruction("wait_asyncmark", count=int(count), loads=int(loads))


@dataclass(frozen=True, repr=False)
class LDSReadTrans(CopyOp):
    """Each 16 lanes read rows of 16 elements of `trans_granularity` bits, and each lane receives one column."""

    trans_granularity: int
    bit_size: int

    def __post_init__(self) -> None:
        if (self.trans_granularity, self.bit_size) not in ((16, 64), (8, 64)):
            raise ArgumentError(f"trans_granularity, bit_size: only (16, 64) and (8, 64) are supported, not {self}")

    def __repr__(self) -> str:
        return f"LDSReadTrans({self.trans_granularity}, {self.bit_size})"

    def layouts(self, val_bits: int) -> AtomLayouts:
        if val_bits != self.trans_granularity:
            raise ArgumentError(
                f"elem_type: {self} moves {self.trans_granularity}-bit elements, not {val_bits}-bit ones"
            )
        values = self.bit_size // val_bits
        columns = Layout(((16, 4), values), ((1, 16 * values), 16))
        return AtomLayouts(Layout((64, values), (values, 1)), columns, columns)

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        _require(self, GFX950)
        address = _in(AddressSpace.Shared, source, "src", self).ir_value()

        def move() -> None:
            (data,) = trace.instruction(f"ds_read_tr{self.trans_granularity}_b64", address)
            destination.put(arithmetic.as_operand(data), destination.alignment)

        when(pred, move)


LDSReadTrans16_64b, LDSReadTrans8_64b = partial(LDSReadTrans, 16, 64), partial(LDSReadTrans, 8, 64)
