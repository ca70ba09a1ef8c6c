"""Joins the kernels around dots with few rows, as in a decode step, where a launch costs more than the work in it.

In turn: a dot takes in the elementwise kernel after it, dots that share their A share a launch, and that launch takes
in the normalisation that computes A. Kernels only ever move later, to the last one that they join.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.region import Region
from flydsl.schedule.pipeline import PHASE_THREADS, Fused, Scheduled
from flydsl.schedule.plans.dot import few_rows
from flydsl.schedule.plans.dot.engine import DotKernel
from flydsl.schedule.plans.dot.followers import Columns
from flydsl.schedule.plans.dot.joined import Joined, in_one_block, padded_rows, reading, writing
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.records import ElementwiseVector, RowPipeline
from flydsl.sizes import is_dynamic

MAX_DOTS = 4
MAX_ROWS_BYTES = 32 << 10  # of A. Every block computes all of it, which for more takes longer than a kernel of its own
SPARE_BYTES = 8 << 10  # of shared memory, for padding and for what the warps of a row exchange


def join(scheduled: Scheduled) -> Scheduled:
    joiner = _Joiner(scheduled)
    for step in (joiner.take_followers, joiner.take_siblings, joiner.take_prologue):
        for group in [group for group in joiner.groups if _is_few_rows(group)]:
            if group in joiner.groups:
                step(group)
    return replace(scheduled, groups=tuple(joiner.groups))


def _is_free(group: Fused) -> bool:
    return group.region is not None and not (group.is_kept_apart or group.main.pinned)


def _is_few_rows(group: Fused) -> bool:
    dot, region = group.main, group.region
    if not (isinstance(dot, DotKernel) and dot.engine == few_rows.ENGINE.name and region and _is_free(group)):
        return False
    return not (region.reductions or region.column_reductions or is_dynamic(*region.products[0].shape))


def _regions(group: Fused) -> list[Region]:
    """Of its dots, as they were before any was split."""
    dot = group.main
    return [each.region for each in dot.dots] if isinstance(dot, Joined) else list(filter(None, [group.region]))


def _rows_of(region: Region) -> Buffer | None:
    """The buffer that is exactly the dot's A."""
    problem = Problem.of(region)
    if not (a := problem.a.direct) or problem.batch > 1 or a.start.constant or a.buffer.size != problem.m * problem.k:
        return None
    return a.buffer if a.strides == (problem.k * (problem.m > 1), 1) else None


