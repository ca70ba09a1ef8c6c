"""A chain's steps as a tile program, which the verifier checks and `explain()` shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import Contraction, Reduction
from flydsl.schedule.ir.tile_ops import Accumulate, Compute, Distribute, Keep, Scope, TileLoop
from flydsl.schedule.ir.tiles import Barrier, Statement, TileProgram
from flydsl.schedule.plans.chain.geometry import Geometry
from flydsl.schedule.plans.chain.planning import geometry_of
from flydsl.schedule.plans.chain.steps import Loop, Multiply, Pass, Step
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.targets import Target


def chain_program(kernel: Kernel, target: Target) -> TileProgram:
    g = geometry_of(kernel, target)
    tiled = [statement for section in g.program.sections for statement in _statements(g, section.steps)]
    if g.sweep > 1:  # where warps share a row, each product starts with a barrier
        tiled = [TileLoop("serial", g.sweep, tiled + [Barrier()] * (g.fields["warps_n"] > 1))]
    body = [Distribute(g.chain, g, g.grid, [*_statements(g, g.program.head), *tiled])]
    return TileProgram(g.fields.get("blocks") or g.grid, g.all_threads, body=list(body), cluster=g.cluster)


def _statements(g: Geometry, steps: Sequence[Step | Loop]) -> Iterator[Statement]:
    for step in steps:
        if isinstance(step, Loop):
            reductions = tuple(r for each in step.steps if isinstance(each, Pass) for r in each.reductions)
            sums: tuple[Reduction | Contraction, ...] = (*reductions, *(total.product for total in step.totals))
            body = [*_statements(g, step.steps), *[Accumulate(sums)] * bool(sums)]
            yield TileLoop("serial", ceil_div(step.width, g.part), body, (sums,) * bool(sums))
            continue
        if isinstance(step, Multiply):
            sums = (step.product,)
            yield TileLoop("pipelined", ceil_div(step.product.terms, g.depth(step)), [Accumulate(sums)], (sums,))
            continue
        reductions = () if step in g.looped_steps else tuple(step.reductions)
        if step.stores or reductions:
            yield Compute(tuple(step.stores), reductions, _scope(g, step))
        if step.kept:
            yield Keep(tuple(step.kept), "registers")


def _scope(g: Geometry, step: Pass) -> Scope:
    if g.spans_rows and step in g.tiled_steps and not step.segment:
        return "cluster"
    return "block" if g.fields["warps_n"] > 1 else "warp"
