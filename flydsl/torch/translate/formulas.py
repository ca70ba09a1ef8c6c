"""Evaluates PyTorch's symbolic numbers, for symbols that are Python numbers or flydsl's dynamic sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from flydsl.sizes import Extent, Real, Size
from flydsl.torch import private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the names of SymPy's and PyTorch's classes.
_UNARY: dict[str, Callable[[Any], Any]] = {
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5 if isinstance(x, Size | Real) else math.sqrt(x),
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}
# Of a quotient of integers, as in `math.ceil(n / 8)`.
_ROUNDED: dict[str, Callable[[Any, Any], Any]] = {
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda a, b: -(-a // b),
    "TruncToInt": lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
}


def evaluate(expr: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """A function that flydsl's sizes lack, such as a logarithm, fixes the sizes that it reads."""
    name = type(expr).__name__
    if expr.is_Symbol:
        return values[expr]
    if name in _UNARY:
        return _UNARY[name](evaluate(expr.args[0], values))
    if name in _ROUNDED and type(expr.args[0]).__name__ == "IntTrueDiv":
        return _ROUNDED[name](*(evaluate(operand, values) for operand in expr.args[0].args))
    if name in _BINARY:
        return functools.reduce(_BINARY[name], (evaluate(operand, values) for operand in expr.args))
    number = expr.xreplace({symbol: sympy.sympify(_fixed(values[symbol])) for symbol in expr.free_symbols})
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)


def has_example(extent: int | torch.SymInt) -> bool:
    """False for a size that depends on data."""
    return not isinstance(extent, torch.SymInt) or private.hint_of(extent) is not None


def example_of(extent: int | torch.SymInt) -> int:
    """Its value in the call that PyTorch traces. It makes no guard."""
    return int(private.hint_of(extent) if isinstance(extent, torch.SymInt) and has_example(extent) else extent)


def _fixed(number: Any) -> Any:
    return number.fixed() if isinstance(number, Size) else number


class Evaluator:
    """Puts values for the symbols into what PyTorch recorded of a node: a number, a fake tensor, or several."""

    def __init__(self, values: Mapping[sympy.Symbol, Any]) -> None:
        self._evaluate = functools.cache(lambda expr: evaluate(expr, values))

    def __call__(self, recorded: Any) -> Any:
        if isinstance(recorded, SYMBOLIC):
            return self._evaluate(private.formula_of(recorded))
        if isinstance(recorded, torch.Tensor):
            return Described(recorded, self)
        return tuple(map(self, recorded)) if isinstance(recorded, tuple | list) else recorded


class Described:
    """Stands for a fake tensor, which cannot hold flydsl's sizes."""

    def __init__(self, fake: torch.Tensor, evaluator: Evaluator) -> None:
        self._fake, self._evaluator = fake, evaluator
        self.dtype, self.device, self.ndim = fake.dtype, fake.device, fake.ndim
        self.shape: tuple[Extent, ...] = evaluator(fake.shape)

    def stride(self) -> tuple[Extent, ...]:
        return self._evaluator(self._fake.stride())

    def numel(self) -> Extent:
        return math.prod(self.shape)
