"""Prints one pass over a thread's vectors: a function for each load, and one that computes and stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from flydsl.lower.scope import Scope
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import COL, Expr, Load, in_order


class Source(NamedTuple):
    """The name of a function that gives a load's value at a step."""

    name: str
    is_vector: bool


class Passes:
    """`outer` holds what is the same along the sweep. `inner()` makes the scope of one step, which is called `at`."""

    def __init__(self, outer: Scope, inner: Callable[[], Scope]) -> None:
        self.outer, self.inner, self.module = outer, inner, outer.module
        self.sources: dict[Expr, Source] = {}

    def loads(self, roots: Sequence[Expr]) -> list[Expr]:
        """Prints what the roots need that does not vary, and returns what they take from sources."""
        given = self.inner().known
        varying = in_order(roots, lambda e: COL not in e.free or e in self.sources or e in given)
        wanted = dict.fromkeys([*(i for e in varying for i in (*e.inputs, e)), *roots])
        for expr in wanted:
            if COL not in expr.free:
                self.outer.value(expr)
        ahead = {e for e in varying if isinstance(e, Load) and all(COL not in i.free for i in e.inputs)}
        return [e for e in wanted if e in ahead or e in self.sources]

    def source(self, load: Expr, scope: Scope | None = None, *, deferred: bool = False) -> Source:
        """A `deferred` one only says where a vector lies, for a `Sweep` to copy it to shared memory."""
        if load not in self.sources:
            text, is_vector = (scope or self.inner()).spell(load, "Deferred" if deferred else "load")
            self.sources[load] = Source(self.module.fresh(self.outer.hint(load).replace("from_", "load_")), is_vector)
            with self.module.block(f"def {self.sources[load].name}(at):"):
                self.module.line(f"return {text}")
        return self.sources[load]

    def body(self, stores: Sequence[Store], results: Sequence[Expr] = ()) -> str:
        """Prints a pass, and returns the text of its function and its sources as two arguments."""
        loads = self.loads([*(root for store in stores for root in store.roots), *results])
        sources = [self.source(load) for load in loads]
        scope, parameters = self.inner(), []
        for load, source in zip(loads, sources, strict=True):
            parameters.append(self.module.fresh(scope.hint(load)))
            scope.define(load, parameters[-1], source.is_vector)
        name = self.module.fresh("terms" if results else "compute")
        with self.module.block(f"def {name}({', '.join(['at', *parameters])}):"):
            for store in stores:
                scope.write(store)
            if results:
                self.module.line(f"return {tuple_of([scope.value(result) for result in results])}")
        return f"{name}, [{', '.join(source.name for source in sources)}]"
