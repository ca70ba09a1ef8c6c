"""The tile program of `Generic`, which runs any region without a dot: a thread for each element or row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.tile_ops import Compute, Distribute, StoreRows
from flydsl.schedule.ir.tiles import Statement, TileProgram
from flydsl.schedule.plans.rows.geometry import ceil_div


@dataclass(frozen=True)
class OneEach:
    PRINTER: ClassVar[str] = "generic.OneEachPrinter"

    threads: int

    def describe(self) -> str:
        return "a thread for each element or row"


def generic_program(kernel: Kernel) -> TileProgram:
    region, threads = kernel.region, kernel.plan.pinned()["threads"]
    each = tuple(store for store in kernel.stores if store.placement == "element")
    body: list[Statement] = [Compute((), (reduction,)) for reduction in region.reductions]
    if rows := tuple(store for store in kernel.stores if store not in each):
        body.append(StoreRows(rows))
    body += [Compute(each)] * bool(each)
    blocks = ceil_div(region.cols if region.is_elementwise else region.rows, threads)
    return TileProgram(blocks, threads, body=[Distribute(region, OneEach(threads), blocks, body)])
