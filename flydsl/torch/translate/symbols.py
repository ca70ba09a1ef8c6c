"""The symbols of an ATen graph with dynamic shapes, and the nodes that give their values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.formulas import SYMBOLIC, evaluate
from flydsl.torch.translate.nodes import is_arithmetic, tensors_of

aten = torch.ops.aten
Sources = dict[sympy.Symbol, fx.Node]


def symbol_of(number: Any) -> sympy.Symbol | None:
    """If the number is one symbol and no more."""
    formula = private.formula_of(number) if isinstance(number, SYMBOLIC) else None
    return formula if formula is not None and formula.is_Symbol else None


def numbers_of(node: fx.Node) -> list[Any]:
    """Its value if that is a number, and else the extents and strides of its tensors."""
    value = node.meta.get("val")
    if isinstance(value, (int, float, *SYMBOLIC)):
        return [value]
    strided = (x for x in tensors_of(node) if x.layout == torch.strided and not x.is_nested)
    return [number for x in strided for number in (*x.shape, *x.stride())]


def symbols_in(numbers: Iterable[Any]) -> list[sympy.Symbol]:
    """In the order of first use."""
    formulas = dict.fromkeys(private.formula_of(number) for number in numbers if isinstance(number, SYMBOLIC))
    return list(dict.fromkeys(symbol for expr in formulas for symbol in sorted(expr.free_symbols, key=str)))


def symbols_of(nodes: Iterable[fx.Node]) -> list[sympy.Symbol]:
    return symbols_in(number for node in nodes for number in numbers_of(node))


def find_sources(graph: fx.Graph) -> Sources:
    """Gives each symbol a node, and computes sizes from those, so that no tensor is stored or kept for its size."""
    sources: Sources = {}
    computed: dict[Any, fx.Node] = {}
    inputs = graph.find_nodes(op="placeholder")
    for node in [*sorted(inputs, key=lambda node: bool(tensors_of(node))), *graph.nodes]:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            with graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                _read_symbols(node, sources)
        elif (symbol := symbol_of(value)) is not None and symbol not in sources:
            sources[symbol] = computed[symbol] = node
        elif isinstance(value, torch.SymInt) and is_arithmetic(node) and any(map(tensors_of, node.all_input_nodes)):
            _compute(node, sources, computed)
    return sources


def _read_symbols(node: fx.Node, sources: Sources) -> None:
    tensor = node.meta["val"]
    for reader, numbers in ((aten.sym_size.int, tensor.shape), (aten.sym_stride.int, tensor.stride())):
        for axis, number in enumerate(numbers):
            if (symbol := symbol_of(number)) is not None and symbol not in sources:
                sources[symbol] = node.graph.call_function(reader, (node, axis))
                sources[symbol].meta["val"] = number


def _compute(node: fx.Node, sources: Sources, computed: dict[Any, fx.Node]) -> None:
    """`node` reads a size from a tensor."""
    expr, symbols = private.formula_of(node.meta["val"]), symbols_of([node])
    if not all(symbol in sources for symbol in symbols):
        return
    first = sources.get(expr) or computed.setdefault(expr, node)
    if first is not node:
        node.replace_all_uses_with(first)
        node.graph.erase_node(node)
    elif expr not in sources:
        node.target, node.args, node.kwargs = _as_function(expr, symbols), tuple(map(sources.get, symbols)), {}


def _as_function(expr: Any, symbols: list[sympy.Symbol]) -> Callable[..., int]:
    remembered = functools.lru_cache(lambda *numbers: evaluate(expr, dict(zip(symbols, numbers, strict=True))))

    def size(*numbers: int) -> int:  # FX calls plain functions only
        return remembered(*numbers)

    return size
