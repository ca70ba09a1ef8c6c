"""`torch.ops.flydsl.call`, which stands for a call or a derivative in the graphs that PyTorch traces.

It runs the function's own program, with its schedule and its guards. An operator takes no Python objects, so it gets
its callee as a position in a table, and the graph that a call ran reaches its derivative through a token tensor.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from flydsl.errors import TraceError
from flydsl.graph.tracing.trees import Tree
from flydsl.torch.native.callees import Call, Derivative, Origin, arrays_at
from flydsl.torch.passes.operators import operator

_MOST_ORIGINS = 64


@dataclass
class _Site:
    callee: Call | Derivative
    tree: Tree  # of the results, which the traced graph relies on
    origins: deque[Origin] = field(default_factory=lambda: deque(maxlen=_MOST_ORIGINS))  # of the latest calls


SITES: list[_Site] = []
_positions: dict[tuple[Call | Derivative, Tree], int] = {}
_origins: dict[tuple[torch.device, int], Origin] = {}  # by the address of a token, while that lives


def position_of(callee: Call | Derivative, tree: Tree) -> int:
    if (callee, tree) not in _positions:
        SITES.append(_Site(callee, tree))
        _positions[callee, tree] = len(SITES) - 1
    return _positions[callee, tree]


def token_for(origin: Origin, like: torch.Tensor) -> torch.Tensor:
    token = like.new_zeros(1, dtype=torch.uint8)
    _origins[key := (token.device, token.data_ptr())] = origin
    weakref.finalize(token.untyped_storage(), _origins.pop, key, None)
    return token


def origin_of(token: torch.Tensor, callee: Derivative, tensors: Sequence[torch.Tensor]) -> Origin:
    """Offloading or graph replay can replace a token. The origin is then known if only one can have been it."""
    if origin := _origins.get((token.device, token.data_ptr())):
        return origin
    found = [
        origin
        for site in SITES
        if site.callee == callee.parent
        for origin in site.origins
        if origin.recording.takes([tuple(x.shape) for x in arrays_at(origin.positions, tensors)])
    ]
    if not found or any(origin.recording.outline != found[0].recording.outline for origin in found):
        raise TraceError(
            "a value that a jit function reads has changed between calls, and the tensor which tells this backward "
            "pass its forward call has been moved; pass the value as an argument"
        )
    return found[0]


def _run(
    position: int, tensors: Sequence[torch.Tensor], token: torch.Tensor | None, record: bool
) -> list[torch.Tensor]:
    site = SITES[position]
    parent = (
        origin_of(token, site.callee, tensors) if token is not None and isinstance(site.callee, Derivative) else None
    )
    results, tree, origin = site.callee.run(tensors, parent, record)
    if tree != site.tree:
        raise TraceError(
            "a jit function now nests its results differently, or returns other Python values, than when PyTorch "
            "traced its caller; return tensors, and pass what changes as an argument"
        )
    if not record or origin is None:
        return results
    if not any(origin.recording is known.recording for known in site.origins):
        site.origins.append(origin)
    return [*results, token_for(origin, tensors[0])]


@operator("call(int position, Tensor[] tensors, Tensor? token, bool record) -> Tensor[]", run=_run)
def _run_fake(
    position: int, tensors: Sequence[torch.Tensor], _: torch.Tensor | None, record: bool
) -> list[torch.Tensor]:
    """With `record`, a token follows the results."""
    results = SITES[position].callee.describe(tensors)[0]
    return [*results, tensors[0].new_empty(1, dtype=torch.uint8)] if record else results
