"""A `loop` node whose body does not fit on a chip: the body becomes kernels, and the host launches them for each step.

The state lies in memory twice, and the steps read one copy and write the other in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from flydsl.dtypes import DType
from flydsl.graph.ir.core import Function, Node, Operand, Output, Shape, Value
from flydsl.graph.ir.loop_nodes import split_operands, without_axis
from flydsl.graph.ir.nodes import make_node, row_major_strides
from flydsl.graph.ir.rounding import round_number
from flydsl.graph.passes.cleanup import finished
from flydsl.graph.passes.loops import add_input, copy_node
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.lower.host_launcher import CURRENT, FIXED, NEXT, POSITION, run_steps
from flydsl.lower.loops import Lower
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer
from flydsl.sizes import Extent, gcd

Place = tuple[str, int, str, Extent]  # "operand" or "result", its position, how it moves with the steps, and how far


def emit_host_loop(rewriter: Rewriter, node: Node, lower: Lower) -> list[Value]:
    return _HostLoop(rewriter, node, lower).emit()


def _padded(shape: Shape, dtype: DType) -> Extent:
    """The number of elements, rounded up so that what follows them is aligned."""
    size, unit = math.prod(shape), max(ALLOCATION_ALIGNMENT // dtype.itemsize, 1)
    return size if gcd(size) % unit == 0 else (size + unit - 1) // unit * unit


class _HostLoop:
    def __init__(self, rewriter: Rewriter, node: Node, lower: Lower) -> None:
        self.rewriter, self.node, self.lower = rewriter, node, lower
        self.operands = [rewriter.new[x] for x in node.operands]
        self.types: list[tuple[Shape, DType]] = []
        self.values: list[Any] = []  # sizes, distances, and the functions that kernels call
        self.sources: dict[str, int] = {}

    def emit(self) -> list[Value]:
        node, attrs = self.node, self.node.attrs
        state, count = node.results[: attrs["carried"]], attrs["carried"]
        twice = [self._result((2, _padded(x.shape, x.dtype)), x.dtype) for x in state]
        body, inputs = self._body_with_inputs()
        outputs: list[Place] = [("result", k, NEXT, self.types[k][0][1]) for k in twice]
        finish = [self._stack(body, k, axis, outputs) for k, axis in enumerate(attrs["stacked"], count)]
        inputs[:count] = [("result", k, CURRENT, self.types[k][0][1]) for k in twice]

        start = Function("start")
        start.outputs = [Output(add_input(start, x.shape, x.dtype)) for x in state]
        given: list[Place] = [("operand", k, FIXED, 0) for k in range(count)]
        before = self._launches(start, given, inputs[:count])
        each = self._launches(body, inputs, outputs)
        counts = len(self.values), len(self.operands)
        arguments = ((tuple(self.sources), before, each, attrs["reverse"], counts), attrs["length"], *self.values)
        call = {"function": run_steps, "arguments": (*arguments, *map(Operand, range(len(self.operands))))}
        call["reason"] = "no block can hold this loop, so the host launches its kernels for each step"
        self.rewriter.function.nodes.append(
            made := make_node("kernel_call", self.operands, call, self.types, node.location)
        )
        last = [self._unpadded(made.results[k], 1, x.shape) for k, x in zip(twice, state, strict=True)]
        return last + [stack(made.results) for stack in finish]

    def _result(self, shape: Shape, dtype: DType) -> int:
        self.types.append((shape, dtype))
        return len(self.types) - 1

    def _unpadded(self, rows: Value, count: Extent, shape: Shape) -> Value:
        size = math.prod(shape) // count
        used = self.rewriter.emit("slice", (rows,), (count, size), rows.dtype, starts=(0, 0), steps=(1, 1))
        return self.rewriter.emit("reshape", (used,), shape, rows.dtype)

    def _body_with_inputs(self) -> tuple[Function, list[Place]]:
        """A copy whose inputs have the strides and the alignment that a step's part of each operand has."""
        old, body = self.node.attrs["body"], Function("step")
        _, sequences, _ = split_operands(self.node, range(len(old.inputs)))
        axes = dict(zip(sequences, self.node.attrs["axes"], strict=True))
        copies: dict[Value, Value] = {}
        places: list[Place] = []
        for k, x in enumerate(old.inputs):
            strides = row_major_strides(self.operands[k].shape)
            far = strides[axes[k]] if k in axes else 0
            alignment = math.gcd(gcd(far) * x.dtype.itemsize, ALLOCATION_ALIGNMENT)
            copies[x] = add_input(
                body, x.shape, x.dtype, without_axis(strides, axes[k]) if k in axes else None, alignment
            )
            places.append(("operand", k, POSITION if k in axes else FIXED, far))
        for node in (node for node in old.nodes if node.op != "input"):
            copy_node(body, node, copies)
        body.outputs = [Output(copies[output.value]) for output in old.outputs]
        return body, places

    def _stack(self, body: Function, k: int, axis: int, places: list[Place]) -> Callable[[Sequence[Value]], Value]:
        """Has the steps write result `k`. Returns what makes that result of the launcher's."""
        whole, y, length = self.node.results[k], body.outputs[k].value, self.node.attrs["length"]
        strides = row_major_strides(whole.shape)
        if gcd(strides[axis]) * y.dtype.itemsize % ALLOCATION_ALIGNMENT == 0:
            body.outputs[k] = replace(body.outputs[k], strides=without_axis(strides, axis))
            places.append(("result", position := self._result(whole.shape, y.dtype), POSITION, strides[axis]))
            return lambda results: results[position]
        position = self._result((length, far := _padded(y.shape, y.dtype)), y.dtype)
        places.append(("result", position, POSITION, far))
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(whole.shape)))
        return lambda results: self.rewriter.emit(
            "transpose",
            (self._unpadded(results[position], length, (length, *y.shape)),),
            whole.shape,
            y.dtype,
            axes=order,
        )

    def _launches(self, function: Function, inputs: Sequence[Place], outputs: Sequence[Place]) -> tuple[Any, ...]:
        """The function's kernels, as `run_steps` takes them."""
        lowered = self.lower(finished(function))
        for rewrite in lowered.scheduled.function.rewrites:
            self.rewriter.note(rewrite)
        places = dict(zip((*lowered.inputs, *lowered.outputs), (*inputs, *outputs), strict=True))
        launches: list[Any] = []
        for step in lowered.steps:
            for buffer in (buffer for buffer in (*step.reads, *step.writes) if buffer not in places):
                places[buffer] = self._own_place(buffer)
            for buffer, value in step.fills:
                attrs, types = {"value": round_number(value, buffer.dtype)}, [((buffer.size,), buffer.dtype)]
                constant = make_node("constant", (), attrs, types, None)
                fill = Function("fill", [constant], [], [Output(constant.results[0])])
                launches += self._launches(fill, [], [places[buffer]])
            tensors = tuple(self._argument(buffer, places[buffer]) for buffer in (*step.reads, *step.writes))
            source = self.sources.setdefault(step.source, len(self.sources))
            captured = tuple((name, self._value(value)) for name, value in step.captured.items())
            launches.append((source, captured, tuple(map(self._value, step.sizes)), tensors))
        return tuple(launches)

    def _own_place(self, buffer: Buffer) -> Place:
        if buffer.role == "literal":
            self.operands.append(self.rewriter.emit("literal", (), buffer.shape, buffer.dtype, array=buffer.data))
            return "operand", len(self.operands) - 1, FIXED, 0
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))
        return "result", self._result((span,), buffer.dtype), FIXED, 0

    def _argument(self, buffer: Buffer, place: Place) -> tuple[Any, ...]:
        side, position, moves, far = place
        return side == "result", position, moves, self._value(far), buffer.largest.shape, buffer.largest.strides

    def _value(self, value: Any) -> int:
        """Its position among the launcher's arguments."""
        known = next((k for k, each in enumerate(self.values) if each is value), None)
        self.values += [value] * (known is None)
        return len(self.values) - 1 if known is None else known
