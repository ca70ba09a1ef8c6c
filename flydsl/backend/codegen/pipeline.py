"""A fluent list of MLIR passes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flydsl.errors import CompileError

Observer = Callable[[str, str], None]  # called with the name of a stage and the text after it

_USES_OF_A_CONTEXT = 200
_reused = threading.local()


def _option(name: str, value: object) -> str:
    return f"{name.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"


@dataclass(frozen=True)
class Pipeline:
    """Passes over a `builtin.module`. Every method returns a longer pipeline and leaves this one as it is.

    Any registered pass is a method, with underscores for its hyphens:

        Pipeline().nested("gpu.module", Pipeline().canonicalize(top_down=False).cse()).run(text)
    """

    passes: tuple[str, ...] = ()

    def add(self, name: str, **options: object) -> Pipeline:
        settings = " ".join(_option(key, value) for key, value in options.items())
        return Pipeline((*self.passes, f"{name}{{{settings}}}" if settings else name))

    def __getattr__(self, name: str) -> Callable[..., Pipeline]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda **options: self.add(name.replace("_", "-"), **options)

    def nested(self, operation: str, inner: Pipeline) -> Pipeline:
        """Runs `inner` on each `operation` that the module holds directly."""
        return Pipeline((*self.passes, *(f"{operation}({text})" for text in inner.passes)))

    def Gpu(self, inner: Pipeline) -> Pipeline:
        return self.nested("gpu.module", inner)

    def __add__(self, other: Pipeline) -> Pipeline:
        return Pipeline(self.passes + other.passes)

    def __str__(self) -> str:
        return f"builtin.module({','.join(self.passes)})"

    def run(self, text: Any, observer: Observer | None = None) -> Any:
        """Returns the MLIR text after the passes. A FLIR module gives another such module."""
        if hasattr(text, "__fly_run_pipeline__"):
            return text.__fly_run_pipeline__(self, observer)
        with new_context():
            module = parse(text)
            self.apply(module, observer)
            return str(module)

    def apply(self, module: Any, observer: Observer | None = None) -> None:
        """Changes an `mlir.ir.Module` in place."""
        from mlir import ir
        from mlir.passmanager import PassManager

        for text in self.passes:
            try:
                PassManager.parse(f"builtin.module({text})", module.context).run(module.operation)
            except (ir.MLIRError, ValueError) as error:
                raise CompileError(f"the pass {text} failed: {_brief(error)}") from error
            if observer is not None:
                observer(text.split("{")[0].split("(")[-1].rstrip(")"), str(module))


def new_context() -> Any:
    from mlir import ir

    context = ir.Context()
    context.enable_multithreading(False)  # one small function gains nothing, and idle pools outlive a fork badly
    return context


def reused_context() -> Any:
    """This thread's context. Making one costs more than lowering a small kernel, but none frees its attributes."""
    if not getattr(_reused, "uses_left", 0):
        _reused.context, _reused.uses_left = new_context(), _USES_OF_A_CONTEXT
    _reused.uses_left -= 1
    return _reused.context


def parse(text: str) -> Any:
    from mlir import ir

    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        raise CompileError(f"not valid MLIR: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    """MLIR's diagnostics go on to print whole operations."""
    return " ".join(line.strip() for line in str(error).splitlines()[:2])[:600]
