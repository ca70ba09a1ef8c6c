"""Turns PyTorch's `scan` and `map` into `fg.loop`, where each operator of the body has a lowering."""

from __future__ import annotations

import copy
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

import flydsl.graph as fg
from flydsl.torch.aten import find_lowering
from flydsl.torch.aten.table import lowers
from flydsl.torch.passes import operators
from flydsl.torch.translate import pieces
from flydsl.torch.translate.graphs import apply_graph
from flydsl.torch.translate.nodes import is_arithmetic, name_of
from flydsl.torch.translate.partition import Partition
from flydsl.torch.translate.symbols import symbol_of, symbols_of

Tensors = Sequence[torch.Tensor]
Sizes = Sequence[Any]

_bodies: list[fx.GraphModule] = []
_positions: dict[Hashable, int] = {}  # equal bodies get one, so that equal layers still share their program


def _in_pytorch(position: int, init: Tensors, xs: Tensors, others: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    state, steps = list(init), list[Any]()
    for k in range(len(xs[0])):
        results = _bodies[position](*state, *(x[k].contiguous() for x in xs), *others, *sizes)
        state, steps = results[: len(init)], [*steps, results[len(init) :]]
    return [*state, *map(torch.stack, zip(*steps, strict=True))]


@operators.operator(
    "loop(int position, Tensor[] init, Tensor[] xs, Tensor[] others, SymInt[] sizes) -> Tensor[]", _in_pytorch
)
def _loop(position: int, init: Tensors, xs: Tensors, others: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    results = _bodies[position](*init, *(x.new_empty(x.shape[1:]) for x in xs), *others, *sizes)
    return [x.new_empty(x.shape if k < len(init) else (xs[0].shape[0], *x.shape)) for k, x in enumerate(results)]


@lowers("loop", namespace="flydsl")
def _lower(out: Any, position: int, init: Any, xs: Any, others: Any, sizes: Any) -> list[fg.Tensor]:
    def step(state: list[fg.Tensor], slices: list[fg.Tensor]) -> Any:
        results = apply_graph(_bodies[position].graph, [*state, *slices, *others, *sizes])
        return results[: len(state)], results[len(state) :]

    last, stacked = fg.loop(step, list(init), list(xs))
    return [*last, *stacked]


def fuse_loops(module: fx.GraphModule) -> None:
    for node in [node for node in module.graph.nodes if name_of(node) in ("scan", "map_impl")]:
        source, *groups = node.args
        init, xs, rest = groups if len(groups) == 3 else ([], *groups)
        body = fx.GraphModule(shared := getattr(module, source.target), copy.deepcopy(shared.graph))
        fuse_loops(body)
        others, sizes = [x for x in rest if _is_tensor(x)], [x for x in rest if _is_size(x)]
        is_plain = xs and all(map(_is_tensor, (*init, *xs))) and len(others) + len(sizes) == len(rest)
        if is_plain and _is_all_ours(body.graph):
            inputs = body.graph.find_nodes(op="placeholder")
            for size, given in zip(inputs[len(init) + len(xs) :], rest, strict=True):
                if _is_size(given):  # the sizes come last
                    next(each for each in body.graph.nodes if each.op != "placeholder").prepend(size)
            node.target = torch.ops.flydsl.loop.default
            node.args = _position_of(body), list(init), list(xs), others, sizes
            if not source.users:
                module.graph.erase_node(source)


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, fx.Node) and isinstance(operand.meta.get("val"), torch.Tensor)


def _is_size(operand: Any) -> bool:
    return type(operand.meta.get("val") if isinstance(operand, fx.Node) else operand) in (int, torch.SymInt)


def _position_of(body: fx.GraphModule) -> int:
    key = pieces.signature(body.graph), str([node.meta.get("val") for node in body.graph.nodes])
    if (position := _positions.setdefault(key, len(_bodies))) == len(_bodies):
        body.recompile()
        _bodies.append(body)
    return position


def _is_all_ours(graph: fx.Graph) -> bool:
    inputs = graph.find_nodes(op="placeholder")
    inner = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    given = {symbol_of(x) for node in inputs for x in getattr(node.meta.get("val"), "shape", [node.meta.get("val")])}
    return (
        all(node.target is operator.getitem or is_arithmetic(node) or find_lowering(node.target) for node in inner)
        and given.issuperset(symbols_of(inner))
        and all(map(_is_tensor, graph.output_node().args[0]))
        and not Partition(copy.deepcopy(graph), {}, in_pieces=False).fallbacks
    )
