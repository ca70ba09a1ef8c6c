"""Sizes as JSON data. An extent is an integer or the text of a size, and that text is parsed, never run."""

from __future__ import annotations

import ast
import operator
from typing import Any

from flydsl.sizes.signature import Signature
from flydsl.sizes.size import Extent, Size

MAX_TEXT, MAX_SYMBOLS = 1000, 256
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def extent_to_json(extent: Extent) -> int | str:
    return str(extent) if isinstance(extent, Size) else extent


def signature_to_json(signature: Signature | None) -> dict[str, Any]:
    symbols, guards = (signature.domain.symbols.values(), signature.guards) if signature else ((), ())
    return {
        "symbols": [[symbol.example, *symbol.bounds] for symbol in symbols],
        "guards": [[str(guard.size), guard.relation] for guard in guards],
    }


class Reader:
    """Rebuilds a domain from what `signature_to_json` gave. Data of another form raises ValueError or TypeError."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.symbols: dict[str, Size] = {}
        if not data["symbols"] and not data["guards"]:
            return
        from flydsl.sizes.domain import Domain

        domain = Domain()
        self.symbols = domain.symbols
        for example, low, high in data["symbols"]:
            whole = all(type(number) is int for number in (example, low, high))
            if not whole or not 0 <= low <= example <= high < 1 << 63 or len(self.symbols) == MAX_SYMBOLS:
                raise ValueError("a symbol's range is impossible")
            domain.symbol(example, low, high)
        for text, relation in data["guards"]:
            if relation not in (">=", "==", "!=") or not isinstance(size := self.extent(text), Size):
                raise ValueError("a guard is impossible")
            domain.assume(size, relation)

    def extent(self, data: Any) -> Extent:
        if type(data) is int:
            return data
        if type(data) is not str or len(data) > MAX_TEXT:
            raise ValueError("a size is neither an integer nor a formula")
        return self._value(ast.parse(data, mode="eval").body)

    def _value(self, node: ast.expr) -> Extent:
        if isinstance(node, ast.Name) and node.id in self.symbols:
            return self.symbols[node.id]
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            result = _OPERATORS[type(node.op)](self._value(node.left), self._value(node.right))
            if len(str(result)) <= MAX_TEXT:  # products of sums would grow without end
                return result
        raise ValueError("a size's formula is impossible")
