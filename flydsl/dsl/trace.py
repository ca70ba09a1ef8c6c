"""The state of the function being traced, and the few calls through which every operation is built.

MLIR is imported on first use, so types and static values cost nothing until something is traced.
"""

from __future__ import annotations

import bisect
import functools
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from flydsl.dsl import forks
from flydsl.errors import TraceError, _is_user_file
from flydsl.targets import Target


class LazyModule:
    """Stands for a module that is costly to import."""

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._module_name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    from mlir import ir

    from flydsl import isa
    from flydsl.abi import Dim3, Library
else:
    ir = LazyModule("mlir.ir")
    isa = LazyModule("flydsl.isa")


_contexts: list[ir.Context] = []


def context() -> ir.Context:
    """One context serves every trace, so types can be cached and can be made outside a trace."""
    forks.note_thread()
    if not _contexts:
        shared = ir.Context()
        shared.enable_multithreading(False)
        _contexts.append(shared)
    return _contexts[0]  # threads whose first traces meet here must all get the same one


@functools.cache
def parse_type(text: str) -> ir.Type:
    return ir.Type.parse(text, context())


@functools.lru_cache(maxsize=4096)
def parse_attribute(text: str) -> ir.Attribute:
    return ir.Attribute.parse(text, context())


def is_ir_value(value: object) -> bool:
    return "mlir.ir" in sys.modules and isinstance(value, ir.Value)


def identity(value: ir.Value) -> ir.Value:
    """`value` in a form that `==` compares by identity, whatever operators a value caster has given it."""
    return ir.Value(value)


def is_ir_type(value: object) -> bool:
    return "mlir.ir" in sys.modules and isinstance(value, ir.Type)


