"""Arithmetic on the leaves of a layout: Python ints, run-time integers and basis strides.

Run-time integers are known here only by their operators, so the algebra needs no trace. Zeros and ones fold,
which keeps a static stride static and the traced code short.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.numeric import Boolean, Int32, Int64, as_numeric, check_scalar
from flydsl.errors import ArgumentError

Leaf = Any


@dataclass(frozen=True, init=False, repr=False)
class Basis:
    """A stride that steps `value` along the coordinate at the path `modes`, where an integer steps an offset."""

    value: Leaf
    modes: tuple[int, ...]

    def __init__(self, value: Leaf, modes: Any) -> None:
        path = tuple(modes) if isinstance(modes, tuple | list) else (modes,)
        if not path or not all(isinstance(mode, int) and mode >= 0 for mode in path):
            raise ArgumentError(f"modes: {modes!r} is not a path of one or more non-negative ints")
        object.__setattr__(self, "value", as_leaf(value, "value"))
        object.__setattr__(self, "modes", path)

    def __mul__(self, factor: Leaf) -> Basis:
        return Basis(mul(self.value, factor), self.modes)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return show(self.value) + "".join(f"E{mode}" for mode in self.modes)

    def as_coordinate(self) -> Any:
        coordinate = self.value
        for mode in reversed(self.modes):
            coordinate = (0,) * mode + (coordinate,)
        return coordinate


def E(*mode: int) -> Basis:
    """The unit stride along the coordinate at the path `mode`."""
    return Basis(1, mode)


def as_leaf(value: Any, argument: str) -> Leaf:
    if isinstance(value, Basis):
        return value
    if trace.is_ir_value(value):
        value = as_numeric(value, argument)
    if callable(getattr(value, "is_static", None)) and not hasattr(value, "numel"):
        if not value.dtype.is_float:
            return int(value) if value.is_static() else value if value.dtype.width >= 32 else value.to(Int32)
    elif hasattr(value, "__index__"):
        return int(operator.index(value))
    raise ArgumentError(f"{argument}: expected integers or nested tuples of them, but found {value!r}")


def is_static(leaf: Leaf) -> bool:
    return leaf is None or type(leaf) is int or (isinstance(leaf, Basis) and type(leaf.value) is int)


def equals(leaf: Leaf, number: int) -> bool:
    """Whether `leaf` is known, while tracing, to be `number`."""
    return type(leaf) is int and leaf == number


def same(a: Leaf, b: Leaf) -> bool:
    """Whether two leaves are known, while tracing, to be equal."""
    if isinstance(a, Basis) and isinstance(b, Basis):
        return a.modes == b.modes and same(a.value, b.value)
    return a is b or (type(b) is int and equals(a, b))


def add(a: Any, b: Any) -> Any:
    """Adds two offsets or two coordinates; a coordinate's missing entries count as zero."""
    a, b = (term.as_coordinate() if isinstance(term, Basis) else term for term in (a, b))
    if equals(a, 0) or equals(b, 0):
        return b if equals(a, 0) else a
    if isinstance(a, tuple) != isinstance(b, tuple):
        raise ArgumentError(f"cannot add {show(a)} and {show(b)}: one is an offset and the other a coordinate")
    if isinstance(a, tuple):
        common = min(len(a), len(b))
        return tuple(map(add, a, b)) + a[common:] + b[common:]
    return a + b


def sub(a: Leaf, b: Leaf) -> Leaf:
    return a if equals(b, 0) else a - b


def mul(a: Leaf, b: Leaf) -> Leaf:
    if isinstance(a, Basis) or isinstance(b, Basis):
        return a * b if isinstance(a, Basis) else b * a
    if equals(a, 0) or equals(b, 0):
        return 0
    if equals(a, 1) or equals(b, 1):
        return b if equals(a, 1) else a
    return a * b


def _check_divisor(a: Leaf, b: Leaf) -> None:
    if equals(b, 0):
        raise ArgumentError(f"cannot divide {show(a)} by zero")


def div(a: Leaf, b: Leaf) -> Leaf:
    _check_divisor(a, b)
    return a if equals(b, 1) or equals(a, 0) else a // b


def mod(a: Leaf, b: Leaf) -> Leaf:
    _check_divisor(a, b)
    return 0 if equals(b, 1) or equals(a, 0) else a % b


def ceil_div(a: Leaf, b: Leaf) -> Leaf:
    # Not (a + b - 1) // b, which overflows for an extent near the top of its type.
    return add(div(a, b), as_leaf(mod(a, b) != 0, "remainder"))


def minimum(a: Leaf, b: Leaf) -> Leaf:
    return min(a, b) if type(a) is int and type(b) is int else (a < b).select(a, b)


def widen(leaf: Leaf) -> Leaf:
    """A run-time integer in 64 bits, so that its product with a large stride cannot wrap."""
    if is_static(leaf) or leaf.dtype.width >= 64:
        return leaf
    return leaf.to(Int64)


def multiple_of(leaf: Leaf, divisibility: int) -> Leaf:
    """Notes on a run-time integer what it is known to be a multiple of."""
    if divisibility != 1:
        leaf.divisibility = divisibility
    return leaf


def divisibility(leaf: Leaf) -> int:
    return abs(leaf) if type(leaf) is int else getattr(leaf, "divisibility", 1)


def require(condition: Any, message: str) -> None:
    """Raises now if a static condition is false; the simulator checks a run-time one."""
    if not isinstance(condition, bool):
        check_scalar(as_numeric(condition, "condition").to(Boolean), message)
    elif not condition:
        raise ArgumentError(message)


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return "(" + ",".join(map(show, value)) + ")"
    if value is None:
        return "*"
    if isinstance(value, int | Basis):
        return repr(value)
    notes = [f"i{value.dtype.width}"] if value.dtype.width != 32 else []
    if divisibility(value) != 1:
        notes.append(f"div={divisibility(value)}")
    return "?{" + " ".join(notes) + "}" if notes else "?"
