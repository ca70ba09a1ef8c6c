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
from flydsl.torch.translate.nodes import is_static, name_of, tensors_of
from flydsl.torch.translate.partition import Partition

Tensors = Sequence[torch.Tensor]

_bodies: list[fx.GraphModule] = []
_positions: dict[Hashable, int] = {}  # equal bodies get one, so that equal layers still share their program


def _in_pytorch(position: int, init: Tensors, xs: Tensors, others: Tensors) -> list[torch.Tensor]:
    state, steps = list(init), []
    for k in range(len(xs[0])):
        results = _bodies[position](*state, *(x[k].contiguous() for x in xs), *others)
        state, steps = results[: len(init)], [*steps, results[len(init) :]]
    return [*state, *map(torch.stack, zip(*steps, strict=True))]


@operators.operator("loop(int position, Tensor[] init, Tensor[] xs, Tensor[] others) -> Tensor[]", _in_pytorch)
def _loop(position: int, init: Tensors, xs: Tensors, others: Tensors) -> list[torch.Tensor]:
    results = [node.meta["val"] for node in _bodies[position].graph.output_node().args[0]]
    shapes = [x.shape if k < len(init) else (xs[0].shape[0], *x.shape) for k, x in enumerate(results)]
    return [xs[0].new_empty(shape, dtype=x.dtype) for shape, x in zip(shapes, results, strict=True)]


@lowers("loop", namespace="flydsl")
def _lower(out: Any, position: int, init: Any, xs: Any, others: Any) -> list[fg.Tensor]:
    def step(state: list[fg.Tensor], slices: list[fg.Tensor]) -> Any:
        results = apply_graph(_bodies[position].graph, [*state, *slices, *others])
        return results[: len(state)], results[len(state) :]

    last, stacked = fg.loop(step, list(init), list(xs))
    return [*last, *stacked]


def fuse_loops(module: fx.GraphModule) -> None:
    for node in [node for node in module.graph.nodes if name_of(node) in ("scan", "map_impl")]:
        source, *groups = node.args
        init, xs, others = groups if len(groups) == 3 else ([], *groups)
        body = fx.GraphModule(shared := getattr(module, source.target), copy.deepcopy(shared.graph))
        fuse_loops(body)
        operands = (*init, *xs, *others)
        if xs and all(isinstance(x, fx.Node) and tensors_of(x) for x in operands) and _is_all_ours(body.graph):
            key = pieces.signature(body.graph), str([x.meta["val"] for x in body.graph.find_nodes(op="placeholder")])
            if (position := _positions.setdefault(key, len(_bodies))) == len(_bodies):
                body.recompile()
                _bodies.append(body)
            node.target, node.args = torch.ops.flydsl.loop.default, (position, list(init), list(xs), list(others))
            if not source.users:
                module.graph.erase_node(source)


def _is_all_ours(graph: fx.Graph) -> bool:
    inner = [node for node in graph.nodes if node.op != "output"]
    calls = [node for node in inner if node.op != "placeholder" and node.target is not operator.getitem]
    is_plain = all(map(is_static, inner)) and all(isinstance(x, fx.Node) for x in graph.output_node().args[0])
    is_lowered = all(find_lowering(node.target) is not None for node in calls)
    return is_plain and is_lowered and not Partition(graph, {}, in_pieces=False).fallbacks
