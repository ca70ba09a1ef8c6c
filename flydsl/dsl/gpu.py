"""Where a thread is, and how threads meet: barriers, shuffles and clusters."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic, control, trace
from flydsl.dsl.numeric import Index, Int32, Uint32, as_numeric, check_scalar, integer_type
from flydsl.dsl.operations import provide
from flydsl.dsl.pointer import AddressSpace, as_pointer
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from flydsl.abi import Dim3

_AXES = ("x", "y", "z")
_WORD = 32  # bits that one shuffle moves


def _special(name: str, **immediates: Any) -> Int32:
    """A value that is fixed for the life of a thread, read once at the top of the kernel."""
    kernel = trace.current_kernel(name)
    key = (name, *immediates.values())
    if key not in kernel.state:
        with kernel.prologue:
            (kernel.state[key],) = trace.instruction(name, **immediates)
    return Int32.wrap(kernel.state[key])


class Coordinates:
    """`.x`, `.y` and `.z` of one of the launch's indices or extents."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _read(self, axis: int) -> Int32:
        block = trace.current_kernel(f"{self._name}.{_AXES[axis]}").block_size
        if block is not None and self._name == "block_dim":
            return Int32(block[axis])
        if block is not None and self._name == "thread_id":
            return _special(self._name, axis=axis, limit=block[axis])
        return _special(self._name, axis=axis)

    @property
    def x(self) -> Int32:
        return self._read(0)

    @property
    def y(self) -> Int32:
        return self._read(1)

    @property
    def z(self) -> Int32:
        return self._read(2)

    def __iter__(self) -> Iterator[Int32]:
        return map(self._read, range(3))


thread_idx, block_idx = Coordinates("thread_id"), Coordinates("block_id")
block_dim, grid_dim = Coordinates("block_dim"), Coordinates("grid_dim")


def along(coordinates: Coordinates, dimension: Any) -> Index:
    if str(dimension) not in _AXES:
        raise ArgumentError(f"dimension: {dimension!r} is not 'x', 'y' or 'z'")
    return getattr(coordinates, str(dimension)).to(Index)


def thread_id(dimension: Any) -> Index:
    return along(thread_idx, dimension)


def block_id(dimension: Any) -> Index:
    return along(block_idx, dimension)


def lane_id() -> Int32:
    """This thread's place in its wave."""
    return _special("lane_id")


def num_warp_threads() -> int:
    return trace.current_target().wave


def known_block_size() -> Dim3:
    block = trace.current_kernel("known_block_size").block_size
    if block is None:
        raise TraceError("the block size is not known; launch with a static block, or declare known_block_size")
    return block


def smem_space(int: bool = False) -> Any:
    """An older name for the address space of shared memory; with `int`, LLVM's number for it."""
    return 3 if int else AddressSpace.Shared


def _execute(name: str, **immediates: Any) -> None:
    trace.current_kernel(name)
    trace.instruction(name, **immediates)


def barrier() -> None:
    """Waits for the whole block, and orders its memory accesses."""
    _execute("barrier")


def wave_barrier() -> None:
    """Waits for the wave, and orders its memory accesses."""
    _execute("wave_barrier")


def check(condition: Any, message: str) -> None:
    """A fault on the simulator wherever `condition` is false. It costs nothing on a GPU."""
    condition = arithmetic.truth(condition)
    check_scalar(condition.reduce("min") if isinstance(condition, Vector) else condition, message)


def device_assert(condition: Any, message: str) -> None:
    """Stops the kernel wherever `condition` is false, on a GPU too. The process cannot use that GPU afterwards."""
    trace.current_kernel("device_assert")
    condition = arithmetic.truth(condition)
    if isinstance(condition, Vector):
        condition = condition.reduce("min")
    control.branch(~condition, lambda: _execute("assertion_failure", message=str(message)))


def _shuffle(mode: str, value: Any, offset: Any, width: Any) -> Any:
    trace.current_kernel(f"shuffle_{mode}")
    value, offset = arithmetic.as_operand(value, "value"), as_numeric(offset, "offset")
    if offset.is_float or not hasattr(width, "__index__"):
        raise ArgumentError(f"a shuffle's offset and width are integers, not {offset!r} and {width!r}")
    distance, width = offset.to(Int32).ir_value(), operator.index(width)

    def move(word: Any) -> Any:
        return word.with_value(trace.instruction("shuffle", word.ir_value(), distance, mode=mode, width=width)[0])

    def move_any(x: Any) -> Any:
        dtype = x.dtype
        if not isinstance(x, Vector):
            if dtype.width > _WORD:
                return move_any(Vector.from_elements([x]))[0]
            if dtype.ir_name in ("i1", "i4", "i6"):
                wide = move(Uint32.wrap(trace.op("arith.extui", Uint32.ir_type, x.ir_value())))
                return x.with_value(trace.op("arith.trunci", dtype.ir_type, wide.ir_value()))
            unsigned = integer_type(dtype.width, False)
            return move(x.bitcast(unsigned).to(Uint32)).to(unsigned).bitcast(dtype)
        if dtype.width < 8 or x.numel * dtype.width % _WORD:
            return arithmetic.map_lanes(move_any, x)
        return x.with_value(arithmetic.map_lanes(move, x.bitcast(Uint32)).bitcast(dtype).ir_value())

    return move_any(value)


@provide
def shuffle_xor(value: Any, offset: Any, width: Any) -> Any:
    """Lane k gets the value of lane `k ^ offset`."""
    return _shuffle("xor", value, offset, width)


def shuffle_up(value: Any, offset: Any, width: Any) -> Any:
    """Lane k gets the value of lane `k - offset`, or its own if that lies outside its group of `width` lanes."""
    return _shuffle("up", value, offset, width)


def shuffle_down(value: Any, offset: Any, width: Any) -> Any:
    """Lane k gets the value of lane `k + offset`, or its own if that lies outside its group of `width` lanes."""
    return _shuffle("down", value, offset, width)


def shuffle_idx(value: Any, lane: Any, width: Any) -> Any:
    """Every lane gets the value of the lane numbered `lane` in its group of `width` lanes."""
    return _shuffle("idx", value, lane, width)


def cluster_rank() -> Int32:
    """This block's place in its cluster."""
    return _special("cluster_rank")


def cluster_arrive(relaxed: bool = False) -> None:
    """The first half of a barrier across the cluster. Unless `relaxed`, it publishes this thread's earlier writes."""
    _execute("cluster_arrive", relaxed=bool(relaxed))


def cluster_wait() -> None:
    """Waits until every thread of the cluster has arrived."""
    _execute("cluster_wait")


def cluster_map(pointer: Any, rank: Any) -> Any:
    """The same place as a shared `pointer`, in the block of the cluster numbered `rank`."""
    trace.current_kernel("cluster_map")
    pointer = as_pointer(pointer, "pointer")
    if pointer.address_space is not AddressSpace.Shared:
        raise ArgumentError(f"pointer: expected a pointer to shared memory, got {pointer}")
    (mapped,) = trace.instruction("cluster_map", pointer.base, as_numeric(rank, "rank").to(Int32).ir_value())
    return dataclasses.replace(pointer, base=mapped)
