"""Cuts an ATen graph into runs of operators that we compile, with PyTorch's operators between them.

Views and arithmetic on sizes belong to no run. Each run that needs one repeats it, so that it folds into the
kernel's addressing. One that leaves the graph or feeds PyTorch is made by PyTorch, so that it aliases its base.
"""

from __future__ import annotations

import enum
import operator
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from flydsl.dtypes import BY_NAME
from flydsl.errors import Location
from flydsl.torch.aten import find_lowering
from flydsl.torch.report import Fallback

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Role(enum.Enum):
    COMPILED = enum.auto()
    REPEATED = enum.auto()
    PYTORCH = enum.auto()


def location_of(node: fx.Node) -> Location | None:
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return next((frame for frame in reversed(frames) if not frame.file.startswith(_TORCH)), None)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that stand for a node's results."""
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_host_scalar(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.ndim == 0)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it computes a Python number, from numbers or from a tensor's sizes."""
    if not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    return str(node.target).startswith("aten.sym_") or not any(map(tensors_of, node.all_input_nodes))


class Partition:
    """`refused` holds the nodes whose lowering is known to fail, each with the reason."""

    def __init__(self, graph: fx.Graph, refused: Mapping[fx.Node, str]) -> None:
        self.graph = graph
        self.fallbacks: list[Fallback] = []
        self._refused = refused
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._on_gpu = any(tensor.device.type != "cpu" for node in graph.nodes for tensor in tensors_of(node))
        self._roles: dict[fx.Node, Role] = {}
        for node in graph.nodes:
            self._roles[node] = self._role(node)

    def build(self, compile_run: Callable[[fx.Graph], Callable[..., Any]]) -> fx.Graph:
        """The graph with one call in the place of each run. `compile_run` gets the run as a graph of its own."""
        needed = self._needed_outside()
        outer = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}

        def outside(node: fx.Node) -> fx.Node:
            for repeated in self._repeats([node], copies):
                copies[repeated] = outer.node_copy(repeated, copies.__getitem__)
            return copies[node]

        def flush(run: list[fx.Node]) -> None:
            results = [node for node in run if node in needed]
            if results:
                inner, inputs = self._extract(run, results)
                call = outer.call_function(compile_run(inner), tuple(map(outside, inputs)))
                copies.update(
                    (node, outer.call_function(operator.getitem, (call, k))) for k, node in enumerate(results)
                )

        for group in self._groups():
            if self._roles[group[0]] is Role.COMPILED:
                flush(group)
            else:
                copies[group[0]] = outer.node_copy(group[0], outside)
        return outer

    def _role(self, node: fx.Node) -> Role:
        if node.op != "call_function":
            return Role.PYTORCH
        if node.target is operator.getitem:
            return self._roles[node.args[0]]
        if _is_arithmetic(node):
            return Role.REPEATED
        reason = self._refused.get(node) or self._objection(node)
        if reason is None:
            # PyTorch lets scalars on the host join a GPU computation; they are computed where they are used.
            joins_gpu = self._on_gpu and all(map(_is_host_scalar, self._touched(node)))
            return Role.REPEATED if _is_view(node) or joins_gpu else Role.COMPILED
        computes = tensors_of(node) or not str(node.target).startswith(("aten._assert", "aten.sym_", "aten._local"))
        if computes and not _is_view(node):
            self.fallbacks.append(Fallback(str(node.target), reason, location_of(node)))
        return Role.PYTORCH

    def _touched(self, node: fx.Node) -> list[torch.Tensor]:
        return [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]

    def _objection(self, node: fx.Node) -> str | None:
        if find_lowering(node.target) is None or not tensors_of(node):
            return "flydsl has no lowering for this operator"
        if node.meta.get("unbacked_bindings"):
            return "the shape of its result depends on the data"
        device = tensors_of(node)[0].device
        for tensor in self._touched(node):
            if str(tensor.dtype).removeprefix("torch.") not in BY_NAME:
                return f"flydsl does not have the dtype {tensor.dtype}"
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
                return "flydsl takes only plain strided tensors"
            if tensor.device != device and not _is_host_scalar(tensor):
                return f"it moves data from {tensor.device} to {device}"
        return None

    def _groups(self) -> list[list[fx.Node]]:
        """Each run of compiled nodes on one device, and each of PyTorch's nodes alone."""
        inputs = [[node] for node in self.graph.nodes if node.op in ("placeholder", "get_attr")]
        groups: list[list[fx.Node]] = []
        device = None
        for node in self.graph.nodes:
            role = self._roles[node]
            if role is Role.REPEATED or node.op in ("placeholder", "get_attr"):
                continue
            previous, device = device, tensors_of(node)[0].device if role is Role.COMPILED else None
            if device is not None and device == previous:
                groups[-1].append(node)
            else:
                groups.append([node])
        return sorted(inputs, key=lambda group: group[0].op != "placeholder") + groups

    def _needed_outside(self) -> set[fx.Node]:
        """The compiled nodes that something beyond their own run reads."""
        needed: set[fx.Node] = set()
        for group in self._groups():
            readers = [*group, *self._repeats(_operands(group), ())]
            needed.update(set(_operands(readers)).difference(readers))
        return needed

    def _repeats(self, nodes: Iterable[fx.Node], known: Container[fx.Node]) -> list[fx.Node]:
        """The repeated nodes among `nodes` and behind them, in the graph's order."""
        found: set[fx.Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if self._roles[node] is Role.REPEATED and node not in found and node not in known:
                found.add(node)
                pending.extend(node.all_input_nodes)
        return sorted(found, key=self._order.__getitem__)

    def _extract(self, run: Sequence[fx.Node], results: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
        members = sorted([*run, *self._repeats(_operands(run), ())], key=self._order.__getitem__)
        inputs = sorted(set(_operands(members)).difference(members), key=self._order.__getitem__)
        inner = fx.Graph()
        copies = {node: inner.placeholder(node.name) for node in inputs}
        for node, placeholder in copies.items():
            placeholder.meta = dict(node.meta)
        for node in members:
            copies[node] = inner.node_copy(node, copies.__getitem__)
        inner.output(tuple(copies[node] for node in results))
        return inner, inputs


def _operands(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [operand for node in nodes for operand in node.all_input_nodes]
