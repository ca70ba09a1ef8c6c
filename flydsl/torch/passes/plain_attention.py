"""Finds `softmax(q @ k * scale + mask) @ v` in Dynamo's graph, before autograd makes it save the scores.

Without a gradient, the graph compiler finds attention by itself, in more forms than these.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import fx

from flydsl.graph.ir.attention_nodes import MAX_FEATURES
from flydsl.torch import private
from flydsl.torch.translate.nodes import is_same_shape

_PRODUCTS = ("matmul", "bmm")
_CONVERSIONS = ("to", "type", "type_as", "float", "contiguous")


def _name(node: Any) -> str:
    """The same for a method, an operator and a function of PyTorch's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if node.op == "call_method":
        return str(node.target)
    module = getattr(node.target, "__module__", None) or ""
    return str(getattr(node.target, "__name__", "")) if module in ("torch", "torch.nn.functional", "_operator") else ""


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _is_binary(node: Any, *names: str) -> bool:
    return _name(node) in names and len(node.args) == 2 and not node.kwargs


def _changes_nothing(node: fx.Node, dtype: torch.dtype) -> bool:
    """But for rounding."""
    if not node.args or not isinstance(_value(node), torch.Tensor):
        return False
    if _name(node) == "dropout":
        return bool(_argument(node, 1, "p", 0.5) == 0 or _argument(node, 2, "training", True) is False)
    return _name(node) in _CONVERSIONS and _value(node).dtype in (dtype, torch.float32)


def _steps(second: fx.Node) -> list[fx.Node]:
    """From the second product's weights back to the first product. Empty if anything else reads one of them."""
    steps, node = [], second.args[0]
    while _name(node) and node.args and len(node.users) == 1:
        steps.append(node)
        if _name(node) in _PRODUCTS:
            return steps
        node = node.args[0]
    return []


def _rewrite(second: fx.Node, written: set[int]) -> bool:
    result, steps = _value(second), _steps(second)
    rest = [node for node in steps if not _changes_nothing(node, result.dtype)]
    if len(rest) < 2 or _name(rest[0]) != "softmax" or not _is_binary(rest[-1], *_PRODUCTS):
        return False
    softmax, *changes, first = rest
    if _argument(softmax, 1, "dim") not in (-1, result.ndim - 1) or _value(first).dtype != result.dtype:
        return False
    scale, bias, hidden, adds, hides = 1.0, None, None, None, None
    for node in reversed(changes):
        number = node.args[-1]
        is_scale = _is_binary(node, "mul", "truediv", "div") and isinstance(number, int | float) and number > 0
        if is_scale and bias is None:
            scale = scale * number if _name(node) == "mul" else scale / number
        elif _is_binary(node, "add") and bias is None and isinstance(_value(number), torch.Tensor):
            bias, adds = number, node
        elif _name(node) == "masked_fill" and node.args[2:] == (-math.inf,) and hidden is None:
            hidden, hides = node.args[1], node
        else:
            return False
    operands = (*first.args, second.args[1])
    if not _fits(result, _value(first), steps, *map(_value, (*operands, bias))):
        return False
    readers = zip((first, first, None, adds, hides), (*operands, bias, hidden), strict=True)
    arguments = [_as_read_by(reader, operand, written) for reader, operand in readers]
    second.args = (*arguments, scale, result.dtype, _is_written(second, written))
    second.op, second.target = "call_function", _attend
    for node in steps:
        second.graph.erase_node(node)
    return True


def _fits(result: Any, scores: Any, steps: list[fx.Node], q: Any, k: Any, v: Any, bias: Any) -> bool:
    """Whether flash kernels would run it, and as fast as the products that it replaces."""
    tf32 = result.device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        result.dtype in (torch.float16, torch.bfloat16, *([] if tf32 else [torch.float32]))
        and all(x.ndim in (3, 4) and is_same_shape(x.shape[:-2], result.shape[:-2]) for x in (q, k, v))
        and all(private.statically_known_true(x.shape[-1] <= MAX_FEATURES) and 0 not in x.shape for x in (q, v))
        and all(
            is_same_shape(_value(node).shape, scores.shape) and _value(node).device == result.device for node in steps
        )
        and all(_value(node).requires_grad == scores.requires_grad for node in steps)
        and (bias is None or (bias.ndim > 0 and bias.dtype in (result.dtype, torch.float32) and not bias.requires_grad))
    )


def _written_storages(module: torch.nn.Module) -> set[int]:
    """Dynamo has run each operator on fake tensors, and PyTorch counts the writes to those.

    A call that gives no tensor can only be there for its effect, and so counts as writing its arguments.
    """
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    written: list[torch.Tensor] = []
    for node in (node for graph in graphs for node in graph.nodes):
        results = [x for x in private.tree_leaves(_value(node)) if x is not None]
        written += [x for x in results if isinstance(x, torch.Tensor) and private.writes_to(x)]
        if node.op.startswith("call_") and not results:
            written += [x for x in map(_value, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    return {private.storage_of(x) for x in written if x.layout == torch.strided}


def _is_written(node: Any, written: set[int]) -> bool:
    return isinstance(_value(node), torch.Tensor) and private.storage_of(_value(node)) in written


def _copy(x: torch.Tensor) -> torch.Tensor:
    """It stays broadcast where `x` is."""
    distinct = tuple(slice(1) if isinstance(stride, int) and not stride else slice(None) for stride in x.stride())
    return x[distinct].clone().expand(x.shape)


def _as_read_by(reader: fx.Node | None, operand: Any, written: set[int]) -> Any:
    """Attention reads all its operands at the second product, and again in the backward pass."""
    if reader is None or not _is_written(operand, written):
        return operand
    with reader.graph.inserting_before(reader):
        copy = reader.graph.call_function(_copy, (operand,))
    copy.meta.update(operand.meta)
    return copy


def _attend(q: Any, k: Any, v: Any, bias: Any, hidden: Any, scale: float, dtype: torch.dtype, is_written: bool) -> Any:
    mask = bias if hidden is None else ~hidden if bias is None else torch.where(hidden, -math.inf, bias)
    casts = torch.amp.is_autocast_available(q.device.type)
    with torch.autocast(q.device.type, enabled=False) if casts else contextlib.nullcontext():  # it narrows the mask
        operands = (x.to(dtype) for x in (q, k.mT, v))
        result = torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=scale)
    if mask is not None:  # the softmax of a row that is wholly masked is NaN, and stays so
        seen = (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
        result = result * torch.where(seen, 1, math.nan).to(dtype)
    return result.contiguous().clone() if is_written else result.contiguous()  # the backward pass reads it


def recognise_attention(module: torch.nn.Module) -> None:
    written = _written_storages(module)
    for each in module.modules():  # checkpointed functions are graphs of their own
        if isinstance(each, fx.GraphModule):
            products = [node for node in each.graph.nodes if _is_binary(node, *_PRODUCTS)]
            trained = [node for node in products if getattr(_value(node), "requires_grad", False)]
            if trained and sum(_rewrite(node, written) for node in trained):
                each.recompile()
