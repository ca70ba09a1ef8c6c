"""Moves the gradient of q into the kernel of the gradients of k and v, where atomics are allowed.

Apart, the two kernels make seven products between them. Together they make five, and an elementwise kernel then reads
the sums that the blocks have added up.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from flydsl import dtypes
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.printer import format_function
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.ir.index import dot
from flydsl.schedule.ir.scalar import Load, Rewriter
from flydsl.schedule.pipeline import Fused, Scheduled
from flydsl.schedule.plans.attention.building import PACKED_QUERIES
from flydsl.schedule.plans.attention.fitting import GROUP_ROWS, choose
from flydsl.schedule.plans.attention.planning import kernels_of
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.split import elementwise_regions
from flydsl.schedule.plans.attention.staging import STRIP, Staging
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.rows.geometry import round_up
from flydsl.sizes import upper_bound
from flydsl.targets import Target

_KEYS = 2 * GROUP_ROWS  # of a block
_BAND, _RUN = 16, 8  # the queries and features that lie together in the sums
_REASON = "TMA can read its matrices, and atomics let it add up the gradient of q as well"


def join_gradients(scheduled: Scheduled) -> Scheduled:
    groups, fused = list(scheduled.groups), list(scheduled.fused)
    problems = {
        group.main: (group, problem)
        for group in groups
        if group.region and group.region.family == "attention"
        if (problem := Problem.of(group.region)).sums[0].node.attrs.get("atomics")
    }
    for (of_keys, a), (of_queries, b) in itertools.permutations(problems.values(), 2):
        if _belong_together(a, b) and of_keys in groups and of_queries in groups:
            place, joined = (
                _place(groups, of_keys, of_queries, scheduled),
                _joined(of_keys, of_queries, scheduled.target),
            )
            if place is not None and joined:
                others = [
                    [g for g in part if g not in (of_keys, of_queries)] for part in (groups[:place], groups[place:])
                ]
                groups = [*others[0], *joined, *others[1]]
                # A recorded schedule that pinned the second would keep the two apart.
                fused[fused.index(of_keys)], fused[fused.index(of_queries)] = joined[0], replace(joined[1], region=None)
    return replace(scheduled, groups=tuple(groups), fused=tuple(fused))


def _belong_together(of_keys: Problem, of_queries: Problem) -> bool:
    a, b = of_keys.sums[0].node, of_queries.sums[0].node
    if len(of_keys.sums) != 2 or b.attrs.get("of") != "q" or a.operands != b.operands:
        return False
    weighs = (replace(node.attrs["weigh"], outputs=node.attrs["weigh"].outputs[:2]) for node in (a, b))
    return len({format_function(simplify_nested(weigh)) for weigh in weighs}) == 1


def _place(groups: Sequence[Fused], of_keys: Fused, of_queries: Fused, scheduled: Scheduled) -> int | None:
    """The position of one of the two, where the other can run as well."""

    def memory(group: Fused, side: str) -> set[Buffer]:
        return {scheduled.memory(buffer) for kernel in group.kernels for buffer in getattr(kernel, side)}

    def are_independent(earlier: Fused, later: Fused) -> bool:
        is_read = memory(earlier, "writes") & (memory(later, "reads") | memory(later, "writes"))
        return not is_read and not memory(earlier, "reads") & memory(later, "writes")

    low, high = sorted(map(groups.index, (of_keys, of_queries)))
    if all(are_independent(group, groups[high]) for group in groups[low:high]):
        return low
    return high if all(are_independent(groups[low], group) for group in groups[low + 1 : high + 1]) else None


def _joined(of_keys: Fused, of_queries: Fused, target: Target) -> tuple[Fused, Fused] | None:
    assert of_keys.region and of_queries.region
    problem, region, usual = Problem.of(of_keys.region), of_queries.region, of_keys.main.plan.pinned()
    q, k = problem.sums[0].node.operands[:2]
    is_packed = q.shape[1] != k.shape[1] and upper_bound(q.shape[2]) < PACKED_QUERIES
    if not usual["tma"] or usual["br"] != _KEYS or is_packed or of_queries.pins.values:
        return None
    staging, stored = Staging.of(problem, adds_queries=True), round_up(region.cols, STRIP)
    step = _KEYS * STRIP // stored
    fitting = [
        n for n in (3, 2) if staging.tile_bytes(_KEYS, step, n) + staging.column_bytes(step, n) <= target.shared_bytes
    ]
    pinned = of_keys.pins.values
    if not staging.own[0].view.contiguous or pinned.get("bc", step) != step or pinned.get("pingpong"):
        return None
    if not fitting or pinned.get("stages", 2) not in fitting:
        return None
    pins = replace(of_keys.pins, values={"br": _KEYS, "bc": step, "stages": fitting[0], **pinned})

    batch, head, query, feature = region.space.coordinates
    shape = (*q.shape[:2], round_up(q.shape[2], step) // _BAND, stored // _RUN, _BAND, _RUN)
    sums = Buffer("sums", "temporary", dtypes.float32, shape, row_major(shape))
    at = batch, head, query // _BAND, feature // _RUN, query % _BAND, feature % _RUN
    total = Load(dtype=sums.dtype, indices=(dot(at, sums.strides),), buffer=sums)
    rewriter = Rewriter({region.contractions[0]: total})
    stores = [replace(store, value=rewriter.expr(store.value)) for store in region.stores]
    ending = [
        kernel for each in elementwise_regions(stores, region) for kernel in plan_kernels(each, target, of_queries.pins)
    ]
    kernels = kernels_of(problem, target, of_keys.pins, choose(problem, target, pins)[0], _REASON, sums)
    return replace(of_keys, kernels=tuple(kernels)), replace(of_queries, kernels=tuple(ending))
