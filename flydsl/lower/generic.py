"""Prints the `OneEach` layout: a thread for each element or row, with scalar accesses and plain loops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from flydsl.lower.layout_printer import LayoutPrinter
from flydsl.lower.module import Module
from flydsl.lower.scope import Scope
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import Expr, Prefix, Reduced, Reduction, in_order
from flydsl.schedule.ir.tile_ops import Compute, StoreRows

_LIVE = "blocks.Live()"


def _store(scope: Scope, stores: Sequence[Store]) -> None:
    # An output may lie in an input's memory, so every load comes before the first store.
    for store in stores:
        scope.value(store.value)
    for store in stores:
        scope.write(store)


def _start(module: Module, folding: Reduction | Prefix) -> tuple[str, str]:
    """The names of a state, which starts as the identity, and of the function that updates it."""
    reducer, state, combine = map(module.fresh, ("reducer", "state", "combine"))
    module.line(f"{reducer} = {module.reducer([folding])}")
    module.line(f"{state}, {combine} = {reducer}.identity, {reducer}.combine")
    return state, combine


@contextlib.contextmanager
def _columns(outer: Scope, roots: Sequence[Expr]) -> Iterator[Scope]:
    """A loop along the row, which carries the scans that the roots need."""
    module = outer.module
    scans = {e: _start(module, e) for e in in_order(roots, outer.known.__contains__) if isinstance(e, Prefix)}
    with module.block(f"for col in range(Index(0), Index({module.kernel.region.cols})):"):
        scope = Scope(module, [], 1, _LIVE, outer)
        for scan, (state, combine) in scans.items():
            terms, before = tuple_of([scope.value(e) for e in scan.operands]), module.fresh("before")
            module.line(f"{before}, {state} = {state}, {combine}({state}, {terms})")
            scope.define(scan, before if scan.exclusive else state, is_vector=False)
        yield scope


class OneEachPrinter(LayoutPrinter):
    def print(self) -> None:
        module, region, threads = self.module, self.region, self.layout.threads
        name, count = ("col", region.cols) if region.is_elementwise else ("row", region.rows)
        module.reach(count + threads)
        module.reach(region.cols)
        module.line(f"{name} = {self.block} * {threads} + Index(fx.thread_idx.x)")
        self.outer = Scope(module, [], 1, _LIVE)
        with module.block(f"if {name} < {count}:"):
            super().print()

    def compute(self, statement: Compute) -> None:
        for reduction in statement.reductions:
            state, combine = _start(self.module, reduction)
            with _columns(self.outer, reduction.operands) as scope:
                terms = tuple_of([scope.value(e) for e in reduction.operands])
                self.module.line(f"{state} = {combine}({state}, {terms})")
            for expr in self.region.exprs:
                if isinstance(expr, Reduced) and expr.reduction is reduction:
                    self.outer.define(expr, f"{state}[{expr.position}]", is_vector=False)
        if self.region.is_elementwise:
            _store(self.outer, statement.stores)
        elif statement.stores:
            with _columns(self.outer, [store.value for store in statement.stores]) as scope:
                _store(scope, statement.stores)

    def store_rows(self, statement: StoreRows) -> None:
        _store(self.outer, statement.stores)
