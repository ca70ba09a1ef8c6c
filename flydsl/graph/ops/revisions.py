"""Marks the operations that are made of other nodes than when schedules had format 1.

A schedule lists unnamed stages by their kind and number, so `flydsl.schedule.migration` has to know which have moved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor

# The reductions of these were a dot and a scatter.
DEPTHWISE, OVERLAP_ADD = "depthwise convolution", "the gradient of pooling"

P = ParamSpec("P")


def revised(name: str) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @functools.wraps(function)
        def marking(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            graph = graph_of(*args, *kwargs.values())
            mark, result = graph.mark(), function(*args, **kwargs)
            graph.set_revised(mark, name)
            return result

        return marking

    return decorate
