"""Copies operands that no wide load can read into aligned temporaries. For a large product that costs less."""

from __future__ import annotations

from flydsl.schedule.buffers import ALLOCATION_ALIGNMENT, Buffer, row_major
from flydsl.schedule.choose_elementwise import choose_elementwise
from flydsl.schedule.dot.plans import AligningCopy, TransposingCopy
from flydsl.schedule.dot.problem import Operand, Problem
from flydsl.schedule.dot.rewrites import rewritten
from flydsl.schedule.geometry import ceil_div
from flydsl.schedule.guards import within
from flydsl.schedule.index import dot, variable
from flydsl.schedule.kernels import Kernel
from flydsl.schedule.pins import Pins
from flydsl.schedule.plans import ElementwiseRank2
from flydsl.schedule.region import Frame, Region, Store
from flydsl.schedule.scalar import BATCH, Expr, K, Load, Rewriter
from flydsl.sizes import Extent, most
from flydsl.targets import Target

MIN_WORK = 1 << 27  # multiply-adds, below which another launch cannot pay
LINE_BYTES = 128  # long lines start on a line of the cache


def repacked(problem: Problem) -> tuple[Problem, list[Region]] | None:
    """The problem on the temporaries, and the regions that fill them. None if there is nothing to gain."""
    if problem.batch * problem.m * problem.n * problem.k < MIN_WORK:
        return None
    loads: dict[Expr, Expr] = {}
    copies = []
    for operand in problem.operands:
        if _is_awkward(operand) and operand.expr not in loads:
            loads[operand.expr], copy = _copy(operand, problem.extents.batch if BATCH in operand.expr.free else 1)
            copies.append(copy)
    region = problem.region
    return (Problem.of(rewritten(region, region.frame, Rewriter(loads))), copies) if copies else None


def copy_kernel(copy: Region, target: Target) -> Kernel:
    plan, _ = choose_elementwise(copy, target, Pins())
    record = TransposingCopy if isinstance(plan, ElementwiseRank2) else AligningCopy
    return Kernel(copy, record(**plan.pinned()), "the dot that follows cannot read this operand in wide loads")


def _keeps_order(operand: Operand) -> bool:
    """Matrix units can transpose only 16-bit elements as they read."""
    return operand.along == "cols" or operand.dtype.itemsize == 2


def _is_awkward(operand: Operand) -> bool:
    load = operand.expr
    is_plain = isinstance(load, Load) and not load.inputs and not load.guards and {operand.row, K} <= load.free
    return is_plain and not (operand.alignment >= ALLOCATION_ALIGNMENT and _keeps_order(operand))


def _copy(operand: Operand, batches: Extent) -> tuple[Load, Region]:
    """The load that replaces the operand's, and the region of the copy, which pads each line with zeros."""
    (source,), size = operand.loads, operand.dtype.itemsize
    extents = {operand.row: operand.rows, K: operand.cols}
    slow, fast = (K, operand.row) if operand.along == "rows" and _keeps_order(operand) else (operand.row, K)
    step = (LINE_BYTES if most(extents[fast]) * size >= 8 * LINE_BYTES else ALLOCATION_ALIGNMENT) // size
    shape = (batches, extents[slow], ceil_div(extents[fast], step) * step)
    buffer = Buffer(f"aligned {source.buffer.name}", "temporary", operand.dtype, shape, row_major(shape))

    frame = Frame(shape, (), (0, 1, 2))
    place = dict(zip((BATCH, slow, fast), frame.coordinates, strict=True))
    indices = (source.offset.substitute(lambda v: place.get(v.name)), *(within(place[fast], 0, extents[fast]) or ()))
    value = Load(dtype=operand.dtype, indices=indices, buffer=source.buffer)
    copy = Region(frame, (Store(buffer, dot(frame.coordinates, buffer.strides), value, "element"),))
    at = (variable(BATCH, batches), variable(slow, extents[slow]), variable(fast, extents[fast]))
    return Load(dtype=operand.dtype, indices=(dot(at, buffer.strides),), buffer=buffer), copy
