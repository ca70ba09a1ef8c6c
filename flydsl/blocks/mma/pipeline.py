"""The loop along K, with later steps on their way to shared memory and the next slice on its way to registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.loaders import Copier, Loader
from flydsl.blocks.mma.tiling import Place, Tiling


class Phase(NamedTuple):
    """A stretch of a step, which multiplies for `share` slices while it `reads` slices and `loads` the operands."""

    share: float
    reads: int = 0
    loads: Sequence[Loader] = ()


class Multiplier(Protocol):
    """Multiplies the tiles in a slot, one of `slices` slices of K at a time."""

    slices: int
    reads_ahead: bool  # whether the registers hold two slices

    def zeros(self) -> Any: ...

    def read(self, slot: Value, number: int) -> Any:
        """This thread's registers of one slice of every operand."""

    def blank(self) -> Any:
        """Like `read`, for a slice of zeros."""

    def multiply(self, sums: Any, fragments: Any) -> Any: ...

    def interleave(self, phases: Sequence[Phase]) -> None:
        """May ask the compiler to spread the memory instructions of a step among its multiplications."""


_Action = Callable[[], Any]
_Schedule = Callable[[Multiplier, Any, Value, _Action, _Action], Any]


class Steps:
    """The order in which a block takes its steps: the last one first, since only that can be ragged.

    The loop then has no masks. Past its end it loads whole steps that exist, and ignores them, so it has no branches.
    """

    def __init__(self, tiling: Tiling, place: Place) -> None:
        self.index, self.first, self.count = tiling.index, place.first, place.steps
        k, bk = tiling.extents[3], tiling.tile[2]
        self.whole, self.is_ragged = k.value // bk, k.is_ragged(bk)
        self.may_lack_whole = k.least < bk
        self.may_be_empty = tiling.pieces[2].least < tiling.splits
        self.is_single = isinstance(self.count, int) and self.count == 1

    def at(self, turn: Value) -> Value:
        if isinstance(turn, int) and turn == 0:
            if self.is_ragged:
                return self.first + self.count - 1
            if not self.may_be_empty:
                return self.first
        return fx.min(self.first + turn - int(self.is_ragged), self.index(self.whole - 1))


