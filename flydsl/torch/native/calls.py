"""`@fg.jit` functions in `torch.autograd`, and inside `torch.compile` under any backend.

In a compiled model a call is one operator that runs the function's own program, with its schedule and its guards.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves, tree_map_only

import flydsl.graph as fg
from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError
from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.dynamic import Dim, trace_dynamic
from flydsl.graph.tracing.jit import BY_HANDLE, JitFunction, is_array
from flydsl.graph.tracing.trees import Tree, flatten, unflatten
from flydsl.targets import Target
from flydsl.torch.native.sizes import example_specs, in_symbols, of_any_length, places_of
from flydsl.torch.passes.operators import operator

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# An operator's arguments cannot be Python objects, so it gets a position in this table.
_CALLS: list[tuple[JitFunction, Tree]] = []
_GRAPH_ARGUMENTS = (torch.Tensor, bool, int, float, str, type(None), torch.dtype)


class _Nestings:
    """An attribute for each nesting of results. Dynamo reads an attribute on demand, but a list only once."""

    names: ClassVar[dict[Tree, str]] = {}
    latest = ""  # Dynamo traces under a lock


def _flat(value: Any) -> tuple[list[Any], Tree]:
    found: list[tuple[str, Any]] = []
    tree = flatten(value, "arguments", is_array, found)
    return [array for _, array in found], tree


def _apply(function: JitFunction, tree: Tree, arrays: Sequence[Any]) -> tuple[list[Any], Tree]:
    args, kwargs = unflatten(tree, iter(arrays))
    return _flat(function(*args, **kwargs))


def _describe(function: JitFunction, tree: Tree, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Tree]:
    """The results on fake tensors. It fixes the sizes of those axes that the function does not take as dynamic."""

    def trace(given: Sequence[TensorSpec]) -> tuple[Function, tuple[Sequence[TensorSpec], Tree]]:
        with fg.Graph(function.name) as graph:
            results, result_tree = _apply(function, tree, [graph.input("x", x.shape, x.dtype) for x in given])
            for result in results:
                graph.output(fg.asarray(result))
        return graph.function, (given, result_tree)

    specs = example_specs(tensors)
    traced, (given, result_tree) = trace_dynamic(trace, specs, of_any_length(places_of(function, tree, specs), specs))
    shape_of, values = in_symbols(given, tensors), [output.value for output in traced.outputs]
    return [tensors[0].new_empty(shape_of(x.shape), dtype=getattr(torch, x.dtype.name)) for x in values], result_tree


def _run(position: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        return _apply(*_CALLS[position], tensors)[0]


@operator("call(int position, Tensor[] tensors) -> Tensor[]", run=_run)
def _run_fake(position: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _describe(*_CALLS[position], tensors)[0]


def _evaluate(function: JitFunction, tree: Tree, arrays: Sequence[Any]) -> tuple[list[Any], Tree]:
    if not any(map(is_fake, arrays)):
        return _apply(function, tree, arrays)
    if (function, tree) not in _CALLS:
        _CALLS.append((function, tree))
    return torch.ops.flydsl.call(_CALLS.index((function, tree)), list(arrays)), _describe(function, tree, arrays)[1]


def _pull_back(function: JitFunction, arguments: Arguments, wanted: Sequence[bool], cotangents: Sequence[Any]) -> Any:
    """It computes again what it needs of the forward pass, and so only the arguments are saved."""
    arrays, tree = _flat(arguments)

    def of_wanted(*chosen: Any) -> list[Any]:
        remaining = iter(chosen)
        return _apply(function, tree, [next(remaining) if k else x for k, x in zip(wanted, arrays, strict=True)])[0]

    return fg.vjp(of_wanted, *(x for k, x in zip(wanted, arrays, strict=True) if k))[1](list(cotangents))


@functools.cache
def _pull_back_on(target: Target | None, axes: tuple[tuple[str, int, Dim], ...]) -> JitFunction:
    dynamic: dict[str, dict[int, Dim]] = {}
    for name, axis, dim in axes:
        dynamic.setdefault(name, {})[axis] = dim
    return fg.jit(_pull_back, target=target, dynamic=dynamic)


def _pull_back_axes(
    function: JitFunction, arguments: Arguments, cotangents: Sequence[Any]
) -> tuple[tuple[str, int, Dim], ...]:
    """Those of the function, and all of the cotangents', which tracing then ties to the shapes of the results."""
    if not function._dynamic:
        return ()
    found: list[tuple[str, Any]] = []
    tree = flatten(arguments, "arguments", is_array, found)
    places = places_of(function, tree, example_specs([array for _, array in found]))
    free = [
        (f"cotangents[{k}]", axis, Dim()) for k, x in enumerate(cotangents) if x is not None for axis in range(x.ndim)
    ]
    return (*((found[k][0], axis, dim) for (k, axis), dim in places.items()), *free)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: JitFunction, tree: Tree, result_trees: list[Tree], *arrays: Any) -> Any:
        results, result_tree = _evaluate(function, tree, arrays)
        result_trees.append(result_tree)
        ctx.function, ctx.tree = function, tree
        ctx.others = [None if isinstance(x, torch.Tensor) else x.copy() for x in arrays]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in arrays))
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        arrays = (other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True))
        wanted = tuple(ctx.needs_input_grad[3:])
        function, arguments = ctx.function, unflatten(ctx.tree, arrays)
        pull_back = _pull_back_on(function.target, _pull_back_axes(function, arguments, cotangents))
        gradients = iter(call(pull_back, (function, arguments, wanted, cotangents), {}))
        return (None, None, None, *(next(gradients) if k else None for k in wanted))


