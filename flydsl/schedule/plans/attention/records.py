"""The plan records of attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.errors import ScheduleError
from flydsl.schedule.plans.records import Plan


@dataclass(frozen=True, kw_only=True)
class FlashAttention(Plan):
    """A block takes `br` queries, shared among `warps` warps, and `bc` keys a step, `stages` steps ahead.

    In the gradients of k and v it takes `br` keys, and `bc` queries a step. `splits` blocks share each row's steps,
    and a second kernel combines their parts. With `tma`, on Hopper, one more warpgroup only loads, `blocks` blocks take
    the tiles in turn, and `pingpong` has the other warpgroups take turns at the tensor cores.

    With `share_keys`, for a few queries on Hopper, every warp has all the queries and `bc` keys of its own a step. The
    `splits` blocks are then a cluster, which combines their parts itself.
    """

    PRINTER: ClassVar[str] = "attention.expand"
    OPTIONAL: ClassVar[tuple[str, ...]] = ("blocks", "pingpong", "share_keys")

    br: int | None = None
    bc: int | None = None
    warps: int | None = None
    stages: int | None = None
    splits: int | None = None
    tma: bool | None = None
    blocks: int | None = None
    pingpong: bool | None = None
    share_keys: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            is_flag = name in ("tma", "pingpong", "share_keys")
            if not (type(value) is bool if is_flag else type(value) is int and value > 0):
                expected = "True or False" if is_flag else "a positive integer"
                raise ScheduleError(f"FlashAttention({name}={value!r}): {name} must be {expected}")


@dataclass(frozen=True)
class MaskSurvey(Plan):
    """Finds the tiles that a mask hides, wholly or in part, ahead of a `FlashAttention` kernel."""

    PRINTER: ClassVar[str] = "attention.expand"
    PREPARES: ClassVar[bool] = True

    threads: int | None = None
