"""Checks that data read from JSON has the form that its reader expects."""

from __future__ import annotations

import functools
import reprlib
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

# What reading data of another form can raise.
MISREAD = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, SyntaxError, NameError)


def conformed(value: Any, form: Any, where: str) -> Any:
    """`value` with tuples for its lists. `form` is an annotation made of plain types, unions and tuples."""
    options = typing.get_args(form) if typing.get_origin(form) in (types.UnionType, typing.Union) else (form,)
    for option in options:
        if option is Any or type(value) is option or (option is float and type(value) is int):
            return value
        if typing.get_origin(option) is tuple and isinstance(value, list | tuple):
            items = typing.get_args(option)
            items = items[:1] * len(value) if items[-1] is ... else items
            if len(items) == len(value):
                return tuple(conformed(*pair, where) for pair in zip(value, items, strict=True))
    raise ValueError(f"{where} cannot be {reprlib.repr(value)}")


def record_of(kind: type[T], data: dict[str, Any], **given: Any) -> T:
    """A dataclass whose fields are `given`, or come from `data` and are checked against their annotations."""
    forms = _forms(kind)
    return kind(**{name: conformed(value, forms[name], name) for name, value in data.items()}, **given)


_forms: Any = functools.cache(typing.get_type_hints)
