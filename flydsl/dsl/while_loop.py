"""The functional form of `while`, for code that the control-flow rewriter does not see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl.launcher import jit


@jit
def _repeat(condition: Callable[[Any], Any], body: Callable[[Any], Any], carried: Any) -> Any:
    while condition(carried):
        carried = body(carried)
    return carried


def loop_while(condition: Callable[[Any], Any], body: Callable[[Any], Any], carried: Any) -> Any:
    """Runs `carried = body(carried)` for as long as `condition(carried)` holds, and returns the last `carried`."""
    return _repeat(condition, body, carried)
