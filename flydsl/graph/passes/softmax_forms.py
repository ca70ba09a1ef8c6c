"""Moves what is the same along a row out of sums over the row, so that a maximum and the sums by it take one pass.

A row's maximum cannot be subtracted until the row has ended. But the sum of exp(x - r) * w is exp(m - r) times the sum
of exp(x - m) * w, for any m, and an attention node gives that sum for its own running maximum m.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import NamedTuple

from flydsl.graph.ir.core import Node, Number, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ir.rounding import round_number
from flydsl.graph.passes import score_layouts as layouts
from flydsl.graph.passes.score_layouts import Layout
from flydsl.graph.passes.score_regions import ScoreRegion
from flydsl.sizes import same

_SCALES = (1e-20, 1e20)


class Row(NamedTuple):
    """A `value` with one element for each row, which a broadcast to `shape` gives `layout`."""

    value: Value
    shape: tuple[int, ...]
    layout: Layout


class Shifted(NamedTuple):
    """`scale * core`, plus each of the `shifts` times its number. The row has more columns if the node `extends` it."""

    core: Value
    scale: float = 1.0
    shifts: tuple[tuple[Row, float], ...] = ()
    extends: Node | None = None
    extra_scale: float = 1.0  # of those columns

    def times(self, number: float) -> Shifted:
        shifts = tuple((row, factor * number) for row, factor in self.shifts)
        return self._replace(scale=self.scale * number, shifts=shifts, extra_scale=self.extra_scale * number)


class Factor(NamedTuple):
    """Floats, or bools that keep a weight where they equal `keeps`."""

    value: Value
    layout: Layout
    keeps: bool = True


class Power(NamedTuple):
    """The exponential of `exponent`, times `number`, the `factors`, and each of the `rows` to the power 1 or -1."""

    exponent: Shifted
    number: float = 1.0
    rows: tuple[tuple[Row, int], ...] = ()
    factors: tuple[Factor, ...] = ()
    is_cut: bool = False  # back to the scores' own columns
    selected: Power | None = None  # what the outermost `where` chooses from; it gives 0 even where that is NaN


class Forms:
    """Reads a region's values in those forms. It looks into no node that `is_opaque`.

    `late` are the values that wait for one of the region's sinks.
    """

    def __init__(self, region: ScoreRegion, late: Container[Value], is_opaque: Callable[[Node], bool]) -> None:
        self.region, self.late, self.is_opaque = region, late, is_opaque

    def passes_on(self, node: Node) -> bool:
        """Whether it only moves or rounds floats."""
        if self.is_opaque(node) or node.results[0].named:
            return False
        if operation(node) == "cast":
            return all(x.dtype.is_float and x.dtype.bits >= 16 for x in (*node.operands, *node.results))
        is_whole = node.op == "broadcast" and same(node.operands[0].shape, node.results[0].shape)
        return node.op in ("reshape", "transpose") or is_whole

    def number(self, value: Value) -> Number | None:
        node = value.node
        if self.is_opaque(node) or value.named:
            return None
        if operation(node) in (*VIEWS, "cast") and value.dtype.is_float:
            number = self.number(node.operands[0])
            return None if number is None else round_number(number, value.dtype)
        return node.attrs["value"] if node.op == "constant" else None

    def row(self, value: Value, layout: Layout, along: int) -> Row | None:
        """`value` as a broadcast along the dot's axis."""
        while operation(value.node) == "cast" and self.passes_on(value.node):
            (value,) = value.node.operands
        axes = layouts.axes_along(layout, value.shape, along)
        if axes is None or value in self.region.layouts:
            return None
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(value.shape))
        source = value.node.operands[0] if value.node.op == "broadcast" and not self.is_opaque(value.node) else value
        is_row = all(same((source.shape[axis],), (1,)) for axis in axes)
        return Row(source, shape, layouts.without(layout, along)) if is_row else None

    def _sides(self, node: Node) -> tuple[Value, Value] | None:
        """The scores and the other operand of a sum or a product, in which the scores are not inverted."""
        if self.is_opaque(node) or operation(node) not in ("add", "sub", "mul", "div"):
            return None
        a, b = node.operands
        a, b = (b, a) if operation(node) in ("add", "mul") and b in self.region.layouts else (a, b)
        return (a, b) if a in self.region.layouts and b not in self.region.layouts else None

    def shifted(self, x: Value) -> Shifted:
        node, name = x.node, operation(x.node)
        if self.passes_on(node):
            return self.shifted(node.operands[0])
        if node.op in ("concat", "pad"):
            inner = self.shifted(self.region.scores_of(node))
            return Shifted(x) if inner.shifts else inner._replace(extends=node, extra_scale=1.0)
        if sides := self._sides(node):
            scores, other = sides
            number, row = self.number(other), self.row(other, self.region.layouts[x], self.region.keys)
            if name in ("mul", "div") and number and 0 < number < math.inf:
                form = self.shifted(scores).times(number if name == "mul" else 1 / number)
                return form if _SCALES[0] < form.scale < _SCALES[1] else Shifted(x)
            if name in ("add", "sub") and row and other in self.late:
                form = self.shifted(scores)
                return form._replace(shifts=(*form.shifts, (row, 1.0 if name == "add" else -1.0)))
        return Shifted(x)

    def power(self, x: Value) -> Power | None:
        node, name, layout = x.node, operation(x.node), self.region.layouts[x]
        if self.passes_on(node):
            return self.power(node.operands[0])
        if name in ("exp", "exp2"):
            return Power(self.shifted(node.operands[0]).times(1.0 if name == "exp" else math.log(2)))
        if name == "slice":
            inner = self.power(node.operands[0])
            is_back = (
                inner and inner.exponent.extends and self._start(inner.exponent.extends) == node.attrs["starts"][-1]
            )
            return inner._replace(is_cut=True) if inner and is_back else None
        if name == "where" and node.operands[0] not in self.region.layouts and x not in self.region.extended:
            condition, *choices = node.operands
            for keeps, (kept, other) in ((True, choices), (False, choices[::-1])):
                if self.number(other) == 0 and kept in self.region.layouts and (inner := self.power(kept)):
                    return inner._replace(factors=(*inner.factors, Factor(condition, layout, keeps)), selected=inner)
        if name in ("mul", "div") and (sides := self._sides(node)) and (inner := self.power(sides[0])):
            other, sign = sides[1], 1 if name == "mul" else -1
            if (number := self.number(other)) and math.isfinite(number):
                return inner._replace(number=inner.number * float(number) ** sign)
            if row := self.row(other, layout, self.region.keys):
                return inner._replace(rows=(*inner.rows, (row, sign)))
            if name == "mul" and x not in self.region.extended:
                is_mask = operation(other.node) == "cast" and other.node.operands[0].dtype.kind == "bool"
                factor = other.node.operands[0] if is_mask and not self.is_opaque(other.node) else other
                return inner._replace(factors=(*inner.factors, Factor(factor, layout)))
        return None

    def _start(self, extends: Node) -> int:
        """Where the scores lie in the longer row."""
        if extends.op == "pad":
            return int(extends.attrs["before"][-1])
        position = extends.operands.index(self.region.scores_of(extends))
        return sum(x.shape[-1] for x in extends.operands[:position])

    def sum_behind(self, row: Row) -> Node | None:
        """The sum among the region's sinks whose result the row is."""
        value, path = row.value, []
        while self.passes_on(value.node):
            path.append(value.node)
            (value,) = value.node.operands
        sink = value.node
        if sink not in self.region.sinks or sink.op != "reduce" or sink.attrs["combiner"].builtin != "add":
            return None
        layout: Layout | None = layouts.without(self.region.layouts[sink.operands[0]], self.region.keys)
        for node in reversed(path):
            if node.op == "transpose" and layout is not None:
                layout = layouts.transposed(layout, node.operands[0].shape, node.attrs["axes"])
        return sink if layout == row.layout and same(row.value.shape, row.shape) else None
