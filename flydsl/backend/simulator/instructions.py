"""Finds calls in the instruction table, and turns each kind of meaning into steps."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.backend.simulator.builder import Builder, handles
from flydsl.backend.simulator.engines import run_bulk
from flydsl.backend.simulator.pure_ops import OVERLOAD, translate_arithmetic
from flydsl.backend.simulator.reader import Node
from flydsl.backend.simulator.values import (
    BUFFER_DESCRIPTOR,
    SITE_BITS,
    Cause,
    Tainted,
    Type,
    Unsupported,
    bare,
    choose,
    collapse,
    origin_of,
    origins,
    parse_type,
    spread,
    taint,
)
from flydsl.isa import table
from flydsl.isa.build import ANNOTATION, NOTES
from flydsl.isa.meaning import KEEP, ZERO, Array, Blocking, Bulk, Effect, Lanewise, Permute, Wavewide, unsigned, vector

if TYPE_CHECKING:
    from flydsl.backend.simulator.lanes import ActiveLanes

_FORMS: dict[str, tuple[table.Form, str]] = {
    "llvm.call_intrinsic": ("intrinsic", "intrin"),
    "llvm.inline_asm": ("assembly", "asm_string"),
    "llvm.call": ("call", "callee"),
}


@handles(*_FORMS)
def _call(builder: Builder, node: Node) -> None:
    form, attribute = _FORMS[node.name]
    spelling = node.attribute(attribute).value
    text = node.attribute(NOTES)
    notes = {} if text is None else ast.literal_eval(text.value)
    if ANNOTATION in notes:
        form, spelling = "annotation", notes.pop(ANNOTATION)
    found = table.recognize(form, spelling, builder.target.isa)
    if found is None and form == "intrinsic":  # raw MLIR may name the types of an overloaded one
        found = table.recognize(form, OVERLOAD.sub("", spelling), builder.target.isa)
    if found is None:
        if form == "intrinsic" and translate_arithmetic(builder, node, spelling):
            return
        raise Unsupported(f"the {form} {spelling!r}, which is not in the instruction table for {builder.target}")
    entry, immediates = found[0], found[1] | notes
    meaning: Any = entry.meaning
    if immediates:
        bound = {name: functools.partial(part, **immediates) for name, part in vars(meaning).items() if callable(part)}
        meaning = dataclasses.replace(meaning, **bound)

    outputs, types = _results(builder, node)
    if node.inputs and len(types) == 1 and types[0].space is not None:
        builder.inherit_root(node.inputs[0], outputs[0])
    if isinstance(meaning, Effect):
        add_effect(builder, node, meaning, outputs, types, entry.name)
    elif isinstance(meaning, Blocking):
        _add_blocking(builder, node, meaning, entry.name)
    elif isinstance(meaning, Lanewise) and len(outputs) == 1:
        builder.pure(lambda *operands: _cast(meaning.function(*operands), types[0]), node.inputs, outputs[0])
    else:
        run = functools.partial(_RUNNERS[type(meaning)], meaning)
        builder.add(builder.step(node, run, node.inputs, outputs, types, entry.name))


def _results(builder: Builder, node: Node) -> tuple[list[int], list[Type]]:
    match = node.outputs and re.fullmatch(r"!llvm\.struct<\((.*)\)>", builder.type_texts[node.outputs[0]])
    if not match:
        return node.outputs, [builder.type(output) for output in node.outputs]
    types = [parse_type(member) for member in match[1].split(",")]
    members = builder.structs[node.outputs[0]] = [builder.new_slot() for _ in types]
    return members, types


def _cast(result: Any, type: Type) -> Array:
    return result if type.space == BUFFER_DESCRIPTOR else np.asarray(result).astype(type.dtype, copy=False)


def _cast_all(results: Any, types: Sequence[Type]) -> list[Array]:
    if len(types) == 1 and not isinstance(results, tuple):
        results = (results,)
    return [_cast(result, type) for result, type in zip(results, types, strict=True)] if types else []


def _worst(operands: Sequence[Array]) -> Array:
    """For each lane, the origin of some undefined operand; None if there is none."""
    found = [collapse(operand.origin) for operand in operands if type(operand) is Tainted]
    return functools.reduce(np.maximum, found) if found else None


def _run_lanewise(meaning: Lanewise, lanes: ActiveLanes, *operands: Array) -> list[Array]:
    results = _cast_all(meaning.function(*map(bare, operands)), lanes.step.types)
    return [taint(result, _worst(operands)) for result in results]


def _run_wavewide(meaning: Wavewide, lanes: ActiveLanes, *operands: Array) -> list[Array]:
    batch = lanes.batch
    lanes.require_whole_waves(f"{lanes.step.name} needs every lane of a wave, but this one is switched off")
    if (ragged := lanes.mask & batch.whole_waves(~batch.exists)).any():
        threads = math.prod(lanes.launch.block)
        message = f"{lanes.step.name} needs all {batch.wave} lanes of a wave, but the block has {threads} threads"
        batch.fail("divergent barrier", lanes.step.site, batch.first(ragged), message)

    def run(values: Iterable[Array]) -> list[Array]:
        whole = (np.broadcast_to(value, value.shape[:-2] + batch.shape) for value in values)
        results = meaning.function(*(value.reshape(*value.shape[:-2], -1, batch.wave) for value in whole))
        return [result.reshape(result.shape[:-2] + batch.shape) for result in _cast_all(results, lanes.step.types)]

    results, origin = run(map(bare, operands)), _worst(operands)
    if origin is None:
        return results
    # Only the meaning knows which elements reach which, so it runs twice more with the undefined ones changed.
    worst = batch.by_wave(np.atleast_2d(origin)).max(axis=2).repeat(batch.wave, axis=1)
    first, second = (run(_with_undefined(operand, ones) for operand in operands) for ones in (False, True))
    differences = [unsigned(a) != unsigned(b) for a, b in zip(first, second, strict=True)]
    return [taint(result, worst * differs) for result, differs in zip(results, differences, strict=True)]


def _with_undefined(operand: Array, ones: bool) -> Array:
    """The operand with every undefined bit cleared or set."""
    if type(operand) is not Tainted:
        return operand
    filler = Type(operand.value.dtype).garbage()
    return np.where(operand.origin != 0, filler if ones else np.zeros_like(filler), operand.value)


def _run_permute(meaning: Permute, lanes: ActiveLanes, *operands: Array) -> list[Array]:
    batch, data = lanes.batch, operands[meaning.data]
    wanted = meaning.function(batch.lane, *map(bare, operands))
    source = (batch.thread - batch.lane) + (wanted & (batch.wave - 1))

    def read(value: Array) -> Array:
        if value.ndim == 0 or value.shape[1] == 1:
            return value
        return value.take(source[0], axis=1) if len(source) == 1 else np.take_along_axis(value, source, axis=1)

    if lanes.sanitizer:
        lanes.sanitizer.meet_wave(lanes.mask, lanes.step.site)
    result = read(bare(data))
    kept = 0 if (wanted == KEEP).any() else meaning.data
    origin = spread(result, [operand for number, operand in enumerate(operands) if number not in (meaning.data, kept)])
    if type(data) is Tainted:
        origin = read(data.origin) if origin is None else np.maximum(origin, read(data.origin))
    if not lanes.full and (absent := lanes.mask & ~read(lanes.mask)).any():
        result = np.where(absent, lanes.step.types[0].garbage(), result)
        if lanes.sanitizer:
            origin = np.where(absent, origin_of(Cause.ABSENT_LANE, lanes.step.site), 0 if origin is None else origin)
    moved = taint(result, None if origin is None else origin.astype(np.int32, copy=False))
    if (wanted <= ZERO).any():
        moved = choose(wanted == KEEP, operands[0], choose(wanted == ZERO, np.zeros_like(result), moved))
    return [moved]


_RUNNERS: dict[type, Callable[..., list[Array]]] = {
    Lanewise: _run_lanewise,
    Wavewide: _run_wavewide,
    Permute: _run_permute,
    Bulk: run_bulk,
}


def _run_effect(meaning: Effect, lanes: ActiveLanes, *operands: Array) -> list[Array]:
    types = lanes.step.types
    if (sanitizer := lanes.sanitizer) is None:
        return _cast_all(meaning.function(lanes, *operands), types)
    control = carried = None
    if Tainted in map(type, operands):
        control = _worst([operand for number, operand in enumerate(operands) if number not in meaning.data])
        data = [operands[number] for number in meaning.data]
        if Tainted in map(type, data):
            several_scalars = len(data) > 1 and all(bare(operand).ndim < 3 for operand in data)
            carried = vector(*map(origins, data)) if several_scalars else spread(bare(data[0]), data)
        operands = tuple(map(bare, operands))
    sanitizer.begin_step(control, carried)
    results = _cast_all(meaning.function(lanes, *operands), types)
    origin = sanitizer.end_step(lanes.mask, lanes.step.site, lanes.step.name)
    if meaning.registers == "pending":
        pending = origin_of(Cause.PENDING, lanes.step.site)
        origin = pending if origin is None else np.maximum(origin, pending)
    elif meaning.registers == "ready" and origin is not None:
        origin = origin * (origin >> SITE_BITS != Cause.PENDING)
    if origin is None:
        return results
    if origin.ndim == 3 and len(origin) == len(results) > 1:
        return [taint(result, part) for result, part in zip(results, origin, strict=True)]
    return [taint(result, origin) for result in results]


def add_effect(
    builder: Builder,
    node: Node,
    meaning: Effect,
    outputs: Sequence[int],
    types: Sequence[Type] | None = None,
    name: str = "",
) -> None:
    types = [builder.type(output) for output in outputs] if types is None else types
    step = builder.step(node, functools.partial(_run_effect, meaning), node.inputs, outputs, types, name)
    steering = [slot for number, slot in enumerate(step.inputs) if number not in meaning.data]
    step.roots = tuple(builder.roots[slot] for slot in steering if slot in builder.roots)
    builder.add(step)


def _add_blocking(builder: Builder, node: Node, meaning: Blocking, name: str) -> None:
    add_effect(builder, node, Effect(meaning.arrive or (lambda lanes, *operands: None)), (), name=name)

    def ready(lanes: ActiveLanes, *operands: Array) -> Array:
        if lanes.sanitizer:
            lanes.sanitizer.begin_step(None, None)
        return meaning.ready(lanes, *map(bare, operands))

    builder.new_block(fall_through=True)
    builder.blocks[-1].wait = builder.step(node, ready, node.inputs, (), name=name)
