"""Calls from a kernel into LLVM bitcode."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flydsl.abi import Library
from flydsl.dsl import trace
from flydsl.dsl.numeric import as_numeric_type
from flydsl.dsl.pointer import Pointer, as_pointer
from flydsl.dsl.typing import VectorAlias
from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import Target

Bitcode = bytes | str | os.PathLike[str]
_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_GENERIC_POINTER = "!llvm.ptr"


class Extern:
    """A function that LLVM bitcode defines, to be called inside kernels.

    The types are scalar classes, vector aliases, or `fx.Pointer` for a generic pointer. `bitcode` is bytes or a path,
    or a dict of them by target name or vendor ("amd", "nvidia"). When a GPU has loaded a kernel that calls this
    function, each of `post_load` is called once with it, and can set its variables through `.variable(name)` and
    `.gpu`, or give the driver's handle `.module` to another library.
    """

    def __init__(
        self,
        symbol: str,
        argument_types: Sequence[Any],
        result_type: Any = None,
        *,
        bitcode: Bitcode | Mapping[str, Bitcode],
        post_load: Callable[[Any], None] | Sequence[Callable[[Any], None]] = (),
    ) -> None:
        if not isinstance(symbol, str) or not re.fullmatch(r"[A-Za-z_][\w$.]*", symbol, re.ASCII):
            raise ArgumentError(f"symbol: {symbol!r} is not the name of a function")
        self.symbol = symbol
        self.argument_types = [
            kind if kind is Pointer else _value_type(kind, "argument_types") for kind in argument_types
        ]
        self.result_type = None if result_type is None else _value_type(result_type, "result_type")
        processors = (post_load,) if callable(post_load) else tuple(post_load)
        sources = bitcode if isinstance(bitcode, Mapping) else {"": bitcode}
        self._libraries = {key: Library(_read(source), processors) for key, source in sources.items()}

    def __call__(self, *arguments: Any) -> Any:
        kernel = trace.current_kernel(f"the extern {self.symbol}")
        if len(arguments) != len(self.argument_types):
            raise ArgumentError(f"{self.symbol} takes {len(self.argument_types)} arguments, not {len(arguments)}")
        operands = [_operand(kind, value) for kind, value in zip(self.argument_types, arguments, strict=True)]
        results = [] if self.result_type is None else [self.result_type.ir_type]
        signature = f"({', '.join(str(value.type) for value in operands)})" + "".join(f" -> {kind}" for kind in results)
        self._declare(kernel, signature)
        library = self._library(kernel.target)
        if library not in kernel.libraries:
            kernel.libraries.append(library)
        attributes = {
            "callee": trace.parse_attribute(f'@"{self.symbol}"'),
            "operandSegmentSizes": trace.parse_attribute(f"array<i32: {len(operands)}, 0>"),
            "op_bundle_sizes": trace.parse_attribute("array<i32>"),
        }
        call = trace.create("llvm.call", results, operands, attributes)
        if self.result_type is None:
            return None
        wrap = self.result_type if isinstance(self.result_type, VectorAlias) else self.result_type.wrap
        return wrap(call.result)

    def _declare(self, kernel: trace.Trace, signature: str) -> None:
        declared = kernel.state.setdefault(Extern, {})
        if self.symbol not in declared:
            declared[self.symbol] = signature
            holder = trace.ir.Module.parse(f'llvm.func @"{self.symbol}"{signature}')  # must outlive the move
            kernel.module.append(holder.body.operations[0])
        elif declared[self.symbol] != signature:
            raise ArgumentError(f"{self.symbol} is declared both as {declared[self.symbol]} and as {signature}")

    def _library(self, target: Target) -> Library:
        for key in (*target.lineage, target.vendor, ""):
            if key in self._libraries:
                return self._libraries[key]
        raise TargetError(f"{self.symbol} has bitcode for {', '.join(self._libraries)}, and none for {target}")


def _value_type(kind: Any, argument: str) -> Any:
    return kind if isinstance(kind, VectorAlias) else as_numeric_type(kind, argument)


def _operand(kind: Any, value: Any) -> Any:
    if kind is not Pointer:
        return kind(value).ir_value()
    address, generic = as_pointer(value).ir_value(), trace.parse_type(_GENERIC_POINTER)
    return address if address.type == generic else trace.op("llvm.addrspacecast", generic, address)


def _read(source: Bitcode) -> bytes:
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    except (OSError, TypeError) as error:
        raise ArgumentError(f"bitcode: cannot read {source!r}: {error}") from None
    if not data.startswith(_MAGIC):
        what = "the data" if isinstance(source, bytes) else os.fspath(source)
        raise ArgumentError(f"bitcode: {what} is not LLVM bitcode; make some with `clang -emit-llvm -c`")
    return data
