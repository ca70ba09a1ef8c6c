"""A sort and a top-k in a region: a scan and a reduction of unsigned words."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flydsl.dtypes import DType
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import OnePass, Prefix


@dataclass(frozen=True, kw_only=True)
class Smallest(OnePass):
    """Takes a word and then the largest word `count` - 1 times, or whole `lists`, and gives the `count` smallest."""

    count: int
    lists: bool = False

    @staticmethod
    def of(dtype: DType, count: int) -> Smallest:
        return Smallest("Smallest", f"the first {count}", "", f"fx.Uint{dtype.bits}, {count}", count=count)

    @property
    def of_parts(self) -> Smallest:
        return self if self.lists else replace(self, arguments=f"{self.arguments}, lists=True", lists=True)


SORTING = OnePass("", "sort", "")


@dataclass(eq=False, kw_only=True)
class Sorted(Prefix):
    """The words of the row in rising order. Like a scan, it gives each column a result, after a pass of its own."""


def sorts_of(region: Region) -> list[Sorted]:
    return [scan for scan in region.scans if isinstance(scan, Sorted)]
