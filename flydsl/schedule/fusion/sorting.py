"""How `sorted` and `smallest` nodes enter a region."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flydsl.graph.ir.core import Value
from flydsl.graph.ir.rounding import integer_range
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.scalar import COL, FINAL, ROW, Constant, Part, Reduced, Reduction
from flydsl.schedule.ir.sorts import SORTING, Smallest, Sorted

if TYPE_CHECKING:
    from flydsl.schedule.fusion.builder import Builder, Building, Coordinates


def build(builder: Builder, value: Value, at: Coordinates) -> Building:
    from flydsl.schedule.fusion.builder import Unfusable

    (x,), space, (row, place) = value.node.operands, builder.space, at
    col, is_whole = variable(COL, space.cols), value.node.op == "sorted"
    is_placed = place == col if is_whole else not place.variables
    if x.shape != (space.rows, space.cols) or row != variable(ROW, space.rows) or not is_placed:
        raise Unfusable(f"{value.name} does not sort along the kernel's rows, or its result is read in another order")
    word = yield x, (row, col), ()
    if FINAL in word.free:
        raise Unfusable(f"{value.name} needs a reduction over all rows to have ended")
    if is_whole:
        ordered = builder.make(Sorted, dtype=x.dtype, operands=(word,), combiner=SORTING, exclusive=False)
        return builder.make(Part, dtype=x.dtype, operands=(ordered,), position=0)
    count, last = value.shape[1], builder.make(Constant, dtype=x.dtype, value=integer_range(x.dtype)[1])
    operands, combiner = (word, *[last] * (count - 1)), Smallest.of(x.dtype, count)
    first = builder.make(Reduction, dtype=x.dtype, operands=operands, combiner=combiner, over=COL)
    position = min(max(int(place.constant), 0), count - 1)  # one outside is masked off
    return builder.make(Reduced, dtype=x.dtype, operands=(first,), position=position)
