"""Picks the engine and the plan of a chain, by the estimated time of each likely geometry."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import NamedTuple

from flydsl.errors import ScheduleError
from flydsl.schedule.fusion.cost import LAUNCH_BYTES, cost
from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.chains import Chain
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import Rewriter
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.chain.geometry import Geometry
from flydsl.schedule.plans.chain.hopper import HopperGeometry
from flydsl.schedule.plans.chain.matrix_units import MmaGeometry
from flydsl.schedule.plans.chain.steps import MAX_COLUMNS, product_problems
from flydsl.schedule.plans.dot.engine import DotKernel
from flydsl.schedule.plans.dot.few_rows import ATOM_ROWS
from flydsl.schedule.plans.dot.fitting import Search
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.repack import MIN_WORK, aligned_copies, copy_kernel
from flydsl.schedule.plans.memo import remembered
from flydsl.sizes import upper_bound
from flydsl.targets import Target

# The first that can run a chain gets it. If all refuse a schedule, the first to do so explains why.
ENGINES: tuple[type[Geometry], ...] = (HopperGeometry, MmaGeometry)
FIELDS = {"bm", "bn", "bk", "stages", "splits", "group", "blocks", "sweep", "turns"}
FIELDS |= {"warps_m", "warps_n", "atom", "cluster", "producer_warps"}
STREAMED_BYTES, JOINED_LAUNCHES = 64 << 10, 4


class _Choice(NamedTuple):
    plan: MmaTile
    cost: float


def geometry_of(kernel: Kernel, target: Target) -> Geometry:
    if not isinstance(kernel.region, Chain) or not isinstance(kernel.plan, MmaTile):
        raise TypeError(f"expected a chain's kernel, not one with a {type(kernel.plan).__name__}")
    return (HopperGeometry if kernel.plan.producer_warps else MmaGeometry)(kernel.region, target, kernel.plan)


def plan_chain(chain: Chain, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no engine runs the chain as pinned."""
    chain, copies = _with_aligned_weights(chain, target)
    choice = _best(chain, target, pins) if pins.kind or pins.values else _unpinned(chain, target)
    reason = "the tiles of its dots stay in registers from one step to the next"
    earlier = [copy_kernel(copy, target) for copy in copies]
    return [*earlier, DotKernel(chain, choice.plan, reason, pins.lines, engine="chain")]


@functools.lru_cache(maxsize=4)
def _with_aligned_weights(chain: Chain, target: Target) -> tuple[Chain, list[Region]]:
    """Weights that are too large to stay in shared memory have to be read by TMA. Also returns their copies."""
    problems = product_problems(chain).values()
    large = [(p.bs[0], p) for p in problems if max(p.n, p.k) > MAX_COLUMNS and p.points * p.k >= MIN_WORK]
    loads, copies = aligned_copies(large if target.matrix == "wgmma" else [], target)
    if not copies:
        return chain, []
    return Chain(chain.space, rewritten(chain, chain.space, Rewriter(loads)).stores, chain.widths), copies


def chain_cost(chain: Chain, target: Target) -> float:
    # With few rows, all units have to share the weights. `fusion.joining` later saves the launches that a chain would.
    streams = upper_bound(chain.rows) <= ATOM_ROWS and any(buffer.nbytes >= STREAMED_BYTES for buffer in chain.reads)
    chain, copies = _with_aligned_weights(chain, target)
    beside = streams * JOINED_LAUNCHES * LAUNCH_BYTES + sum(cost(copy, target) for copy in copies)
    try:
        return _unpinned(chain, target).cost + beside
    except ScheduleError:
        return math.inf


def _unpinned(chain: Chain, target: Target) -> _Choice:
    if isinstance(found := _searched(chain, target), ScheduleError):
        raise ScheduleError(found.message, kind=found.kind)
    return found


@functools.lru_cache(maxsize=4)
def _searched(chain: Chain, target: Target) -> _Choice | ScheduleError:
    def search() -> _Choice | ScheduleError:
        try:
            return _best(chain, target, Pins())
        except ScheduleError as error:
            return error.with_traceback(None)

    return remembered(search, chain, target, chain.widths)


def _best(chain: Chain, target: Target, pins: Pins) -> _Choice:
    if pins.kind not in (None, MmaTile):
        raise pins.refusal(f"{pins.kind.__name__} cannot hold a chain of dots; use MmaTile", "no plan", "plan")
    if extra := sorted(pins.values.keys() - FIELDS):
        raise pins.refusal(f"a chain of dots has no {extra[0]} to pin", "no plan", extra[0])
    refusals = []
    for engine in ENGINES:
        if next(engine.candidates(chain, target, pins), None) is None:
            continue
        geometry = functools.cache(partial(engine, chain, target))
        search = Search(partial(engine.candidates, chain, target), lambda plan, of=geometry: of(plan).flaw())  # type: ignore[misc]
        try:
            plans = search.fitting(pins)
        except ScheduleError as error:
            refusals.append(error.with_traceback(None))
            continue
        return min((_Choice(plan, geometry(plan).cost()) for plan in plans), key=lambda choice: choice.cost)
    if refusals:
        raise refusals.pop(0)
    message = (
        f"a chain needs one matrix instruction for all its dots, and {target} has none for these dtypes and fields"
    )
    raise pins.refusal(message, "no plan", "plan")
