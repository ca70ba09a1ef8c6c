"""`check`, `assertion_failure` and `printf`.

`printf` takes a C format and i32, i64, f32 or f64 operands. On AMD hardware printing needs the device library's host
calls, so for AMD targets only the simulator prints, and a failed assertion is a trap, whose message the host knows.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.errors import Location, user_location
from flydsl.isa import build
from flydsl.isa.meaning import GENERIC, Array, Effect, Lanes, unsigned
from flydsl.isa.table import ALL, AMD, NVIDIA, Instruction, annotation, composite, define, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

# A conversion of C's printf: flags, width and precision; then the length; then the letter.
CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(l{0,2})([diuoxXcfFeEgG%])")
MAILBOX, MAILBOX_BYTES = "assertion_mailbox", 4096  # the module's variable, and the size of the page that it points to


def format_like_c(format: str, values: Sequence[Array]) -> str:
    remaining = iter(values)

    def convert(match: re.Match[str]) -> str:
        flags, _, letter = match.groups()
        if letter == "%":
            return "%"
        value = next(remaining)
        return f"%{flags}{letter}" % (unsigned(value) if letter in "uoxX" else value).item()

    return CONVERSION.sub(convert, format)


def _expect(lanes: Lanes, condition: Array, expected: Array, message: str) -> Array:
    lanes.fault(condition != expected, message)
    return condition


# Nothing uses the result of this pure intrinsic, so LLVM drops it together with the condition.
intrinsic("expect", ALL, "llvm.expect", (0,), Effect(_expect))


@composite("check", ALL)
def _check(target: Target, condition: ir.Value, message: str) -> list[ir.Value]:
    emit("expect", target, condition, build.constant(1, "i1"), message=message)
    return []


def _print(lanes: Lanes, *values: Array, format: str) -> None:
    lanes.print(format, *values)


def _ancestor(name: str) -> ir.Operation:
    from mlir import ir

    operation = ir.InsertionPoint.current.block.owner.operation
    while operation.name != name:
        operation = operation.parent
    return operation


def _declare(name: str, text: str) -> None:
    """Adds a symbol to the kernel's module, unless it is there."""
    from mlir import ir

    module = _ancestor("gpu.module")
    if name not in ir.SymbolTable(module):
        parsed = ir.Module.parse(text)
        module.regions[0].blocks[0].append(parsed.body.operations[0])


def _string(text: str) -> ir.Value:
    """The address of a C string."""
    from mlir.dialects import llvm

    data = text.encode() + b"\0"
    symbol = f"string_{hashlib.sha256(data).hexdigest()[:16]}"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    _declare(symbol, f'llvm.mlir.global internal constant @{symbol}("{escaped}") {{addr_space = 0 : i32}}')
    return llvm.mlir_addressof(build.types(["!llvm.ptr"])[0], symbol)


def _printf_nvidia(target: Target, *operands: ir.Value, format: str) -> list[ir.Value]:
    """The driver supplies vprintf, which takes the format and a struct of the arguments."""
    from mlir import ir
    from mlir.dialects import arith, llvm

    _declare("vprintf", "llvm.func @vprintf(!llvm.ptr, !llvm.ptr) -> i32")

    pointer, f32, f64, i8, i32 = build.types(["!llvm.ptr", "f32", "f64", "i8", "i32"])
    values = [arith.extf(f64, operand) if operand.type == f32 else operand for operand in operands]
    offsets, end = [], 0
    for value in values:
        size = value.type.width // 8
        offsets.append(end + -end % size)
        end = offsets[-1] + size
    with ir.InsertionPoint.at_block_begin(_ancestor("llvm.func").regions[0].blocks[0]):
        arguments = llvm.alloca(pointer, build.constant(max(end, 8)), i8, alignment=8)
    for value, offset in zip(values, offsets, strict=True):
        llvm.store(value, llvm.getelementptr(pointer, arguments, [], [offset], i8, llvm.GEPNoWrapFlags.inbounds))
    llvm.call(i32, [_string(format), arguments], [], [], callee="vprintf")
    return []


