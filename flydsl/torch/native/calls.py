"""`@fg.jit` functions under PyTorch's transforms, and inside `torch.compile` under any backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from flydsl.errors import ArgumentError
from flydsl.graph.tracing.jit import BY_HANDLE, JitFunction
from flydsl.graph.tracing.trees import Tree, unflatten
from flydsl.runtime.program.executable import Executable
from flydsl.torch import private
from flydsl.torch.native.autograd import Step, is_differentiated, is_traced
from flydsl.torch.native.callees import Call, flat
from flydsl.torch.private import guard_scalar, is_fake, tree_leaves, tree_map_only

_GRAPH_ARGUMENTS = (torch.Tensor, bool, int, float, str, type(None), torch.dtype)
_TAKES_OBJECTS = torch.__version__ >= "2.13"  # as the arguments of a function with a constant result


class _Nestings:
    """An attribute for each nesting of results. Dynamo reads an attribute on demand, but a list only once."""

    names: ClassVar[dict[Tree, str]] = {}
    latest = ""  # Dynamo traces under a lock


def _writes_arguments(function: JitFunction, kwargs: dict[str, Any]) -> bool:
    return bool(function._donations) or (function._takes_out and kwargs.get("out") is not None)


def is_intercepted(arrays: Sequence[Any]) -> bool:
    """Whether PyTorch has to see a call on these arrays."""
    return any(isinstance(x, torch.Tensor) for x in arrays) and (is_traced(arrays) or is_differentiated(arrays))


@torch.compiler.disable
def run_launcher(launch: Callable[..., None], *arguments: Any) -> None:
    """It may serve a custom gradient, so only a tracer refuses it."""
    if private.get_proxy_mode() is not None and any(isinstance(x, torch.Tensor) for x in _tensors_in(arguments)):
        raise ArgumentError(
            "make_fx would leave this launch out of its graph; call it through fg.kernel_call or a custom operator"
        )
    launch(*arguments)


def _tensors_in(arguments: Any) -> list[Any]:
    return [getattr(leaf, "tensor", leaf) for leaf in tree_leaves(arguments)]  # `flyc.from_dlpack` wraps one


@torch.compiler.disable
def run_program(program: Executable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A tracer would leave it out of its graph, and it would drop tangents."""
    arrays = program._bind(args, kwargs)
    with torch.no_grad():
        if is_intercepted(arrays):
            raise ArgumentError(
                f"{program.name} is a compiled program, which PyTorch cannot transform; call the jit function"
            )
    return program.pack(program.run(arrays))


def call(function: JitFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _writes_arguments(function, kwargs):
        raise ArgumentError(
            f"{function.name} writes into its arguments, so PyTorch can neither differentiate nor trace the call; "
            "call it under torch.no_grad(), and outside any transform"
        )
    arrays, tree = flat((args, kwargs))
    results = (step := Step(Call(function, tree)))(arrays)
    return unflatten(step.tree, iter(results))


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
    results, tree = flat(_unseen_by_dynamo(handle, args, kwargs))
    _Nestings.latest = _Nestings.names.setdefault(tree, f"tree{len(_Nestings.names)}")
    setattr(_Nestings, _Nestings.latest, tree)
    return results


@torch.compiler.assume_constant_result
def _latest_nesting() -> str:
    return _Nestings.latest


@torch.compiler.assume_constant_result
def _handle_of_method(handle: str, instance: Any, identity: int) -> str:
    return BY_HANDLE[handle].__get__(instance).handle


@torch.compiler.disable
def _method_unseen_by_dynamo(handle: str, instance: Any, args: Any, kwargs: Any) -> Any:
    return BY_HANDLE[handle].__get__(instance)(*args, **kwargs)


def method_in_graph(function: JitFunction, instance: Any) -> Callable[..., Any]:
    """Dynamo traces this. Taking the `id` has it guard the instance, whose programs the graph will run."""
    if not _TAKES_OBJECTS:
        return lambda *args, **kwargs: _method_unseen_by_dynamo(function.handle, instance, args, kwargs)
    handle = _handle_of_method(function.handle, instance, id(instance))
    return lambda *args, **kwargs: call_in_graph(function, handle, args, kwargs)


def call_in_graph(function: JitFunction, handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this. What one functional operator cannot express runs between two graphs."""
    leaves = tree_leaves((args, kwargs))
    plain = all(isinstance(leaf, _GRAPH_ARGUMENTS) for leaf in leaves)
    if not plain or _writes_arguments(function, kwargs) or not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return _unseen_by_dynamo(handle, args, kwargs)
    results = _flat_results(handle, args, kwargs)
    return unflatten(getattr(_Nestings, _latest_nesting()), iter(results))
