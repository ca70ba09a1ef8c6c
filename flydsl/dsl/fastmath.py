"""Floating-point options: rounding modes, and the flags that let the compiler change a result."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from flydsl.dsl import trace
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


class RoundingMode(enum.IntEnum):
    to_nearest_even = 0
    downward = 1
    upward = 2
    toward_zero = 3
    to_nearest_away = 4


class FastMathFlags(enum.IntFlag):
    none = 0
    reassoc = 1
    nnan = 2
    ninf = 4
    nsz = 8
    arcp = 16
    contract = 32
    afn = 64
    fast = 127


_ambient: ContextVar[FastMathFlags] = ContextVar("fastmath", default=FastMathFlags.none)


def resolve_flags(flags: Any = None) -> FastMathFlags:
    """The flags that a `fastmath=` keyword stands for; None means those of the enclosing context."""
    if flags is None:
        return _ambient.get()
    if isinstance(flags, FastMathFlags):
        return flags
    if isinstance(flags, bool):
        return FastMathFlags.fast if flags else FastMathFlags.none
    result = FastMathFlags.none
    if isinstance(flags, list | tuple | set):
        for flag in flags:
            result |= resolve_flags(flag)
        return result
    for name in str(flags).split(","):
        if name.strip() not in FastMathFlags.__members__:
            raise ArgumentError(f"fastmath: {name!r} is not one of {', '.join(FastMathFlags.__members__)}")
        result |= FastMathFlags[name.strip()]
    return result


@contextmanager
def fastmath(flags: Any) -> Iterator[None]:
    """Gives `flags` to the float operations traced inside, unless they have a `fastmath=` keyword."""
    token = _ambient.set(resolve_flags(flags))
    try:
        yield
    finally:
        _ambient.reset(token)


def flag_attributes(flags: Any = None) -> dict[str, ir.Attribute]:
    """The attributes of an `arith` float operation."""
    resolved = resolve_flags(flags)
    if not resolved:
        return {}
    return {"fastmath": trace.parse_attribute(f"#arith.fastmath<{','.join(str(flag.name) for flag in resolved)}>")}
