"""Makes one operator of a piece of Dynamo's graph, which flydsl differentiates itself. See `aten.embedded`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

import flydsl.graph as fg
from flydsl.dtypes import BY_NAME
from flydsl.errors import FlyError
from flydsl.torch import private
from flydsl.torch.aten import LOWERINGS, find_lowering
from flydsl.torch.aten.embedded import FUNCTIONS, Embedded, Traced, decode
from flydsl.torch.aten.table import OBJECTIONS
from flydsl.torch.passes import operators
from flydsl.torch.passes.attention import allows_atomics, axis_order
from flydsl.torch.passes.decompositions import decompositions
from flydsl.torch.translate.formulas import example_of, has_example
from flydsl.torch.translate.nodes import name_of
from flydsl.torch.translate.symbols import symbol_of

_ARGUMENTS = "str text, Tensor[] inputs, SymInt[] sizes"


class CannotEmbedError(Exception):
    """The piece stays as it is."""


@operators.operator(f"embedded({_ARGUMENTS}) -> Tensor[]")
def _embedded(text: str, inputs: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
    """The outputs, and then what the backward pass wants saved."""
    results = decode(Embedded.of(text).results, sizes)
    return [torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device) for x, order in results]


@operators.operator(f"embedded_backward({_ARGUMENTS}, Tensor[] saved, Tensor?[] cotangents) -> Tensor[]")
def _embedded_backward(text: str, inputs: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return [torch.empty_like(x) for x, wanted in zip(inputs, Embedded.of(text).wanted, strict=True) if wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.text, tensors, ctx.sizes = inputs
    embedded = Embedded.of(ctx.text)
    saved = output[len(embedded.differentiable) :]
    ctx.save_for_backward(*tensors, *output[: embedded.is_mean], *saved)
    ctx.mark_non_differentiable(
        *saved, *(x for x, has in zip(output, embedded.differentiable, strict=False) if not has)
    )
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, cotangents: list[torch.Tensor | None]) -> tuple[Any, ...]:
    embedded, tensors = Embedded.of(ctx.text), list(ctx.saved_tensors)
    count, given = len(embedded.wanted), cotangents[: len(embedded.differentiable)]
    gradients = iter(torch.ops.flydsl.embedded_backward(ctx.text, tensors[:count], ctx.sizes, tensors[count:], given))
    return None, [next(gradients) if wanted else None for wanted in embedded.wanted], None if ctx.sizes else []


torch.library.register_autograd("flydsl::embedded", _backward, setup_context=_save, lib=operators.LIBRARY)


def value_of(node: Any) -> Any:
    """What Dynamo has recorded of a node's result."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_plain(x: Any) -> bool:
    """Whether it is a fake tensor that flydsl could take."""
    return (
        type(x) is private.FakeTensor
        and x.layout == torch.strided
        and str(x.dtype).removeprefix("torch.") in BY_NAME
        and not (x.is_nested or x.is_neg())
        and all(has_example(extent) and example_of(extent) for extent in x.shape)
    )


def untransformed(module: Any) -> Iterator[tuple[fx.GraphModule, list[fx.Node]]]:
    """Each graph, with those of its nodes that are under neither `torch.func` nor forward-mode AD.

    The operator has no rules for those. Checkpointed functions are graphs of their own.
    """
    if not isinstance(module, fx.GraphModule) or private.are_transforms_active():
        return
    depth, nodes = 0, []
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        depth += name.endswith(("_increment_nesting", "enter_dual_level"))
        depth -= name.endswith(("_decrement_nesting", "exit_dual_level"))
        nodes += [node] * (not depth)
    yield module, nodes
    for node in nodes:
        if node.op == "get_attr" and node.users and set(node.users) <= set(nodes):
            yield from untransformed(getattr(module, str(node.target), None))


class Writer:
    """Turns ATen graphs and their arguments into JSON's lists and dicts."""

    def __init__(self) -> None:
        self.symbols: dict[Any, int] = {}  # each with its position among the sizes

    def _formula(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return {"size": self.symbols.setdefault(expr, len(self.symbols))}
        if type(expr).__name__ not in FUNCTIONS:
            raise CannotEmbedError
        return {type(expr).__name__: [self._formula(operand) for operand in expr.args]}

    def item(self, x: Any, positions: Mapping[fx.Node, int] = {}) -> Any:
        if isinstance(x, fx.Node):
            return {"value": positions[x]} if x in positions else self.item(x.meta.get("val", ...))
        if isinstance(x, list | tuple):
            return [self.item(each, positions) for each in x]
        if isinstance(x, torch.SymInt):
            return self._formula(private.formula_of(x))
        if isinstance(x, torch.Tensor) and is_plain(x):
            return {"tensor": self.item([x.dtype, list(x.shape), x.device])}
        if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, torch.device):
            return {"device": str(x)}
        if x is not None and not isinstance(x, int | float | str):
            raise CannotEmbedError
        return x

    def graph(self, function: Callable[..., Any], examples: Sequence[Any]) -> dict[str, Any]:
        """Of a function of tensors and sizes. Only the tensors remain inputs."""
        graph = _in_aten(function, examples)
        positions = {x: k for k, x in enumerate(x for x in graph.find_nodes(op="placeholder") if _has_tensors(x))}
        steps = []
        for node in graph.nodes:
            if node.op in ("placeholder", "output") or (not _has_tensors(node) and "assert" not in name_of(node)):
                continue
            lowering, name = find_lowering(node.target), "getitem"
            if node.target is not operator.getitem:
                if lowering is None or lowering in OBJECTIONS or node.target._schema.is_mutable:
                    raise CannotEmbedError
                name = str(node.target) if str(node.target) in LOWERINGS else name_of(node)
            keywords = {keyword: self.item(x, positions) for keyword, x in node.kwargs.items()}
            steps.append([name, self.item(node.args, positions), keywords, self.item(node.meta.get("val"))])
            positions[node] = len(positions)
        return {"steps": steps, "outputs": self.item(private.tree_leaves(graph.output_node().args[0]), positions)}


