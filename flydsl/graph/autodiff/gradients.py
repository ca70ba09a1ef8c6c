"""`fg.vjp`, `fg.grad` and `fg.value_and_grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.autodiff import adjoints  # noqa: F401  (it fills the table of gradients)
from flydsl.graph.autodiff.backward import Tape
from flydsl.graph.ops.checks import as_ints
from flydsl.graph.ops.creation import ones_like
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.jit import JitFunction, is_array
from flydsl.graph.tracing.tensor import Tensor
from flydsl.graph.tracing.trees import flatten, unflatten


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Inside a trace: `function(*primals)`, and a function from its results' cotangents to the primals'.

    Primals and results may be nested. A result's cotangent may be None, and an integer primal gets zeros.
    """
    leaves: list[tuple[str, Any]] = []
    structure = flatten(primals, "primals", is_array, leaves)
    if not leaves:
        raise ArgumentError("primals: there is no tensor to differentiate by")
    graph = graph_of(*(leaf for _, leaf in leaves))
    tensors = [as_tensor(leaf, graph, name) for name, leaf in leaves]
    tape = Tape(lambda *xs: function(*unflatten(structure, iter(xs))), tensors)

    def pull_back(cotangents: Any) -> tuple[Any, ...]:
        pairs = _paired(tape.returned, cotangents, "cotangents")
        parts = tape.pull_back([result for result, _ in pairs], [cotangent for _, cotangent in pairs])
        gradients: tuple[Any, ...] = unflatten(structure, iter(parts))
        return gradients

    return tape.returned, pull_back


def _paired(results: Any, cotangents: Any, name: str) -> list[tuple[Tensor, Tensor]]:
    if cotangents is None:
        return []
    if isinstance(results, Tensor):
        cotangent = as_tensor(cotangents, results.graph, name)
        if cotangent.shape != results.shape:
            raise ArgumentError(f"{name}: shape {cotangent.shape} is not the result's, {results.shape}")
        return [(results, cotangent)]
    if isinstance(results, dict) and isinstance(cotangents, dict) and results.keys() == cotangents.keys():
        keys = list(results)
    elif isinstance(results, tuple | list) and isinstance(cotangents, tuple | list) and len(results) == len(cotangents):
        keys = list(range(len(results)))
    else:
        raise ArgumentError(f"{name}: {cotangents!r} is not nested like the result {results!r}")
    return [pair for key in keys for pair in _paired(results[key], cotangents[key], f"{name}[{key!r}]")]


def _differentiated(function: Callable[..., Any], argnums: int | Sequence[int], with_value: bool) -> JitFunction:
    if not callable(function):
        raise ArgumentError(f"function: expected a function, got {function!r}")
    chosen, signature = as_ints(argnums, "argnums"), inspect.signature(function)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if len(set(chosen)) != len(chosen) or not all(0 <= k < len(call.args) for k in chosen):
            raise ArgumentError(f"argnums: {argnums} does not pick among {len(call.args)} positional arguments")

        def of_chosen(*primals: Any) -> Any:
            replacements = dict(zip(chosen, primals, strict=True))
            return function(*(replacements.get(k, value) for k, value in enumerate(call.args)), **call.kwargs)

        for k in chosen:
            leaves: list[tuple[str, Any]] = []
            flatten(call.args[k], "", is_array, leaves)
            if not any(as_tensor(leaf).dtype.is_float for _, leaf in leaves):
                raise ArgumentError(f"argnums: argument {k} is {call.args[k]!r}, which holds no float tensor")
        value, pull_back = vjp(of_chosen, *(call.args[k] for k in chosen))
        if not isinstance(value, Tensor) or value.shape or not value.dtype.is_float:
            raise ArgumentError(f"a gradient needs a float result of rank 0, not {value!r}; sum it, or use fg.vjp")
        gradients = pull_back(ones_like(value))
        result = gradients if isinstance(argnums, Sequence) else gradients[0]
        return (value, result) if with_value else result

    if isinstance(function, JitFunction):
        dynamic = {
            name: axes for name, axes in function._dynamic.items() if name.partition("[")[0] in signature.parameters
        }
        return JitFunction(gradient, None, function.target, dynamic=dynamic)
    return JitFunction(gradient, None, None)


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> JitFunction:
    """The gradient of a function with one float result, by one positional argument or a tuple of them."""
    return _differentiated(function, argnums, with_value=False)


def value_and_grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> JitFunction:
    return _differentiated(function, argnums, with_value=True)
