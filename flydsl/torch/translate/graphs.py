"""Turns a run of ATen operators into a flydsl graph."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

import flydsl.graph as fg
from flydsl.errors import ArgumentError, FlyError
from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.dynamic import with_shape
from flydsl.sizes import Extent, domain_of, example
from flydsl.torch import private
from flydsl.torch.aten import find_lowering
from flydsl.torch.translate.formulas import Described, Evaluator
from flydsl.torch.translate.nodes import is_host_scalar, is_static, is_update, location_of, name_of, tensors_of
from flydsl.torch.translate.symbols import numbers_of, symbol_of

_ARITHMETIC = {"aten.add", "aten.sub", "aten.mul", "aten.div", "aten.true_divide", "aten.floor_divide"}


@dataclass(frozen=True)
class Translation:
    """The function takes the tensors among the arguments. It is complete only if nothing was refused."""

    function: Function
    refused: dict[fx.Node, str]


def translate(
    run: fx.Graph, arguments: Sequence[Any], evaluator: Evaluator | None = None, carried: Sequence[Extent] = ()
) -> Translation:
    """PyTorch settles every dtype, shape and stride, and `evaluator` puts values for its symbols into those.

    Without one, a symbolic run is executed on fake tensors beside us. `carried` are the extents of further inputs.
    """
    settled = all(is_static(node) for node in run.nodes if node.op != "output")
    fakes: dict[fx.Node, Any] = {}
    traced: dict[fx.Node, Any] = {}
    refused: dict[fx.Node, str] = {}
    alignments = [alignment_of(argument) for argument in arguments]
    remaining = iter(zip(arguments, alignments, strict=True))
    with private.FakeTensorMode(), torch.no_grad(), fg.Graph("compiled") as graph:
        graph.domain = domain_of(carried)  # their inputs come last
        for node in run.nodes:
            graph.location = location_of(node)
            if node.op == "placeholder":
                argument, alignment = next(remaining)
                fakes[node] = evaluator(node.meta.get("val", argument)) if evaluator else _fake(argument)
                traced[node] = _input(graph, node.name, argument, fakes[node], alignment)
            elif node.op == "output":
                refused.update(_outputs(graph, node.args[0], fakes, traced))
            else:
                if evaluator or settled:
                    fake = fakes[node] = evaluator(node.meta["val"]) if evaluator else node.meta["val"]
                else:
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), fakes.__getitem__)
                    fake = fakes[node] = node.target(*args, **kwargs)
                try:
                    traced[node] = _lower(node, fake, traced)
                except FlyError as error:
                    # Go on with a stand-in, to find every refusal in one pass.
                    refused[node], traced[node] = error.message, _stand_in(fake)
        for extent in carried:
            graph.input("size", (extent, 0), fg.uint8)
    return Translation(graph.function, refused)


def apply_graph(body: fx.Graph, operands: Sequence[Any]) -> list[fg.Tensor]:
    """Adds an ATen graph to the one that is being built. Each of its symbols is an operand or an operand's extent."""
    traced: dict[fx.Node, Any] = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    pairs = (zip(numbers_of(node), getattr(x, "shape", [x]), strict=False) for node, x in traced.items())
    evaluator = Evaluator({symbol: size for pair in pairs for number, size in pair if (symbol := symbol_of(number))})
    graph, outer = operands[0].graph, operands[0].graph.location
    for node in (node for node in body.nodes if node.op == "call_function"):
        graph.location = location_of(node) or outer
        traced[node] = _lower(node, evaluator(node.meta["val"]), traced)
    graph.location = outer
    return [traced[node] for node in body.output_node().args[0]]


def alignment_of(argument: Any) -> int:
    if not isinstance(argument, torch.Tensor):
        return 16
    address = argument.storage_offset() * argument.itemsize if private.is_fake(argument) else argument.data_ptr()
    return 16 if address % argument.itemsize else math.gcd(address, 16)  # one that starts at an odd byte is copied


def _fake(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device=argument.device)


def _input(graph: fg.Graph, name: str, argument: Any, fake: Any, alignment: int) -> Any:
    if not isinstance(argument, torch.Tensor):
        return fake
    shape, strides = tuple(fake.shape), fake.stride()
    axes = zip(argument.shape, argument.stride(), strides, strict=True)
    if any(extent > 1 and actual != example(stride) for extent, actual, stride in axes):
        # PyTorch's own operators do not always give the strides that were traced.
        strides = with_shape(fg.spec(tuple(argument.shape), argument.dtype, strides=argument.stride()), shape).strides
    return graph.input(name, shape, argument.dtype, strides=strides, alignment=alignment)


def _lower(node: fx.Node, fake: Any, traced: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), traced.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    lowering = find_lowering(node.target)
    if lowering is None:
        return fake  # arithmetic on sizes
    try:
        inspect.signature(lowering).bind(fake, *args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"flydsl does not take this form of the operator: {error}") from None
    return _conform(lowering(fake, *_with_device_scalars_rounded(node, fake, args), **kwargs), fake)


def _with_device_scalars_rounded(node: fx.Node, fake: Any, args: Sequence[Any]) -> Sequence[Any]:
    """In arithmetic, only a scalar on the host keeps its precision. One on the GPU is loaded as any operand is."""
    if name_of(node) not in _ARITHMETIC or fake.dtype not in (torch.float16, torch.bfloat16):
        return args
    on_device = [isinstance(x, fx.Node) and not _is_from_host(x) for x in node.args]
    return [x.to(fake.dtype) if rounds else x for x, rounds in zip(args, on_device, strict=True)]


def _is_from_host(node: fx.Node) -> bool:
    return "from_host" in node.meta or all(map(is_host_scalar, tensors_of(node)))


def _conform(result: Any, fake: Any) -> Any:
    if fake is None:
        return None
    if isinstance(fake, tuple | list):
        return [_conform(*pair) for pair in zip(result, fake, strict=True)]
    if result.shape != tuple(fake.shape):
        raise ArgumentError(f"flydsl's lowering gives the shape {result.shape}, and PyTorch {tuple(fake.shape)}")
    return fg.astype(result, fake.dtype)


def _stand_in(fake: Any) -> Any:
    if isinstance(fake, torch.Tensor | Described):
        return fg.zeros(tuple(fake.shape), dtype=fake.dtype)
    return fake and [_stand_in(each) for each in fake]


def _outputs(
    graph: fg.Graph, results: Sequence[fx.Node], fakes: dict[fx.Node, Any], traced: dict[fx.Node, Any]
) -> dict[fx.Node, str]:
    refused: dict[fx.Node, str] = {}
    for node in results:
        try:
            if is_update(node):
                graph.output(traced[node], into=traced[node.args[0]])
            else:
                graph.output(traced[node], strides=fakes[node].stride())
        except FlyError as error:
            refused[node] = error.message
    return refused
