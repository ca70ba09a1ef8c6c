"""Sizes as JSON data. An extent is an integer or the text of a size, and that text is parsed, never run."""

from __future__ import annotations

import ast
import operator
from typing import TYPE_CHECKING, Any

from flydsl.sizes.signature import Signature
from flydsl.sizes.size import Extent, Size

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain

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
    """Rebuilds a domain from what `signature_to_json` gave. Data of another form raises ValueError or TypeError.

    A `domain` that is given has those symbols already. It gets the guards only if its own example meets them.
    """

    def __init__(self, data: dict[str, Any], domain: Domain | None = None) -> None:
        self.symbols: dict[str, Size] = {}
        self.fits_example = True
        if not data["symbols"] and not data["guards"]:
            return
        from flydsl.sizes.domain import Domain, Guard

        is_new, domain = domain is None, domain or Domain()
        self.symbols = domain.symbols
        for example, low, high in data["symbols"] if is_new else ():
            whole = all(type(number) is int for number in (example, low, high))
            if not whole or not 0 <= low <= example <= high < 1 << 63 or len(self.symbols) == MAX_SYMBOLS:
                raise ValueError("a symbol's range is impossible")
            domain.symbol(example, low, high)
        guards = []
        for text, relation in data["guards"]:
            if relation not in (">=", "==", "!=") or not isinstance(size := self.extent(text), Size):
                raise ValueError("a guard is impossible")
            guards.append(Guard(size, relation))
        example = {name: symbol.example for name, symbol in self.symbols.items()}
        self.fits_example = is_new or all(guard.holds(example) for guard in guards)
        for guard in guards if self.fits_example else ():
            domain.assume(*guard)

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
