"""What the two decorators share: a Python function whose control flow is rewritten when it is first traced."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from flydsl.dsl import trace, values
from flydsl.dsl.numeric import NumericMeta
from flydsl.dsl.rewrite import source, statements
from flydsl.errors import ArgumentError, Location, TraceError

if TYPE_CHECKING:
    from mlir import ir


class TracedFunction:
    __name__: str
    __wrapped__: FunctionType

    def __init__(self, function: Any) -> None:
        if not isinstance(function, FunctionType):
            raise ArgumentError(f"function: expected a Python function to decorate, got {function!r}")
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.function = function
        self.signature = inspect.signature(function)
        self._lines = source.source_lines(function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    @property
    def _func(self) -> FunctionType:
        return self.function

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        """By parameter. One written as a string is evaluated, and left out if it names something out of reach."""
        found = {}
        for name, parameter in self.signature.parameters.items():
            annotation = parameter.annotation
            if isinstance(annotation, str):
                with suppress(Exception):
                    nonlocals = inspect.getclosurevars(self.function).nonlocals
                    found[name] = eval(annotation, self.function.__globals__, nonlocals)
            elif annotation is not parameter.empty:
                found[name] = annotation
        return found

    @functools.cached_property
    def _rewritten(self) -> FunctionType | None:
        return source.rewritten(self.function, self._lines)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """Matches arguments to parameters, and gives each Python number its parameter's scalar type."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}({', '.join(self.signature.parameters)}): {error}") from None
        bound.apply_defaults()
        for name, annotation in self.annotations.items():
            value = bound.arguments[name]
            if isinstance(annotation, NumericMeta) and annotation.width and type(value) in values.NUMBERS:
                bound.arguments[name] = annotation(value)
                if not annotation.is_float and bound.arguments[name].value != value:  # type: ignore[attr-defined]
                    raise ArgumentError(f"{name}: {value!r} does not fit in {annotation}")
        return bound

    def run(self, bound: inspect.BoundArguments) -> Any:
        """Traces the body at the current point."""
        try:
            with statements.explaining_unbound_names():
                return (self._rewritten or self.function)(*bound.args, **bound.kwargs)
        except TraceError as error:
            if self._rewritten is None:
                error.add_note(f"The source of {self.__name__} was not found, so its control flow is plain Python.")
            raise

    def location(self) -> Location:
        return Location(self.function.__code__.co_filename, self.function.__code__.co_firstlineno)

    @contextmanager
    def building(self, text: str) -> Iterator[ir.Module]:
        """Parses the frame of a module, and verifies what has been traced into it."""
        with trace.context(), trace.ir.Location.file(*self.location(), 0):
            try:
                module = trace.ir.Module.parse(text)
                yield module
                module.operation.verify()
            except trace.ir.MLIRError as error:
                raise self._invalid(error) from None

    def _invalid(self, error: Any) -> TraceError:
        if not error.error_diagnostics:
            return TraceError(f"{self.__name__} is not valid: {error}")
        first = error.error_diagnostics[0]
        place = re.search(r'"([^"]+)":(\d+)', str(first.location))
        message = first.message
        if "dominate" in message or "outside the region" in message:
            message = "a value is used outside the branch, loop or function that computed it"
        location = Location(place[1], int(place[2])) if place and place[1] != "-" else self.location()
        return TraceError(f"{self.__name__} is not valid: {message}", location=location)


def open_entry(function: ir.Operation) -> ir.Block:
    """The entry block of a function just parsed, without the terminator that the parser needed."""
    function.location = trace.ir.Location.current
    entry = function.regions[0].blocks[0]
    entry.operations[0].erase()
    return entry


def module_text(module: ir.Module) -> str:
    return module.operation.get_asm(enable_debug_info=True, assume_verified=True)
