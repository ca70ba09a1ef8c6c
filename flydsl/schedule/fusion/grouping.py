"""Groups stages into regions, greedily, by the bytes that each step saves.

Every step builds the regions that it would make and compares their cost. A stage first is inlined into its readers
where recomputing it is cheaper than storing it; then groups merge with their producers and their siblings.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from flydsl.errors import ScheduleError
from flydsl.graph.ir.core import Function, Value
from flydsl.schedule.fusion.builder import BufferView, Builder, Unfusable
from flydsl.schedule.fusion.chain_builder import build_chain, may_chain
from flydsl.schedule.fusion.columns import ColumnBuilder, narrower_spaces, plain_dots
from flydsl.schedule.fusion.cost import cost
from flydsl.schedule.fusion.nests import Preference, continues_chain, crosses_axes, offer_nest, shape_of_short_reduction
from flydsl.schedule.fusion.obstacles import obstacle
from flydsl.schedule.fusion.per_channel import LARGE_IMAGES, size_of
from flydsl.schedule.fusion.recurrences import recurrence_of
from flydsl.schedule.fusion.stages import ANCHORS, DOTS, find_stages, is_anchor
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.ir.kernels import Called, Kernel
from flydsl.schedule.ir.region import IterationSpace, Region
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.ordering import reordered
from flydsl.schedule.language.pins import read_pins
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.records import KernelCall
from flydsl.targets import Target

MAX_BUFFERS = 96  # in a region that fusion makes by choice
MAX_REDUCTIONS = 12
MAX_REPEATED_LOADS = 32  # beyond this, a step may not add to the loads that its kernels had
MAX_READERS = 16  # a stage with more is not inlined
NEST_MARGIN = 0.3  # of the cheaper kernel; a nest's estimate is rough, while a merge surely saves that one's traffic
SIBLINGS = 4  # the latest readers of a buffer that a group tries to join


@dataclass(eq=False)
class Group:
    members: tuple[Value, ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    cost: float
    kernels: list[Kernel] | ScheduleError
    region: Region | None = None  # as it was before planning
    bits: int = 0  # a bit for each kernel that has stood alone and is now part of it
    ancestors: int = 0  # the bits of all that it waits for
    visited: bool = False
    apart: dict[Value, str] = field(default_factory=dict)  # why the producer of a value is another kernel


def _touched(group: Group) -> set[Buffer]:
    return {*group.reads, *group.writes}


def _loads(group: Group) -> int:
    return len(group.region.loads) if group.region else 0


def _is_tiled(group: Group) -> bool:
    return bool(group.region and group.region.family not in ("elementwise", "rows"))


def _is_nest(group: Group) -> bool:
    return isinstance(group.region, Pipeline)


def _reached(
    start: Sequence[Group], step: Callable[[Group], list[Group]], allowed: Callable[[Group], bool]
) -> dict[Group, None]:
    found, stack = dict.fromkeys(start), list(start)
    while stack:
        new = [group for group in step(stack.pop()) if group not in found and allowed(group)]
        found.update(dict.fromkeys(new))
        stack += new
    return found


class Fusion:
    def __init__(self, function: Function, target: Target, directed: Sequence[Stage]) -> None:
        self.target = target
        placed = {stage.value: stage.placed for stage in directed if stage.placed}
        self.roots = {value: how for value, how in placed.items() if how.kind == "root"}
        asked_inline = {value for value, how in placed.items() if how.kind == "inline"}
        self.directed = {stage.value: stage for stage in directed}
        consumers = {how.consumer.value for how in placed.values() if how.consumer}
        self.required = (self.directed.keys() - asked_inline) | consumers
        self.required |= {value for stage in directed for value in stage.companions}
        self.stages = find_stages(function, self.required, asked_inline)
        self.handed = {value for values in self.stages.handed.values() for value in values}
        self.position = {value: k for k, value in enumerate(self.stages.values)}
        self.value_in = {self.stages.views[value].buffer: value for value in self.stages.values}
        self.owner: dict[Value, Group] = {}
        self.readers: dict[Buffer, dict[Group, None]] = defaultdict(dict)
        self.nested: set[Value] = set()  # the stages that were merged before any was inlined
        self.inlined: set[Value] = set()
        self.reach = list(range(len(self.stages.values)))  # for each position, the last of any forced merge across it
        self.next_bit = 0
        self.is_chaining = False  # in the last round, which joins dots with what else their tiles can feed

    def run(self) -> list[Group]:
        """The groups, each after those that it reads."""
        self._produce()
        self._nest_small_reductions()
        for value in self.stages.values:
            self._inline(value)
        for value in reversed(self.stages.values):  # an index that became a constant can leave a value unread
            if (group := self.owner.get(value)) and not self._stored(group.members, ()):
                self._replace([group], [])
        self._obey()
        for group in self._in_order():
            self._grow(group)
        self.is_chaining = True
        for group in reversed(self._in_order()):  # a small dot saves more in a large one that follows it
            if self.owner[group.members[0]] is group:
                self._grow(group)
        return self._in_order()

    def _produce(self) -> None:
        """Makes a group for each stage that is needed and has none."""
        for value in reversed(self.stages.values):
            if value not in self.owner and value not in self.inlined:
                members = tuple(v for v in value.node.results if v in self.position)
                if self._stored(members, ()):
                    self._replace([], [self._alone(members)])

    # The graph of groups

    def _producers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(self.owner[self.value_in[b]] for b in group.reads if b in self.value_in))

    def _reads_a_dropped_stage(self, group: Group) -> bool:
        """A load that one kernel's loops showed to be idle, such as one in the padding, can come back in another's."""
        return any(buffer in self.value_in and self.value_in[buffer] not in self.owner for buffer in group.reads)

    def _consumers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(g for buffer in group.writes for g in self.readers[buffer]))

    def _in_order(self) -> list[Group]:
        """Depth first from the graph's own order, which keeps temporaries short-lived."""
        order: dict[Group, None] = {}
        stack = [self.owner[value] for value in reversed(self.stages.values) if value in self.owner]
        while stack:
            if waiting := [group for group in self._producers(stack[-1]) if group not in order]:
                stack += waiting
            else:
                order[stack.pop()] = None
        return list(order)

    def _replace(self, old: Iterable[Group], new: Iterable[Group]) -> None:
        for group in old:
            for buffer in group.reads:
                del self.readers[buffer][group]
            for value in group.members:
                del self.owner[value]
        for group in new:
            self.owner.update(dict.fromkeys(group.members, group))
            for buffer in group.reads:
                self.readers[buffer][group] = None

    # Building

    def _stored(self, members: Sequence[Value], inside: Sequence[Group]) -> list[Value]:
        def needed(value: Value) -> bool:
            buffer = self.stages.views[value].buffer
            return buffer.role == "output" or value in self.roots or any(g not in inside for g in self.readers[buffer])

        return [value for value in members if needed(value)]

    def _spaces(self, members: Sequence[Value], stored: Sequence[Value]) -> list[IterationSpace]:
        stages = [self.directed[value] for value in members if value in self.directed]
        directed = [stage.value for stage in stages if stage.value.shape == stored[-1].shape and not stage.apart]
        anchors = ([value for value in members if value.node.op == op] for op in ANCHORS)
        leaders = next(filter(None, anchors), directed[:1] or stored[-1:])
        return list(
            dict.fromkeys(reordered(space, stages) for value in leaders for space in self.stages.spaces(value, stored))
        )

    def _call(self, members: tuple[Value, ...]) -> Group:
        node, views = members[0].node, self.stages.views
        if directed := [
            self.directed[value] for value in members if value in self.directed and self.directed[value].pins_plan
        ]:
            message = f"{directed[0].name} comes from a hand-written kernel, which has no plan to pin"
            raise ScheduleError(message, kind="no plan", location=directed[0].location)
        operands, results = (
            tuple(views[value].buffer for value in side) for side in (self.stages.handed[node], node.results)
        )
        nothing = Region(IterationSpace((), (), ()), ())
        why = node.attrs.get("reason", "it is written by hand")
        call = Called(nothing, KernelCall(), why, node=node, operands=operands, results=results)
        return Group(members, call.reads, results, 0, [call])

    def _alone(self, members: tuple[Value, ...]) -> Group:
        """A node by itself always builds, unless a schedule has changed its loops."""
        try:
            return self._build(members, ())
        except Unfusable as error:
            if (stage := next(filter(None, map(self.directed.get, members)), None)) is None:
                raise
            message = f"no plan runs the loops of {stage.name} in this order: {error}"
            raise ScheduleError(message, kind="no plan", location=stage.location) from None

    def _build(self, members: Sequence[Value], inside: Sequence[Group], bounded: bool = False) -> Group:
        """The best group of these members. `inside` are the groups that it would replace."""
        members = tuple(sorted(members, key=self.position.__getitem__))
        anchors = list(filter(is_anchor, members))
        can_chain = may_chain(anchors) and self._only_write([v for v in anchors if v.node.op == "scatter"], members)
        if (bounded and not self.is_chaining) or len(members) < 2 or not can_chain:
            return self._build_region(members, inside, bounded)
        try:
            plain = self._build_region(members, inside, bounded)
        except Unfusable as error:
            plain, problem = None, str(error)
        if plain and plain.region and cost(plain.region, self.target) < math.inf:
            return plain
        with contextlib.suppress(Unfusable):
            stored = [(value, self.stages.views[value]) for value in self._stored(members, inside)]
            chain = build_chain(plain_dots(members), stored, self._view_of(members))
            return self._group(members, chain, self._before(members))
        if plain is None:
            raise Unfusable(problem)
        return plain

    def _view_of(self, members: Sequence[Value]) -> Callable[[Value], BufferView | None]:
        computed = set(members)

        def view_of(value: Value) -> BufferView | None:
            if value in computed and value in self.roots:
                raise Unfusable(f"compute_root at {self.roots[value].location} keeps {value.name} apart")
            return None if value in computed or value in self.inlined else self.stages.views.get(value)

        return view_of

    def _before(self, members: Sequence[Value]) -> tuple[Buffer, ...]:
        """The memory that their scatters start from."""
        handed = (value for member in members for value in self.stages.handed.get(member.node, ()))
        return tuple(self.stages.views[value].buffer for value in handed)

    def _build_region(self, members: tuple[Value, ...], inside: Sequence[Group], bounded: bool) -> Group:
        node, (computed, stored) = members[0].node, (set(members), self._stored(members, inside))
        dots, apart = plain_dots(members), [value for value in members if value.node in self.stages.handed]
        if apart and any(v.node is not node for v in members) and not (dots and self._only_write(apart, members)):
            raise Unfusable("a scatter or a hand-written kernel runs by itself")
        if node.op == "kernel_call":
            return self._call(members)
        if not stored:
            raise Unfusable("none of its elements is used")
        before, view_of = self._before(members), self._view_of(members)
        if any(value.node.op == "loop" for value in members):
            if bounded or any(value.node is not node for value in members):
                raise Unfusable("a loop runs by itself")
            return self._group(members, recurrence_of(node, [(v, self.stages.views[v]) for v in stored], view_of))
        directed = [self.directed[value] for value in members if value in self.directed]
        offer = None if before else offer_nest([(v, self.stages.views[v]) for v in stored], view_of, directed)
        groups, problem = [], ""
        if offer and offer.preference is not Preference.LAST:
            nest = self._group(members, offer.pipeline)
            if offer.preference is Preference.ONLY or (offer.preference is Preference.FIRST and nest.cost < math.inf):
                return nest
            groups += [nest] * (nest.cost < math.inf)
        for space in self._spaces(members, stored) + (narrower_spaces(dots, stored) if dots else []):
            builder = (ColumnBuilder if dots else Builder)(space, view_of, bounded)
            try:
                for value in stored:
                    (builder.scatter if value in apart else builder.store)(value, self.stages.views[value])
            except Unfusable as error:
                problem = problem or str(error)  # the error itself would keep the callers' frames in a cycle
                continue
            region = builder.region()
            if not (region.is_elementwise and space.row_axes):
                groups.append(self._group(members, region, before))
        if offer and offer.preference is Preference.LAST and all(group.cost == math.inf for group in groups):
            nest = self._group(members, offer.pipeline)
            groups += [nest] * (nest.cost < math.inf)
        if not groups:
            found = obstacle(stored, lambda v: v in computed or v in self.inlined or v not in self.stages.views)
            raise Unfusable(found or problem or "nothing uses the reduction")
        return min(groups, key=lambda group: group.cost)

    def _only_write(self, values: Sequence[Value], members: Sequence[Value]) -> bool:
        """Whether they are scatters that overwrite, whose memory no other of the members fills or reads."""
        if any(value.node.op != "scatter" or value.node.attrs["combine"] for value in values):
            return False
        readers = (group for value in values for group in self.readers[self.stages.views[value].buffer])
        inner = [*(self.stages.handed[value.node][0] for value in values), *(g.members[0] for g in readers)]
        return not set(inner).intersection(members)

    def _group(self, members: tuple[Value, ...], region: Region, before: tuple[Buffer, ...] = ()) -> Group:
        kernels, writes = self._plan(region, members), tuple(store.buffer for store in region.stores)
        time = math.inf if isinstance(kernels, ScheduleError) else cost(region, self.target)
        return Group(members, region.reads + before, writes, time, kernels, region)

    def _plan(self, region: Region, members: Sequence[Value]) -> list[Kernel] | ScheduleError:
        try:
            pins = read_pins(region, [self.directed[value] for value in members if value in self.directed], self.target)
            return plan_kernels(region, self.target, pins)
        except ScheduleError as error:
            return error.with_traceback(None)

    def _candidate(self, members: Sequence[Value], old: Sequence[Group], inlined: Sequence[Group] = ()) -> Group:
        """Like `_build`, but also refuses a kernel that is too large or that undoes what a schedule pinned."""
        if any(x in members or x in self.inlined for v in members for x in self.stages.convolved.get(v, ())):
            raise Unfusable("a convolution fetches whole tiles of it from memory")
        if self._redoes_per_channel_work(members):
            raise Unfusable("it depends on the channel alone, and is computed once")
        group = self._build(members, old, bounded=True)
        # Outside a nest, a stencil of a stencil multiplies the loads. They hit the cache, so bytes do not show it.
        if _loads(group) > max(MAX_REPEATED_LOADS, sum(map(_loads, [*old, *inlined]))):
            raise Unfusable("one kernel for both would load the same data too many times")
        if self._reads_a_dropped_stage(group):
            raise Unfusable("one kernel for both would need a value that is otherwise unused")
        if len(group.reads) + len(group.writes) > MAX_BUFFERS:
            raise Unfusable("one kernel for both would be too large")
        if isinstance(group.kernels, ScheduleError) and not any(isinstance(g.kernels, ScheduleError) for g in old):
            if group.region and len(group.region.products) > sum(value.node.op in DOTS for value in members):
                raise Unfusable("each result needs several elements of one dot, which different threads make")
            raise Unfusable(f"no plan would run both: {group.kernels.message}")
        return group

    def _redoes_per_channel_work(self, members: Sequence[Value]) -> bool:
        vectors = self.stages.per_channel.intersection(members)
        readers = (group for vector in vectors for group in self.readers[self.stages.views[vector].buffer])
        return any(size_of(value) >= LARGE_IMAGES and value in members for group in readers for value in group.members)

    # Inlining

    def _inline(self, value: Value) -> None:
        group, buffer = self.owner.get(value), self.stages.views[value].buffer
        readers = list(self.readers[buffer])
        if not group or buffer.role == "output" or is_anchor(value) or value in self.required or value in self.handed:
            return
        if value in self.nested:
            return
        if value in self.stages.narrowed or (len(readers) > MAX_READERS and len(group.reads) > 1):
            return
        if (len(readers) > 1 or any(map(_is_tiled, readers))) and self._is_epilogue(group):
            return
        self.inlined.add(value)
        try:
            rebuilt = [self._candidate(reader.members, [reader], [group]) for reader in readers]
        except Unfusable:
            rebuilt = []
        # A reader may see only a part of the value, and so less of its inputs. They must all stay in use.
        complete = rebuilt and set(group.reads) <= {buffer for g in rebuilt for buffer in g.reads}
        if complete and sum(g.cost for g in rebuilt) <= group.cost + sum(g.cost for g in readers):
            self._replace([group, *readers], rebuilt)
        else:
            self.inlined.remove(value)

    def _is_epilogue(self, group: Group) -> bool:
        """Whether it alone reads a dot's result, and can be stored instead of that at no cost."""
        for buffer in group.reads:
            if buffer in self.value_in and len(self.readers[buffer]) == 1 and buffer.role != "output":
                source = self.owner[value := self.value_in[buffer]]
                sources = self._producers(source) if value in self.stages.narrowed else [source]
                fits = all(b.size == buffer.size and b.nbytes <= buffer.nbytes for b in group.writes)
                if fits and any(g.members[0].node.op in DOTS for g in sources):
                    return True
        return False

    # Merging

    def _obey(self) -> None:
        """Makes the merges that directives demand."""
        for stage in self.directed.values():
            how = stage.placed
            together = [stage.value, *filter(None, [stage.reduction if stage.pins_plan or how else None])]
            if how and how.kind == "root" and not stage.pins_plan and not stage.companions:
                continue
            together += stage.companions
            if how and how.consumer:
                together.append(how.consumer.value)
            groups = [self.owner[value] for value in together if value in self.owner]
            if how and how.kind == "inline":
                if stage.pins_plan:
                    raise ScheduleError(
                        f"{stage.name} is inlined, so it has no loops of its own", location=stage.location
                    )
                groups += [consumer for group in groups for consumer in self._consumers(group)]
            if len(groups := self._with_all_between(groups)) > 1:
                try:
                    merged = self._build([value for group in groups for value in group.members], groups)
                except Unfusable as error:
                    message = f"no plan computes {stage.name} where the schedule puts it: {error}"
                    raise ScheduleError(
                        message, kind="no plan", location=how.location if how else stage.location
                    ) from None
                self._force(groups, merged)

    def _nest_small_reductions(self) -> None:
        """Merges each chain that reduces one small tensor along its axes in turn. No single step of that would pay."""
        seen: set[Value] = set()
        for value in self.stages.values:
            if value in seen or value not in self.owner or not (shape := shape_of_short_reduction(value)):
                continue

            def belongs(group: Group, shape: tuple[int, ...] = shape) -> bool:
                return all(v not in self.directed and continues_chain(v, shape) for v in group.members)

            groups = list(_reached([self.owner[value]], self._consumers, belongs))
            seen.update(members := [member for group in groups for member in group.members])
            if belongs(groups[0]) and crosses_axes(members, least=3):
                groups = self._with_all_between(groups)
                with contextlib.suppress(Unfusable):
                    merged = self._candidate([member for group in groups for member in group.members], groups)
                    if _is_nest(merged) and merged.cost < sum(group.cost for group in groups):
                        self._force(groups, merged)
                        self.nested.update(merged.members)

    def _force(self, groups: Sequence[Group], merged: Group) -> None:
        """Merges groups out of the graph's order."""
        self._merge(groups, merged)
        if self._reads_a_dropped_stage(merged):
            self._produce()
        places = [self.position[value] for group in groups for value in group.members]
        first, last = min(places), max(places)
        self.reach[first:last] = [max(reach, last) for reach in self.reach[first:last]]

    def _with_all_between(self, groups: Sequence[Group]) -> list[Group]:
        """A path leads back in the graph's order only through a merged group, so the search can end past those."""
        if len(groups := list(dict.fromkeys(groups))) < 2:
            return groups
        last = max(self.position[group.members[-1]] for group in groups)
        while self.reach[last] > last:
            last = self.reach[last]
        after = _reached(groups, self._consumers, lambda group: self.position[group.members[0]] <= last)
        return list(_reached(groups, self._producers, after.__contains__))

    def _grow(self, group: Group) -> None:
        """Merges a group with its visited neighbours, for as long as that pays."""
        group.visited = True
        self._replace([group], [group])  # which makes it the latest reader of its buffers
        self._inherit(group)
        while True:
            for other in self._neighbours(group):
                try:
                    merged = self._try_merge(group, other)
                    break
                except Unfusable as error:
                    before = group.apart.get(other.members[0], str(error)) if self.is_chaining else str(error)
                    reason = before if str(error) in before else f"{before}; as a chain, {error}"
                    group.apart.update(dict.fromkeys(other.members, reason))
            else:
                if not group.bits:  # nothing visited can wait for a new group, so it has needed none so far
                    group.bits, self.next_bit = 1 << self.next_bit, self.next_bit + 1
                return
            self._merge([group, other], merged)
            merged.visited, merged.apart = True, other.apart | group.apart
            self._inherit(group := merged)

    def _neighbours(self, group: Group) -> list[Group]:
        """The groups that touch the same memory, those that share the most bytes first."""
        if self.is_chaining:
            return [other for other in self._producers(group) if self._invites_chain(other, group)]
        near = self._producers(group) + self._consumers(group)
        largest = max((buffer.nbytes for buffer in group.reads), default=0)
        for buffer in group.reads:
            if buffer.nbytes * MAX_READERS >= largest:
                latest = itertools.takewhile(lambda reader: reader.visited, reversed(self.readers[buffer]))
                near += reversed(list(itertools.islice(latest, SIBLINGS)))
        mine = _touched(group)
        others = (other for other in dict.fromkeys(near) if other.visited and other is not group)
        return sorted(others, key=lambda other: -sum(buffer.nbytes for buffer in mine & _touched(other)))

    def _invites_chain(self, *groups: Group) -> bool:
        """Pins that a kernel can honour are meant for that kernel, and the cost model does not see them."""
        members = [value for group in groups for value in group.members]
        is_pinned = any(self.directed[value].pins_plan for value in members if value in self.directed)
        is_refused = any(isinstance(group.kernels, ScheduleError) for group in groups)
        return (is_refused or not is_pinned) and may_chain(list(filter(is_anchor, members)))

    def _try_merge(self, a: Group, b: Group) -> Group:
        for first, second in ((a, b), (b, a)):
            if any(p is not first and p.ancestors & first.bits for p in self._producers(second)):
                raise Unfusable("another kernel has to run between them")
        if len({value.node.attrs["chunk"] for value in a.members + b.members if "chunk" in value.node.attrs}) > 1:
            raise Unfusable("they belong to different chunks of rows")
        reductions = {value.node for value in a.members + b.members if is_anchor(value)}
        outer = {*a.reads, *b.reads} - {*a.writes, *b.writes}
        buffers = len(outer) + len(self._stored(a.members + b.members, [a, b]))
        is_crowded = len(reductions) > MAX_REDUCTIONS and all(any(map(is_anchor, g.members)) for g in (a, b))
        if buffers > MAX_BUFFERS or is_crowded:
            raise Unfusable("one kernel for both would be too large")
        if any(value in self.stages.convolved for value in b.members) and self._is_first_of_two_reductions(a, b):
            raise Unfusable("it can share a pass with the reduction that follows it")
        merged = self._candidate(a.members + b.members, [a, b])
        if any(buffer in self.value_in for buffer in outer.difference(merged.reads)):
            raise Unfusable("only a part of the value is used")
        if not _is_nest(merged) and any(isinstance(g.region, Pipeline) and g.region.folds for g in (a, b)):
            raise Unfusable("its windows share their loads only in a nest, which cannot hold the other")
        margin = NEST_MARGIN * min(a.cost, b.cost) if _is_nest(merged) else 0
        if math.isfinite(a.cost + b.cost) and merged.cost >= a.cost + b.cost + margin:
            extra = math.ceil(merged.cost - a.cost - b.cost)
            raise Unfusable(f"one kernel for both would be slower, by the time of moving {extra:,} B")
        if _is_tiled(b) and not _is_tiled(a) and self._is_better_later(a, a.cost + b.cost - merged.cost):
            raise Unfusable("it saves more in the kernel of what follows it")
        return merged

    def _is_first_of_two_reductions(self, group: Group, producer: Group) -> bool:
        """As a mean is, if a variance waits for it and reads the same values."""
        if not (group.region and group.region.reductions):
            return False
        later = [each for near in self._consumers(group) for each in (near, *self._consumers(near))]
        shared = set(group.reads) & set(producer.writes)
        return any(g.region and g.region.reductions and shared.intersection(g.reads) for g in later)

    def _is_better_later(self, group: Group, saving: float) -> bool:
        """A reduction that joins a dot can no longer share its pass over the rows with the rest of a norm."""
        if group.region is None or group.region.is_elementwise or not math.isfinite(saving):
            return False
        for consumer in self._consumers(group):
            if not _is_tiled(consumer) and set(consumer.reads) & set(group.reads):
                with contextlib.suppress(Unfusable):
                    both = self._candidate(group.members + consumer.members, [group, consumer])
                    if group.cost + consumer.cost - both.cost > saving:
                        return True
        return False

    def _merge(self, groups: Sequence[Group], merged: Group) -> None:
        merged.bits = sum(group.bits for group in groups)
        self._replace(groups, [merged])

    def _inherit(self, group: Group) -> None:
        """Brings `ancestors` up to date, in the group and in the visited groups that wait for it."""
        stack = [group]
        while stack:
            current = stack.pop()
            ancestors = 0
            for producer in self._producers(current):
                ancestors |= producer.ancestors | producer.bits
            if ancestors != current.ancestors or current is group:
                current.ancestors = ancestors
                stack += [consumer for consumer in self._consumers(current) if consumer.visited]
