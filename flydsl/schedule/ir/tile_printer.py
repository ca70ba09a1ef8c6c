"""Tile programs as text: the loops, the memory traffic and the barriers, with the arithmetic between them counted."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from flydsl.schedule.ir.index import Variable
from flydsl.schedule.ir.scalar import Apply
from flydsl.schedule.ir.tiles import Barrier, Fetch, Loop, Shuffle, Statement, Threads, TileProgram, Write


def format_tiles(program: TileProgram) -> str:
    lines = [f"{program.blocks} blocks of {program.threads} threads{_over(program.variables)}:"]
    for tile, start in program.places.items():
        ring = "" if tile.ring is None else f", a ring along axis {tile.ring}"
        lines.append(f"  shared {tile.name}: {tile.dtype}{list(tile.extents)} at {start}{ring}")
    return "\n".join([*lines, *_block(program.body)])


def _over(variables: Sequence[Variable]) -> str:
    return " over " * bool(variables) + ", ".join(f"{v.name} < {v.extent}" for v in variables)


def _block(body: Sequence[Statement]) -> Iterator[str]:
    for is_control, run in itertools.groupby(body, lambda statement: isinstance(statement, Barrier | Threads | Loop)):
        each = list(run)
        lines = (line for statement in each for line in _control(statement)) if is_control else _counted(each)
        yield from (f"  {line}" for line in lines)


def _control(statement: Statement) -> Iterator[str]:
    if isinstance(statement, Threads):
        halo = f", with halos of {statement.halo} lanes" if statement.halo else ""
        yield f"threads{_over(statement.variables)}{halo}:"
    elif isinstance(statement, Loop):
        carrying = f", carrying {len(statement.carried)} values" * bool(statement.carried)
        yield f"loop{_over([statement.counter])}{carrying}:"
    else:
        yield "barrier"
        return
    yield from _block(statement.body)


def _counted(run: Sequence[Statement]) -> Iterator[str]:
    def accesses(kind: type[Fetch] | type[Write], verb: str) -> Iterator[str]:
        found = Counter((each.memory.name, each.width) for each in run if isinstance(each, kind))
        return (f"{verb} {name}: {count} x {width}" for (name, width), count in found.items())

    yield from accesses(Fetch, "load")
    work = Counter(
        each.function if isinstance(each, Apply) else "shuffle" for each in run if isinstance(each, Apply | Shuffle)
    )
    if work:
        yield "compute " + ", ".join(f"{count} {name}" for name, count in work.items())
    yield from accesses(Write, "write")
