"""A kernel as the schedule leaves it: a region, its complete plan, and the buffers that it touches."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from flydsl.errors import Location
from flydsl.graph.ir.core import Combiner, Node, Number
from flydsl.schedule.fusion.splitting import Partials
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import COL, Expr, Load, in_order
from flydsl.schedule.plans.records import Plan, ReductionAtomic


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. The reductions in `partials` end elsewhere, and so do the stores that wait for them."""

    region: Region
    plan: Plan
    reason: str
    pinned: dict[str, Location | None] = field(default_factory=dict)
    partials: Partials = field(default_factory=dict)
    scratch: tuple[tuple[Buffer, Number], ...] = ()  # the plan's own buffers, and what fills them before a launch
    parts: tuple[Kernel, ...] = ()  # the kernels that a pack holds

    @cached_property
    def stores(self) -> list[Store]:
        deferred = {"row" if reduction.over == COL else "column" for reduction in self.partials}
        return [store for store in self.region.stores if store.placement not in deferred]

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order([*(root for store in self.stores for root in store.roots), *self.partials])

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(e.buffer for e in self.exprs if isinstance(e, Load)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        partial_buffers = (share.buffer for partials in self.partials.values() for share in partials)
        stored = dict.fromkeys(store.buffer for store in self.stores)
        return (*stored, *partial_buffers, *(buffer for buffer, _ in self.scratch))

    @property
    def fills(self) -> tuple[tuple[Buffer, Number], ...]:
        if not isinstance(self.plan, ReductionAtomic):
            return self.scratch
        partials = self.partials.items()
        return tuple((s.buffer, r.combiner.identity[0]) for r, (s,) in partials if isinstance(r.combiner, Combiner))


@dataclass(frozen=True, eq=False, kw_only=True)
class Called(Kernel):
    """A hand-written launcher, which may make any number of launches."""

    node: Node
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self.operands))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return self.results


class Packed(Kernel):
    """Its `parts`, each on a range of the blocks."""

    @cached_property
    def stores(self) -> list[Store]:
        return [store for part in self.parts for store in part.stores]
