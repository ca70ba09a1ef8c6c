"""An epilogue that is too long to unroll: a loop takes a warp's sums one piece at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue, Patch
from flydsl.blocks.memory.access import Value, choose, join
from flydsl.blocks.reduce.reducers import State


class _Tile(NamedTuple):
    """The arguments of `patch`, and the first piece, whose inputs are on their way."""

    batch: Value
    split: Value
    bands: Sequence[Value]
    number: Value
    fill: Value
    first: Patch

    def prefetch(self, freed: int = 0) -> None:
        """A piece has few inputs, and has asked for them all."""


class LoopedEpilogue(FragmentEpilogue):
    """For tiles of `pieces` times `bn` columns. Each turn of its loop finishes `bn` columns of one band.

    The code then fits the instruction cache, and the assembler cannot start more elements than the registers hold.
    Each turn loads the inputs of the next one.
    """

    def __init__(self, *arguments: Any, pieces: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.pieces = pieces

    def ask(self, batch: Value, bands: Sequence[Value], tile: Value) -> None:
        for piece in range(self.pieces):
            super().ask(batch, bands, tile * self.pieces + piece)

    def patch(self, batch: Value, split: Value, bands: Sequence[Value], tile: Value, fill: Value = 0) -> Any:
        return _Tile(batch, split, bands, tile, fill, super().patch(batch, split, bands[:1], tile * self.pieces, fill))

    def _piece(self, tile: _Tile, turn: Value) -> Patch:
        band, piece = divmod(turn, self.pieces)
        row = _pick(band, [[first] for first in tile.bands])
        return super().patch(tile.batch, tile.split, row, tile.number * self.pieces + piece, tile.fill)

    def run(self, patch: Any, sums: Sequence[Sequence[Value]], states: Sequence[State], warp: Value) -> list[State]:
        count, turns = self.bn // 2, len(sums) * self.pieces
        starts = range(0, self.pieces * count, count)
        parts = [[x for vector in band for x in vector[first : first + count]] for band in sums for first in starts]

        def one(turn: Value, carried: Any) -> Any:
            ahead, states = carried
            now, following = self._piece(patch, turn), self._piece(patch, fx.min(turn + 1, turns - 1))
            now.ahead, elements = ahead, _pick(turn, parts)
            vectors = [join(elements[first : first + count]) for first in range(0, len(elements), count)]
            found = self.run_cells(now, self.cells_of([vectors]), self.start(1), warp)
            if along := self.epilogue.along_rows:
                states = [
                    choose(turn // self.pieces == row // 2, along.reducer.combine(state, found[row % 2]), state)
                    for row, state in enumerate(states)
                ]
            return following.ahead, states

        with self.reading(patch.fill):
            return list(fx.loop(fx.Uint32(0), turns, 1, one, (patch.first.ahead, list(states)), unroll=1)[1])


def _pick(number: Value, options: Sequence[list[Value]], first: int = 0) -> list[Value]:
    """Registers cannot be indexed, so it branches. `options` start at the number `first`."""
    if len(options) == 1:
        return options[0]
    half = len(options) // 2
    low, high = partial(_pick, number, options[:half], first), partial(_pick, number, options[half:], first + half)
    return list(fx.branch(number < first + half, low, high))