def _has_tensors(node: fx.Node) -> bool:
    return node.op == "get_attr" or any(isinstance(x, torch.Tensor) for x in private.tree_leaves(node.meta.get("val")))


def _in_aten(function: Callable[..., Any], examples: Sequence[Any]) -> fx.Graph:
    with private.tracing_context().fake_mode, torch.no_grad():
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if isinstance(x, torch.Tensor)
            else x
            for x in examples
        ]
        trace = private.make_fx(function, decompositions(own_random=False), tracing_mode="symbolic")
        try:
            graph: fx.Graph = trace(*fakes).graph
        except (RuntimeError, AssertionError, NotImplementedError) as error:  # AOTAutograd reports any real fault
            raise CannotEmbedError from error
    graph.eliminate_dead_code()
    return graph


def size_sources(graph: fx.Graph, inputs: Sequence[fx.Node]) -> dict[Any, tuple[fx.Node, int | None]]:
    """Each symbol's node, with the axis that has it if the node is a tensor."""
    sources: dict[Any, tuple[fx.Node, int | None]] = {}
    for node in (*graph.find_nodes(op="placeholder"), *inputs):
        value = value_of(node)
        for axis, number in enumerate(value.shape) if is_plain(value) else [(None, value)]:
            if isinstance(number, torch.SymInt) and has_example(number) and (symbol := symbol_of(number)) is not None:
                sources.setdefault(symbol, (node, axis))
    return sources


def _size(node: fx.Node, axis: int | None) -> Any:
    return value_of(node) if axis is None else value_of(node).shape[axis]


def describe(
    writer: Writer,
    graph: dict[str, Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    sources: Mapping[Any, tuple[fx.Node, int | None]],
    sums: Any,
    *,
    is_mean: bool = False,
) -> tuple[Embedded, bool]:
    """Tries the graph and its gradient at this call's sizes, and says whether it has attention.

    The arguments are fake tensors. `sums` has as many elements as that attention's result would.
    """
    results = [[writer.item(x), _order(x)] for x in outputs]
    count, differentiable = writer.item(sums.numel()), [x.requires_grad for x in outputs]
    if not writer.symbols.keys() <= sources.keys():
        raise CannotEmbedError
    sizes = [example_of(_size(*sources[symbol])) for symbol in writer.symbols]
    wanted = [x.requires_grad and any(differentiable) for x in inputs]
    embedded = Embedded(graph, results, wanted, differentiable, allows_atomics())
    try:
        with fg.Graph() as trial:
            given = [trial.input("x", tuple(map(example_of, x.shape)), x.dtype) for x in inputs]
            traced = Traced(embedded, given, sizes)
            if traced.pull_back:
                traced.pull_back(
                    [fg.ones_like(x) if has else None for x, has in zip(traced.outputs, differentiable, strict=True)]
                )
    except (FlyError, TypeError) as error:  # the second is for a form of an operator that its lowering does not take
        raise CannotEmbedError from error
    expected = decode([x for x, _ in results], sizes)
    if [(x.shape, str(x.dtype)) for x in traced.outputs] != [
        (x.shape, str(x.dtype).removeprefix("torch.")) for x in expected
    ]:
        raise CannotEmbedError
    node = traced.softmax
    if node and traced.pull_back and math.prod(node.results[0].shape) == decode(count, sizes):
        device, rows = writer.item(sums.device), {"FloorDiv": [count, node.results[0].shape[3]]}
        kinds = [(str(node.operands[0].dtype), count), ("float32", rows), ("float32", rows)][is_mean:]
        saved = [[{"tensor": [{"torch": dtype}, [length], device]}, [0]] for dtype, length in kinds]
        embedded = embedded._replace(results=results + saved, gain=node.attrs["gain"], is_mean=is_mean)
    return embedded, bool(traced.attention)


def _order(x: torch.Tensor) -> list[int]:
    order = axis_order(x)
    return [*(axis for axis in range(x.ndim) if axis not in order), *order]


def _call(text: str, count: int, axes: Sequence[int | None], *arguments: Any) -> list[torch.Tensor]:
    sizes = [x if axis is None else x.shape[axis] for x, axis in zip(arguments[count:], axes, strict=True)]
    results: list[torch.Tensor] = torch.ops.flydsl.embedded(text, list(arguments[:count]), sizes)
    return results


def insert(
    graph: fx.Graph,
    embedded: Embedded,
    inputs: Sequence[fx.Node],
    sizes: Sequence[tuple[fx.Node, int | None]],
    outputs: Sequence[fx.Node],
) -> None:
    """Adds the operator at the graph's insertion point, and has its results stand for `outputs`."""
    arguments = str(embedded), len(inputs), tuple(axis for _, axis in sizes), *inputs, *(node for node, _ in sizes)
    call = graph.call_function(_call, arguments)
    call.meta = {name: item for name, item in outputs[0].meta.items() if name != "example_value"}
    for position, node in enumerate(outputs):
        result = graph.call_function(operator.getitem, (call, position))
        result.meta = dict(node.meta)
        node.replace_all_uses_with(result)
