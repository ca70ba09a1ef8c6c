"""Finds the allocas that are only ever loaded and stored at constant offsets, and so can be plain variables."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flydsl.backend.simulator.reader import Node, Reader, Region, walk
from flydsl.backend.simulator.values import Type, Unsupported, array_element, size_in_memory

_DYNAMIC_INDEX = -(2**31)
CONSTANTS = ("arith.constant", "llvm.mlir.constant")


def address_terms(node: Node) -> tuple[int, list[tuple[int, int]]]:
    """A getelementptr's offset in bytes: a constant, and a (value, scale) for each run-time index."""
    element, values = str(node.attribute("elem_type").value), iter(node.inputs[1:])
    indices = node.attribute("rawConstantIndices")
    offset, terms = 0, []
    for position in range(len(indices)):
        if position:
            if not (array := array_element(element)):
                raise Unsupported(f"indexing into {element}")
            element = array[1]
        if indices[position] == _DYNAMIC_INDEX:
            terms.append((next(values), size_in_memory(element)))
        else:
            offset += indices[position] * size_in_memory(element)
    return offset, terms


@dataclass
class Variable:
    """An alloca, cut into cells of one scalar type."""

    size: int
    accesses: list[tuple[int, Type]] = field(default_factory=list)
    escapes: bool = False
    cell: np.dtype[Any] = field(default=np.dtype(np.int8))
    slots: dict[int, int] = field(default_factory=dict)  # by the cell's offset

    def choose_cell(self) -> None:
        dtypes = {type.dtype for _, type in self.accesses}
        size = math.gcd(8, *(offset for offset, _ in self.accesses), *(dtype.itemsize for dtype in dtypes))
        self.cell = dtypes.pop() if [dtype.itemsize for dtype in dtypes] == [size] else np.dtype(f"i{size}")

    def cells(self, offset: int, type: Type) -> range:
        return range(offset, offset + type.size, self.cell.itemsize)


def find_variables(body: Region, reader: Reader) -> dict[int, tuple[Variable, int]]:
    """For each pointer into such an alloca, the variable and the offset in it."""
    literals: dict[int, Node] = {}
    places: dict[int, tuple[Variable, int]] = {}
    variables = []
    for node in walk(body):
        if node.name in CONSTANTS:
            literals[node.outputs[0]] = node
        elif node.name == "llvm.alloca" and node.inputs[0] in literals:
            element = size_in_memory(str(node.attribute("elem_type").value))
            variables.append(Variable(literals[node.inputs[0]].number("value") * element))
            places[node.outputs[0]] = variables[-1], 0
        else:
            for position, value in enumerate(node.inputs):
                if value in places and not _follow(node, position, reader, literals, places):
                    places[value][0].escapes = True
    for variable in variables:
        variable.choose_cell()
    return {value: place for value, place in places.items() if not place[0].escapes}


def _follow(
    node: Node, position: int, reader: Reader, literals: dict[int, Node], places: dict[int, tuple[Variable, int]]
) -> bool:
    """Records one use of a pointer, and says whether a variable can serve it."""
    variable, offset = places[node.inputs[position]]
    if node.name == "llvm.addrspacecast":
        places[node.outputs[0]] = variable, offset
        return True
    if node.name == "llvm.getelementptr":
        constant, terms = address_terms(node)
        if any(value not in literals for value, _ in terms):
            return False
        constant += sum(literals[value].number("value") * scale for value, scale in terms)
        places[node.outputs[0]] = variable, offset + constant
        return True
    if (node.name, position) not in (("llvm.load", 0), ("llvm.store", 1)):
        return False
    type = reader.type(node.outputs[0] if position == 0 else node.inputs[0])
    variable.accesses.append((offset, type))
    # An access out of bounds is left to private memory, which reports it if it is ever executed.
    return 0 <= offset <= variable.size - type.size and type.bits >= 8
