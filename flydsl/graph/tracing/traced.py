"""What one trace of a jit function gives, and whether a later one gave the same."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from flydsl.graph.autodiff.recording import Recording
from flydsl.graph.ir.core import Function
from flydsl.graph.ir.outlines import outline
from flydsl.graph.tracing.trees import Tree, unflatten
from flydsl.sizes import domain_of


class Traced:
    """Called with a program's flat outputs, it nests them as the function's results were."""

    def __init__(self, function: Function, results: Tree, recording: Recording | None = None) -> None:
        self.function, self.results, self.recording = function, results, recording
        domain = domain_of(extent for value in function.inputs for extent in value.shape)
        # Taken now, since compiling can add guards.
        self._assumed = domain and ([x.bounds for x in domain.symbols.values()], [*map(str, domain.guards.values())])

    def __call__(self, outputs: Sequence[Any]) -> Any:
        return unflatten(self.results, iter(outputs))

    @functools.cached_property
    def outline(self) -> Any:
        outputs = self.function.outputs
        places = [(repr(output.strides), output.into and output.into.name) for output in outputs]
        return outline(self.function.nodes, (output.value for output in outputs)), places, self.results, self._assumed
