"""The verifier of tile programs, and the rule by which they need barriers. A failure is a fault of flydsl's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from flydsl.errors import CompileError
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tiles import (
    LANE,
    POSITION,
    Barrier,
    Fetch,
    Loop,
    SharedTile,
    Shuffle,
    Statement,
    Threads,
    TileProgram,
    Write,
)


def _accesses(body: Sequence[Statement]) -> Iterator[tuple[SharedTile, bool]]:
    """The shared tiles that the statements touch, and whether they write."""
    for statement in body:
        if isinstance(statement, Loop | Threads):
            yield from _accesses(statement.body)
        elif isinstance(statement, Fetch | Write) and isinstance(statement.memory, SharedTile):
            yield statement.memory, isinstance(statement, Write)


class Hazards:
    """The accesses to shared memory since the last barrier."""

    def __init__(self, places: Mapping[SharedTile, int]) -> None:
        self._places = places
        self._open: set[tuple[SharedTile, bool]] = set()

    def _overlap(self, a: SharedTile, b: SharedTile) -> bool:
        first, second = self._places[a], self._places[b]
        return a.dtype == b.dtype and first < second + b.size and second < first + a.size

    def conflict(self, phase: Threads) -> bool:
        """Whether the phase reads what another thread may be writing, or writes what one may be using."""
        mine = set(_accesses(phase.body))
        return any((writes or wrote) and self._overlap(a, b) for a, writes in mine for b, wrote in self._open)

    def add(self, phase: Threads) -> None:
        self._open.update(_accesses(phase.body))

    def clear(self) -> None:
        self._open.clear()


def verify(program: TileProgram, wave: int) -> None:
    _Verifier(program, wave).block(program.body, {v.name for v in program.variables}, set(), None)


def _starts_inside(access: Fetch | Write, tile: SharedTile) -> bool:
    return 0 <= access.indices[0].evaluate({}) <= tile.size - access.width


class _Verifier:
    def __init__(self, program: TileProgram, wave: int) -> None:
        self.program, self.wave = program, wave
        self.hazards = Hazards(program.places)

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise CompileError(f"invalid tile program: {problem}")

    def block(self, body: Sequence[Statement], bound: set[str], known: set[Expr], threads: Threads | None) -> None:
        for statement in body:
            if isinstance(statement, Barrier):
                self.require(threads is None, "a barrier is inside a loop over threads")
                self.hazards.clear()
            elif isinstance(statement, Threads):
                self.require(threads is None, "loops over threads are nested")
                self.require(not self.hazards.conflict(statement), "a barrier is missing")
                self.hazards.add(statement)
                names = {v.name for v in statement.variables} | ({LANE, POSITION} if statement.halo else set())
                self.block(statement.body, bound | names, set(known), statement)
            elif isinstance(statement, Loop):
                self.loop(statement, bound, known, threads)
            elif isinstance(statement, Expr):
                self.expr(statement, bound, known, threads)

    def loop(self, loop: Loop, bound: set[str], known: set[Expr], threads: Threads | None) -> None:
        self.require(len(loop.carried) == len(loop.initial) == len(loop.following), "a carried value has no source")
        self.require(known.issuperset(loop.initial), "a loop starts from a value that is not yet computed")
        # Twice outside threads, since one step's accesses must not meet the next one's.
        for _ in range(1 if threads else 2):
            inner = known | set(loop.carried)
            self.block(loop.body, bound | {loop.counter.name}, inner, threads)
        self.require(inner.issuperset(loop.following), "a loop carries a value that it does not compute")
        known.add(loop)

    def expr(self, expr: Expr, bound: set[str], known: set[Expr], threads: Threads | None) -> None:
        self.require(known.issuperset(expr.operands), f"a {type(expr).__name__} comes before its operands")
        for index in expr.indices:
            self.require(all(v.name in bound for v in index.variables), f"{index} is outside its loop")
        if isinstance(expr, Shuffle):
            self.require(threads and threads.halo and abs(expr.distance) < self.wave, "a shuffle has no halo")
        if isinstance(expr, Fetch | Write) and isinstance(tile := expr.memory, SharedTile):
            self.require(tile in self.program.places, f"{tile.name} has no memory")
            is_masked = len(expr.operands) > (expr.width if isinstance(expr, Write) else 0)
            self.require(is_masked or _starts_inside(expr, tile), f"an access is outside {tile.name}")
        known.add(expr)
