"""Translates pointers, allocas, loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.backend.simulator.atomics import OPERATIONS
from flydsl.backend.simulator.builder import Builder, handles
from flydsl.backend.simulator.instructions import add_effect
from flydsl.backend.simulator.memory import WINDOWS
from flydsl.backend.simulator.program import Allocation, Step
from flydsl.backend.simulator.pure_ops import moves, translate_arithmetic
from flydsl.backend.simulator.reader import Node
from flydsl.backend.simulator.registers import address_terms
from flydsl.backend.simulator.values import (
    BUFFER_DESCRIPTOR,
    Cause,
    Tainted,
    Type,
    Unsupported,
    origin_of,
    size_in_memory,
    taint,
)
from flydsl.isa.meaning import GENERIC, PRIVATE, Array, Effect, reinterpret, vector

if TYPE_CHECKING:
    from flydsl.backend.simulator.lanes import ActiveLanes

# The values of LLVM's atomic orderings.
_ACQUIRING, _RELEASING = (4, 6, 7), (5, 6, 7)


def _undefine(builder: Builder, node: Node, type: Type, slots: Sequence[int]) -> None:
    garbage = type.garbage()

    def undefined(lanes: ActiveLanes) -> Sequence[Array]:
        value = taint(garbage, origin_of(Cause.REGISTER, lanes.step.site)) if lanes.sanitizer else garbage
        return [value] * len(slots)

    builder.add(builder.step(node, undefined, (), slots))


@handles("llvm.mlir.undef", "llvm.mlir.poison", "ub.poison")
def _poison(builder: Builder, node: Node) -> None:
    _undefine(builder, node, builder.type(node.outputs[0]), node.outputs)


@handles("llvm.alloca")
def _alloca(builder: Builder, node: Node) -> None:
    (pointer,) = node.outputs
    if pointer in builder.variables:
        variable, _ = builder.variables[pointer]
        cells = {cell for access in variable.accesses for cell in variable.cells(*access)}
        variable.slots = {cell: builder.new_slot() for cell in cells}
        _undefine(builder, node, Type(variable.cell), list(variable.slots.values()))
        return
    count = builder.slots[builder.slot(node.inputs[0])]
    if count is None:
        raise Unsupported("an alloca whose size is only known at run time")
    start = builder.private_bytes + -builder.private_bytes % max(node.number("alignment"), 16)
    builder.private_bytes = start + int(count) * size_in_memory(str(node.attribute("elem_type").value))
    _point_at(builder, pointer, Allocation(PRIVATE, start, builder.private_bytes))


def _point_at(builder: Builder, pointer: int, allocation: Allocation) -> None:
    window = WINDOWS[allocation.space] if builder.type(pointer).space == GENERIC else 0
    builder.slots[pointer] = np.int64(window + allocation.start)
    builder.roots[pointer] = allocation


@handles("llvm.mlir.addressof")
def _address_of(builder: Builder, node: Node) -> None:
    symbol = builder.globals[node.attribute("global_name").value]
    if isinstance(symbol, Allocation):
        _point_at(builder, node.outputs[0], symbol)
    else:
        add_effect(builder, node, Effect(lambda lanes: lanes.constant(symbol)), node.outputs)


@handles("llvm.addrspacecast")
def _cast_space(builder: Builder, node: Node) -> None:
    (source,), (result,) = node.inputs, node.outputs
    if result in builder.variables:
        return
    old, new = _space(builder, source), _space(builder, result)
    shift = WINDOWS.get(old, 0) if new == GENERIC else -WINDOWS.get(new, 0) if old == GENERIC else 0
    builder.pure(lambda pointer: pointer + shift, node.inputs, result)
    builder.inherit_root(source, result)


@handles("llvm.ptrtoint")
def _address_bits(builder: Builder, node: Node) -> None:
    """A buffer descriptor is kept as its base and its length, which is also how its 128 bits begin each half."""
    if _space(builder, node.inputs[0]) != BUFFER_DESCRIPTOR:
        translate_arithmetic(builder, node, node.name)
    elif (type := builder.type(node.outputs[0])).bits == 128:
        builder.pure(lambda descriptor: reinterpret(descriptor, type.dtype), node.inputs, node.outputs[0])
    else:
        raise Unsupported(f"a buffer descriptor as {type.bits} bits")


@handles("llvm.getelementptr")
def _offset_pointer(builder: Builder, node: Node) -> None:
    if node.outputs[0] in builder.variables:
        return
    offset, terms = address_terms(node)
    scales = [np.int64(scale) for _, scale in terms]

    def address(pointer: Array, *indices: Array) -> Array:
        for index, scale in zip(indices, scales, strict=True):
            pointer = pointer + index * scale
        return pointer + offset if offset else pointer

    builder.pure(address, node.inputs, node.outputs[0])
    builder.inherit_root(node.inputs[0], node.outputs[0])


def _space(builder: Builder, pointer: int) -> int:
    return builder.type(pointer).space or GENERIC


def _accessed(builder: Builder, value: int) -> Type:
    type = builder.type(value)
    if type.bits < 8 and (type.count or type.odd_bits):
        raise Unsupported(f"{builder.type_texts[value]} in memory")
    return type


def _ordered(function: Callable[..., Any], ordering: int) -> Callable[..., Any]:
    def access(lanes: ActiveLanes, *operands: Array) -> Any:
        lanes.fence(release=ordering in _RELEASING)
        result = function(lanes, *operands)
        lanes.fence(acquire=ordering in _ACQUIRING)
        return result

    return access if ordering in _ACQUIRING + _RELEASING else function


@handles("llvm.fence")
def _fence(builder: Builder, node: Node) -> None:
    scope = node.attribute("syncscope")
    if scope is None or not scope.value.startswith(("singlethread", "wavefront")):
        add_effect(builder, node, Effect(_ordered(lambda lanes: None, node.number("ordering"))), ())


@handles("llvm.load")
def _load(builder: Builder, node: Node) -> None:
    (pointer,), (result,) = node.inputs, node.outputs
    type = _accessed(builder, result)
    if pointer in builder.variables:
        return _read_variable(builder, pointer, result, type)
    space, align, ordering = _space(builder, pointer), node.number("alignment", type.alignment), node.number("ordering")
    shared_with_others = bool(ordering) or node.attribute("volatile_") is not None

    def load(lanes: ActiveLanes, address: Array) -> Array:
        return lanes.load(space, address, type.dtype, type.count, align=align, atomic=shared_with_others)

    add_effect(builder, node, Effect(_ordered(load, ordering)), node.outputs)


@handles("llvm.store")
def _store(builder: Builder, node: Node) -> None:
    value, pointer = node.inputs
    type = _accessed(builder, value)
    if pointer in builder.variables:
        return _write_variable(builder, pointer, value, type)
    space, align, ordering = _space(builder, pointer), node.number("alignment", type.alignment), node.number("ordering")
    shared_with_others = bool(ordering) or node.attribute("volatile_") is not None

    def store(lanes: ActiveLanes, value: Array, address: Array) -> None:
        lanes.store(space, address, value, align=align, atomic=shared_with_others)

    add_effect(builder, node, Effect(_ordered(store, ordering), data=(0,)), ())


@handles("llvm.atomicrmw")
def _read_modify_write(builder: Builder, node: Node) -> None:
    space, operation = _space(builder, node.inputs[0]), list(OPERATIONS)[node.number("bin_op")]

    def update(lanes: ActiveLanes, address: Array, value: Array) -> Array:
        return lanes.atomic(space, address, operation, value)

    add_effect(builder, node, Effect(_ordered(update, node.number("ordering")), data=(1,)), node.outputs)


@handles("llvm.cmpxchg")
def _compare_and_swap(builder: Builder, node: Node) -> None:
    space, type = _space(builder, node.inputs[0]), builder.type(node.inputs[1])
    members = builder.structs[node.outputs[0]] = [builder.new_slot(), builder.new_slot()]

    def swap(lanes: ActiveLanes, address: Array, expected: Array, new: Array) -> tuple[Array, Array]:
        old = lanes.atomic(space, address, "cmpxchg", expected, new)
        return old, old == expected

    effect = Effect(_ordered(swap, node.number("success_ordering")), data=(2,))
    add_effect(builder, node, effect, members, (type, Type(np.dtype(bool))))


def _cells(builder: Builder, pointer: int, type: Type) -> tuple[list[int], Type]:
    """The slots that an access covers, and their type taken together."""
    variable, offset = builder.variables[pointer]
    slots = [variable.slots[cell] for cell in variable.cells(offset, type)]
    return slots, Type(variable.cell, None if type.count is None and len(slots) == 1 else len(slots), type.space)


def _read_variable(builder: Builder, pointer: int, result: int, type: Type) -> None:
    slots, stored = _cells(builder, pointer, type)
    gathered = result if stored == type else builder.new_slot()
    if stored.count is None:
        builder.move(slots, [gathered])
    else:
        builder.pure(vector, slots, gathered, moves(vector))
    if stored != type:
        builder.pure(lambda value: reinterpret(value, type.dtype, type.count), [gathered], result)


def _scatter(lanes: ActiveLanes, value: Array) -> Sequence[Array]:
    if type(value) is Tainted:
        return [taint(element, origin) for element, origin in zip(value.value, value.origin, strict=True)]
    return list(value.ravel() if value[0].size == 1 else value)


def _write_variable(builder: Builder, pointer: int, value: int, type: Type) -> None:
    slots, stored = _cells(builder, pointer, type)
    if stored != type:
        source, value = value, builder.new_slot()
        builder.pure(lambda value: reinterpret(value, stored.dtype, stored.count), [source], value)
    if stored.count is None:
        builder.move([value], slots)
    else:
        builder.add(Step(_scatter, (builder.slot(value),), tuple(slots)))
