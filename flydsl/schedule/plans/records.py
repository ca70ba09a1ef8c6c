"""Plan records. A field left as None is open, and heuristics choose it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from flydsl.errors import ScheduleError

Residence = Literal["registers", "shared", "streaming"]
VectorAxis = Literal["columns", "rows"]

_CHOICES = {"residence": ("registers", "shared", "streaming"), "vector_axis": ("columns", "rows")}
_OFF_AT_ZERO = ("prefetch", "parked")


@dataclass(frozen=True)
class Plan:
    """`threads` counts a block's threads, `width` one access's elements and `unroll` the accesses in flight."""

    PRINTER: ClassVar[str] = "tiles.expand"  # the function in `flydsl.lower` that prints its kernel
    OPTIONAL: ClassVar[tuple[str, ...]] = (
        "axes",
        "spans",
        "blocks",
        "prefetch",
        "parked",
    )  # may stay None in a complete plan
    PREPARES: ClassVar[bool] = False  # its kernel runs ahead of the one that a schedule pins

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            if name in _CHOICES:
                valid, expected = value in _CHOICES[name], " or ".join(map(repr, _CHOICES[name]))
            elif name in ("axes", "spans"):
                valid = isinstance(value, tuple) and len(value) == 2 and all(type(axis) is int for axis in value)
                expected = "a pair of axis numbers" if name == "axes" else "a pair of counts"
            elif name in _OFF_AT_ZERO:
                valid, expected = type(value) is int and value >= 0, "a positive integer, or 0 for none"
            else:
                valid, expected = type(value) is int and value > 0, "a positive integer"
            if not valid:
                raise ScheduleError(f"{type(self).__name__}({name}={value!r}): {name} must be {expected}")

    def pinned(self) -> dict[str, Any]:
        return {name: value for name in self.__dataclass_fields__ if (value := vars(self).get(name)) is not None}


@dataclass(frozen=True)
class Generic(Plan):
    """A thread for each element or row, with plain loops. It runs any chain, slowly."""

    threads: int | None = None


@dataclass(frozen=True)
class ElementwiseVector(Plan):
    """Walks the output in memory order, a vector at a time."""

    threads: int | None = None
    width: int | None = None
    unroll: int | None = None


@dataclass(frozen=True)
class ElementwiseRank2(Plan):
    """A block for each `rows` x `cols` tile over two `axes`. Transposed inputs go through shared memory.

    With `spans`, each side of the tile runs over that many axes as one: its own, and the next slower ones.
    """

    rows: int | None = None
    cols: int | None = None
    threads_x: int | None = None
    threads_y: int | None = None
    width: int | None = None
    axes: tuple[int, int] | None = None
    spans: tuple[int, int] | None = None


@dataclass(frozen=True)
class ReductionSingleBlock(Plan):
    """A block for each output."""

    threads: int | None = None
    width: int | None = None
    unroll: int | None = None


@dataclass(frozen=True)
class ReductionWarpRows(Plan):
    """`rows` outputs a block, each reduced by a warp or a part of one."""

    threads: int | None = None
    rows: int | None = None
    width: int | None = None
    unroll: int | None = None


@dataclass(frozen=True)
class ReductionTree(Plan):
    """`blocks` blocks share each group of `rows` outputs; if they are several, a second kernel joins their parts.

    With `vector_axis="rows"` a vector holds neighbouring outputs, which suits a strided reduced axis.
    """

    threads: int | None = None
    blocks: int | None = None
    rows: int | None = None
    width: int | None = None
    unroll: int | None = None
    vector_axis: VectorAxis | None = None


@dataclass(frozen=True)
class ReductionAtomic(Plan):
    """Like `ReductionTree`, but the parts meet in atomic operations, so float results vary from run to run."""

    threads: int | None = None
    blocks: int | None = None
    rows: int | None = None
    width: int | None = None
    unroll: int | None = None
    vector_axis: VectorAxis | None = None


@dataclass(frozen=True)
class RowPipeline(Plan):
    """Several passes over `rows` rows a block, with `warps` warps on a row in each of `cluster` blocks.

    `residence` says where a row stays between passes; "streaming" reads it again. `blocks` counts the resident
    blocks that share the rows when the kernel also reduces columns.
    """

    threads: int | None = None
    rows: int | None = None
    warps: int | None = None
    cluster: int | None = None
    residence: Residence | None = None
    width: int | None = None
    unroll: int | None = None
    vector_axis: VectorAxis | None = None
    blocks: int | None = None
    prefetch: int | None = None


@dataclass(frozen=True)
class Scan(Plan):
    """One pass, in which `blocks` blocks share each group of `rows` rows and look back for what precedes them.

    A block that has its rows to itself takes them in `turns` parts instead. A thread takes `items` vectors of a part,
    of which `parked` wait in shared memory. Each block asks L2 for the data of the one `prefetch` blocks later.
    With `vector_axis="rows"` a vector holds neighbouring rows, for a strided axis.
    """

    blocks: int | None = None
    threads: int | None = None
    items: int | None = None
    parked: int | None = None
    turns: int | None = None
    rows: int | None = None
    width: int | None = None
    vector_axis: VectorAxis | None = None
    prefetch: int | None = None


@dataclass(frozen=True)
class ElementwisePack(Plan):
    """`parts` independent `ElementwiseVector` kernels in one launch. It is only chosen, never pinned."""

    threads: int | None = None
    parts: int | None = None


@dataclass(frozen=True)
class Persistent(Plan):
    """The `phases` kernels of a program, in one launch of up to `blocks` blocks. `Schedule.persistent` asks for it."""

    PRINTER: ClassVar[str] = "phases.expand"

    threads: int | None = None
    blocks: int | None = None
    phases: int | None = None


@dataclass(frozen=True)
class KernelCall(Plan):
    """A hand-written launcher. It has nothing to pin."""

    PRINTER: ClassVar[str] = "kernel_call.expand"


SWEEPING = (ReductionSingleBlock, ReductionWarpRows, ReductionTree, ReductionAtomic, RowPipeline, Scan)
