"""`Generic`: a thread for each element or row, with scalar accesses and a plain loop for each reduction."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.lower.module import Module
from flydsl.lower.scope import Scope
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.geometry import ceil_div
from flydsl.schedule.region import Store
from flydsl.schedule.scalar import Reduced

_LIVE = "blocks.Live()"


def _store(scope: Scope, stores: Sequence[Store]) -> None:
    for store in stores:
        scope.store(store.buffer, store.offset, scope.value(store.value))


def expand(module: Module) -> str:
    kernel, region, threads = module.kernel, module.kernel.region, module.kernel.plan.pinned()["threads"]
    name, count = ("col", region.cols) if region.is_elementwise else ("row", region.rows)
    module.reach(count + threads)
    module.reach(region.cols)
    module.line(f"{name} = Index(fx.block_idx.x) * {threads} + Index(fx.thread_idx.x)")
    outer = Scope(module, [], 1, _LIVE)
    columns = f"for col in range(Index(0), Index({region.cols})):"
    with module.block(f"if {name} < {count}:"):
        for reduction in region.reductions:
            reducer, state = module.fresh("reducer"), module.fresh("state")
            module.line(f"{reducer} = {module.reducer([reduction])}")
            module.line(f"{state}, {reducer} = {reducer}.identity, {reducer}.combine")
            with module.block(columns):
                inner = Scope(module, [], 1, _LIVE, outer)
                module.line(f"{state} = {reducer}({state}, {tuple_of([inner.value(e) for e in reduction.operands])})")
            for expr in region.exprs:
                if isinstance(expr, Reduced) and expr.reduction is reduction:
                    outer.define(expr, f"{state}[{expr.position}]", is_vector=False)
        each = [store for store in kernel.stores if store.placement == "element" and not region.is_elementwise]
        _store(outer, [store for store in kernel.stores if store not in each])
        if each:
            with module.block(columns):
                _store(Scope(module, [], 1, _LIVE, outer), each)
    return module.text(ceil_div(count, threads), threads)
