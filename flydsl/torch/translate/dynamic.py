"""Translates a run of operators for a range of PyTorch's symbolic sizes.

Each symbol becomes one of flydsl's. A program reads its sizes from the shapes of its inputs, so a symbol that is no
tensor's extent gets a carrier: an empty tensor of the shape (value, 0).
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from flydsl import dtypes, sizes
from flydsl.abi import TensorSpec
from flydsl.dtypes import as_dtype
from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.builder import spec
from flydsl.graph.tracing.dynamic import Dim, trace_dynamic
from flydsl.runtime.arrays.description import canonical_spec
from flydsl.torch.translate.formulas import Evaluator
from flydsl.torch.translate.graphs import Translation, alignment_of, translate
from flydsl.torch.translate.nodes import tensors_of
from flydsl.torch.translate.symbols import symbol_of, symbols_in, symbols_of

_LARGEST = 1 << 40  # a number beyond this is no size, and is compiled in


class Symbols:
    """The symbols of one run. `are_given` tells whether each is one of its arguments, as the rest needs."""

    def __init__(self, run: fx.Graph) -> None:
        self._run = run
        inputs = run.find_nodes(op="placeholder")
        found = ((symbol_of(node.meta.get("val")), position) for position, node in enumerate(inputs))
        self._positions = {symbol: position for symbol, position in found if symbol is not None}
        self.are_given = bool(self._positions) and set(symbols_of(run.nodes)) == self._positions.keys()
        fakes = [fake for node in inputs for fake in tensors_of(node)]
        self._integers = [symbol for symbol in self._positions if symbol.is_integer]
        extents = {symbol_of(extent) for fake in fakes for extent in fake.shape}
        self._carried = [symbol for symbol in self._integers if symbol not in extents]
        strides = symbols_in(stride for fake in fakes for stride in fake.stride())
        shapes = symbols_in(extent for node in run.nodes for fake in tensors_of(node) for extent in fake.shape)
        self._strides = set(strides).difference(shapes)

    def key(self, arguments: Sequence[Any]) -> Hashable:
        """Dynamo's guards tie every size and stride to the symbols, and the program checks them again."""
        return repr([arguments[position] for position in self._positions.values()])

    def constants(self, arguments: Sequence[Any]) -> Hashable:
        """The values of the symbols that are compiled in whatever the sizes."""
        return tuple([None if _is_size(arguments[k]) else repr(arguments[k]) for k in self._positions.values()])

    def carriers(self, arguments: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        return [torch.empty((extent, 0), dtype=torch.uint8, device=device) for extent in self._carry(arguments)]

    def specs(self, arguments: Sequence[Any]) -> list[TensorSpec]:
        """Of the program's inputs."""
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        specs = [canonical_spec(as_dtype(x.dtype), x.shape, x.stride(), alignment_of(x)) for x in tensors]
        return specs + [canonical_spec(dtypes.uint8, (extent, 0), (), 16) for extent in self._carry(arguments)]

    def translate(self, arguments: Sequence[Any]) -> Translation:
        """For the ranges that hold these arguments. If a lowering refuses those, for the arguments alone."""
        given = {symbol: arguments[position] for symbol, position in self._positions.items()}
        varying = [symbol for symbol in self._integers if _is_size(given[symbol])]

        def trace(axes: Sequence[TensorSpec]) -> tuple[Function, Translation]:
            values = {symbol: axis.shape[0] for symbol, axis in zip(varying, axes, strict=True)}
            if domain := sizes.domain_of(values.values()):
                domain.quiet = True  # PyTorch chose the dynamic sizes, and its user cannot avoid one that is fixed
            carried = [values.get(symbol, 0) for symbol in self._carried]
            translation = translate(self._run, arguments, Evaluator(given | values), carried)
            return translation.function, translation

        axes = [spec((given[symbol],), dtypes.uint8) for symbol in varying]
        dims = {(k, 0): _stride(given[s]) if s in self._strides else Dim() for k, s in enumerate(varying)}
        translation = trace_dynamic(trace, axes, dims)[1]
        return trace(axes)[1] if translation.refused else translation

    def _carry(self, arguments: Sequence[Any]) -> list[int]:
        values = (arguments[self._positions[symbol]] for symbol in self._carried)
        return [value if _is_size(value) else 0 for value in values]


def _is_size(number: Any) -> bool:
    return type(number) is int and 1 < number < _LARGEST


def _stride(value: int) -> Dim:
    """No plan depends on how large a stride is, and so its ranges are wide."""
    multiple = math.gcd(value, 16)
    return Dim(multiple, 1 << max(16, value.bit_length() + 1), multiple)