def _vprintf(lanes: Lanes, text: Array, arguments: Array) -> Any:
    data = bytearray()
    while byte := int(np.max(lanes.load(GENERIC, text + len(data), np.uint8))):
        data.append(byte)
    format, values, offset = data.decode(), [], 0
    for _, length, letter in CONVERSION.findall(format):
        if letter != "%":
            dtype = np.dtype("f8" if letter in "fFeEgG" else "i8" if length else "i4")
            offset += -offset % dtype.itemsize
            values.append(lanes.load(GENERIC, arguments + offset, dtype))
            offset += dtype.itemsize
    lanes.print(format, *values)
    return np.int32(len(values))


annotation("printf", AMD, Effect(_print))
define(Instruction("printf", NVIDIA, _printf_nvidia, "call", "vprintf", Effect(_vprintf)))


def _uses_wgmma(kernel: ir.Operation) -> bool:
    from mlir import ir

    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "llvm.inline_asm" and "wgmma" in operation.attributes["asm_string"].value:
            found.append(operation)
        return ir.WalkResult.INTERRUPT if found else ir.WalkResult.ADVANCE

    kernel.walk(visit)
    return bool(found)


def _assertion_failure_nvidia(target: Target, *, message: str) -> list[ir.Value]:
    """The driver supplies __assertfail(message, file, line, function, bytes in a character), and prints the four."""
    from mlir import ir
    from mlir.dialects import llvm

    if _uses_wgmma(_ancestor("llvm.func")):  # one call anywhere in such a kernel makes ptxas serialise every wgmma
        return emit("post_and_trap", target, message=message)
    _declare("__assertfail", "llvm.func @__assertfail(!llvm.ptr, !llvm.ptr, i32, !llvm.ptr, i64)")
    file, line = user_location() or Location("flydsl", 0)
    kernel = _ancestor("llvm.func").attributes["sym_name"].value
    place = _string(os.path.basename(file)), build.constant(line), _string(kernel)
    call = llvm.CallOp(None, [_string(message), *place, build.constant(1, "i64")], [], [], callee="__assertfail")
    call.attributes[build.NOTES] = ir.StringAttr.get(repr({"message": message}))
    return []


def _fail(lanes: Lanes, *operands: Array, message: str) -> None:
    lanes.fault(np.True_, message)


# The first thread takes the page's address and leaves 1, at which the others let it finish. 0 means no page.
_POST_AND_TRAP = (
    "{ .reg .pred p; .reg .b64 to, from; .reg .b16 c; atom.exch.b64 to, [$0], 1; "
    "setp.eq.u64 p, to, 1; @p bra D; setp.eq.u64 p, to, 0; @p bra T; mov.b64 from, $1; "
    "L: ld.u8 c, [from]; st.volatile.u8 [to], c; add.u64 from, from, 1; add.u64 to, to, 1; setp.ne.u16 p, c, 0; "
    "@p bra L; fence.sc.sys; T: trap; D: }"
)


def _post_and_trap(target: Target, *, message: str) -> list[ir.Value]:
    """Copies the message to the page of host memory whose address the loader has put into `MAILBOX`."""
    from mlir.dialects import llvm

    zeros = "\\00" * 8  # constant to LLVM, which never sees an access
    _declare(MAILBOX, f'llvm.mlir.global external constant @{MAILBOX}("{zeros}") {{alignment = 8 : i64}}')
    operands = llvm.mlir_addressof(build.types(["!llvm.ptr"])[0], MAILBOX), _string(message[: MAILBOX_BYTES // 4 - 1])
    return build.assembly(_POST_AND_TRAP, ["l", "l"], [], operands, pure=False, notes={"message": message})


intrinsic("assertion_failure", AMD, "llvm.trap", (), Effect(_fail))
define(Instruction("post_and_trap", NVIDIA, _post_and_trap, "assembly", _POST_AND_TRAP, Effect(_fail)))
define(Instruction("assertion_failure", NVIDIA, _assertion_failure_nvidia, "call", "__assertfail", Effect(_fail)))
