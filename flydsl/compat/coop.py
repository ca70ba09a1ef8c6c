"""`fx.coop`: reductions and scans across a wave or a block, over those of `flydsl.blocks`."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import flydsl.expr as fx
from flydsl.blocks.reduce import scan, team
from flydsl.blocks.reduce.reducers import Reducer
from flydsl.dsl import trace
from flydsl.dsl.arithmetic import as_operand
from flydsl.dsl.numeric import as_numeric_type
from flydsl.errors import ArgumentError

__all__ = [
    "BlockReduce",
    "BlockReduceAlgorithm",
    "BlockScan",
    "BlockScanAlgorithm",
    "warp_exclusive_scan",
    "warp_inclusive_scan",
    "warp_reduce",
    "warp_scan",
    "warp_scan_with_aggregate",
]

_NARROWEST_WAVE = 32


def _combiner(op: Any, dtype: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    """The function, which keeps `dtype`, and its identity."""
    if not isinstance(op, fx.ReductionOp):
        raise ArgumentError(f"op: {op!r} is not an fx.ReductionOp")
    lowest = -math.inf if dtype.is_float else -(1 << dtype.width - 1) * dtype.signed
    highest = math.inf if dtype.is_float else lowest + (1 << dtype.width) - 1
    choices: dict[str, Any] = {
        "add": (operator.add, 0),
        "mul": (operator.mul, 1),
        "max": (fx.max, lowest),
        "min": (fx.min, highest),
    }
    function, identity = choices[op.value]
    return lambda a, b: function(a, b).to(dtype), dtype(identity)


def _reducer(op: Any, dtype: Any) -> Reducer:
    combine, identity = _combiner(op, dtype)
    return Reducer(lambda left, right: (combine(left[0], right[0]),), (identity,))


def _lanes(width: Any) -> int:
    wave = fx.num_warp_threads()
    if width is not None and (not isinstance(width, int) or not 0 < width <= wave or width & (width - 1)):
        raise ArgumentError(f"width: {width!r} is not a power of two up to {wave}")
    return width or wave


def warp_reduce(value: Any, op: Any, *, width: int | None = None) -> Any:
    """Every lane gets the reduction over its group of `width` lanes, by default the wave."""
    value = as_operand(value, "value")
    return team.warp_reduce((value,), _reducer(op, value.dtype), _lanes(width))[0]


def warp_scan_with_aggregate(value: Any, op: Any, *, width: int | None = None, init: Any = None) -> tuple[Any, ...]:
    """The reductions up to this lane, before it, and over the whole group. The first two start from `init`."""
    value = as_operand(value, "value")
    (before,), (total,) = scan.warp_scan((value,), _reducer(op, value.dtype), _lanes(width))
    combine, _ = _combiner(op, value.dtype)
    before = before if init is None else combine(value.dtype(init), before)
    return combine(before, value), before, total


def warp_scan(value: Any, op: Any, *, width: int | None = None, init: Any = None) -> tuple[Any, ...]:
    return warp_scan_with_aggregate(value, op, width=width, init=init)[:2]


def warp_inclusive_scan(value: Any, op: Any, *, width: int | None = None, init: Any = None) -> Any:
    return warp_scan_with_aggregate(value, op, width=width, init=init)[0]


def warp_exclusive_scan(value: Any, op: Any, *, width: int | None = None, init: Any = None) -> Any:
    return warp_scan_with_aggregate(value, op, width=width, init=init)[1]


class BlockReduceAlgorithm(enum.Enum):
    """Both run the same code."""

    WARP_REDUCTIONS = "warp_reductions"
    RAKING = "raking"


class BlockScanAlgorithm(enum.Enum):
    WARP_SCANS = "warp_scans"


@dataclass(frozen=True)
class _Collective:
    """`Name[dtype, block_size]`. Every thread must make each call, and a barrier must part two that share storage."""

    dtype: Any
    block_size: tuple[int, ...]
    algorithm: Any = None
    algorithms: ClassVar[type[enum.Enum]]

    def __class_getitem__(cls, parameters: Any) -> Self:
        if not isinstance(parameters, tuple) or len(parameters) not in (2, 3):
            raise ArgumentError(f"write {cls.__name__}[dtype, block_size], not {cls.__name__}[{parameters}]")
        dtype, size, *algorithm = parameters
        extents = (*size, 1, 1)[:3] if isinstance(size, tuple | list) else (size, 1, 1)
        if not all(isinstance(extent, int) and extent > 0 and not extent & (extent - 1) for extent in extents):
            raise ArgumentError(f"block_size: {size!r} is not a power of two in all")
        if algorithm and not isinstance(algorithm[0], cls.algorithms):
            raise ArgumentError(f"algorithm: {algorithm[0]!r} is not a {cls.algorithms.__name__}")
        return cls(as_numeric_type(dtype), extents, *algorithm)

    @property
    def block_threads(self) -> int:
        return math.prod(self.block_size)

    @functools.cached_property
    def SharedStorage(self) -> Any:
        return fx.Struct["totals" : fx.Array[self.dtype, max(self.block_threads // _NARROWEST_WAVE, 1)]]  # type: ignore[misc]

    def _items(self, value: Any) -> list[Any]:
        """A vector is a run of consecutive items."""
        value = as_operand(value, "value").to(self.dtype)
        return list(value) if isinstance(value, fx.Vector) else [value]

    def _among_waves(self, total: Any, op: Any, storage: Any) -> tuple[Any, Any]:
        """From each wave's total: the reduction over the waves before this one, and over them all."""
        if (known := trace.current().block_size) not in (None, self.block_size):
            raise ArgumentError(f"block_size: it is {self.block_size}, but the kernel is launched with {known}")
        (combine, identity), wave = _combiner(op, self.dtype), fx.num_warp_threads()
        if self.block_threads <= wave:
            return identity, total
        (x, y, z), (width, height, _) = fx.thread_idx, self.block_size
        mine = ((z * height + y) * width + x) // wave
        fx.branch(fx.lane_id() == 0, lambda: storage.totals.__setitem__(mine, total))
        fx.barrier()
        sums = list(itertools.accumulate((storage.totals[each] for each in range(self.block_threads // wave)), combine))
        return fx.Vector.from_elements([identity, *sums[:-1]])[mine], sums[-1]

    @property
    def _width(self) -> int:
        return min(self.block_threads, fx.num_warp_threads())


class BlockReduce(_Collective):
    algorithms = BlockReduceAlgorithm

    def __call__(self, value: Any, op: Any, *, storage: Any) -> Any:
        """Every thread gets the reduction over the block."""
        own = functools.reduce(_combiner(op, self.dtype)[0], self._items(value))
        return self._among_waves(warp_reduce(own, op, width=self._width), op, storage)[1]


class BlockScan(_Collective):
    algorithms = BlockScanAlgorithm

    def _scan(self, value: Any, op: Any, storage: Any, init: Any, *, inclusive: bool) -> tuple[Any, Any]:
        items, (combine, _) = self._items(value), _combiner(op, self.dtype)
        _, in_wave, total = warp_scan_with_aggregate(functools.reduce(combine, items), op, width=self._width, init=init)
        earlier_waves, aggregate = self._among_waves(total, op, storage)
        running = list(itertools.accumulate(items, combine, initial=combine(earlier_waves, in_wave)))
        results = running[1:] if inclusive else running[:-1]
        return fx.Vector.from_elements(results) if isinstance(as_operand(value), fx.Vector) else results[0], aggregate

    def inclusive_with_aggregate(self, value: Any, op: Any, *, storage: Any, init: Any = None) -> tuple[Any, Any]:
        return self._scan(value, op, storage, init, inclusive=True)

    def exclusive_with_aggregate(self, value: Any, op: Any, *, storage: Any, init: Any = None) -> tuple[Any, Any]:
        return self._scan(value, op, storage, init, inclusive=False)

    def inclusive(self, value: Any, op: Any, *, storage: Any, init: Any = None) -> Any:
        return self._scan(value, op, storage, init, inclusive=True)[0]

    def exclusive(self, value: Any, op: Any, *, storage: Any, init: Any = None) -> Any:
        return self._scan(value, op, storage, init, inclusive=False)[0]
