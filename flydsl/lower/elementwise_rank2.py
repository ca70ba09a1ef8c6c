"""Prints the `Rank2` layout: each block takes a tile over two axes, and the other axes count batches of tiles."""

from __future__ import annotations

from flydsl.lower.layout_printer import LayoutPrinter
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.lower.spelling import type_name
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.ir.tile_ops import Compute, Keep
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import gcd


class Rank2Printer(LayoutPrinter):
    def print(self) -> None:
        module, layout = self.module, self.layout
        batches, down, across = layout.grid
        module.reach(self.tile.blocks * layout.tile[0] * layout.tile[1])
        module.line(f"layout = fx.make_layout(({batches}, {down}, {across}), ({down * across}, {across}, 1))")
        module.line(f"batch, row, col = map(Index, fx.idx2crd({self.block}, layout).unpack())")
        extents = module.extent(*layout.shape[1:])
        module.line(f"tile = blocks.Tile({extents}, {layout.tile}, (row, col), {layout.threads}, {layout.width})")
        self.outer = Scope(module, [], 1, "blocks.Live()")
        self.passes = Passes(self.outer, lambda: self._scope(1, layout.width))
        super().print()

    def _scope(self, row_width: int, col_width: int) -> Scope:
        _, height, length = self.layout.shape
        i = variable("at.row", ceil_div(height, row_width)) * row_width + variable(ELEMENT, row_width)
        j = variable("at.col", ceil_div(length, col_width)) * col_width + variable(ELEMENT, col_width)
        places = [{COL: self.layout.flat}, {"i": i, "j": j}]
        return Scope(self.module, places, row_width * col_width, "at.live", self.outer)

    def keep(self, statement: Keep) -> None:
        """Each tile is read along its rows, and so is transposed on its way through shared memory."""
        module = self.module
        module.line("shared = fx.SharedAllocator()")
        for load in statement.values:
            width = gcd(module.target.access_bytes // load.dtype.itemsize, self.layout.tile[0], self.layout.shape[1])
            source = self.passes.source(load, self._scope(width, 1))
            self.passes.sources[load] = source._replace(is_vector=True)
            module.line(f"{source.name} = tile.transposed(shared, {type_name(load.dtype)}, {width}, {source.name})")

    def compute(self, statement: Compute) -> None:
        self.module.line(f"tile.run({self.passes.body(statement.stores)})")
