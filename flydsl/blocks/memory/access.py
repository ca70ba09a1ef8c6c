"""Loads and stores of one thread's vector, as wide as its alignment allows and masked at ragged edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.extents import Extent

Value = Any  # a scalar when the width is 1, else a Vector
Truth = Any  # a Python bool, or a Boolean known at run time


def both(a: Truth, b: Truth) -> Truth:
    """`a and b`, which stays a Python bool for as long as it can."""
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def join(elements: Sequence[Value]) -> Value:
    return elements[0] if len(elements) == 1 else fx.Vector.from_elements(list(elements))


def splat(value: Value, width: int) -> Value:
    return value if width == 1 or isinstance(value, fx.Vector) else fx.Vector.filled(width, value, value.dtype)


def choose(condition: Value, chosen: Sequence[Value], otherwise: Sequence[Value]) -> tuple[Value, ...]:
    """`fx.where` for values of several parts, such as a reduction's state or a sort's item."""
    return tuple(fx.where(condition, a, b) for a, b in zip(chosen, otherwise, strict=True))


def element(value: Value, k: int) -> Value:
    """Element `k` of a vector. Anything else stands for each of its elements."""
    return value[k] if isinstance(value, fx.Vector) else value


def counting(width: int, dtype: Any) -> Value:
    """The vector 0, 1, 2, ..."""
    return join([dtype(k) for k in range(width)])


@dataclass(frozen=True)
class Live:
    """Which of a thread's `width` elements exist: `some` of them, the `whole` vector, and `each` one.

    `each` is None when the elements exist all together or not at all.
    """

    width: int = 1
    some: Truth = True
    whole: Truth = True
    each: Value | None = None

    @staticmethod
    def of(vector: Value, width: int, length: int | Extent, shift: Value = None) -> Live:
        """For vector number `vector` of an axis of `length` elements, which begins `shift` into the first vector."""
        ragged, count = Extent.of(length).is_ragged(width), Extent.of(length).value
        if shift is None and not ragged:
            inside = vector < count // width
            return Live(width, inside, inside)
        start = vector * width
        positions = counting(width, start.dtype) + start
        if shift is None:
            return Live(width, start < count, start + width <= count, positions < count)
        stop = shift + count
        whole = (start >= shift) & (start + width <= stop)
        return Live(width, start < stop, whole, (positions >= shift) & (positions < stop))

    def where(self, condition: Truth) -> Live:
        """Narrowed by a condition, which may be a vector."""
        if condition is True:
            return self
        if isinstance(condition, fx.Vector):
            return replace(self, whole=False, each=both(self.mask, condition))
        each = None if self.each is None else both(self.each, condition)
        return Live(self.width, both(self.some, condition), both(self.whole, condition), each)

    @property
    def mask(self) -> Truth:
        return self.some if self.each is None else self.each

    def select(self, value: Value, otherwise: Value) -> Value:
        return value if self.mask is True else fx.where(self.mask, value, otherwise)


def _bits(dtype: Any) -> int:
    return max(dtype.width, 8)


def _move(memory: Any, registers: Any, count: int, piece: int, when: Truth, cache: str | None, loading: bool) -> None:
    """Copies `count` elements between two pointers, `piece` of them in each access."""
    dtype = registers.dtype
    piece = min(piece, count, 8 * fx.current_target().access_bytes // _bits(dtype))
    atom = fx.make_copy_atom(fx.UniversalCopy(piece * _bits(dtype), cache=cache), dtype)
    layout = fx.make_layout((piece, count // piece), (1, piece))
    views = fx.make_view(memory, layout), fx.make_view(registers, layout)
    source, destination = views if loading else reversed(views)
    fx.branch(when, lambda: fx.copy(atom, source, destination))


def _move_each(pointer: Any, offset: Callable[[int], Value], registers: Any, live: Live, loading: bool) -> None:
    for k in range(live.width):
        _move(pointer + offset(k), fx.get_iter(registers) + k, 1, 1, element(live.mask, k), None, loading)


def _transfer(
    pointer: Any, offset: Value, registers: Any, live: Live, align: int | None, cache: str | None, loading: bool
) -> None:
    if isinstance(offset, fx.Vector):
        _move_each(pointer, lambda k: offset[k], registers, live, loading)
        return
    if live.whole is not False:
        _move(pointer + offset, fx.get_iter(registers), live.width, align or live.width, live.whole, cache, loading)
    if live.each is not None:
        partly = live.some if live.whole is False else both(live.some, ~live.whole)
        # The offset of a vector that starts before its row may have wrapped, so k is added before it widens.
        fx.branch(partly, lambda: _move_each(pointer, lambda k: offset + k, registers, live, loading))


def load(pointer: Any, offset: Value, live: Live, *, align: int | None = None, cache: str | None = None) -> Value:
    """Reads the live elements from `offset` on, and gives 0 for the others. A vector of offsets gathers.

    `align` counts the elements that the address is a multiple of, if that is less than the width.
    """
    registers = fx.make_rmem_tensor(live.width, pointer.dtype)
    if live.whole is not True:
        registers.fill(0)
    _transfer(pointer, offset, registers, live, align, cache, loading=True)
    return registers[0] if live.width == 1 else registers.load()


def load_picked(pointer: Any, start: Value, distances: Sequence[int | None], piece: int, live: Live) -> Value:
    """Element k is the one `distances[k]` past `start`, or 0. A whole vector reads aligned runs of `piece` elements."""
    registers = fx.make_rmem_tensor(live.width, pointer.dtype)
    registers.fill(0)

    def whole() -> None:
        firsts = dict.fromkeys(distance - distance % piece for distance in distances if distance is not None)
        runs = {first: load(pointer, _moved(start, first), Live(piece)) for first in firsts}
        for k, distance in enumerate(distances):
            if distance is not None:
                registers[k] = runs[distance - distance % piece][distance % piece]

    _picked(whole, pointer, start, distances, registers, live, loading=True)
    return registers.load()


def store_picked(pointer: Any, start: Value, distances: Sequence[int], piece: int, value: Value, live: Live) -> None:
    """The reverse of `load_picked`, for `distances` that fill their runs."""
    registers = fx.make_rmem_tensor(live.width, pointer.dtype)
    registers.store(splat(value, live.width))

    def whole() -> None:
        for first in sorted(distances)[::piece]:
            run = [element(value, distances.index(first + k)) for k in range(piece)]
            store(pointer, _moved(start, first), join(run), Live(piece))

    _picked(whole, pointer, start, distances, registers, live, loading=False)


def _moved(start: Value, distance: int) -> Value:
    return start + distance if distance >= 0 else start - -distance  # indices are unsigned


def _picked(
    whole: Callable[[], None],
    pointer: Any,
    start: Value,
    distances: Sequence[int | None],
    registers: Any,
    live: Live,
    loading: bool,
) -> None:
    def each() -> None:
        for k, distance in enumerate(distances):
            if distance is not None:
                place = pointer + _moved(start, distance)
                _move(place, fx.get_iter(registers) + k, 1, 1, element(live.mask, k), None, loading)

    fx.branch(live.whole, whole)
    if live.each is not None:
        fx.branch(live.some if live.whole is False else both(live.some, ~live.whole), each)


def load_one(pointer: Any, offset: Value, live: Live) -> Value:
    """Reads one element for the whole vector."""
    return load(pointer, offset, Live(1, live.some, live.some))


def store(
    pointer: Any, offset: Value, value: Value, live: Live, *, align: int | None = None, cache: str | None = None
) -> None:
    """Writes the live elements from `offset` on. A vector of offsets scatters."""
    registers = fx.make_rmem_tensor(live.width, pointer.dtype)
    if live.width == 1:
        registers[0] = value
    else:
        registers.store(splat(value, live.width))
    _transfer(pointer, offset, registers, live, align, cache, loading=False)


def update(atomic: Callable[..., Any], pointer: Any, offset: Value, value: Value, live: Live) -> None:
    """Combines the live elements into memory with `atomic`, such as `fx.atomic_add`."""

    def one(k: int) -> None:
        atomic(
            pointer + (offset[k] if isinstance(offset, fx.Vector) else offset + k), element(value, k), syncscope="agent"
        )

    for k in range(live.width):
        fx.branch(element(live.mask, k), partial(one, k))


def shared_array(allocator: Any, dtype: Any, size: int) -> Any:
    """A pointer to `size` elements of shared memory, aligned for the widest access."""
    return allocator.allocate(fx.Array[dtype, size, fx.current_target().access_bytes]).peek().ptr  # type: ignore[misc]
