"""The compilation in progress."""

from __future__ import annotations

from dataclasses import dataclass

from flydsl.dsl import trace
from flydsl.targets import Target

__all__ = ["CompilationContext"]


@dataclass(frozen=True)
class CompilationContext:
    target: Target
    in_kernel: bool

    @classmethod
    def get_current(cls) -> CompilationContext | None:
        """None outside a trace."""
        active = trace.active()
        return None if active is None else cls(active.target, active.is_kernel)
