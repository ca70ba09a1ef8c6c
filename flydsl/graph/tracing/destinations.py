"""Which results of a jit function are written into its arguments, through `donate=` or `out=`."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.tracing.tensor import Tensor

Donate = str | Sequence[str] | Mapping[str, int]


@dataclass(frozen=True)
class SameAs:
    """Stands in `out=` for an array that is also the input of this name."""

    name: str


def parse_donations(donate: Donate, parameters: Sequence[str]) -> dict[str, int | None]:
    """Each donated parameter, with the position of its result if that is given."""
    names = [donate] if isinstance(donate, str) else donate
    if not isinstance(names, Sequence | Mapping) or not all(name in parameters for name in names):
        raise ArgumentError(f"donate: expected names among {', '.join(parameters)}, got {donate!r}")
    if isinstance(names, Mapping) and not all(isinstance(position, Hashable) for position in names.values()):
        raise ArgumentError(f"donate: expected the position of a result for each name, got {donate!r}")
    return dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def destinations(
    results: Sequence[Tensor], donations: Mapping[str, int | None], arguments: Mapping[str, Any], out: Sequence[Any]
) -> list[Tensor | None]:
    """For each result, the input that it goes into. `out` has a tensor or None for each result, or is empty."""
    if out and len(out) != len(results):
        raise ArgumentError(f"out: expected an array or None for each of {len(results)} results, got {len(out)}")
    chosen = list(out) or [None] * len(results)
    alike: dict[object, deque[int]] = defaultdict(deque)
    for k, result in enumerate(results):
        for wanted in (None, k):
            alike[result.shape, result.dtype, wanted].append(k)
    for name, position in sorted(donations.items(), key=lambda item: item[1] is None):
        for tensor in (leaf for leaf in leaves(arguments[name]) if isinstance(leaf, Tensor)):
            fitting = alike[tensor.shape, tensor.dtype, position]
            while fitting and chosen[fitting[0]] is not None:
                fitting.popleft()
            if not fitting:  # dynamic sizes can be equal without being the same
                left = (k for k, result in enumerate(results) if chosen[k] is None and position in (None, k))
                fitting = deque(k for k in left if (results[k].dtype, results[k].shape) == (tensor.dtype, tensor.shape))
            if not fitting:
                raise ArgumentError(f"donate: no result that is left has the shape and dtype of {tensor!r}")
            chosen[fitting[0]] = tensor
    return chosen
