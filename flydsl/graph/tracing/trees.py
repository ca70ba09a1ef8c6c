"""Nested tuples, lists and dicts of arrays, taken apart into the arrays and a hashable structure."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flydsl.errors import ArgumentError
from flydsl.sizes import Real, Size

_IMMUTABLE = (bool, int, float, str, bytes, type(None), range, frozenset, enum.Enum, np.dtype)


class Tree(NamedTuple):
    """`kind` is "array", "static", or the container's type. Equal trees trace to the same graph."""

    kind: Any
    detail: Any = None  # a static value's (repr, value), or a dict's keys
    children: tuple[Tree, ...] = ()

    @property
    def has_arrays(self) -> bool:
        return self.kind == "array" or any(child.has_arrays for child in self.children)


ARRAY = Tree("array")


def _is_static(value: Any) -> bool:
    """A value is part of a program's key only if it cannot change under the same key."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value).__hash__ not in (None, object.__hash__) and all(map(_is_static, fields))
    if isinstance(value, tuple):
        return all(map(_is_static, value))
    is_function = callable(value) and hasattr(value, "__name__")
    return isinstance(value, _IMMUTABLE) or is_function or str(type(value)) == "<class 'torch.dtype'>"


def flatten(value: Any, name: str, is_array: Callable[[Any], bool], found: list[tuple[str, Any]]) -> Tree:
    """Appends each array to `found`, with its path from `name`."""
    if is_array(value):
        found.append((name, value))
        return ARRAY
    if isinstance(value, tuple | list):
        children = (flatten(item, f"{name}[{k}]", is_array, found) for k, item in enumerate(value))
        plain = list if isinstance(value, list) else tuple
        return Tree(type(value) if hasattr(value, "_fields") else plain, None, tuple(children))
    if isinstance(value, dict):
        children = (flatten(item, f"{name}[{key!r}]", is_array, found) for key, item in value.items())
        return Tree(dict, tuple(value), tuple(children))
    if isinstance(value, Size | Real):
        value = value.fixed()
    if not _is_static(value):
        raise ArgumentError(
            f"{name}: a {type(value).__name__} cannot cross into or out of a graph; use arrays, numbers, strings, "
            "dtypes, functions, frozen dataclasses without arrays, and tuples, lists and dicts of them"
        )
    # The repr keeps apart 1, 1.0 and True, and 0.0 and -0.0. NaN must be one object to equal itself in a key.
    return Tree("static", (repr(value), np.nan if isinstance(value, float) and value != value else value))


def unflatten(tree: Tree, arrays: Iterator[Any]) -> Any:
    if tree.kind == "array":
        return next(arrays)
    if tree.kind == "static":
        return tree.detail[1]
    items = [unflatten(child, arrays) for child in tree.children]
    if tree.kind is dict:
        return dict(zip(tree.detail, items, strict=True))
    return tree.kind(items) if tree.kind in (tuple, list) else tree.kind(*items)
