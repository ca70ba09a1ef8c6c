"""The compilation in progress."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from flydsl.dsl import compile_hints, trace
from flydsl.targets import Target

__all__ = ["CompilationContext"]


@dataclass(frozen=True)
class CompilationContext:
    target: Target
    in_kernel: bool

    @staticmethod
    def compile_hints(hints: Mapping[str, Any]) -> AbstractContextManager[None]:
        """A context whose hints apply to the jit functions called in it, over their own."""
        return compile_hints.applied(hints)

    @staticmethod
    def get_compile_hints() -> dict[str, Any]:
        return dict(compile_hints.current())

    @classmethod
    def get_current(cls) -> CompilationContext | None:
        """None outside a trace."""
        active = trace.active()
        return None if active is None else cls(active.target, active.is_kernel)
