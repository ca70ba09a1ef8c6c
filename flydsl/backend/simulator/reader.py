"""Reads a kernel's MLIR into plain records, in one pass through the bindings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from flydsl.backend.simulator.odd_integers import encode
from flydsl.backend.simulator.values import Type, parse_type
from flydsl.errors import Location
from flydsl.isa.meaning import Array


@dataclass(slots=True)
class Region:
    arguments: list[int]
    nodes: list[Node]


@dataclass(slots=True)
class Node:
    """One operation. Values are numbered; `operation` is valid only while its module lives."""

    name: str
    inputs: list[int]
    outputs: list[int]
    regions: list[Region]
    operation: ir.Operation

    def attribute(self, name: str, default: Any = None) -> Any:
        attributes = self.operation.attributes
        return attributes[name] if name in attributes else default  # noqa: SIM401 (it has no `get`)

    def number(self, name: str, default: int = 0) -> int:
        attribute = self.attribute(name)
        return default if attribute is None else int(attribute.value)

    def location(self) -> Location | None:
        location = self.operation.location
        if not location.is_a_file() or location.filename == "-":  # the parser's name for the text itself
            return None
        return Location(location.filename, location.start_line)


class Reader:
    def __init__(self) -> None:
        self.type_texts: list[str] = []  # of each value
        self._numbers: dict[ir.Value, int] = {}
        self._texts: dict[ir.Type, str] = {}

    def type(self, value: int) -> Type:
        return parse_type(self.type_texts[value])

    def region(self, region: ir.Region) -> Region:
        if len(region.blocks) == 0:
            return Region([], [])
        block = region.blocks[0]
        arguments = [self._define(argument) for argument in block.arguments]
        return Region(arguments, [self.node(view.operation) for view in block.operations])

    def node(self, operation: ir.Operation) -> Node:
        # The bindings' sequences end an iteration by raising in C++, which costs more than the rest of the reading.
        operands, results, regions = operation.operands, operation.results, operation.regions
        return Node(
            operation.name,
            [self._numbers[operands[index]] for index in range(len(operands))],
            [self._define(results[index]) for index in range(len(results))],
            [self.region(regions[index]) for index in range(len(regions))],
            operation,
        )

    def _define(self, value: ir.Value) -> int:
        type = value.type
        if (text := self._texts.get(type)) is None:
            text = self._texts[type] = str(type)
        self._numbers[value] = number = len(self.type_texts)
        self.type_texts.append(text)
        return number


def walk(region: Region) -> Iterator[Node]:
    for node in region.nodes:
        yield node
        for inner in node.regions:
            yield from walk(inner)


def _scalar(attribute: Any, dtype: np.dtype[Any]) -> Array:
    number = attribute.value
    if dtype.kind == "i":
        return np.uint64(number % 2**64).astype(dtype)
    return dtype.type(number)


def literal(attribute: Any, type: Type) -> Array:
    """The value of a constant."""
    if type.odd_bits:
        numbers = [int(text) for text in re.findall(r"-?\d+", str(attribute).partition(" : ")[0])]
        return np.resize(encode(numbers, type), () if type.count is None else (type.count, 1, 1))[()]
    if type.count is None:
        return _scalar(attribute, type.dtype)
    if attribute.is_splat:
        return np.full((type.count, 1, 1), _scalar(attribute.get_splat_value(), type.dtype))
    if type.dtype.kind in "ib":
        return np.array([attribute[index] for index in range(type.count)]).astype(type.dtype).reshape(-1, 1, 1)
    # The bindings cannot index narrow floats, so each element is parsed again from its text.
    elements, element_type = re.findall(r"dense<(.*)> : \w+<\d+x(\w+)>", str(attribute))[0]
    if elements.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(elements[3:-1]), type.dtype).reshape(-1, 1, 1)
    parsed = [ir.Attribute.parse(f"{element} : {element_type}") for element in elements[1:-1].split(", ")]
    return np.array([_scalar(element, type.dtype) for element in parsed]).reshape(-1, 1, 1)
