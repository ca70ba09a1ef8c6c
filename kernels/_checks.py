"""Refusals that name the argument and say what is supported."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError, TraceError

HALVES = (fg.float16, fg.bfloat16)
FLOATS = (*HALVES, fg.float32)
FP8 = (fg.float8_e4m3fn, fg.float8_e5m2, fg.float8_e4m3fnuz, fg.float8_e5m2fnuz)
INDICES = (fg.int32, fg.int64)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name}: {value!r} is not supported; use one of {', '.join(map(repr, choices))}")


def dtype_of(name: str, value: Any, choices: Sequence[fg.DType]) -> fg.DType:
    dtype = as_dtype(value, name)
    one_of(name, dtype, choices)
    return dtype


def expect(name: str, x: Any, dtypes: Sequence[fg.DType], *shape: Any) -> None:
    """An entry of `shape` is an extent, or a name for any extent. A first `...` stands for any number of axes."""
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise ArgumentError(f"{name}: expected an array, got {x!r}")
    dtype_of(name, x.dtype, dtypes)
    is_open = shape[:1] == (...,)
    wanted, actual = shape[is_open:], tuple(x.shape)
    has_rank = len(actual) >= len(wanted) if is_open else len(actual) == len(wanted)
    if not has_rank or any(isinstance(w, int) and w != a for w, a in zip(wanted[::-1], actual[::-1], strict=False)):
        text = ", ".join("..." if extent is ... else str(extent) for extent in shape)
        raise ArgumentError(f"{name}: expected shape ({text}), got {actual}")


def optional(name: str, x: Any, dtypes: Sequence[fg.DType], *shape: Any) -> None:
    if x is not None:
        expect(name, x, dtypes, *shape)


def count(name: str, value: Any, most: int | None = None) -> None:
    if type(value) is not int or value < 1 or (most is not None and value > most):
        limits = "of at least 1" if most is None else f"from 1 to {most}"
        raise ArgumentError(f"{name}: expected an integer {limits}, got {value!r}")


def multiple(name: str, what: str, value: int, of: int) -> None:
    if value < 1 or value % of:
        wanted = f"a positive multiple of {of}" if of > 1 else "at least 1"
        raise ArgumentError(f"{name}: {what} must be {wanted}, not {value}")


def no_gradient(name: str) -> Callable[..., Any]:
    """The `vjp` of a kernel that is for inference."""

    def refuse(*_: Any) -> None:
        raise TraceError(f"{name} has no gradient; detach its arguments, or call it under torch.no_grad()")

    return refuse


def in_reach(*tensors: Any) -> bool:
    """Whether a hand-written kernel's 32-bit offsets reach all of each, and none is empty."""
    return all(0 < math.prod(x.shape) < 1 << 31 for x in tensors)
