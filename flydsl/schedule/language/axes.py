"""The loops of a stage, as directives shape them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from flydsl.errors import Location, ScheduleError

if TYPE_CHECKING:
    from flydsl.schedule.language.directives import Stage

LEVELS = ("block", "cluster", "warp", "thread")


@dataclass(eq=False, repr=False)
class Axis:
    """A loop of a stage. `parts` are what `split` made of it, outermost first.

    The loop that `fuse` makes is the only part of the innermost of its axes, and they all have it as `into`.
    """

    stage: Stage
    name: str
    extent: int
    reduced: bool
    parts: tuple[Axis, ...] = ()
    binding: str | None = None  # one of LEVELS, "vector" or "unroll"
    location: Location | None = None  # of the last directive that shaped it
    into: Axis | None = None

    def __repr__(self) -> str:
        return f"{self.name} (extent {self.extent})"

    def leaves(self) -> list[Axis]:
        return [leaf for part in self.parts for leaf in part.leaves()] if self.parts else [self]

    def contains(self, other: Axis) -> bool:
        return other is self or any(part.contains(other) for part in self.parts)

    @property
    def touched(self) -> bool:
        """Whether it was split or bound."""
        first, *others = self.leaves()
        return bool(others or first.binding)

    @property
    def span(self) -> int:
        """What its parts divide."""
        return self.into.extent if self.into else self.extent


@dataclass(frozen=True)
class Tile:
    """The loop over a stage's tiles. `outer` and `inner` follow the order in which the axes were given."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]


def no_plan(message: str, axis: Axis) -> ScheduleError:
    return ScheduleError(message, kind="no plan", location=axis.leaves()[-1].location or axis.location)
