"""A graph as plain data that is equal in every process, and different for graphs that compile differently."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import sys
from typing import Any

import numpy as np

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.graph.ir.core import Combiner, Function, Node, Value
from flydsl.graph.ir.outlines import outline
from flydsl.sizes import Real, Size

_PLAIN = (bool, int, float, str, type(None), DType, Size, Real, enum.Enum, np.generic)


class Unidentified(Exception):
    """It holds something that may differ between processes without looking different, such as the user's code."""


def identity(function: Function) -> tuple[Any, list[Location]]:
    """The data, and the user's lines, which the data only numbers. It leaves out the ranges of dynamic sizes."""
    numbers: dict[Value | Location, int] = {}
    return _data(function, numbers), [item for item in numbers if isinstance(item, Location)]


def _data(item: Any, numbers: dict[Value | Location, int]) -> Any:
    if isinstance(item, _PLAIN):
        return repr(item)
    if isinstance(item, Value | Location):
        return numbers.setdefault(item, len(numbers))
    if isinstance(item, tuple | list):
        return [_data(each, numbers) for each in item]
    if isinstance(item, dict):
        return [_data(pair, numbers) for pair in item.items() if pair[0] != "replay"]  # only a loop's gradient reads it
    if isinstance(item, Combiner):  # it is shared, and has the line of its first use in the process
        body = outline(item.body.nodes, (output.value for output in item.body.outputs))
        return _data((body, item.identity, item.commutative, item.builtin), numbers)
    if isinstance(item, np.ndarray):
        return item.dtype.name, item.shape, hashlib.sha256(item.tobytes()).hexdigest()
    if dataclasses.is_dataclass(item) and type(item).__module__.startswith("flydsl."):
        unused = "location" if isinstance(item, Node) and item.op == "input" else ""  # it is the caller's line
        parts = [getattr(item, field.name) for field in dataclasses.fields(item) if field.name != unused]
        if isinstance(item, Node):
            parts += [(value.shape, value.dtype, value.name, value.named) for value in item.results]
        return type(item).__name__, _data(parts, numbers)
    module, name = str(getattr(item, "__module__", "")), str(getattr(item, "__name__", ""))
    if module.startswith("flydsl.") and getattr(sys.modules[module], name, None) is item:
        return module, name
    raise Unidentified(repr(item))
