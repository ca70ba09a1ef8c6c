"""The tile programs of the plans that sweep along rows: `RowPipeline`, `Scan` and the four reductions."""

from __future__ import annotations

from collections.abc import Iterator

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL, Expr, Load, in_order
from flydsl.schedule.ir.sorts import Sorted, sorts_of
from flydsl.schedule.ir.tile_ops import (
    Accumulate,
    Compute,
    Distribute,
    Keep,
    Prefetch,
    ScanRows,
    Scope,
    StoreRows,
    TileLoop,
)
from flydsl.schedule.ir.tiles import Barrier, Statement, TileProgram
from flydsl.schedule.plans.generic import generic_program
from flydsl.schedule.plans.records import Generic
from flydsl.schedule.plans.rows.arrange import THREADS
from flydsl.schedule.plans.rows.choose_rows import loaded_ahead
from flydsl.schedule.plans.rows.choose_scan import REGISTERS
from flydsl.schedule.plans.rows.geometry import Geometry, ceil_div, whole_loads
from flydsl.targets import Target


def rows_program(kernel: Kernel, target: Target) -> TileProgram:
    if isinstance(kernel.plan, Generic):
        return generic_program(kernel)
    region = kernel.region
    g = Geometry.of(kernel.plan, region)
    ahead = tuple(loaded_ahead(g, target))
    body = list(_passes(kernel, g, set(ahead)))
    if g.resident:
        # With two exchanges, the barrier of each keeps the other's slots from being written too early.
        body += [Barrier()] * bool(region.scans or g.exchanges < 2)
        carried = tuple(each.sums for each in body if isinstance(each, Accumulate))
        body = [TileLoop("persistent", ceil_div(g.groups, g.resident), body, carried, ahead)]
    elif g.serial:
        body = [TileLoop("serial", g.sharing, [*body, Barrier()], (tuple(region.scans),))]
    if distance := getattr(kernel.plan, "prefetch", None):
        body.insert(0, Prefetch(tuple(whole_loads(region)), distance))
    return TileProgram(
        g.launched,
        g.row_threads * g.lanes_needed(target),
        body=[Distribute(region, g, g.launched, body)],
        cluster=g.cluster,
        blocks_per_unit=_blocks_per_unit(g, bool(kernel.scratch), target),
    )


def _passes(kernel: Kernel, g: Geometry, kept: set[Expr]) -> Iterator[Statement]:
    """Everything that a block does for one group of rows."""
    region, level = kernel.region, kernel.region.level
    reread = [load for load in region.reread if level[load] == 0 and load not in kept]
    early = [e for e in in_order(reread) if e in reread and all(COL not in each.free for each in e.inputs)]
    if early and g.residence != "streaming":
        kept.update(early)
        yield Keep(tuple(early), "shared" if g.residence == "shared" else "registers")

    scope: Scope = "cluster" if g.cluster > 1 else "block" if g.lanes > 1 else "thread"
    for k, needed in enumerate(region.needs):
        # Loads such as a weight's are made once too. Else all that is computed from them would be computed again.
        later = {e for needs in region.needs[k + 1 :] for e in needs} - kept
        again = tuple(e for e in needed if isinstance(e, Load) and not e.inputs and e in later)
        if again and g.residence == "registers" and not g.parked:
            kept.update(again)
            yield Keep(again, "registers")
        if columns := tuple(r for r in region.column_reductions if level[r] == k):
            yield Accumulate(columns)
        yield from (ScanRows((sort,), None, 0) for sort in sorts_of(region) if level[sort] == k + 1)
        if scans := tuple(s for s in region.scans if level[s] == k + 1 and not isinstance(s, Sorted)):
            yield ScanRows(scans, "grid" if kernel.scratch else "loop" if g.parts > 1 else None, g.parked)
        stores = tuple(s for s in kernel.stores if s.placement == "element" and level[s.value] == k)
        if (reductions := tuple(r for r in region.reductions if level[r] == k)) or stores:
            yield Compute(stores, reductions, scope)
    if stores := tuple(store for store in kernel.stores if store.placement == "row"):
        yield StoreRows(stores)


def _blocks_per_unit(g: Geometry, looks_back: bool, target: Target) -> int | None:
    """Blocks that wait for each other need many to be resident, and ptxas left alone spends too many registers."""
    if g.region.scans:
        waits = looks_back and not g.strided and g.registers <= REGISTERS and target.vendor == "nvidia"
        room = (2 if target.isa == "sm_90" else 2.5) * REGISTERS  # only on Hopper are a few spills known to pay
        return max(int(target.register_file / (room * g.threads)), 1) if waits and g.threads >= THREADS else None
    return g.blocks_per_unit(target) if g.cluster > 1 and g.residence == "registers" else None
