"""The launches that sort rows which no one block can, or elements too wide to share a word with their index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.blocks.sort.radix import DIGIT_BITS, DIGITS
from flydsl.blocks.sort.selection import IN_FLIGHT
from flydsl.graph.ir.core import Operand, Shape
from flydsl.graph.ops.combiners import builtin_combiner
from flydsl.graph.tracing.tensor import Tensor
from flydsl.lower.sort.geometry import Radix, choose_geometry
from flydsl.lower.sort.radix_launchers import count_digits, move_by_digit
from flydsl.lower.sort.row_launchers import sort_rows
from flydsl.lower.sort.selection_launchers import select_in_rows
from flydsl.sizes import Extent, upper_bound
from flydsl.targets import Target

SELECTING_THREADS = 512
Types = Sequence[tuple[Shape, dtypes.DType]]


def call_sort(
    x: Tensor, count: int, descending: bool, wanted: tuple[bool, bool], target: Target
) -> tuple[Tensor | None, Tensor | None]:
    """The first `count` values and their indices, as far as each is `wanted`."""
    geometry, rows = choose_geometry(x.value, count, descending, wanted, target), x.shape[0]
    types = [((rows, count), dtype) for dtype, has in zip((x.dtype, dtypes.int64), wanted, strict=True) if has]
    if isinstance(geometry, Radix):
        results = _radix_passes(geometry, x, types)
    else:
        results = call(sort_rows, (tuple(geometry), rows), [x], types + geometry.scratch(rows))
    return results[0] if wanted[0] else None, results[len(types) - 1] if wanted[1] else None


def call_selection(x: Tensor, rank: Extent, kept: int, descending: bool, target: Target) -> Tensor:
    """The rising positions of the elements that sort to the places up to `rank`, or the last if one is `kept`."""
    rows, length = x.shape
    is_few = upper_bound(rows) <= target.units and length > 2 * SELECTING_THREADS * IN_FLIGHT
    numbers = (length, kept, descending), SELECTING_THREADS * (2 if is_few else 1), rows, rank
    return call(select_in_rows, numbers, [x], [((rows, kept), dtypes.int32)])[0]


def call(launcher: Any, numbers: Sequence[Any], operands: Sequence[Tensor], types: Types) -> list[Tensor]:
    """The launchers take only their arrays' addresses, so those are `flat`: any reshape of one will do."""
    attrs = {"function": launcher, "flat": True, "arguments": (*numbers, *map(Operand, range(len(operands))))}
    graph = operands[0].graph
    return [Tensor(graph, value) for value in graph.emit_node("kernel_call", operands, types, attrs).results]


def _radix_passes(last: Radix, x: Tensor, types: Types) -> list[Tensor]:
    """A row's counts lie digit after digit, so their running sum is where each tile's elements of a digit go."""
    rows, adding = x.shape[0], builtin_combiner("add", dtypes.int32, 0)
    table = (rows, DIGITS * last.parts), dtypes.int32
    between = [(x.shape, x.dtype), *[(x.shape, dtypes.int32)] * last.has_indices]
    arrays = [x]
    for shift in range(0, x.dtype.bits, DIGIT_BITS):
        is_last = shift + DIGIT_BITS == x.dtype.bits
        geometry = last if is_last else last._replace(kept=last.length, has_values=True)
        numbers = tuple(geometry._replace(takes_indices=len(arrays) > 1)), rows, shift
        counts = call(count_digits, (tuple(last), rows, shift), arrays[:1], [table])
        starts = x.graph.emit("scan", counts, *table, axis=1, combiner=adding, exclusive=True)
        arrays = call(move_by_digit, numbers, [starts, *arrays], types if is_last else between)
    return arrays
