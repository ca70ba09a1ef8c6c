"""Copies operands that no wide load can read into aligned temporaries. For a large product that costs less."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer, row_major
from flydsl.schedule.ir.guards import within
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.index import dot, variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import BATCH, Apply, Expr, Holds, K, Load, Rewriter
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.problem import Operand, Problem
from flydsl.schedule.plans.dot.records import AligningCopy, TransposingCopy
from flydsl.schedule.plans.dot.tma import window_load
from flydsl.schedule.plans.elementwise.planning import choose_elementwise
from flydsl.schedule.plans.records import ElementwiseRank2
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

MIN_WORK = 1 << 27  # multiply-adds, below which another launch cannot pay
MAX_STACKED_BYTES = 16 << 20  # of one operand; a shared copy takes more instructions for each vector
LINE_BYTES = 128  # long lines start on a line of the cache


def repacked(problem: Problem, target: Target) -> tuple[Problem, list[Region]] | None:
    """The problem on the temporaries, and the regions that fill them. None if there is nothing to gain."""
    if problem.batch * problem.m * problem.n * problem.k < MIN_WORK:
        return None
    loads, copies = aligned_copies([(operand, problem) for operand in problem.operands], target)
    region = problem.region
    return (Problem.of(rewritten(region, region.space, Rewriter(loads))), copies) if copies else None


def aligned_copies(
    operands: Sequence[tuple[Operand, Problem]], target: Target
) -> tuple[dict[Expr, Expr], list[Region]]:
    """For those that are awkward: the loads that replace them, and the regions of the copies."""
    stacks: dict[Hashable, list[_Lines]] = {}
    for operand, problem in {pair[0].expr: pair for pair in operands}.values():
        keeps_order = _keeps_order(operand, problem, target)
        if _is_awkward(operand, keeps_order):
            lines = _Lines.of(operand, problem.extents.batch if BATCH in operand.expr.free else 1, keeps_order)
            stacks.setdefault(lines.stack, []).append(lines)
    loads: dict[Expr, Expr] = {}
    copies = []
    for found, copy in map(_copy, stacks.values()):
        loads |= found
        copies.append(copy)
    return loads, copies


def copy_kernel(copy: Region, target: Target) -> Kernel:
    plan, _ = choose_elementwise(copy, target, Pins())
    record = TransposingCopy if isinstance(plan, ElementwiseRank2) else AligningCopy
    return Kernel(copy, record(**plan.pinned()), "the dot that follows cannot read this operand in wide loads")


def _keeps_order(operand: Operand, problem: Problem, target: Target) -> bool:
    """Matrix units can transpose only 16-bit elements as they read. NVIDIA's get no float32 that is used in full."""
    is_full = target.vendor == "nvidia" and operand.dtype == dtypes.float32 and not problem.tf32
    return operand.along == "cols" or operand.dtype.itemsize == 2 or is_full


def _is_awkward(operand: Operand, keeps_order: bool) -> bool:
    load = operand.expr
    if isinstance(load, WindowLoad) and (load.images.window.overlaps or window_load(operand)):
        return False  # the engines fetch such windows well, or a copy would hold each element several times
    is_plain = isinstance(load, Load) and not load.inputs and not load.guards and {operand.row, K} <= load.free
    return is_plain and not (operand.alignment >= ALLOCATION_ALIGNMENT and keeps_order)


class _Lines(NamedTuple):
    """An operand as its copy has it: `count` lines along `fast`, each of `length` elements and padded to `pitch`."""

    operand: Operand
    batches: Extent
    slow: str
    fast: str
    count: Extent
    length: Extent
    pitch: Extent

    @staticmethod
    def of(operand: Operand, batches: Extent, keeps_order: bool) -> _Lines:
        extents, size = {operand.row: operand.rows, K: operand.cols}, operand.dtype.itemsize
        slow, fast = (K, operand.row) if operand.along == "rows" and keeps_order else (operand.row, K)
        step = (LINE_BYTES if upper_bound(extents[fast]) * size >= 8 * LINE_BYTES else ALLOCATION_ALIGNMENT) // size
        pitch = ceil_div(extents[fast], step) * step
        return _Lines(operand, batches, slow, fast, extents[slow], extents[fast], pitch)

    @property
    def stack(self) -> Hashable:
        """Those with the same share a temporary, one under another, which saves small copies a launch."""
        x, extents = self.operand, (self.batches, self.count, self.pitch)
        is_small = not is_dynamic(*extents) and math.prod(extents) * x.dtype.itemsize <= MAX_STACKED_BYTES
        keeps_order = (self.fast == K) == (x.along == "cols")
        return (x.dtype, self.batches, self.pitch) if is_small and x.alignment and keeps_order else x


def _copy(stack: Sequence[_Lines]) -> tuple[dict[Expr, Expr], Region]:
    """The loads that replace the operands', and the region of the copy, which pads each line with zeros."""
    dtype, edges = stack[0].operand.dtype, [0, *itertools.accumulate(lines.count for lines in stack)]
    shape = (stack[0].batches, edges[-1], stack[0].pitch)
    names = " and ".join(lines.operand.loads[0].buffer.name for lines in stack)
    buffer = Buffer(f"aligned {names}", "temporary", dtype, shape, row_major(shape))
    space = IterationSpace(shape, (), (0, 1, 2))
    batch, line, position = space.coordinates

    loads: dict[Expr, Expr] = {}
    values: list[Expr] = []
    for lines, (start, stop) in zip(stack, itertools.pairwise(edges), strict=True):
        (source,), place = lines.operand.loads, {BATCH: batch, lines.slow: line - start, lines.fast: position}
        inside = (within(line, start, stop) or ()) if len(stack) > 1 else ()
        offset = source.offset.substitute(lambda v, place=place: place.get(v.name))  # type: ignore[misc]
        indices = (offset, *inside, *(within(position, 0, lines.length) or ()))
        value: Expr = Load(dtype=dtype, indices=indices, buffer=source.buffer)
        if values:
            is_mine = Holds(dtype=dtypes.bool_, indices=inside)
            value = Apply(dtype=dtype, operands=(is_mine, value, values[-1]), function="where")
        values.append(value)
        at = (
            variable(BATCH, lines.batches),
            variable(lines.slow, lines.count) + start,
            variable(lines.fast, lines.length),
        )
        loads[lines.operand.expr] = Load(dtype=dtype, indices=(dot(at, buffer.strides),), buffer=buffer)
    return loads, Region(space, (Store(buffer, dot(space.coordinates, buffer.strides), values[-1], "element"),))
