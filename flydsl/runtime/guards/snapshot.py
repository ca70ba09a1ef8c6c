"""The facts that guards record, in the forms that are quickest to check."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MISSING: Any = object()


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def same_items(now: Any, then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _is_frozen(array: Any) -> bool:
    """Whether no array can write its memory."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or isinstance(array, bytes)


class Snapshot:
    """`doubt` names something that may have changed unseen. With one, it never holds."""

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._entries: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self._code: list[tuple[types.FunctionType, Any, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._recorded: set[tuple[int, Any]] = set()

    def hold(self, despite_doubt: bool = False) -> bool:
        for namespace, name, value in self._entries:
            if namespace.get(name, MISSING) is not value:
                return False
        for function, code, defaults in self._code:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name, MISSING) is not value:
                    return False
        except ValueError:  # a captured variable has been deleted
            return False
        for check in self._checks:
            if not check():
                return False
        return self.doubt is None or despite_doubt

    def _is_new(self, owner: Any, what: Any) -> bool:
        known = (id(owner), what) in self._recorded
        self._recorded.add((id(owner), what))
        return not known

    def _entry(self, namespace: Mapping[Any, Any], name: Any) -> Any:
        value = namespace.get(name, MISSING)
        if self._is_new(namespace, ("entry", name)):
            self._entries.append((namespace, name, value))
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        if self._is_new(owner, name):
            self._attributes.append((owner, name, value))
        return value

    def _cell(self, cell: types.CellType) -> Any:
        if cell_value(cell) is not MISSING:
            return self._attribute(cell, "cell_contents")
        self._checks.append(lambda: cell_value(cell) is MISSING)
        return MISSING

    def _equal(self, read: Callable[[], Any]) -> None:
        value = read()
        self._checks.append(lambda: read() == value)

    def _array(self, array: np.ndarray[Any, Any]) -> None:
        layout = array.shape, array.dtype
        if _is_frozen(array):
            self._checks.append(lambda: (array.shape, array.dtype) == layout and not array.flags.writeable)
            return
        contents = array.tobytes()
        raw: Any = array.reshape(-1).view(np.uint8) if array.flags.c_contiguous and not array.dtype.hasobject else None
        self._checks.append(
            lambda: (
                (array.shape, array.dtype) == layout and contents.startswith(array.tobytes() if raw is None else raw)
            )
        )
