"""ATen graphs as bytes. Their fake tensors keep their layouts and symbols, but not which of them share memory."""

from __future__ import annotations

import functools
import io
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.symbols import symbols_in
from flydsl.torch.warm.keys import Lines, Unkeyed

# What PyTorch notes on a node and we never read. Everything else is stored.
_NOTES = """
    autograd_backward custom desc eager_input_vals example_value from_node fwd_nn_module_stack fwd_source_fn_stack
    nn_module_stack original_aten seq_nr source_fn_stack stack_trace tensor_meta torch_fn
"""
_UNREAD = frozenset(_NOTES.split())


class _Operand(int):
    """The node at this position."""


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, lines: Lines, sizes: Sequence[torch.SymInt]) -> None:
        super().__init__(file)
        self._lines, self._symbols = lines, set(symbols_in(sizes))

    def persistent_id(self, item: Any) -> Any:
        """The name of a method of `_Reader`, and its arguments."""
        if isinstance(item, private.FakeTensor):
            if item.layout != torch.strided or item.is_nested or item.is_neg() or item.is_conj():
                raise Unkeyed("it has a tensor that is not plain")
            layout = tuple(tuple(map(self._formula, part)) for part in (item.shape, item.stride()))
            return "tensor", *layout, self._formula(item.storage_offset()), item.dtype, item.device
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            return "number", self._formula(item), type(item).__name__
        if isinstance(item, private.OpOverload | private.OpOverloadPacket):
            return "operator", str(item)
        if isinstance(item, private.HigherOrderOperator):
            return "operator", f"higher_order.{item.name()}"
        return ("module", *self._module(item)) if isinstance(item, fx.GraphModule) else None

    def _formula(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        if not self._symbols.issuperset(private.formula_of(number).free_symbols):
            raise Unkeyed("it has a number that depends on data")
        return private.formula_of(number)

    def _module(self, module: fx.GraphModule) -> tuple[list[Any], dict[str, Any]]:
        positions = {node: _Operand(position) for position, node in enumerate(module.graph.nodes)}
        nodes = [
            (
                (node.op, node.target, node.name),
                fx.node.map_arg((node.args, node.kwargs), positions.__getitem__),
                {name: value for name, value in node.meta.items() if name not in _UNREAD},
                self._lines.number(node),
            )
            for node in positions
        ]
        names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
        return nodes, {name: functools.reduce(getattr, name.split("."), module) for name in names}


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, lines: Lines, sizes: Sequence[torch.SymInt]) -> None:
        super().__init__(io.BytesIO(data))
        self._lines, self._mode = lines, private.tracing_context().fake_mode
        self._examples = private.examples_of(symbols_in(sizes), self._mode)
        self._once: Callable[..., Any] = functools.cache(lambda name, *parts: getattr(self, f"_{name}")(*parts))

    def persistent_load(self, parts: Any) -> Any:
        return self._module(*parts[1:]) if parts[0] == "module" else self._once(*parts)

    def _number(self, formula: Any, kind: str = "SymInt") -> Any:
        if isinstance(formula, int | sympy.Integer):
            return int(formula)
        return private.symbolic(kind, formula, formula.xreplace(self._examples), self._mode)

    def _tensor(self, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shape, strides, (offset,) = (
            [self._once("number", each) for each in part] for part in (shape, strides, [offset])
        )
        return private.fake_tensor(shape, strides, offset, dtype, device, self._mode)

    def _operator(self, name: str) -> Any:
        return pkgutil.resolve_name(f"torch:ops.{name}")

    def _module(self, records: list[Any], attributes: dict[str, Any]) -> fx.GraphModule:
        graph, nodes = fx.Graph(), list[fx.Node]()
        for (op, target, name), arguments, meta, line in records:
            args, kwargs = fx.node.map_aggregate(arguments, lambda x: nodes[x] if type(x) is _Operand else x)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta = meta if line is None else {**meta, "stack_trace": self._lines.traces[line]}
        return private.lazy_graph_module(attributes, graph)


def to_bytes(item: Any, lines: Lines, sizes: Sequence[torch.SymInt]) -> bytes:
    """`sizes` are the symbolic inputs of Dynamo's graph, and no other symbols may occur."""
    file = io.BytesIO()
    try:
        with private.unset_fake_temporarily(), private.disable_current_modes():
            _Writer(file, lines, sizes).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unkeyed(str(error)) from error
    return file.getvalue()


def from_bytes(data: bytes, lines: Lines, sizes: Sequence[torch.SymInt]) -> Any:
    """While Dynamo compiles a graph with the same key."""
    return _Reader(data, lines, sizes).load()
