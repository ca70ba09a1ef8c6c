"""Gives a custom operator that changes its arguments the real tensors, where AOTAutograd would give it clones.

AOTAutograd wraps such a call in a function of the tensors that it changes, its *bases*, which returns their new values.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import add_call, is_arithmetic, is_host_scalar, is_update, layout_of, tensors_of

_BASES, _CLONED = "_all_bases", "_only_clone_these_bases"
Base = tuple[fx.Node, int]  # a call, and the position among its bases


def mutate_in_place(graph: fx.Graph) -> None:
    calls = [node for node in graph.nodes if node.target is private.auto_functionalized]
    calls = [call for call in calls if isinstance(call.args[0], private.OpOverload)]
    if not calls:
        return
    memory = _Memory(graph)
    bases = [(call, k) for call in calls for k in range(len(call.kwargs.get(_BASES, ())))]
    in_place = {base for base in bases if memory.is_spare(base)}
    for update in [node for node in graph.nodes if is_update(node) and node.args[0].op == "placeholder"]:
        in_place.update(_write_into_input(update, memory))
    for call in calls:
        cloned = tuple(k for each, k in bases if each is call and (call, k) not in in_place)
        call.target, call.kwargs = private.call_auto_functionalized, {**call.kwargs, _CLONED: cloned}
        call.meta["operator"] = str(call.args[0])


class _Memory:
    """Which nodes read which storage."""

    def __init__(self, graph: fx.Graph) -> None:
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._on_gpu = any(x.device.type != "cpu" for node in graph.nodes for x in tensors_of(node))
        self._given = {key for node in graph.nodes if node.op != "call_function" for key in _storages(node)}
        self._readers: dict[int, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)  # with the node that each reads
        for node in (node for node in graph.nodes if not is_arithmetic(node) and node.target is not operator.getitem):
            operands: list[fx.Node] = []
            fx.node.map_arg((node.args, node.kwargs), operands.append)
            for operand in operands:
                for key in _storages(operand):
                    self._readers[key].append((node, operand))

    def is_last_reader(self, call: fx.Node, tensor: fx.Node, besides: fx.Node | None = None) -> bool:
        """A collective may read later than it is called, and a scalar on the host is computed where it is used."""
        readers = [reader for key in _storages(tensor) for reader, _ in self._readers[key] if reader is not besides]
        is_late = any(self._order[x] > self._order[call] or "c10d" in str(x.target) for x in readers)
        return bool(_storages(tensor)) and not is_late and not (self._on_gpu and is_host_scalar(tensor.meta["val"]))

    def is_spare(self, base: Base) -> bool:
        """Whether it is a temporary that nothing else needs. Equal temporaries may have been merged into one."""
        call, tensor = base[0], _tensor(base)
        uses = sum(reader is call for key in _storages(tensor) for reader, _ in self._readers[key])
        return uses == 1 and self._given.isdisjoint(_storages(tensor)) and self.is_last_reader(call, tensor)


def _storages(node: fx.Node) -> list[int]:
    return [private.storage_of(x) for x in tensors_of(node) if x.layout == torch.strided]


def _tensor(base: Base) -> fx.Node:
    tensor: fx.Node = base[0].kwargs[_BASES][base[1]]
    return tensor


def _base_behind(value: fx.Node) -> Base | None:
    """If `value` is the new value of a base. Those come last among a call's results."""
    if value.target is not operator.getitem or (call := value.args[0]).target is not private.auto_functionalized:
        return None
    position = value.args[1] - len(call.meta["val"]) + len(call.kwargs.get(_BASES, ()))
    return (call, position) if position >= 0 and isinstance(call.args[0], private.OpOverload) else None


def _write_into_input(update: fx.Node, memory: _Memory) -> list[Base]:
    """Follows an input's last value back through the calls that made it, and has the earliest work on the input."""
    destination, value = update.args[:2]
    chain: list[Base] = []
    while base := _base_behind(value):
        value = _tensor(base)
        is_input = value is destination
        fits = is_input or (memory.is_spare(base) and _place(value) == _place(destination))
        if not fits or not memory.is_last_reader(base[0], destination, besides=update):
            break
        chain.append(base)
    if not chain:
        return []
    (call, position), first = chain[-1], _tensor(chain[-1])
    if first is not destination:
        with call.graph.inserting_before(call):
            written = add_call(update, update.target, destination, first)
        call.update_kwarg(_BASES, [written if k == position else x for k, x in enumerate(call.kwargs[_BASES])])
    destination.meta["is_written"] = True
    update.replace_all_uses_with(update.args[1])
    update.graph.erase_node(update)
    return chain


def _place(node: fx.Node) -> str:
    return f"{layout_of(node)} {node.meta['val'].storage_offset()}"
