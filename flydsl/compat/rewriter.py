"""The entry points of ROCm/FlyDSL's source rewriter that kernels call themselves."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.control import branch
from flydsl.dsl.launcher import JitFunction


class ASTRewriter:
    @staticmethod
    def transform(f: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a helper run-time control flow, as `flyc.jit` does."""
        traced = JitFunction(f)
        return functools.wraps(f)(lambda *args, **kwargs: (traced if trace.active() else f)(*args, **kwargs))


class ReplaceIfWithDispatch:
    @staticmethod
    def scf_if_dispatch(
        cond: Any,
        then_fn: Callable[..., Any],
        else_fn: Callable[..., Any] | None = None,
        *,
        result_names: Sequence[str] = (),
        result_values: Sequence[Any] = (),
        state_names: Sequence[str] = (),
        state_values: Sequence[Any] = (),
    ) -> Any:
        """`fx.branch` over named values. An arm takes them, perhaps after the names, and returns their changes."""
        names, before = tuple(result_names or state_names), tuple(result_values or state_values)

        def arm(function: Callable[..., Any] | None) -> tuple[Any, ...]:
            if function is None:
                return before
            try:
                arguments = inspect.signature(function).bind(names, *before).args
            except TypeError:
                arguments = before
            after = function(*arguments)
            if after is None or not names:
                return before
            if isinstance(after, dict):
                return tuple(after.get(name, value) for name, value in zip(names, before, strict=True))
            return tuple(after) if isinstance(after, tuple | list) else (after,)

        results = branch(cond, lambda: arm(then_fn), lambda: arm(else_fn))
        return results if len(results) > 1 else next(iter(results), None)


def dsl_loc_tracing(fn: Any) -> Any:
    """Every operation carries the user's line already."""
    return fn
