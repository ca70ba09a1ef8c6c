"""Translates constants, arithmetic and vector operations, each with its rule for undefined operands."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence

import numpy as np

from flydsl.backend.simulator import arithmetic, odd_integers
from flydsl.backend.simulator.arithmetic import Function
from flydsl.backend.simulator.builder import Builder, handles
from flydsl.backend.simulator.program import TaintRule
from flydsl.backend.simulator.reader import Node, literal
from flydsl.backend.simulator.registers import CONSTANTS
from flydsl.backend.simulator.values import Unsupported, bare, origins, spread
from flydsl.isa.meaning import Array, reinterpret, vector

OVERLOAD = re.compile(r"(\.(v\d+)?(i|f|bf|p)\d+)+$")


def moves(function: Function, data: int | None = None) -> TaintRule:
    """The rule of a function that only rearranges its first `data` operands, as the others direct."""

    def rule(result: Array, operands: Sequence[Array]) -> Array:
        controls = () if data is None else operands[data:]
        origin = function(*map(origins, operands[:data]), *map(bare, controls))
        undirected = spread(result, controls)
        return origin if undirected is None else np.maximum(origin, undirected)

    return rule


def _decided_by(absorbing: int) -> TaintRule:
    """`0 & x` and `~0 | x` are defined whatever x is."""

    def rule(result: Array, operands: Sequence[Array]) -> Array:
        origin = spread(result, operands)
        for operand in operands:
            decides = bare(operand) == np.int8(absorbing).astype(result.dtype)
            origin = np.where(decides & (origins(operand) == 0), 0, origin)
        return origin

    return rule


_RULES: dict[Function, TaintRule] = {operator.and_: _decided_by(0), operator.or_: _decided_by(-1)}


def _translate_odd(builder: Builder, node: Node, name: str) -> bool:
    *operands, result = types = [builder.type(value) for value in (*node.inputs, node.outputs[0])]
    if odd := any(type.odd_bits for type in types):
        builder.pure(odd_integers.operation(name, operands, result), node.inputs, node.outputs[0])
    return odd


def translate_arithmetic(builder: Builder, node: Node, name: str) -> bool:
    """Whether `name`, of an operation or an intrinsic, is target-neutral arithmetic."""
    dialect, _, name = name.partition(".")
    if dialect not in ("arith", "llvm") or not node.outputs:
        return False
    if node.name == "llvm.call_intrinsic":
        name = "intr." + OVERLOAD.sub("", name)
    if name != "intr.trunc":  # plain `trunc` narrows an integer
        name = name.removeprefix("intr.")
    if _translate_odd(builder, node, name):
        return True
    if function := arithmetic.FUNCTIONS.get(name):
        if builder.type(node.outputs[0]).dtype == np.bool_:
            function = arithmetic.on_booleans(function)
        builder.pure(function, node.inputs, node.outputs[0], _RULES.get(function, spread))
    elif cast := arithmetic.CASTS.get(name):
        if name == "truncf" and node.number("roundingmode"):
            raise Unsupported("arith.truncf with a rounding mode")
        dtype = builder.type(node.outputs[0]).dtype
        builder.pure(lambda value: cast(value, dtype), node.inputs, node.outputs[0])
    elif name in arithmetic.PAIRS:
        for part, output in zip(arithmetic.PAIRS[name], node.outputs, strict=True):
            builder.pure(part, node.inputs, output)
    else:
        return False
    return True


@handles(*CONSTANTS)
def _constant(builder: Builder, node: Node) -> None:
    builder.slots[node.outputs[0]] = literal(node.attribute("value"), builder.type(node.outputs[0]))


@handles("llvm.mlir.zero")
def _zero(builder: Builder, node: Node) -> None:
    builder.slots[node.outputs[0]] = np.zeros_like(builder.type(node.outputs[0]).garbage())[()]


@handles("llvm.intr.assume", "llvm.intr.lifetime.start", "llvm.intr.lifetime.end")
def _hint(builder: Builder, node: Node) -> None:
    """These compute nothing."""


@handles("arith.cmpi", "llvm.icmp", "arith.cmpf", "llvm.fcmp")
def _compare(builder: Builder, node: Node) -> None:
    predicate = node.number("predicate")
    if node.name in ("arith.cmpf", "llvm.fcmp"):
        builder.pure(arithmetic.FLOAT_COMPARISONS[predicate], node.inputs, node.outputs[0])
    elif not _translate_odd(builder, node, odd_integers.PREDICATES[predicate]):
        builder.pure(arithmetic.INTEGER_COMPARISONS[predicate], node.inputs, node.outputs[0])


def _select(first: Array, second: Array, condition: Array) -> Array:
    return arithmetic.select(condition, first, second)


@handles("arith.select", "llvm.select")
def _translate_select(builder: Builder, node: Node) -> None:
    condition, first, second = node.inputs
    builder.pure(_select, (first, second, condition), node.outputs[0], moves(_select, 2))


@handles("arith.bitcast", "llvm.bitcast", "vector.bitcast")
def _bitcast(builder: Builder, node: Node) -> None:
    source, result = builder.type(node.inputs[0]), builder.type(node.outputs[0])
    if min(source.bits, result.bits) < 8:
        builder.pure(lambda value: odd_integers.packed_bitcast(value, source, result), node.inputs, node.outputs[0])
    else:
        builder.pure(lambda value: reinterpret(value, result.dtype, result.count), node.inputs, node.outputs[0])


@handles("llvm.extractvalue")
def _member(builder: Builder, node: Node) -> None:
    builder.aliases[node.outputs[0]] = builder.structs[node.inputs[0]][node.attribute("position")[0]]


def _rearrange(builder: Builder, node: Node, function: Function, data: int | None = None) -> None:
    builder.pure(function, node.inputs, node.outputs[0], moves(function, data))


@handles("vector.from_elements")
def _from_elements(builder: Builder, node: Node) -> None:
    _rearrange(builder, node, vector)


@handles("vector.to_elements")
def _to_elements(builder: Builder, node: Node) -> None:
    for position, output in enumerate(node.outputs):
        function = operator.itemgetter(position)
        builder.pure(function, node.inputs, output, moves(function))


@handles("vector.broadcast")
def _broadcast(builder: Builder, node: Node) -> None:
    count = builder.type(node.outputs[0]).count or 1
    _rearrange(builder, node, lambda value: np.broadcast_to(value, (count, *(value.shape[-2:] or (1, 1)))))


def _extract(source: Array, position: Array) -> Array:
    if np.ndim(position) == 0:
        element = source[position % len(source)]
        return element[0, 0] if element.size == 1 else element
    return np.take_along_axis(source, position[None] % len(source), axis=0)[0]


def _insert(element: Array, source: Array, position: Array) -> Array:
    return np.where(np.arange(len(source))[:, None, None] == position, element, source)


@handles("vector.extract", "llvm.extractelement")
def _translate_extract(builder: Builder, node: Node) -> None:
    if len(node.inputs) == 1:
        node.inputs.append(builder.new_slot(np.int32(node.attribute("static_position")[0])))
    _rearrange(builder, node, _extract, 1)


@handles("vector.insert", "llvm.insertelement")
def _translate_insert(builder: Builder, node: Node) -> None:
    if node.name == "llvm.insertelement":
        node.inputs[:2] = node.inputs[1], node.inputs[0]
    elif len(node.inputs) == 2:
        node.inputs.append(builder.new_slot(np.int32(node.attribute("static_position")[0])))
    _rearrange(builder, node, _insert, 2)


@handles("vector.shuffle", "llvm.shufflevector")
def _shuffle(builder: Builder, node: Node) -> None:
    mask = node.attribute("mask")
    picks = [max(mask[index], 0) for index in range(len(mask))]

    def shuffle(first: Array, second: Array) -> Array:
        if max(picks) < len(first):
            return first[picks]
        return vector(*(first[pick] if pick < len(first) else second[pick - len(first)] for pick in picks))

    _rearrange(builder, node, shuffle)