class Scope:
    """A block being filled. A value may be used only while the scope that made it is open."""

    def __init__(self, trace: Trace, block: ir.Block) -> None:
        self.trace = trace  # also keeps the IR alive for as long as any value refers to it
        self.block = block
        self.point = ir.InsertionPoint(block)

    def __enter__(self) -> Scope:
        self.trace.enter(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        while kind is not None and self.trace.scopes[-1] is not self:  # rewritten statements do not unwind themselves
            self.trace.leave(self.trace.scopes[-1])
        self.trace.leave(self)


class Trace:
    """One function under construction: a kernel, or the host code that launches kernels."""

    def __init__(self, target: Target, root: ir.Module, module: ir.Block, entry: ir.Block, *, is_kernel: bool) -> None:
        self.target = target
        self.root = root
        self.module = module  # the block that holds the function; globals go at its start
        self.entry = entry
        self.is_kernel = is_kernel
        self.block_size: Dim3 | None = None
        self.cluster: Dim3 = (1, 1, 1)
        self.static_shared_bytes = 0  # whoever adds a shared global counts it here, padding included
        self.dynamic_shared_bytes = 0  # the least `smem` that the launch must give
        self.libraries: list[Library] = []  # bitcode that the kernel calls into
        self.reserved_shared_bytes = 0  # fixed allocations in dynamic memory, which the launch adds to `smem`
        self.state: dict[Any, Any] = {}  # what other modules remember for one function, under keys of their own
        self.scopes: list[Scope] = []
        self.constants: dict[tuple[str, str], ir.Value] = {}
        # Constants and allocas go before this placeholder, so that they dominate every use.
        self._anchor = ir.Operation.create("llvm.mlir.undef", [parse_type("i1")], ip=ir.InsertionPoint(entry))
        self.prologue = ir.InsertionPoint(self._anchor)

    def enter(self, scope: Scope) -> None:
        scope.point.__enter__()
        self.scopes.append(scope)

    def leave(self, scope: Scope) -> None:
        if self.scopes[-1] is not scope:
            raise TraceError("an exception was caught outside the run-time branch or loop that raised it")
        self.scopes.pop().point.__exit__(None, None, None)

    @contextmanager
    def activate(self) -> Iterator[Trace]:
        outer, _thread.trace = _thread.trace, self
        try:
            with Scope(self, self.entry):
                yield self
            self._anchor.erase()
        finally:
            while self.scopes:
                self.leave(self.scopes[-1])
            _thread.trace = outer


class _ThreadState(threading.local):
    trace: Trace | None = None


_thread = _ThreadState()


def active() -> Trace | None:
    return _thread.trace


def current() -> Trace:
    trace = _thread.trace
    if trace is None:
        raise TraceError("run-time values exist only while a @flyc.jit function or a @flyc.kernel is traced")
    return trace


def current_kernel(what: str) -> Trace:
    trace = _thread.trace
    if trace is None or not trace.is_kernel:
        raise TraceError(f"{what} can be used only inside a @flyc.kernel")
    return trace


def current_target() -> Target:
    """The target that the running trace compiles for."""
    trace = _thread.trace
    if trace is None:
        raise TraceError("there is a current target only inside a @flyc.jit function or a @flyc.kernel")
    return trace.target


def check_visible(scope: Scope) -> None:
    """Refuses a value that escaped from where it was computed."""
    trace = current()
    if scope in trace.scopes:
        return
    if scope.trace is trace:
        raise TraceError("this value was computed in a run-time branch or loop that has ended; carry it in a variable")
    raise TraceError("this run-time value belongs to another function's trace; pass it as an argument")


_LONG_CODE, _LINE_TABLES = 512, 16  # bytes of bytecode, and how many such functions are remembered
_is_user = functools.cache(_is_user_file)


@functools.lru_cache(maxsize=4096)
def _file_location(file: str, line: int) -> ir.Location:
    return ir.Location.file(file, line, 0, context=context())


_line_tables: dict[int, tuple[CodeType, list[int], list[int]]] = {}  # by `id`, since hashing code reads all of it


def _line(frame: FrameType) -> int:
    """`f_lineno` reads the line table from its start, which makes tracing a long unrolled function quadratic."""
    if frame.f_lasti < _LONG_CODE:
        return frame.f_lineno
    code = frame.f_code
    if (table := _line_tables.get(id(code))) is None:
        if len(_line_tables) >= _LINE_TABLES:
            _line_tables.clear()
        runs = [(start, line or 0) for start, _, line in code.co_lines()]
        table = _line_tables[id(code)] = code, [start for start, _ in runs], [line for _, line in runs]
    return table[2][bisect.bisect(table[1], frame.f_lasti) - 1]


def location() -> ir.Location:
    """The user's current line. `with location():` gives it to operations made by MLIR's own builders."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if _is_user(file):
            return _file_location(file, _line(frame))
        frame = frame.f_back
    return ir.Location.unknown(context())


def create(
    name: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[ir.Value] = (),
    attributes: dict[str, ir.Attribute] | None = None,
    *,
    regions: int = 0,
    point: ir.InsertionPoint | None = None,
) -> ir.Operation:
    """Any operation, at the user's line. `point` may be `current().prologue`, for an alloca."""
    current()
    return ir.Operation.create(name, results, operands, attributes, None, regions, location(), point)


def op(name: str, result: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    """An operation with one result, at MLIR's insertion point: the innermost scope's, unless raw MLIR has moved it."""
    current()
    return ir.Operation.create(name, [result], operands, attributes or None, None, 0, location()).result


def instruction(name: str, *operands: ir.Value, **immediates: Any) -> list[ir.Value]:
    """One entry of the instruction table, for the current target and at the user's line."""
    with location():
        return isa.emit(name, current().target, *operands, **immediates)


def constant(literal: str | int, type_text: str) -> ir.Value:
    """A scalar or splat constant, from MLIR's spelling of both. Each is made once for each function."""
    trace, key = current(), (str(literal), type_text)
    value = trace.constants.get(key)
    if value is None:
        text = f"dense<{literal}>" if type_text.startswith("vector") else literal
        attributes = {"value": parse_attribute(f"{text} : {type_text}")}
        value = create("arith.constant", [parse_type(type_text)], (), attributes, point=trace.prologue).result
        trace.constants[key] = value
    return value
