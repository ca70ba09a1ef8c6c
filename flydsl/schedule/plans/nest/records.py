"""The plan record of pipelines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from flydsl.errors import ScheduleError
from flydsl.schedule.plans.records import Plan


def _are(value: Any, kind: Any, least: int | None = None) -> bool:
    return isinstance(value, tuple) and all(type(x) is kind and (least is None or x >= least) for x in value)


def _expected(name: str, value: Any) -> str | None:
    """What the field has to be, if `value` is not that."""
    if name in ("box", "tile"):
        return None if _are(value, int, 1) else "a tuple with a positive integer for each axis"
    if name == "order":
        return None if _are(value, int, 0) else "a tuple of axis numbers"
    if name in ("shared", "sliding"):
        return None if _are(value, str) else "a tuple of stages' names"
    if name in ("shuffle", "prefetch"):
        return None if type(value) is bool else "True or False"
    if name == "axis":
        return None if type(value) is int and value >= 0 else "an axis number"
    return None if type(value) is int and value > 0 else "a positive integer"


@dataclass(frozen=True, kw_only=True)
class LoopNest(Plan):
    """Several stages in one kernel, each computed over the box that its readers need.

    A thread computes a `box` of results with their stages in registers, and threads follow each other in `order`. If
    `tile` is given, a block takes that many results and keeps the stages named in `shared` in shared memory.

    Along `axis`, a thread takes `steps` boxes one after another, or a block takes `turns` tiles. The stages and inputs
    in `sliding` keep what the next step needs of them, and with `prefetch` inputs are loaded a step ahead. With
    `shuffle`, a thread gets its halo along the fastest axis from the lanes beside it. A reduction unrolls at most
    `terms` of its terms.
    """

    PRINTER: ClassVar[str] = "nest.expand"
    OPTIONAL: ClassVar[tuple[str, ...]] = ("tile", "axis")

    threads: int | None = None
    box: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None
    tile: tuple[int, ...] | None = None
    shared: tuple[str, ...] | None = None
    axis: int | None = None
    steps: int | None = None
    turns: int | None = None
    sliding: tuple[str, ...] | None = None
    prefetch: bool | None = None
    shuffle: bool | None = None
    terms: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            if expected := _expected(name, value):
                raise ScheduleError(f"LoopNest({name}={value!r}): {name} must be {expected}")
