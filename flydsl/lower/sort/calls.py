"""The nodes that stand for a `sort` node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.blocks.sort.radix import DIGIT_BITS, DIGITS
from flydsl.graph.ir.core import Node, Operand, Shape, Value
from flydsl.graph.ir.nodes import make_node
from flydsl.graph.ops.combiners import builtin_combiner
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.lower.sort.geometry import Radix, choose_geometry
from flydsl.lower.sort.radix_launchers import count_digits, move_by_digit
from flydsl.lower.sort.row_launchers import sort_rows
from flydsl.targets import Target

Types = Sequence[tuple[Shape, dtypes.DType]]


def emit_sort(rewriter: Rewriter, node: Node, wanted: Sequence[Value], target: Target) -> Sequence[Value]:
    """Returns what stands for the `wanted` results, and maybe more values after those."""
    geometry, operands = choose_geometry(node, wanted, target), [rewriter.new[x] for x in node.operands]
    types, rows = [(value.shape, value.dtype) for value in wanted], node.results[0].shape[0]
    if isinstance(geometry, Radix):
        return _radix_passes(rewriter, geometry, operands[0], types)
    return _call(rewriter, sort_rows, (tuple(geometry), rows), operands, types + geometry.scratch(rows))


def _call(
    rewriter: Rewriter, launcher: Any, numbers: Sequence[Any], operands: Sequence[Value], types: Types
) -> Sequence[Value]:
    attrs = {"function": launcher, "arguments": (*numbers, *map(Operand, range(len(operands))))}
    rewriter.function.nodes.append(node := make_node("kernel_call", operands, attrs, types, rewriter.location))
    return node.results


def _radix_passes(rewriter: Rewriter, last: Radix, x: Value, types: Types) -> Sequence[Value]:
    """A row's counts lie digit after digit, so their running sum is where each tile's elements of a digit go."""
    rows, adding = x.shape[0], builtin_combiner("add", dtypes.int32, 0)
    table = (rows, DIGITS * last.parts), dtypes.int32
    between = [(x.shape, x.dtype), *[(x.shape, dtypes.int32)] * last.has_indices]
    arrays: Sequence[Value] = [x]
    for shift in range(0, x.dtype.bits, DIGIT_BITS):
        is_last = shift + DIGIT_BITS == x.dtype.bits
        geometry = last if is_last else last._replace(kept=last.length, has_values=True)
        numbers = tuple(geometry._replace(takes_indices=len(arrays) > 1)), rows, shift
        counts = _call(rewriter, count_digits, (tuple(last), rows, shift), arrays[:1], [table])
        starts = rewriter.emit("scan", counts, *table, axis=1, combiner=adding, exclusive=True)
        arrays = _call(rewriter, move_by_digit, numbers, [starts, *arrays], types if is_last else between)
    return arrays
