"""Lets MLIR's builders take scalars, vectors, pointers and Python numbers, and gives them the user's line."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from mlir import ir

from flydsl.compat.buffer_ops import BufferResourceDescriptor
from flydsl.compat.raw.values import RawValue, literal_like, raw
from flydsl.dsl import arithmetic, trace
from flydsl.dsl.fastmath import FastMathFlags, flag_attributes
from flydsl.dsl.numeric import NumericMeta
from flydsl.dsl.operand import Operand
from flydsl.dsl.pointer import Pointer
from flydsl.dsl.typing import VectorAlias

_FOREIGN_ELEMENT = re.compile(r"index|f([468])E\w+")


def as_type(type: Any) -> Any:
    """`index` is i64 here, and a narrow float is an integer of its width."""
    if isinstance(type, NumericMeta | VectorAlias):
        return type.ir_type
    if isinstance(type, ir.Type) and _FOREIGN_ELEMENT.search(text := str(type)):
        return trace.parse_type(_FOREIGN_ELEMENT.sub(lambda match: f"i{match[1] or 64}", text))
    return type


def as_value(value: Any, like: Any = None) -> Any:
    """The MLIR value of whatever has one. A Python number has the type of `like`, or else its usual one."""
    if isinstance(value, ir.Value) or value is None:
        return value
    if isinstance(value, ir.OpView | ir.Operation):
        return value.result
    if isinstance(value, Pointer | BufferResourceDescriptor):
        return value.ir_value()
    if arithmetic.is_operand(value):
        return raw(arithmetic.as_operand(literal_like(value, like)))
    return [as_value(item) for item in value] if isinstance(value, list | tuple) else value


def _as_other(value: Any) -> Any:
    """An argument that is not known to be an operand: a type, an attribute, or an operand of a hand-written builder."""
    if isinstance(value, list | tuple):
        return type(value)(map(_as_other, value))
    if isinstance(value, FastMathFlags):
        return flag_attributes(value).get("fastmath")
    return as_value(value) if isinstance(value, Operand | Pointer | BufferResourceDescriptor) else as_type(value)


def operation_class(builder: Any) -> Any:
    """A builder is a class of operations, or a function that makes one."""
    if isinstance(builder, type):
        return builder
    found = (builder.__globals__.get(name) for name in builder.__code__.co_names)
    return next((each for each in found if isinstance(each, type) and issubclass(each, ir.OpView)), None)


def parameters(builder: Any) -> list[str]:
    return (
        list(inspect.signature(builder.__init__).parameters)[1:]  # type: ignore[misc]
        if isinstance(builder, type)
        else list(inspect.signature(builder).parameters)
    )


@functools.cache
def _roles(builder: Any) -> list[tuple[str, str]]:
    """Each parameter's name, with the type of the operation's property for it, as the generated class annotates it."""
    kind, names = operation_class(builder), parameters(builder)
    members = parameters(kind) if kind else []
    getters = [getattr(getattr(kind, member, None), "fget", None) for member in members]
    roles = [str(getattr(getter, "__annotations__", {}).get("return", "")) for getter in getters]
    return list(zip(names, roles if len(roles) == len(names) else [""] * len(names), strict=True))


def _arguments(builder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    roles = dict(_roles(builder))
    given = [*zip(roles, args, strict=False), *kwargs.items()]
    # The operands of `arith` share one type, which a Python number among them takes.
    siblings = [
        value
        for _, value in given
        if isinstance(value, Operand | RawValue) and ".arith" in builder.__module__.replace("._", ".")
    ]

    def adapt(name: str, value: Any) -> Any:
        role = roles.get(name, "")
        if "Value" in role or "OpOperandList" in role:
            return as_value(value, siblings[-1] if siblings else None)
        if "Attr" in role and isinstance(value, Operand | RawValue) and value.is_static():
            return arithmetic.as_operand(value).value
        return bool(value) if "BoolAttr" in role and type(value) is int else _as_other(value)

    positional = [adapt(*pair) for pair in given[: len(given) - len(kwargs)]]
    return [*positional, *args[len(positional) :]], {name: adapt(name, value) for name, value in kwargs.items()}


def _at_users_line() -> Any:
    return contextlib.nullcontext() if trace.active() is None else trace.location()


def adapted(builder: Any) -> Any:
    """A builder function or a class of operations, adapted. Anything else, such as an enumeration, passes through."""
    if isinstance(builder, type) and issubclass(builder, ir.OpView):

        def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            positional, keywords = _arguments(builder, args, kwargs)
            with _at_users_line():
                builder.__init__(self, *positional, **keywords)  # type: ignore[misc]

        return type(builder.__name__, (builder,), {"__init__": initialize})
    if not inspect.isfunction(builder):
        return builder

    @functools.wraps(builder)
    def build(*args: Any, **kwargs: Any) -> Any:
        positional, keywords = _arguments(builder, args, kwargs)
        with _at_users_line():
            return builder(*positional, **keywords)

    return build


def giving_raw(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `fx`, in the place of a builder."""

    @functools.wraps(function)
    def build(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        with ip or contextlib.nullcontext():
            return raw(function(*args, **kwargs))

    return build
