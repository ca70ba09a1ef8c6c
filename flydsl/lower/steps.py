"""What lowering hands to the runtime: buffers, and steps that run in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flydsl.errors import Location
from flydsl.graph.ir.core import Number
from flydsl.sizes import Extent

if TYPE_CHECKING:
    from flydsl.schedule.ir.buffers import Buffer
    from flydsl.schedule.pipeline import Scheduled
    from flydsl.schedule.plans.records import Plan


@dataclass(frozen=True)
class Step:
    """One kernel's Python text, and the buffers that it runs on.

    `source` is a module that defines the `@flyc.jit` function `launch`. That takes an `fx.Int64` for each of `sizes`,
    an `fx.Tensor` for each of `reads` and then `writes`, of which it uses only the address if they are dynamic, and
    then `stream`. Equal text on equal specs is the same kernel.
    """

    name: str
    plan: Plan
    source: str
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    fills: tuple[tuple[Buffer, Number], ...] = ()  # dense buffers, set to a value before every launch
    captured: dict[str, object] = field(default_factory=dict)  # the user's functions that the source calls
    origins: dict[str, Location] = field(default_factory=dict)  # the user's line for pieces of the source that can fail
    sizes: tuple[Extent, ...] = ()  # symbols, or in one call their values
    updates: tuple[Buffer, ...] = ()  # those of `writes` that it changes only in places
    lines: tuple[Location, ...] = ()  # of the user's code that it computes
    early: tuple[Buffer, ...] = ()  # those of `reads` that it reads before it waits for the kernels ahead of it


@dataclass(frozen=True)
class Lowered:
    """`outputs` follows the graph's outputs, and no buffer stands in it twice. An empty output has no step."""

    scheduled: Scheduled
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
