"""The plan records of dots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from flydsl.errors import ScheduleError
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector, Plan

Cache = Literal["swizzled", "shared", "registers"]
_CACHES = ("swizzled", "shared", "registers")


def _expected(name: str, value: Any) -> str | None:
    """What the field has to be, if `value` is not that."""
    if name in ("cache_a", "cache_b"):
        return None if value in _CACHES else " or ".join(map(repr, _CACHES))
    if name == "atom":
        valid = isinstance(value, tuple) and len(value) == 3 and all(type(n) is int and n > 0 for n in value)
        return None if valid else "an instruction's (m, n, k)"
    if name in ("producer_warps", "resident", "input_stages"):
        return None if type(value) is int and value >= 0 else "an integer that is not negative"
    return None if type(value) is int and value > 0 else "a positive integer"


@dataclass(frozen=True, kw_only=True)
class DotPlan(Plan):
    """A block takes a `bm` x `bn` tile of the result, `bk` terms a step, with `stages` steps in shared memory.

    `splits` blocks share each tile's terms, and a second kernel adds their parts in order. Tiles run in bands that are
    `group` tiles high. If `blocks` is given, that many blocks take the tiles in turn. `cache_a` and `cache_b` say where
    an operand waits: in shared memory, "swizzled" against bank conflicts or plainly "shared", or in "registers".
    """

    PRINTER: ClassVar[str] = "dot.expand"
    OPTIONAL: ClassVar[tuple[str, ...]] = ("blocks", "cache_a", "cache_b")

    bm: int | None = None
    bn: int | None = None
    bk: int | None = None
    stages: int | None = None
    splits: int | None = None
    group: int | None = None
    blocks: int | None = None
    cache_a: Cache | None = None
    cache_b: Cache | None = None

    @property
    def tile(self) -> tuple[int, int, int]:
        """Of a complete plan."""
        fields = self.pinned()
        return fields["bm"], fields["bn"], fields["bk"]

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            if expected := _expected(name, value):
                raise ScheduleError(f"{type(self).__name__}({name}={value!r}): {name} must be {expected}")


@dataclass(frozen=True, kw_only=True)
class BlockTile(DotPlan):
    """A dot of any dtype on the vector units. Each thread holds `tm` x `tn` sums in registers."""

    tm: int | None = None
    tn: int | None = None


@dataclass(frozen=True, kw_only=True)
class MmaTile(DotPlan):
    """A dot on the matrix instruction of shape `atom`, with `warps_m` x `warps_n` warps that multiply.

    `producer_warps` more do nothing but load, and the `cluster` blocks of a cluster share what they load.

    With `wgmma`, `turns` sets of those warps each take whole tiles, so that one multiplies while another finishes. A
    block takes runs of `sweep` tiles along N, and may keep the A of `resident` runs in shared memory, with all its K.
    The whole matrices that the epilogue reads wait there too, for `input_stages` tiles; with 0, threads load them.
    For few rows, `warps_k` sets of warps share each step's terms, and `stages` steps wait in registers.
    """

    OPTIONAL: ClassVar[tuple[str, ...]] = (*DotPlan.OPTIONAL, "turns", "sweep", "resident", "warps_k", "input_stages")

    warps_m: int | None = None
    warps_n: int | None = None
    atom: tuple[int, int, int] | None = None
    cluster: int | None = None
    producer_warps: int | None = None
    turns: int | None = None
    sweep: int | None = None
    resident: int | None = None
    warps_k: int | None = None
    input_stages: int | None = None


@dataclass(frozen=True)
class AligningCopy(ElementwiseVector):
    """Copies an operand to a temporary whose lines are aligned, ahead of the dot that reads it."""

    PREPARES: ClassVar[bool] = True


@dataclass(frozen=True)
class TransposingCopy(ElementwiseRank2):
    """Like `AligningCopy`, for an operand whose contiguous axis changes."""

    PREPARES: ClassVar[bool] = True
