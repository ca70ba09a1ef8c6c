"""Remembers the results of searches for plans. A model's layers, and the steps of fusion, often repeat them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.structure import structure_of

T = TypeVar("T")

_found: ContextVar[dict[Hashable, Any] | None] = ContextVar("plans", default=None)


@contextlib.contextmanager
def sharing_plans() -> Iterator[None]:
    """Results are kept until the outermost such block ends."""
    token = _found.set({} if (outer := _found.get()) is None else outer)
    try:
        yield
    finally:
        _found.reset(token)


def remembered(search: Callable[[], T], region: Region, *context: Hashable) -> T:
    """The result must refer to no name or buffer of the region. `context` is all else that it depends on."""
    if (found := _found.get()) is None:
        return search()
    key = structure_of(region), context
    if key not in found:
        found[key] = search()
    return found[key]
