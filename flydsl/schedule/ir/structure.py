"""A key that is equal for regions that differ only in their names, and in which buffers they use."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.funcs import Func, Pipeline
from flydsl.schedule.ir.index import Index, Variable
from flydsl.schedule.ir.interning import Interned
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import Expr

_NAMES = ("label", "origin", "inputs", "free")  # the last two follow from the other fields


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.name not in _NAMES)


def structure_of(region: Region) -> Hashable:
    numbers: dict[Any, int] = {expr: number for number, expr in enumerate(region.exprs)}
    names: dict[str, Hashable] = {}
    funcs = region.funcs if isinstance(region, Pipeline) else []
    for number, func in enumerate(funcs):
        numbers[func] = number
        names |= {name: (number, axis) for axis, name in enumerate(func.axes)}
        names |= {v.name: (numbers[fold], "term", k) for fold in func.folds for k, v in enumerate(fold.over)}
    buffers: dict[Buffer, int] = {}

    def record(item: Any) -> Hashable:
        kind: type = type(item)
        fields = item.FIELDS if isinstance(item, Interned) else _fields(kind)
        return kind, tuple(key(getattr(item, name)) for name in fields)

    def key(item: Any) -> Hashable:
        if isinstance(item, Expr | Func):
            return numbers[item]
        if type(item) is tuple:
            return tuple(map(key, item))
        if isinstance(item, Index):
            return tuple((key(atom), scale) for atom, scale in item.terms), item.constant
        if isinstance(item, Variable):
            return names.get(item.name, item.name), item.extent, item.source and numbers[item.source]
        if isinstance(item, Interned | Store):
            return record(item)
        if isinstance(item, Buffer):
            layout = item.role, item.dtype, item.shape, item.strides, item.alignment
            return buffers.setdefault(item, len(buffers)), layout
        return repr(item) if isinstance(item, float) else item

    stages = tuple((func.shape, key(func.values), func.wrapped, func.continues) for func in funcs)
    return region.space, tuple(map(record, region.exprs)), key(region.stores), stages
