"""The dynamic axes of a `@fg.jit` function, in terms of PyTorch's symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.abi import TensorSpec
from flydsl.graph.tracing.dynamic import Dim, Place
from flydsl.graph.tracing.jit import JitFunction
from flydsl.graph.tracing.trees import Tree, unflatten
from flydsl.sizes import at, domain_of
from flydsl.sizes.signature import Signature
from flydsl.torch.translate.formulas import example_of

_LONGEST = 1 << 40


def example_specs(arrays: Sequence[Any]) -> list[TensorSpec]:
    return [fg.spec(tuple(map(example_of, x.shape)), x.dtype) for x in arrays]


def places_of(function: JitFunction, tree: Tree, specs: Sequence[TensorSpec]) -> dict[Place, Dim]:
    """`specs` stand for the arrays of a call's `(args, kwargs)`, and the places count in their order."""
    _, names, bound = function._arrays(*unflatten(tree, iter(specs)))
    positions = {id(spec): position for position, spec in enumerate(specs)}
    places = function._places(names, bound).items()
    return {(positions[id(bound[k])], axis): dim for (k, axis), dim in places if id(bound[k]) in positions}


def of_any_length(places: Mapping[Place, Dim], specs: Sequence[TensorSpec]) -> dict[Place, Dim]:
    """A result's shape does not depend on which range's program computes it, so PyTorch needs no graph for each."""
    return {
        (k, axis): dim if dim.max else replace(dim, min=max(dim.min, 2), max=_LONGEST)
        for (k, axis), dim in places.items()
        if specs[k].shape[axis] not in (0, 1)
    }


def in_symbols(traced: Sequence[TensorSpec], tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[Any]], Any]:
    """Gives a shape of the trace in the sizes of `tensors`. All that the trace assumed becomes PyTorch's guards."""
    values: dict[str, Any] = {}
    conditions = []
    if domain := domain_of(extent for spec in traced for extent in spec.shape):
        signature = Signature(domain, {str(position): spec for position, spec in enumerate(traced)})
        for name, source in signature.sources.items():
            values[name] = (tensors[source.position].shape[source.axis] - source.offset) // source.multiple
            low, high = signature.symbols[name].bounds
            conditions += [values[name] >= low, values[name] <= high]
        conditions += [guard.holds(values) for guard in signature.guards]
    for spec, tensor in zip(traced, tensors, strict=True):
        conditions += [actual == extent for actual, extent in zip(tensor.shape, at(spec.shape, values), strict=True)]
    for condition in conditions:
        bool(condition)  # asking is what makes the guard
    return lambda shape: at(shape, values)
