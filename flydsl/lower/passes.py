"""Prints one pass over a thread's vectors: a function for each load, and one that computes and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from flydsl.lower.scope import Scope
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.region import Store
from flydsl.schedule.scalar import COL, Expr, Load, in_order


class Source(NamedTuple):
    """The name of a function that gives a load's value at a step."""

    name: str
    is_vector: bool


class Passes:
    """`outer` holds what is the same along the sweep. `inner()` makes the scope of one step, which is called `at`."""

    def __init__(self, outer: Scope, inner: Callable[[], Scope]) -> None:
        self.outer, self.inner, self.module = outer, inner, outer.module
        self.sources: dict[Expr, Source] = {}

    def loads(self, roots: Sequence[Expr]) -> list[Load]:
        """Prints what the roots need that does not vary, and returns the loads that can be issued ahead."""
        varying = in_order(roots, lambda e: COL not in e.free)
        for expr in [*roots, *(i for e in varying for i in e.inputs)]:
            if COL not in expr.free:
                self.outer.value(expr)
        return [e for e in varying if isinstance(e, Load) and all(COL not in i.free for i in e.inputs)]

    def source(self, load: Load, scope: Scope | None = None) -> Source:
        if load not in self.sources:
            text, is_vector = (scope or self.inner()).spell(load)
            self.sources[load] = Source(self.module.fresh(f"load_{self.module.pointers[load.buffer]}"), is_vector)
            with self.module.block(f"def {self.sources[load].name}(at):"):
                self.module.line(f"return {text}")
        return self.sources[load]

    def body(self, stores: Sequence[Store], results: Sequence[Expr] = ()) -> str:
        """Prints a pass, and returns the text of its function and its sources as two arguments."""
        loads = self.loads([*(store.value for store in stores), *results])
        sources = [self.source(load) for load in loads]
        scope, parameters = self.inner(), []
        for load, source in zip(loads, sources, strict=True):
            parameters.append(self.module.fresh(f"from_{self.module.pointers[load.buffer]}"))
            scope.define(load, parameters[-1], source.is_vector)
        name = self.module.fresh("terms" if results else "compute")
        with self.module.block(f"def {name}({', '.join(['at', *parameters])}):"):
            for store in stores:
                scope.store(store.buffer, store.offset, scope.value(store.value))
            if results:
                self.module.line(f"return {tuple_of([scope.value(result) for result in results])}")
        return f"{name}, [{', '.join(source.name for source in sources)}]"
