"""What the printers of all layouts share: a method for each statement on whole tiles."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from flydsl.lower.module import Module
from flydsl.schedule.ir.tile_ops import Distribute
from flydsl.schedule.ir.tiles import Barrier, Statement


class LayoutPrinter:
    """`ScanRows` is printed by the method `scan_rows`, and so on. `block` is the name of the block's number."""

    def __init__(self, module: Module, tile: Distribute, block: str) -> None:
        self.module, self.tile, self.region, self.block = module, tile, tile.region, block
        self.layout: Any = tile.layout

    def print(self) -> None:
        self.statements(self.tile.body)

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            getattr(self, re.sub(r"(?<!^)(?=[A-Z])", "_", type(statement).__name__).lower())(statement)

    def barrier(self, _: Barrier) -> None:
        self.module.line("fx.barrier()  # the next tile reuses the shared memory")
