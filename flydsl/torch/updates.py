"""Moves each write into an input up to where its value is computed, so that the same kernel does both."""

from __future__ import annotations

from torch import fx

from flydsl.torch.aten import find_lowering
from flydsl.torch.nodes import is_arithmetic, is_update, is_view, tensors_of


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


def _layout(node: fx.Node) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    (tensor,) = tensors_of(node)
    return f"{tensor.shape} {tensor.stride()} {tensor.dtype} {tensor.device}"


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
        last = max([value, *readers], key=order.__getitem__)
        last.append(update)
        order[update] = order[last]
        placed.add(update)
        # Later programs find the value in the input, so that it needs no memory of its own.
        if _layout(value) == _layout(destination) and _all_ours(_readers(value)):
            for user in [user for user in value.users if order[user] > order[last] and not is_update(user)]:
                user.replace_input_with(value, update)
    return placed
