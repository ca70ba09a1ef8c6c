"""Prints the `Flat` layout, in which each block takes one run of the flattened output."""

from __future__ import annotations

from flydsl.lower.layout_printer import LayoutPrinter
from flydsl.lower.module import Module
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.schedule.ir.index import Division, Index, variable
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.ir.tile_ops import Compute
from flydsl.schedule.plans.elementwise.planning import long_line
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import upper_bound


class FlatPrinter(LayoutPrinter):
    def print(self) -> None:
        module, threads, width, unroll = self.module, self.layout.threads, self.layout.width, self.layout.unroll
        length, run, blocks = self.region.cols, threads * unroll, self.tile.blocks
        module.reach(blocks * run * width)
        shape = f"(({threads}, {upper_bound(blocks)}), {unroll})"
        module.line(f"layout = fx.make_layout({shape}, ((1, {run}), {threads}))")
        module.line(f"thread = (Index(fx.thread_idx.x), {self.block})")
        module.line(f"sweep = blocks.Sweep({module.extent(length)}, layout, thread, width={width}, index=Index)")
        super().print()

    def compute(self, statement: Compute) -> None:
        module, width, length = self.module, self.layout.width, self.region.cols
        outer = Scope(module, [], 1, "blocks.Live()")
        place = {COL: variable("at.col", ceil_div(length, width)) * width + variable(ELEMENT, width)}
        body = Passes(outer, lambda: Scope(module, [place], width, "at.live", outer)).body(statement.stores)
        if self.layout.unroll > 1 or (size := long_line(self.region, width, module.target)) is None:
            module.line(f"sweep.run({body})")
            return

        module.line(f"line, along = sweep.first * {width} // {size}, sweep.first * {width} % {size}")
        start = variable("line", ceil_div(length, size)) * size + variable("along", size - width + 1)
        in_line = start + variable(ELEMENT, width)
        quick = Passes(outer, lambda: _InOneLine(module, place, in_line, width, outer)).body(statement.stores)
        with module.block(f"if along <= {size - width}:  # the vector lies in one line"):
            module.line(f"sweep.run({quick})")
        with module.block("else:"):
            module.line(f"sweep.run({body})")


class _InOneLine(Scope):
    """Divides the position `in_line` instead, so that a quotient is the same for the whole vector."""

    def __init__(self, module: Module, place: dict[str, Index], in_line: Index, width: int, outer: Scope) -> None:
        super().__init__(module, [place], width, "at.live", outer)
        self._in_line = in_line

    def _place(self, index: Index) -> Index:
        divided = Index(tuple(term for term in index.terms if isinstance(term[0], Division)))
        placed = divided.substitute(lambda v: self._in_line if v.name == COL and not v.source else None)
        return super()._place(index - divided + placed)
