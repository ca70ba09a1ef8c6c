"""Finds attention masks that are only the causal rule spelt out, so that kernels can skip what it hides.

Model libraries build such a mask from `arange` in many ways. One that depends on no input is evaluated while compiling,
or read as a formula if its size is dynamic.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.aten import find_lowering
from flydsl.torch.passes.attention import FIRST_ARGUMENT
from flydsl.torch.passes.mask_formulas import is_causal_at_any_size
from flydsl.torch.translate.nodes import is_static, name_of, tensors_of

_MOST_ELEMENTS = 1 << 28
_MASK, _CAUSAL = 3, 5  # among the arguments of the forward operator


def _constants(graph: fx.Graph) -> dict[fx.Node, None]:
    """The nodes that no input, size or random number reaches, in order."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        known = find_lowering(node.target) is not None and name_of(node).startswith(("aten.", "prims."))
        small = is_static(node) and all(x.numel() <= _MOST_ELEMENTS for x in tensors_of(node))
        if known and small and "empty" not in name_of(node) and all(x in found for x in node.all_input_nodes):
            found[node] = None
    return found


def _evaluate(mask: fx.Node, constants: dict[fx.Node, None]) -> torch.Tensor:
    needed = {mask}
    for node in reversed(constants):
        if node in needed:
            needed.update(node.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    for node in filter(needed.__contains__, constants):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))
    return values[mask]


def _as_causal(mask: fx.Node, queries: int, keys: int, constants: dict[fx.Node, None]) -> bool | None:
    """True for the causal mask, False for one that hides nothing, and None for any other."""
    with private.unset_fake_temporarily(), private.disable_current_modes():
        value = _evaluate(mask, constants)
        if value.is_floating_point():
            if not ((value == 0) | (value == -math.inf)).all():
                return None
            value = value == 0
        if value.all():
            return False
        causal = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()
        return True if (value == causal).all() else None


def simplify_masks(graph: fx.Graph) -> None:
    """For a graph that still has the backward operators beside their forward ones, or has none."""
    calls = [node for node in graph.nodes if name_of(node) in FIRST_ARGUMENT]
    constants = _constants(graph) if calls else {}
    verdicts: dict[tuple[fx.Node, str], bool | None] = {}
    for node in calls:
        first = FIRST_ARGUMENT[name_of(node)]
        q, k, mask = node.args[first], node.args[first + 1], node.args[first + _MASK]
        if mask is None:
            continue
        lengths = q.meta["val"].shape[2], k.meta["val"].shape[2]
        if (key := (mask, str(lengths))) not in verdicts:
            is_small = mask in constants and is_static(q) and is_static(k) and math.prod(lengths) <= _MOST_ELEMENTS
            verdicts[key] = _as_causal(mask, *lengths, constants) if is_small else is_causal_at_any_size(mask)
        if verdicts[key] is not None:
            node.update_arg(first + _MASK, None)
            node.update_arg(first + _CAUSAL, verdicts[key])
