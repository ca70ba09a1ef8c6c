"""Rewrites that happen during a trace, before a gradient is taken, and how they give way to a schedule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from flydsl.errors import ScheduleError

if TYPE_CHECKING:
    from flydsl.graph.tracing.traced import Traced

P = TypeVar("P")

_rewrites = ContextVar("rewrites", default=True)
may_rewrite = _rewrites.get


def compile_either(traced: Traced, trace: Callable[[], Traced], compile: Callable[[Traced], P]) -> tuple[Traced, P]:
    """If the schedule does not fit a trace that was rewritten, it may fit the function as it is written."""
    try:
        return traced, compile(traced)
    except ScheduleError:
        if any(node.attrs.get("written") for node in traced.function.nodes):
            token = _rewrites.set(False)
            try:
                with contextlib.suppress(ScheduleError):
                    return (plain := trace()), compile(plain)
            finally:
                _rewrites.reset(token)
        raise
