"""From a pipeline and its complete plan to a tile program."""

from __future__ import annotations

from typing import Any

from flydsl import dtypes
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.ir.index import Variable, split_constant, variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import Constant, Expr
from flydsl.schedule.ir.tile_checks import Hazards, verify
from flydsl.schedule.ir.tiles import Barrier, Fetch, Loop, SharedTile, Statement, Threads, TileProgram, Write
from flydsl.schedule.plans.nest.estimate import estimate
from flydsl.schedule.plans.nest.layout import TURN, Layout, Phase
from flydsl.schedule.plans.nest.order import Ordering, narrow_loads
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.schedule.plans.nest.unroll import Unroller
from flydsl.sizes import magnitude
from flydsl.targets import Target


def nest_program(kernel: Kernel, target: Target) -> TileProgram:
    assert isinstance(kernel.region, Pipeline) and isinstance(kernel.plan, LoopNest)
    return tile_program(kernel.region, kernel.plan, target)


def tile_program(pipeline: Pipeline, plan: LoopNest, target: Target) -> TileProgram:
    layout = Layout(pipeline, plan, target)
    phases = [_threads(layout, phase) for phase in layout.phases]
    hazards = Hazards(layout.places)
    body = _with_barriers([_cleared(tile) for tile in layout.places if tile.ring is not None], hazards)
    if (turns := layout.turns + layout.warm_up) == 1:
        body += _with_barriers(phases, hazards)
    else:
        fence: list[Statement] = [Barrier()] * bool(layout.tiles)
        each = _with_barriers(phases, Hazards(layout.places)) + fence
        body += [*(fence if body else []), Loop(dtype=dtypes.bool_, counter=Variable(TURN, turns), body=each)]
    program = TileProgram(
        layout.blocks, layout.threads, layout.variables, layout.places, body, estimate(layout).registers
    )
    verify(program, target.wave)
    return program


def _threads(layout: Layout, phase: Phase) -> Threads:
    unroller = Unroller(layout, phase)
    roots: list[Expr] = [*unroller.run()]
    narrow_loads(unroller.parts)
    ordering = Ordering(_ranks(unroller))
    if unroller.step.counter.extent > 1:
        ordering.close(unroller.step, roots)
        roots = [unroller.step]
    halo = phase.halo if any(phase.halo) else None
    return Threads(phase.variables, ordering.statements(roots), whole_grid=not layout.plan.tile, halo=halo)


def _ranks(unroller: Unroller) -> dict[Fetch, Any]:
    """Each streaming load's place in its func's box, from 0 to 1 along each axis in memory order."""
    phase, ranks = unroller.phase, {}
    for func, array in unroller.arrays.items():
        points = {load: at for load, (source, at) in unroller.places.items() if source is func}
        if not points or not phase.streams(func):
            continue
        axes = sorted(range(len(func.shape)), key=lambda axis: -magnitude(array.offset.step(func.axes[axis])))
        constants = {load: [split_constant(at[axis])[1] for axis in axes] for load, at in points.items()}
        ranges = [(min(column), max(column)) for column in zip(*constants.values(), strict=True)]
        for load, mine in constants.items():
            shares = zip(mine, ranges, strict=True)
            ranks[load] = tuple((c - low + 0.5) / (high - low + 1) for c, (low, high) in shares if high > low)
    return ranks


def _cleared(tile: SharedTile) -> Threads:
    """The turns that warm a ring up read lines that no turn has written yet."""
    zero, at = Constant(dtype=tile.dtype, value=0), variable("element", tile.size)
    write = Write(dtype=tile.dtype, operands=(zero,), indices=(at,), memory=tile, width=1)
    return Threads(at.variables, [zero, write])


def _with_barriers(phases: list[Threads], hazards: Hazards) -> list[Statement]:
    body: list[Statement] = []
    for phase in phases:
        if hazards.conflict(phase):
            body.append(Barrier())
            hazards.clear()
        hazards.add(phase)
        body.append(phase)
    return body
