"""Orders a thread's expressions as statements, and moves what a loop does not change out of it.

Loads stream through memory order a little ahead of their use, and each operation follows the last load that it needs.
A window's partial results then stay in registers rather than all its inputs, which keeps a large box from spilling.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from flydsl.schedule.ir.scalar import Expr, Part
from flydsl.schedule.ir.tiles import Fetch, Loop, Statement

BYTES_AHEAD = 128  # that a thread has asked for and not yet used


class Ordering:
    """`ranks` sort the loads that stream. Any other is made where it is first needed, as a filter's weights are."""

    def __init__(self, ranks: Mapping[Fetch, Any]) -> None:
        self.ranks = ranks
        self._invariant: dict[Loop, list[Expr]] = {}

    def needs(self, expr: Expr) -> Sequence[Expr]:
        return self._invariant[expr] if isinstance(expr, Loop) else expr.operands

    def close(self, loop: Loop, effects: Sequence[Expr] = ()) -> None:
        """Fills the loop's body with what changes from step to step."""
        roots, name = [*effects, *loop.following], loop.counter.name

        def varies(expr: Expr) -> bool:
            return name in expr.free or expr in effects

        inside = self.walk(roots, varies)
        wanted = [*loop.initial, *(need for expr in inside for need in self.needs(expr)), *roots]
        self._invariant[loop] = [expr for expr in dict.fromkeys(wanted) if not varies(expr)]
        loop.body = self.statements(roots, varies, loop.carried)

    def walk(self, roots: Iterable[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
        """The wanted expressions that the roots need, each after its own needs."""
        order: dict[Expr, None] = {}
        stack = [root for root in reversed(list(roots)) if wanted(root)]
        while stack:
            if isinstance(expr := stack[-1], Loop) and expr not in self._invariant:
                self.close(expr)
            if waiting := [need for need in self.needs(expr) if need not in order and wanted(need)]:
                stack += reversed(waiting)
            else:
                order[stack.pop()] = None
        return list(order)

    def statements(
        self, roots: Sequence[Expr], wanted: Callable[[Expr], bool] = lambda _: True, given: Collection[Expr] = ()
    ) -> list[Statement]:
        everything = self.walk(roots, wanted)
        loads = sorted((e for e in everything if isinstance(e, Fetch) and e in self.ranks), key=self.ranks.__getitem__)
        time: dict[Expr, int] = {load: k for k, load in enumerate(loads)}
        ready = defaultdict(list)
        for expr in everything:
            if expr not in time:
                time[expr] = max((time.get(need, -1) for need in self.needs(expr)), default=-1)
                ready[time[expr]].append(expr)

        done: dict[Expr, None] = dict.fromkeys(given)

        def emit(exprs: Iterable[Expr]) -> None:
            done.update(dict.fromkeys(self.walk(exprs, lambda e: e not in done and wanted(e))))

        issued = ahead = 0
        for k, load in enumerate(loads):
            while issued < len(loads) and ahead < BYTES_AHEAD:
                emit([loads[issued]])
                ahead, issued = ahead + _held_bytes(loads[issued]), issued + 1
            emit(ready[k])
            ahead -= _held_bytes(load)
        emit(roots)
        return [expr for expr in done if expr not in given]


def _held_bytes(load: Fetch) -> int:
    return max(load.width * load.dtype.itemsize, 4)


def narrow_loads(parts: Iterable[Part]) -> None:
    """Cuts each load down to the aligned piece that holds the elements in use, such as one element of a halo."""
    used = defaultdict(list)
    for part in parts:
        if isinstance(load := part.operands[0], Fetch):
            used[load].append(part)
    for load, mine in used.items():
        first, last = min(part.position for part in mine), max(part.position for part in mine)
        load.width = 1 << (first ^ last).bit_length()
        start = first - first % load.width
        load.indices = (load.indices[0] + start,)
        for part in mine:
            part.position -= start
