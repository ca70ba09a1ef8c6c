"""Cuts an ATen graph into runs of operators that we compile, with PyTorch's operators between them.

Views and arithmetic on sizes belong to no run. Each run that needs one repeats it, so that it folds into the
kernel's addressing. One that leaves the graph or feeds PyTorch is made by PyTorch, so that it aliases its base.
Runs also repeat what is cheaply made from nothing, such as a causal mask. With dynamic shapes, a run takes the value
of each of its symbols as an argument.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.dtypes import BY_NAME
from flydsl.torch.aten import find_lowering
from flydsl.torch.aten.table import OBJECTIONS
from flydsl.torch.passes.updates import place_updates
from flydsl.torch.report import Fallback
from flydsl.torch.translate import pieces
from flydsl.torch.translate.nodes import (
    is_arithmetic,
    is_cheap,
    is_host_scalar,
    is_update,
    is_view,
    location_of,
    name_of,
    operands_of,
    tensors_of,
)
from flydsl.torch.translate.symbols import find_sources, symbols_of

_CHECKS = ("aten._assert", "aten.sym_", "aten._local")
_NOT_KERNELS = ("_c10d_functional", "c10d", "flydsl.", "profiler.", "aten.copy_.")
_CONTROL_FLOW = ("cond", "invoke_subgraph", "while_loop")  # they only call their graphs, which are compiled


class Role(enum.Enum):
    COMPILED = enum.auto()
    REPEATED = enum.auto()
    PYTORCH = enum.auto()


class Partition:
    """`refused` holds the nodes whose lowering is known to fail, each with the reason."""

    def __init__(self, graph: fx.Graph, refused: Mapping[fx.Node, str], *, in_pieces: bool) -> None:
        self.graph = graph
        self.fallbacks: list[Fallback] = []
        self._refused = refused
        self._sources = find_sources(graph)
        self._on_gpu = any(tensor.device.type != "cpu" for node in graph.nodes for tensor in tensors_of(node))
        # A repeated node is evaluated late, and by then the host scalar that it reads could have changed.
        self._updates_host = self._on_gpu and any(
            is_update(node) and is_host_scalar(tensors_of(node)[0]) for node in graph.nodes
        )
        self._updates = set() if refused or self._updates_host else place_updates(graph)
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._roles: dict[fx.Node, Role] = {}
        for node in graph.nodes:
            self._roles[node] = self._role(node)
        self._generated = self._cheaply_made(lambda node: False)
        self._groups = self._find_groups()
        if in_pieces:
            prologues = self._cheaply_made(lambda node: node.op == "placeholder")
            self._groups = [piece for group in self._groups for piece in pieces.cut(group, prologues)]

    def build(self, compile_run: Callable[[fx.Graph], Callable[..., Any]]) -> fx.Graph:
        """The graph with one call in the place of each run. `compile_run` gets the run as a graph of its own.

        It takes its inputs as a list and empties that, so that each is freed after its last use.
        """
        needed = self._needed_outside()
        outer = fx.Graph()
        arguments = outer.placeholder("arguments")
        inputs = self.graph.find_nodes(op="placeholder")
        copies = {node: outer.call_function(operator.getitem, (arguments, k)) for k, node in enumerate(inputs)}
        outer.call_method("clear", (arguments,))

        def outside(node: fx.Node) -> fx.Node:
            for repeated in self._repeats([node], copies):
                copies[repeated] = outer.node_copy(repeated, copies.__getitem__)
            return copies[node]

        def flush(run: list[fx.Node]) -> None:
            results = [node for node in run if node in needed or is_update(node)]
            if results:
                inner, operands = self._extract(run, results)
                call = outer.call_function(compile_run(inner), tuple(map(outside, operands)))
                for position, node in enumerate(results):
                    if node in needed:
                        copies[node] = outer.call_function(operator.getitem, (call, position))

        for group in self._groups:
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
        if is_arithmetic(node):
            return Role.PYTORCH if node in self._sources.values() else Role.REPEATED
        reason = self._refused.get(node) or self._objection(node)
        if reason is not None:
            if self._is_work(node):
                self.fallbacks.append(
                    Fallback(node.meta.get("operator") or str(node.target), reason, location_of(node))
                )
            return Role.PYTORCH
        # PyTorch lets scalars on the host join a GPU computation; they are computed where they are used.
        if self._on_gpu and all(map(is_host_scalar, self._touched(node))):
            return Role.PYTORCH if self._updates_host else Role.REPEATED
        return Role.REPEATED if is_view(node) else Role.COMPILED

    def _is_work(self, node: fx.Node) -> bool:
        """Whether leaving it to PyTorch counts as a fallback."""
        if is_view(node) or node.meta.get("draws_seeds") or str(node.target).startswith(_NOT_KERNELS):
            return False
        if name_of(node) in _CONTROL_FLOW:
            return False
        return bool(tensors_of(node)) or not str(node.target).startswith(_CHECKS)

    def _touched(self, node: fx.Node) -> list[torch.Tensor]:
        return [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]

    def _objection(self, node: fx.Node) -> str | None:
        if (lowering := find_lowering(node.target)) is None or not tensors_of(node):
            return "flydsl has no lowering for this operator"
        if is_update(node) and node not in self._updates:
            return "PyTorch still reads the tensor"
        if node.meta.get("unbacked_bindings"):
            return "the shape of its result depends on the data"
        device = tensors_of(node)[0].device
        for tensor in self._touched(node):
            if str(tensor.dtype).removeprefix("torch.") not in BY_NAME:
                return f"flydsl does not have the dtype {tensor.dtype}"
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
                return "flydsl takes only plain strided tensors"
            if tensor.device != device and not is_host_scalar(tensor):
                return f"it moves data from {tensor.device} to {device}"
        if objection := OBJECTIONS.get(lowering):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            return objection({user.args[1] for user in node.users if user.target is operator.getitem}, *args, **kwargs)
        return None

    def _cheaply_made(self, is_source: Callable[[fx.Node], bool]) -> set[fx.Node]:
        """The sources, and our cheap operators whose tensors all come from those."""
        found: set[fx.Node] = set()
        for node, role in self._roles.items():
            operands = filter(tensors_of, node.all_input_nodes)
            if is_source(node) or (role is not Role.PYTORCH and is_cheap(node) and found.issuperset(operands)):
                found.add(node)
        return found

    def _find_groups(self) -> list[list[fx.Node]]:
        """Each run of compiled nodes on one device, and each of PyTorch's nodes alone."""
        groups = [[node] for node in self.graph.find_nodes(op="get_attr")]
        device = None
        for node, role in self._roles.items():
            if role is Role.REPEATED or node.op in ("placeholder", "get_attr"):
                continue
            if role is Role.COMPILED and node.target is operator.getitem:
                continue  # it follows its tuple at once, so that no cut comes between them
            previous, device = device, tensors_of(node)[0].device if role is Role.COMPILED else None
            if device is None or device != previous:
                groups.append([])
            groups[-1].append(node)
            if role is Role.COMPILED:
                groups[-1] += [user for user in node.users if user.target is operator.getitem]
        return groups

    def _members(self, group: Sequence[fx.Node]) -> list[fx.Node]:
        """A group with all that it repeats."""
        compiled = self._roles[group[0]] is Role.COMPILED
        repeats = self._repeats(operands_of(group), (), self._generated if compiled else ())
        return sorted({*group, *repeats}, key=self._order.__getitem__)

    def _needed_outside(self) -> set[fx.Node]:
        """The compiled nodes that something beyond their own run reads."""
        needed: set[fx.Node] = set()
        for members in map(self._members, self._groups):
            needed.update(set(operands_of(members)).difference(members))
        return needed

    def _repeats(
        self, nodes: Iterable[fx.Node], known: Container[fx.Node], also: Container[fx.Node] = ()
    ) -> list[fx.Node]:
        """The repeated nodes among `nodes` and behind them, in the graph's order."""
        found: set[fx.Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if (self._roles[node] is Role.REPEATED or node in also) and node not in found and node not in known:
                found.add(node)
                pending.extend(node.all_input_nodes)
        return sorted(found, key=self._order.__getitem__)

    def _extract(self, run: Sequence[fx.Node], results: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
        members = self._members(run)
        inside = set(members)
        # In the order of use, which equal layers share.
        inputs = [node for node in dict.fromkeys(operands_of(members)) if node not in inside]
        sources = (self._sources.get(symbol) for symbol in symbols_of([*inputs, *members]))
        inputs += [node for node in sources if node is not None and node not in inputs]
        inner = fx.Graph()
        copies = {node: inner.placeholder(node.name) for node in inputs}
        for node, placeholder in copies.items():
            placeholder.meta = dict(node.meta)
        for node in members:
            copies[node] = inner.node_copy(node, copies.__getitem__)
        inner.output(tuple(copies[node] for node in results))
        return inner, inputs
