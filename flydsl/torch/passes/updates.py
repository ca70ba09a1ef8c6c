"""Moves each write into an input up to where its value is computed, so that the same kernel does both."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import fx

from flydsl.torch.aten import find_lowering
from flydsl.torch.passes.operators import operator
from flydsl.torch.translate.nodes import is_arithmetic, is_update, is_view, layout_of, tensors_of

aten = torch.ops.aten
_VIEW_OF = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


def _assigned(x: torch.Tensor, source: torch.Tensor, *chain: Any) -> torch.Tensor:
    """`x` with `source` in the place of a chain of slices. A step of 0 stands for an index, which drops its axis."""
    part = result = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    for dim, start, end, step in zip(*chain, strict=True):
        part = aten.slice(part, dim, start, end, step) if step else part.select(dim, start)
    part.copy_(source)
    return result


@operator(
    "assign(Tensor x, Tensor source, int[] dims, SymInt[] starts, SymInt[] ends, int[] steps) -> Tensor", _assigned
)
def _assign(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride())


def _write_only_the_part(destination: fx.Node, value: fx.Node) -> None:
    """`x[a:b] = y` arrives as a new `x` that is put together from its parts, and would be written whole."""
    levels: list[fx.Node] = []
    base, source = destination, value
    while source.target in _VIEW_OF and not source.kwargs and (source is value or len(source.users) == 1):
        if source.args[0] is not base and not (levels and _is_part(source.args[0], base, levels[-1])):
            break
        base, source, levels = source.args[0], source.args[1], [*levels, source]
    places = [_place(level) for level in levels]
    if levels and all(isinstance(step, int) for *_, step in places):
        value.target = torch.ops.flydsl.assign.default
        value.args = (destination, source, *map(list, zip(*places, strict=True)))
        for level in levels[1:]:
            value.graph.erase_node(level)


def _place(node: fx.Node) -> tuple[Any, ...]:
    """The dim, start, end and step of a slice or an index, or of its scatter."""
    given: tuple[Any, ...] = node.args[2:] if node.target in _VIEW_OF else node.args[1:]
    if node.target in (aten.select.int, aten.select_scatter.default):
        return (*given, 0, 0)
    dim, start, end, step = given + (0, None, None, 1)[len(given) :]
    return dim, 0 if start is None else start, sys.maxsize if end is None else end, step


def _is_part(view: fx.Node, base: fx.Node, scatter: fx.Node) -> bool:
    same = view.target is _VIEW_OF[scatter.target] and view.args[0] is base and not view.kwargs
    return same and _place(view) == _place(scatter)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read its memory, and the views through which they do."""
    found = [user for user in node.users if not is_arithmetic(user)]
    for reader in found:
        if is_view(reader):
            found += [user for user in reader.users if not is_arithmetic(user)]
    return found


def _all_ours(readers: list[fx.Node]) -> bool:
    """PyTorch's own operators may read later than they are called, as collectives do, or keep an alias."""
    producers = (node.args[0] if is_view(node) and not hasattr(node.target, "is_view") else node for node in readers)
    return all(find_lowering(node.target) is not None for node in producers)


def _is_counter(update: fx.Node) -> bool:
    """A number that changes by itself, as a cache's length does. At the graph's end, all of them share one launch."""
    destination, value = update.args[:2]
    alone = value.all_input_nodes == [destination] and list(value.users) == [update]
    return alone and tensors_of(destination)[0].ndim == 0


def place_updates(graph: fx.Graph) -> set[fx.Node]:
    """Returns the updates that a program may make. The others stay at the end, for PyTorch."""
    mutations = [node for node in graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", False)]
    if not all(is_update(node) and node.args[0].op == "placeholder" for node in mutations):
        return set()
    order = {node: position for position, node in enumerate(graph.nodes)}
    placed = set()
    for update in mutations:
        destination, value = update.args[:2]
        readers = [node for node in _readers(destination) if node is not update]
        if value.op != "call_function" or not _all_ours(readers) or any(map(is_update, readers)):
            continue
        if _is_counter(update):
            update.prepend(value)
            placed.add(update)
            continue
        if layout_of(value) == layout_of(destination):
            _write_only_the_part(destination, value)
            readers = [node for node in _readers(destination) if node is not update]
        last = max([value, *readers], key=order.__getitem__)
        last.append(update)
        order[update] = order[last]
        placed.add(update)
        # Later programs find the value in the input, so that it needs no memory of its own.
        if layout_of(value) == layout_of(destination) and _all_ours(_readers(value)):
            for user in [user for user in value.users if order[user] > order[last] and not is_update(user)]:
                user.replace_input_with(value, update)
    return placed
