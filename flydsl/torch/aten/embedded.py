"""Lowers an ATen graph that an operator carries as text, and differentiates it with flydsl's own rules.

Those find attention before they take a gradient, where PyTorch's would save the scores. The text stands alone, so a
cached graph can hold it. It is JSON, whose shapes are formulas in the operator's `sizes`.
"""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ir.core import Node
from flydsl.graph.passes.splicing import splice
from flydsl.torch.aten.table import LOWERINGS, lowers

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}


class Embedded(NamedTuple):
    """A `graph` is {"steps": [[operator, arguments, keywords, results], ...], "outputs": [...]}."""

    graph: dict[str, Any]
    results: list[Any]  # a dtype, a shape and an order of axes in memory for each output, and then each saved tensor
    wanted: list[bool]  # the inputs that need gradients
    differentiable: list[bool]  # the outputs that have them
    atomics: bool
    gain: float | None = None  # the unit of the saved maxima, if the results of an attention node are saved
    is_mean: bool = False  # whether the first output is that node's first result, which is then not saved again

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(text: str) -> Embedded:
        return Embedded(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


class Described(NamedTuple):
    """What a lowering needs of a result."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)


def decode(item: Any, sizes: Sequence[Any], values: Sequence[Any] = ()) -> Any:
    """What an argument stands for."""
    if isinstance(item, list):
        return [decode(each, sizes, values) for each in item]
    if not isinstance(item, dict):
        return item
    ((kind, detail),) = item.items()
    if kind in FUNCTIONS:
        return functools.reduce(FUNCTIONS[kind], decode(detail, sizes))
    if kind == "tensor":
        dtype, shape, device = decode(detail, sizes)
        return Described(dtype, tuple(shape), device)
    if kind == "graph":
        return lambda *inputs: run(detail, inputs, sizes)
    lookups: dict[str, Any] = {"size": sizes, "value": values, "torch": vars(torch)}
    return torch.device(detail) if kind == "device" else lookups[kind][detail]


def _conformed(result: Any, out: Any) -> Any:
    if isinstance(out, list):
        return [_conformed(*pair) for pair in zip(result, out, strict=True)]
    return None if out is None else fg.astype(result, out.dtype)


def run(graph: dict[str, Any], inputs: Sequence[Any], sizes: Sequence[Any]) -> list[Tensor]:
    values = list(inputs)
    for name, arguments, keywords, results in graph["steps"]:
        out, given = decode(results, sizes), decode(arguments, sizes, values)
        if name == "getitem":
            values.append(given[0][given[1]])
        elif name == "aten.detach":
            values.append(fg.stop_gradient(given[0]))
        else:
            options = {keyword: decode(item, sizes, values) for keyword, item in keywords.items()}
            values.append(_conformed(LOWERINGS[name](out, *given, **options), out))
    outputs: list[Tensor] = decode(graph["outputs"], sizes, values)
    return outputs


class Traced:
    """The graph's nodes, as a gradient sees them. `attention` are those that have become attention nodes."""

    def __init__(self, embedded: Embedded, inputs: Sequence[Tensor], sizes: Sequence[Any]) -> None:
        self.embedded, self.graph = embedded, inputs[0].graph
        self.mark = self.graph.mark()

        def function(*primals: Tensor) -> list[Tensor]:
            remaining = iter(primals)
            given = [next(remaining) if wanted else x for x, wanted in zip(inputs, embedded.wanted, strict=True)]
            return run(embedded.graph, given, sizes)

        primals = [x for x, wanted in zip(inputs, embedded.wanted, strict=True) if wanted]
        traced = fg.vjp(function, *primals) if primals else (function(), None)
        self.outputs: list[Tensor] = traced[0]
        self.pull_back: Callable[[Any], Any] | None = traced[1]
        self.attention = [node for node in self.graph.nodes_since(self.mark) if node.op == "attention"]
        for node in self.attention:
            node.attrs |= {"atomics": True} if embedded.atomics else {}

    @property
    def softmax(self) -> Node | None:
        """The node whose results are worth saving."""
        return next((node for node in self.attention if node.attrs["gain"]), None)

    def saved(self) -> list[Tensor]:
        assert self.softmax and self.embedded.gain
        mean, row_max, total = (Tensor(self.graph, result) for result in self.softmax.results)
        return [mean, row_max * (self.softmax.attrs["gain"] / self.embedded.gain), total]

    def take_saved(self, saved: Sequence[Tensor]) -> None:
        """Has all nodes so far read these, and not the node's own results."""
        assert self.softmax and self.embedded.gain
        nodes, results = self.graph.nodes_since(self.mark), self.softmax.results
        mark, (mean, row_max, total) = self.graph.mark(), saved
        given = mean, row_max * (self.embedded.gain / self.softmax.attrs["gain"]), total
        new = {x: fg.reshape(fg.astype(y, x.dtype), x.shape).value for x, y in zip(results, given, strict=True)}
        self.graph.replace_nodes(self.mark, splice(self.graph, nodes, self.graph.nodes_since(mark), new) or ())


@lowers("embedded", namespace="flydsl")
def embedded(outs: Any, text: str, inputs: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    traced = Traced(Embedded.of(text), inputs, sizes)
    rest = outs[len(traced.outputs) :]
    if not (rest and traced.softmax):  # the backward pass then finds none either
        return [*traced.outputs, *(fg.full(tuple(out.shape), math.nan) for out in rest)]
    return [*traced.outputs, *(fg.reshape(x, -1) for x in traced.saved()[-len(rest) :])]


@lowers("embedded_backward", namespace="flydsl")
def embedded_backward(
    outs: Any, text: str, inputs: Sequence[Tensor], sizes: Sequence[Any], saved: Sequence[Tensor], cotangents: Any
) -> list[Tensor]:
    traced = Traced(Embedded.of(text), inputs, sizes)
    assert traced.pull_back
    gradients = traced.pull_back(list(cotangents))
    if saved and traced.softmax:
        traced.take_saved(saved)
    return list(gradients)
