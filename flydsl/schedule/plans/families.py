"""The registry of plans, and the one interface that their families have.

A family is a package here whose module `family` defines `FAMILY`. Each of its records names the function in
`flydsl.lower` that prints it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flydsl.schedule.ir.tile_op_checks import verify_tile_ops

if TYPE_CHECKING:
    from flydsl.schedule.ir.kernels import Kernel
    from flydsl.schedule.ir.region import Region
    from flydsl.schedule.ir.tiles import TileProgram
    from flydsl.schedule.language.directives import Stage
    from flydsl.schedule.language.pins import Pins
    from flydsl.schedule.plans.records import Plan
    from flydsl.targets import Target

FAMILIES = ("elementwise", "rows", "nest", "dot", "chain", "grouped", "scaled", "attention", "loop")
ATTENTION_OPS = ("attention", "attention_backward")

Constrain = Callable[["Pins", Any, Sequence["Stage"], "Target"], None]


@dataclass(frozen=True)
class Family:
    """The plans for one kind of region. Each function takes a region of that kind, or a kernel of one."""

    records: tuple[type[Plan], ...]  # that a schedule can pin
    needs: str  # what such a region has
    constrain: Constrain  # reads the stages' directives as pinned fields
    complete: Callable[[Any, Target, Pins], list[Kernel]]  # chooses the other fields, or raises `ScheduleError`
    cost: Callable[[Any, Target], float]  # the time that fusion compares
    explain: Callable[[Kernel, Target], dict[str, str]]  # why each field has its value
    check: Callable[[Kernel, Target], list[str]] = lambda kernel, target: []  # what is wrong with a complete plan
    program: Callable[[Kernel, Target], TileProgram | None] = lambda kernel, target: None  # of a complete plan


@functools.cache
def _family(name: str) -> Family:
    family: Family = importlib.import_module(f"flydsl.schedule.plans.{name}.family").FAMILY
    return family


def family_of(region: Region) -> Family:
    return _family(region.family)


def tile_program(kernel: Kernel, target: Target) -> TileProgram | None:
    """None for a hand-written launcher."""
    if not kernel.region.stores or not (program := family_of(kernel.region).program(kernel, target)):
        return None
    verify_tile_ops(program, kernel.stores)
    return program


def family_with(record: type[Plan]) -> Family:
    return next((family for family in map(_family, FAMILIES) if issubclass(record, family.records)), _family("dot"))


def pinnable() -> list[type[Plan]]:
    return list(dict.fromkeys(record for family in map(_family, FAMILIES) for record in family.records))


def attention_builder() -> Any:
    """The module by which attention nodes enter a region. It imports the builder that calls it."""
    return importlib.import_module("flydsl.schedule.plans.attention.building")
