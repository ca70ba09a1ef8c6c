"""Questions about the nodes of an ATen graph."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.errors import Location
from flydsl.torch import private

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def location_of(node: fx.Node) -> Location | None:
    return _innermost_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost_line(trace: str) -> Location | None:
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(trace)]
    return next((frame for frame in reversed(frames) if not frame.file.startswith(_TORCH)), None)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that stand for a node's results."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def name_of(node: fx.Node) -> str:
    """Such as "aten.sum", whatever the overload."""
    return str(getattr(node.target, "overloadpacket", node.target))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def is_update(node: fx.Node) -> bool:
    """AOTAutograd ends a graph with one of these for each input that the function changed."""
    return node.target is torch.ops.aten.copy_.default


def is_static(node: fx.Node) -> bool:
    """Whether it gives tensors, all of known sizes and strides."""
    tensors = tensors_of(node)
    return bool(tensors) and all(isinstance(size, int) for x in tensors for size in (*x.shape, *x.stride()))


def layout_of(node: fx.Node) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    (tensor,) = tensors_of(node)
    return f"{tensor.shape} {tensor.stride()} {tensor.dtype} {tensor.device}"


def is_same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether that is known without a guard."""
    return len(first) == len(second) and private.statically_known_true(private.sym_eq(tuple(first), tuple(second)))


def is_host_scalar(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.ndim == 0)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it computes a Python number, from numbers or from a tensor's sizes."""
    if not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    return str(node.target).startswith("aten.sym_") or not any(map(tensors_of, node.all_input_nodes))


def is_cheap(node: fx.Node) -> bool:
    """Whether it is an elementwise operator or a view, or makes a tensor from numbers."""
    if is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return True
    converts = name_of(node) in ("aten._to_copy", "prims.convert_element_type")
    return converts or not any(map(tensors_of, node.all_input_nodes))


def add_call(like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node at the graph's insertion point, with the source line and the pass of `like`."""
    node = like.graph.call_function(target, args, kwargs)
    with tensors_of(like)[0].fake_mode:
        value = target(*fx.node.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    node.meta = {**like.meta, "val": value}
    node.meta.pop("tensor_meta", None)
    return node


def operands_of(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [operand for node in nodes for operand in node.all_input_nodes]
