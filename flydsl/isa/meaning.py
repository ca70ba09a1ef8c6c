"""How an entry of the instruction table says what it does. The simulator calls these functions.

Many blocks run at once. A scalar value is a NumPy scalar, or an array that broadcasts to (blocks, threads).
A vector is an array whose first axis holds its elements and whose other two broadcast likewise; an AMD buffer
descriptor (`!llvm.ptr<8>`) may be kept as such a vector of its fields. Integers are signed (`unsigned` views them),
i1 is bool, a pointer is int64, and bf16 is `ml_dtypes.bfloat16`.

A function gets the operands in order, then the immediates by keyword. It returns its result, a tuple for several
results, or None. Results are cast to the declared types with `astype`. It must never change an operand in place.
Lanes that are switched off hold arbitrary values, and NumPy's floating-point warnings are off.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from flydsl.targets import Target

Array = Any

# LLVM's address spaces, on which both vendors agree. CLUSTER is the shared memory of any block in the cluster.
GENERIC, GLOBAL, SHARED, CONSTANT, PRIVATE, CLUSTER = 0, 1, 3, 4, 5, 7


@dataclass(frozen=True)
class Lanewise:
    """Pure, and each lane's result depends on that lane's operands alone: `function(*operands)`."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class Permute:
    """Copies operand number `data` between the lanes of a wave.

    `function(lane, *operands)` gives the lane that each lane reads. Reading a lane that is switched off gives an
    undefined value. In place of a lane it may give KEEP, for the lane's own operand 0, or ZERO.
    """

    function: Callable[..., Any]
    data: int = 0


KEEP, ZERO = -(2**31), -(2**31) + 1


@dataclass(frozen=True)
class Wavewide:
    """Pure, over whole waves, as a matrix instruction is: `function(*operands)`.

    Scalars come and go as (waves, lanes) and vectors as (elements, waves, lanes). Every lane must take part.
    """

    function: Callable[..., Any]


@dataclass(frozen=True)
class Effect:
    """Touches memory or reads the machine's state: `function(lanes, *operands)`, where `lanes` is a `Lanes`.

    `data` numbers the operands that are only stored or passed through, and so may be undefined. The results of a
    "pending" instruction are undefined until they pass through a "ready" one, as operands in the same order.
    """

    function: Callable[..., Any]
    data: tuple[int, ...] = ()
    registers: Literal["pending", "ready"] | None = None


@dataclass(frozen=True)
class Blocking:
    """Makes lanes wait while other waves run.

    `arrive(lanes, *operands)` is called once. Then `ready(lanes, *operands)` is polled, and gives the lanes that go on.
    """

    ready: Callable[..., Any]
    arrive: Callable[..., None] | None = None


@dataclass(frozen=True)
class Bulk:
    """Moves whole tiles, for one lane or for several together: `function(engine, *operands)`; see `nvidia_engine`.

    Its results are 32 bits each, and it returns them as `Data` with a row for each active lane.
    """

    function: Callable[..., Any]


Meaning = Lanewise | Permute | Wavewide | Effect | Blocking | Bulk