def _writes_arguments(function: JitFunction, kwargs: dict[str, Any]) -> bool:
    return bool(function._donations) or (function._takes_out and kwargs.get("out") is not None)


def call(function: JitFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the function as one step of autograd."""
    if _writes_arguments(function, kwargs):
        raise ArgumentError(
            f"{function.name} writes into its arguments, and so cannot take a tensor that requires grad; "
            "call it under torch.no_grad()"
        )
    arrays, tree = _flat((args, kwargs))
    result_trees: list[Tree] = []
    results = _Differentiable.apply(function, tree, result_trees, *arrays)
    return unflatten(result_trees[0], iter(results))


@torch.compiler.disable
def _unseen_by_dynamo(handle: str, args: Any, kwargs: Any) -> Any:
    function = BY_HANDLE[handle]
    if not any(map(is_fake, tree_leaves((args, kwargs)))):
        return function(*args, **kwargs)
    args, kwargs = tree_map_only((torch.SymInt, torch.SymFloat), guard_scalar, (tuple(args), dict(kwargs)))
    return call(function, args, kwargs)


@torch.compiler.allow_in_graph
def _flat_results(handle: str, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """A node of Dynamo's graph can give only tensors, so their nesting goes by a side door."""
    results, tree = _flat(_unseen_by_dynamo(handle, args, kwargs))
    _Nestings.latest = _Nestings.names.setdefault(tree, f"tree{len(_Nestings.names)}")
    setattr(_Nestings, _Nestings.latest, tree)
    return results


@torch.compiler.assume_constant_result
def _latest_nesting() -> str:
    return _Nestings.latest


def call_in_graph(function: JitFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this. What one functional operator cannot express runs between two graphs."""
    leaves = tree_leaves((args, kwargs))
    plain = all(isinstance(leaf, _GRAPH_ARGUMENTS) for leaf in leaves)
    if not plain or _writes_arguments(function, kwargs) or not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return _unseen_by_dynamo(function.handle, args, kwargs)
    results = _flat_results(function.handle, args, kwargs)
    return unflatten(getattr(_Nestings, _latest_nesting()), iter(results))
