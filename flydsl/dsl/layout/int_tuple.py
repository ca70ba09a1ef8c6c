"""`IntTuple`, the result of layout queries. A static leaf is also an `int`, and a nested one also a `tuple`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.tuples import Nested
from flydsl.errors import ArgumentError


class IntTuple:
    """An integer, or a nested tuple of integers, each static or known at run time."""

    def unpack(self) -> Nested:
        """Nested Python tuples of ints and run-time scalars."""
        raise NotImplementedError

    def to_py_value(self) -> Nested:
        return self.unpack()

    def __getitem__(self, mode: Any) -> Any:
        if isinstance(mode, slice):
            return wrap(tuples.modes(self.unpack())[mode])
        return wrap(tuples.at(self.unpack(), mode))

    @property
    def rank(self) -> int:
        return len(tuples.modes(self.unpack()))

    @property
    def depth(self) -> int:
        return tuples.depth(self.unpack())

    @property
    def is_leaf(self) -> bool:
        return not isinstance(self, tuple)

    @property
    def is_static(self) -> bool:
        return tuples.is_static(self.unpack())

    @property
    def get_static_leaf_int(self) -> int:
        if not isinstance(self, int):
            raise ArgumentError(f"{self} is not a single static integer")
        return int(self)

    def __repr__(self) -> str:
        return f"IntTuple<{leaves.show(self.unpack())}>"


class _Static(IntTuple, int):
    __repr__ = int.__repr__
    __iter__ = None  # or else `__getitem__` would make NumPy and others take it for a sequence

    def unpack(self) -> int:
        return int(self)


class _Nested(IntTuple, tuple[Any, ...]):
    def __new__(cls, entries: Iterable[Any]) -> _Nested:
        return tuple.__new__(cls, as_nested(tuple(entries), "elems"))

    def unpack(self) -> Nested:
        return tuple(iter(self))

    def __fly_flatten__(self) -> tuple[Nested, None]:
        return self.unpack(), None

    @classmethod
    def __fly_unflatten__(cls, static: None, children: list[Any]) -> _Nested:
        return cls(children)


class _Symbolic(IntTuple):
    """A run-time integer, a basis stride or None. Operators act on the value inside."""

    def __init__(self, leaf: leaves.Leaf) -> None:
        self._leaf = leaf

    def unpack(self) -> Nested:
        return self._leaf

    __fly_scalar__ = unpack

    def __fly_flatten__(self) -> tuple[tuple[Any], None]:
        return (self._leaf,), None

    @classmethod
    def __fly_unflatten__(cls, static: None, children: list[Any]) -> _Symbolic:
        return cls(*children)

    def __bool__(self) -> bool:
        return bool(self._leaf)


def _forward(function: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: _Symbolic, other: Any) -> Any:
        other = other.unpack() if isinstance(other, IntTuple) else other
        return function(other, self.unpack()) if reflected else function(self.unpack(), other)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(_Symbolic, f"__{_name}__", _forward(getattr(operator, _name), reflected=False))
    setattr(_Symbolic, f"__r{_name}__", _forward(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Symbolic, f"__{_name}__", _forward(getattr(operator, _name), reflected=False))


def wrap(value: Nested) -> Any:
    if type(value) is int:
        return _Static(value)
    return tuple.__new__(_Nested, value) if isinstance(value, tuple) else _Symbolic(value)


def as_nested(value: Any, argument: str) -> Nested:
    """Plain nested tuples from whatever a user may pass for an integer tuple."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, IntTuple):
        return value.unpack()
    if isinstance(value, tuple | list):
        return tuple([as_nested(entry, argument) for entry in value])
    return leaves.as_leaf(value, argument)