class Pipeline:
    """A ring of `stages` slots. A loader that copies asynchronously runs ahead by all but one of them.

    Any other holds one step in registers, and stores it just before it is needed. With two slots, a copier that
    `blocks_reads` would leave nothing in flight at the head of a step, so it refills a slot as soon as that is read.
    """

    def __init__(self, tiling: Tiling, place: Place, loaders: Sequence[Loader], stages: int) -> None:
        self.steps, self.loaders, self.stages = Steps(tiling, place), loaders, stages
        self.copiers = [loader for loader in loaders if isinstance(loader, Copier)]
        self.holders = [loader for loader in loaders if not isinstance(loader, Copier)]
        self.reads_first = any(copier.blocks_reads for copier in self.copiers)
        self.ahead = stages if self.reads_first and stages == 2 else stages - 1  # steps
        self.barrier = self.copiers[0].barrier if self.copiers else fx.barrier

    def run(self, multiplier: Multiplier) -> Any:
        """Returns the multiplier's sums."""
        if self.steps.is_single:
            self._start(1)
            self._arrive(0)
            return in_turn(multiplier, multiplier.zeros(), fx.Uint32(0))
        if self.steps.may_lack_whole:
            return fx.branch(self.steps.whole == 0, lambda: self._short(multiplier), lambda: self._long(multiplier))
        return self._long(multiplier)

    def _short(self, multiplier: Multiplier) -> Any:
        """For less than a step of K, where the loop would have nothing to load. An empty split finds only zeros."""
        step, zero = self.steps.first, fx.Uint32(0)
        for loader, registers in [(loader, loader.fetch(step, masked=True)) for loader in self.loaders]:
            loader.stash(registers, step, zero, masked=True)
        fx.barrier()
        return in_turn(multiplier, multiplier.zeros(), zero)

    def _long(self, multiplier: Multiplier) -> Any:
        if multiplier.slices == 1 or self.reads_first:
            sums = self._loop(multiplier, self._read_first, multiplier.zeros())
        elif multiplier.reads_ahead:
            sums = multiplier.multiply(
                *self._loop(multiplier, self._read_ahead, (multiplier.zeros(), multiplier.blank()))
            )
        else:
            sums = self._loop(multiplier, self._read_late, multiplier.zeros())
        self._wait(0)
        return sums

    def _loop(self, multiplier: Multiplier, schedule: _Schedule, start: Any) -> Any:
        def step(turn: Value, carried: Any) -> Any:
            state, held, slot = carried
            self._arrive(self.ahead - 1)
            following = self._moved(slot, 1)
            if self.ahead == self.stages:
                copy = partial(self._copy, turn + self.stages, slot)
            else:
                copy = partial(self._copy, turn + self.stages - 1, self._moved(slot, -1))
            state, held = schedule(multiplier, state, slot, copy, partial(self._refill, held, turn, following))
            return state, held, following

        carried = (start, self._start(self.ahead), fx.Uint32(0))
        return fx.loop(fx.Uint32(0), fx.Uint32(self.steps.count), 1, step, carried, unroll=1)[0]

    def _read_ahead(self, multiplier: Multiplier, state: Any, slot: Value, copy: _Action, refill: _Action) -> Any:
        """Each slice is read while the one before it is multiplied, so a step's last slice waits for the next step."""
        sums, fragments = state
        for number in range(multiplier.slices):
            following = multiplier.read(slot, number)
            if number == 0:
                copy()
            sums, fragments = multiplier.multiply(sums, fragments), following
        held, reading = refill(), [Phase(1, reads=1)] * (multiplier.slices - 1)
        multiplier.interleave([*reading, Phase(0.375, reads=1), Phase(0.625, loads=self.loaders)])
        return (sums, fragments), held

    def _read_first(self, multiplier: Multiplier, sums: Any, slot: Value, copy: _Action, refill: _Action) -> Any:
        """The whole step is read before the next loads start."""
        slices = [multiplier.read(slot, number) for number in range(multiplier.slices)]
        held, rest = refill(), len(slices) - 1
        if self.ahead == self.stages:
            self.barrier()
        copy()
        for fragments in slices:
            sums = multiplier.multiply(sums, fragments)
        multiplier.interleave([Phase(0, reads=1), Phase(rest / 4, reads=rest), Phase(0.25, loads=self.loaders)])
        return sums, held

    def _read_late(self, multiplier: Multiplier, sums: Any, slot: Value, copy: _Action, refill: _Action) -> Any:
        """One slice at a time, which leaves it to other waves to fill the waits."""
        copy()
        return in_turn(multiplier, sums, slot), refill()

    def _start(self, ahead: int) -> list[Any]:
        """Starts copying `ahead` steps, stores the holders' first step, and returns their second."""
        first, masked, zero = self.steps.at(0), self.steps.is_ragged, fx.Uint32(0)
        by_hand = self.loaders if masked else self.holders
        fetched = [loader.fetch(first, masked) for loader in by_hand]
        for turn in range(ahead):
            self._copy(turn, fx.Uint32(turn), skip=masked and turn == 0)
        for loader, registers in zip(by_hand, fetched, strict=True):
            loader.stash(registers, first, zero, masked)
        return [] if self.steps.is_single else [loader.fetch(self.steps.at(1)) for loader in self.holders]

    def _refill(self, held: Sequence[Any], turn: Value, slot: Value) -> list[Any]:
        if self.stages == 1:
            fx.barrier()
        refilled = []
        for loader, registers in zip(self.holders, held, strict=True):
            loader.stash(registers, self.steps.at(turn + 1), slot)
            refilled.append(loader.fetch(self.steps.at(turn + 2)))
        return refilled

    def _copy(self, turn: Value, slot: Value, skip: bool = False) -> None:
        for copier in () if skip else self.copiers:
            copier.copy(self.steps.at(turn), slot)
        for copier in self.copiers[:1]:
            copier.commit()

    def _arrive(self, pending: int) -> None:
        """Waits until every thread has filled the next slot."""
        self._wait(pending)
        self.barrier()

    def _wait(self, pending: int, groups: int = 1) -> None:
        """Leaves the copies of `pending` steps in flight, each of which is so many `groups`."""
        for copier in self.copiers[:1]:
            copier.wait(pending * groups, pending * sum(len(each.pieces) for each in self.copiers))

    def _moved(self, slot: Value, by: int) -> Value:
        if self.stages <= 2:
            return slot ^ 1 if self.stages == 2 else fx.Uint32(0)
        end, other = (self.stages - 1, 0) if by > 0 else (0, self.stages - 1)
        return fx.where(slot == end, fx.Uint32(other), slot + 1 if by > 0 else slot - 1)


def in_turn(multiplier: Multiplier, sums: Any, slot: Value) -> Any:
    for number in range(multiplier.slices):
        sums = multiplier.multiply(sums, multiplier.read(slot, number))
    return sums