class _Joiner:
    def __init__(self, scheduled: Scheduled) -> None:
        self._scheduled, self._target = scheduled, scheduled.target
        self.groups = list(scheduled.groups)
        threads = PHASE_THREADS if scheduled.persistent else None
        self._plan = partial(few_rows.plan_together, target=scheduled.target, threads=threads)

    def _touches(self, group: Fused) -> tuple[set[Buffer], set[Buffer]]:
        """The memory that it reads, and that it writes."""
        memory = self._scheduled.memory
        reads = {memory(buffer) for kernel in group.kernels for buffer in kernel.reads}
        return reads, {memory(buffer) for kernel in group.kernels for buffer in kernel.writes}

    def _conflict(self, first: Fused, second: Fused) -> set[Buffer]:
        (reads, writes), (other_reads, other_writes) = self._touches(first), self._touches(second)
        return writes & (other_reads | other_writes) | reads & other_writes

    def _can_join(self, groups: Sequence[Fused], passed: Iterable[Buffer] = ()) -> bool:
        """Whether all can run at once in the place of the last. Only `passed` may go from the first to another."""
        places = sorted(map(self.groups.index, groups))
        for place in places[:-1]:
            for later in range(place + 1, places[-1] + 1):
                allowed = passed if later in places and place == places[0] else ()
                if self._conflict(self.groups[place], self.groups[later]).difference(allowed):
                    return False
        return True

    def _readers(self, buffer: Buffer) -> list[Fused]:
        return [group for group in self.groups if buffer in self._touches(group)[0]]

    def _is_private(self, buffer: Buffer) -> bool:
        """Whether it is a temporary whose memory is no other buffer's."""
        return buffer.role == "temporary" and self._scheduled.memory(buffer) is buffer

    def _replace(self, groups: Sequence[Fused], dots: Sequence[DotKernel], **more: Any) -> None:
        origins = tuple(part for group in groups for kernel in group.kernels for part in kernel.parts or [kernel])
        first, reason = dots[0], f"{dots[0].reason}, and its neighbours share the launch"
        kernel = Joined(first.region, first.plan, reason, parts=origins, engine=first.engine, dots=tuple(dots), **more)
        members = tuple(value for group in groups for value in group.members)
        boundaries = {value: why for group in groups for value, why in group.boundaries.items() if value not in members}
        self.groups[max(map(self.groups.index, groups))] = Fused(members, (kernel,), boundaries, first.region)
        self.groups = [group for group in self.groups if group not in groups]

    def take_followers(self, group: Fused) -> None:
        """Each takes its own columns, as the keys and the values do of one product for q, k and v."""
        (whole,), (reads, results) = _regions(group), self._touches(group)
        if reads & results:  # an update in place is safe only while one thread makes all of an element's results
            return
        joining, regions, offered = [group], list[Region](), list[Columns]()
        for dot in (replace(whole, stores=(store,)) for store in whole.stores):
            columns = Columns.of(dot) if dot.products else None
            if columns is None or not self._is_private(columns.buffer):
                regions.append(dot)
                continue
            offered.append(columns)
            for reader in self._readers(columns.buffer):
                both = columns.with_follower(reader.main.region) if self._is_follower(reader, group) else None
                if both and self._can_join([*joining, reader], results):
                    joining.append(reader)
                    regions.append(both)
        for columns in offered:
            others = [reader for reader in self._readers(columns.buffer) if reader not in joining]
            exprs = [e for reader in others for kernel in reader.kernels for e in kernel.exprs]
            is_known = all(type(reader.region) is Region for reader in others)
            if others and (rest := columns.read_by(exprs) if is_known else columns.columns):
                regions.append(columns.narrowed(rest))
        if len(joining) == 1 or len(regions) > MAX_DOTS or not all(region.products for region in regions):
            return
        is_read_once = sum(region.cols * len(region.products) for region in regions) <= whole.cols * len(whole.products)
        if is_read_once and (dots := self._plan(regions)):
            self._replace(joining, dots)

    def _is_follower(self, group: Fused, dots: Fused) -> bool:
        """It may read only one of the dots' results."""
        reads, writes = self._touches(group)
        is_elementwise = [type(kernel.plan) for kernel in group.kernels] == [ElementwiseVector]
        return _is_free(group) and is_elementwise and not reads & writes and len(reads & self._touches(dots)[1]) == 1

    def take_siblings(self, group: Fused) -> None:
        if (rows := _rows_of(_regions(group)[0])) is None:
            return
        joining = [group]
        for other in self._readers(self._scheduled.memory(rows)):
            is_alike = other is not group and _is_few_rows(other) and _rows_of(_regions(other)[0]) is rows
            if is_alike and sum(len(_regions(g)) for g in (*joining, other)) <= MAX_DOTS:
                joining += [other] * self._can_join([*joining, other])
        regions = [region for each in joining for region in _regions(each)]
        if len(joining) > 1 and (dots := self._plan(regions)):
            self._replace(joining, dots)

    def take_prologue(self, group: Fused) -> None:
        regions, target = _regions(group), self._target
        if (result := _rows_of(regions[0])) is None or self._scheduled.memory(result) is not result:
            return
        source = next((each for each in self.groups if result in self._touches(each)[1]), None)
        if source is None or not _is_free(source) or [type(k.plan) for k in source.kernels] != [RowPipeline]:
            return
        norm, rows = source.kernels[0].region, padded_rows(Problem.of(regions[0]))
        reads, writes = self._touches(source)
        if norm.column_reductions or norm.scans or (norm.rows, norm.cols) != rows.shape or reads & writes:
            return
        if rows.nbytes > MAX_ROWS_BYTES or not self._can_join([source, group], [result]):
            return
        if any(sum(load.buffer is result for load in region.loads) > 1 for region in regions):
            return
        if not (dots := self._plan(regions, resident=True)):
            return
        lanes = [few_rows.Lanes.of_kernel(dot, target) for dot in dots]
        if rows.nbytes + 4 * max(each.partial_sums for each in lanes) + SPARE_BYTES > target.shared_bytes:
            return
        threads = lanes[0].threads
        prologue = in_one_block(writing(norm, result, rows), threads, target)
        is_needed = len(writes) > 1 or not self._is_private(result) or self._readers(result) != [group]
        beside = in_one_block(norm, threads, target) if is_needed else None
        if prologue and (beside or not is_needed):
            self._replace([source, group], [reading(dot, rows) for dot in dots], prologue=prologue, beside=beside)