class Lanes(Protocol):
    """The lanes that execute an `Effect` or a `Blocking` instruction. `where` narrows a call to some of them."""

    @property
    def target(self) -> Target: ...

    @property
    def mask(self) -> Array:
        """Which lanes are switched on."""

    @property
    def result_types(self) -> tuple[tuple[np.dtype[Any], int | None], ...]:
        """For each result, its element type and its vector length (None for a scalar)."""

    def index(self, name: str, axis: int = 0) -> Array:
        """An i32: "thread_id", "block_id", "block_dim", "grid_dim", "lane_id", "wave_id" or "cluster_rank"."""

    def load(
        self,
        space: int,
        address: Array,
        dtype: Any,
        count: int | None = None,
        *,
        where: Array = None,
        align: int | None = None,
        asynchronous: Hashable = None,
    ) -> Array:
        """One access: a scalar, or a vector of `count` elements. `align` defaults to the whole size.

        Lanes outside `where` get zeros. Given a queue's name as `asynchronous`, shared memory stays locked until
        `wait` retires the access.
        """

    def store(
        self,
        space: int,
        address: Array,
        value: Array,
        *,
        where: Array = None,
        align: int | None = None,
        asynchronous: Hashable = None,
    ) -> None:
        """One access. With `asynchronous`, nothing may touch the destination until `wait` retires the access."""

    def atomic(self, space: int, address: Array, operation: str, *values: Array, where: Array = None) -> Array:
        """Gives the old value. `operation` is one of `llvm.atomicrmw`'s, or "cmpxchg" with (expected, new)."""

    def commit(self, queue: Hashable) -> None:
        """Closes each lane's group of asynchronous accesses."""

    def wait(self, queue: Hashable, pending: int, by_access: bool = False) -> None:
        """Retires all but each lane's `pending` newest groups, or single accesses."""

    def arrive(
        self,
        barrier: Hashable,
        threads: int | None = None,
        *,
        cluster: bool = False,
        ordered: bool = True,
        for_block: bool = False,
    ) -> None:
        """Counts whole waves in at a barrier that opens at `threads` arrivals, by default every running thread.

        With `for_block`, a wave arrives on behalf of every wave of its block.
        """

    def passed(self, barrier: Hashable) -> Array:
        """The lanes for which the barrier has opened since they arrived."""

    def complete_groups(self, size: int) -> Array:
        """The lanes whose whole group of `size` neighbours is switched on."""

    def synchronize_wave(self) -> None:
        """Orders the shared-memory accesses of each wave's lanes."""

    def wait_for_dependencies(self) -> None:
        """From now on, these lanes' blocks may touch what the kernels before this one touch."""

    def launch_dependents(self) -> None: ...

    def mbarrier_init(self, address: Array, count: Array) -> None: ...

    def mbarrier_update(self, space: int, address: Array, arrivals: int, nbytes: Array = 0) -> None:
        """Expects `nbytes` more bytes (fewer, when they have landed), then counts `arrivals` for each lane."""

    def mbarrier_test(self, address: Array, parity: Array) -> Array:
        """Whether the phase of that parity is over."""

    def map_to_block(self, address: Array, rank: Array) -> Array:
        """The CLUSTER address of a shared address in the block of that rank."""

    def constant(self, data: bytes) -> Array:
        """The address of read-only memory that holds `data`."""

    def print(self, format: str, *values: Array) -> None:
        """C's printf, once for each lane."""

    def fault(self, where: Array, message: str) -> None:
        """Raises KernelFault if `where` holds in a lane that is switched on."""


def unsigned(value: Array) -> Array:
    """The same bits as an unsigned integer."""
    return value.view(f"u{value.dtype.itemsize}")


def vector(*elements: Array) -> Array:
    """A vector of the given scalars."""
    shape = np.broadcast_shapes((1, 1), *(element.shape for element in elements))
    result = np.empty((len(elements), *shape), elements[0].dtype)
    for row, element in zip(result, elements, strict=True):
        row[...] = element
    return result


def reinterpret(value: Array, dtype: Any, count: int | None = None) -> Array:
    """A bitcast between scalars and vectors of the same total size; the result has `count` elements."""
    dtype = np.dtype(dtype)
    if value.dtype.itemsize == dtype.itemsize and (value.ndim == 3) == (count is not None):
        return value.view(dtype)
    elements = value if value.ndim == 3 else vector(value)
    result = np.ascontiguousarray(elements.transpose(1, 2, 0)).view(dtype).transpose(2, 0, 1)
    return result[0] if count is None else result


def as_tf32(elements: Array) -> Array:
    """The float32 values that a matrix unit sees when it ignores their last 13 bits."""
    return (elements.view(np.int32) & -(1 << 13)).view(np.float32)
