"""Reverse-mode differentiation: walks back over the nodes that a function added, and adds their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl.errors import TraceError
from flydsl.graph.autodiff.custom_gradients import alias
from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ops.creation import zeros_like
from flydsl.graph.ops.promotion import astype
from flydsl.graph.tracing.builder import CustomCall, Graph
from flydsl.graph.tracing.retracing import may_rewrite
from flydsl.graph.tracing.tensor import Tensor

Cotangents = Sequence[Tensor | None]
# (node, operands, results, the results' cotangents, which operands need one) -> the operands' cotangents
Adjoint = Callable[[Node, list[Tensor], list[Tensor], list[Tensor], list[bool]], Cotangents]

ADJOINTS: dict[str, Adjoint] = {}
# Each takes (graph, mark, primals, what the function returned), and may replace nodes by some with cheaper gradients.
REWRITES: list[Callable[[Graph, int, Sequence[Value], Any], None]] = []


class Tape:
    """Calls `function(*primals)`, and remembers the nodes between the primals and its results."""

    def __init__(self, function: Callable[..., Any], primals: Sequence[Tensor]) -> None:
        self._graph = graph = primals[0].graph
        # Aliases, so that a primal which the function also closes over, or gets twice, is told apart.
        self._primals = [alias(primal) for primal in primals]
        mark = graph.mark()
        with graph:
            self.returned = function(*self._primals)
        for rewrite in REWRITES if may_rewrite() else ():
            rewrite(graph, mark, _values(self._primals), self.returned)
        self._active = {primal.value for primal in self._primals if primal.dtype.is_float}
        self._nodes = []
        for node in graph.nodes_since(mark):
            call = graph.custom_calls.get(node)
            sources = node.operands if call is None else (*_values(call.inputs), *call.captured)
            if self._active.intersection(sources):
                self._nodes.append(node)
                self._active.update(value for value in node.results if value.dtype.is_float)

    def pull_back(self, results: Sequence[Tensor], cotangents: Cotangents) -> list[Tensor]:
        """A cotangent for each primal; zeros for one that the results do not depend on."""
        known: dict[Value, Tensor] = {}

        def add(values: Sequence[Any], parts: Cotangents) -> None:
            for x, part in zip(values, parts, strict=False):
                if part is not None and isinstance(x, Tensor) and x.value in self._active:
                    part = astype(part, x.dtype)
                    known[x.value] = known[x.value] + part if x.value in known else part

        add(results, cotangents)
        outer = self._graph.location
        with self._graph as graph:
            for node in reversed(self._nodes):
                call = graph.custom_calls.get(node)
                outputs = list(call.results) if call else [Tensor(graph, value) for value in node.results]
                if not any(output.value in known for output in outputs):
                    continue
                given = [known.pop(y.value) if y.value in known else zeros_like(y) for y in outputs]
                if call:
                    add(call.inputs, self._through_custom(call, given, node))
                    continue
                operands = [Tensor(graph, value) for value in node.operands]
                wanted = [value in self._active for value in node.operands]
                graph.location, mark = node.location, graph.mark()
                try:
                    add(operands, ADJOINTS[node.op](node, operands, outputs, given, wanted))
                    graph.set_revised(mark, node.revised, inner_first=True)
                finally:
                    graph.location = outer
        return [known[x.value] if x.value in known else zeros_like(x) for x in self._primals]

    def _through_custom(self, call: CustomCall, given: list[Tensor], node: Node) -> Cotangents:
        if self._active & call.captured:
            problem = "a function with a custom gradient closes over a tensor that needs a gradient; pass it in"
            raise TraceError(problem, location=node.location)
        result, cotangent = (call.results, tuple(given)) if call.many else (call.results[0], given[0])
        parts = call.backward(call.inputs, result, cotangent)
        parts = parts if isinstance(parts, tuple | list) else (parts,)
        if len(parts) != len(call.inputs):
            problem = f"a custom gradient must return a cotangent or None for each of {len(call.inputs)} arguments"
            raise TraceError(f"{problem}, not {len(parts)} values", location=node.location)
        for position, (x, part) in enumerate(zip(call.inputs, parts, strict=True)):
            if part is not None and isinstance(x, Tensor) and getattr(part, "shape", None) != x.shape:
                problem = f"a custom gradient gave {part!r} for argument {position}, which has shape {x.shape}"
                raise TraceError(problem, location=node.location)
        return parts


def _values(items: Sequence[Any]) -> list[Value]:
    return [item.value for item in items if isinstance(item, Tensor)]
