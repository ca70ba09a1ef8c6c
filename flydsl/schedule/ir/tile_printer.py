"""Tile programs as text: the loops, the memory traffic and the barriers, with the arithmetic between them counted."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from flydsl.schedule.ir.index import Variable
from flydsl.schedule.ir.scalar import Apply, Expr, Load, Prefix, Reduction
from flydsl.schedule.ir.tile_ops import (
    Accumulate,
    Compute,
    Distribute,
    Keep,
    Prefetch,
    Privatize,
    ScanRows,
    StoreRows,
    TileLoop,
    TileStatement,
)
from flydsl.schedule.ir.tiles import Barrier, Fetch, Loop, Shuffle, Statement, Threads, TileProgram, Write

_CONTROL = Barrier | Threads | Loop | TileStatement


def format_tiles(program: TileProgram) -> str:
    lines = [f"{program.blocks} blocks of {program.threads} threads{_over(program.variables)}:"]
    for tile, start in program.places.items():
        ring = "" if tile.ring is None else f", a ring along axis {tile.ring}"
        lines.append(f"  shared {tile.name}: {tile.dtype}{list(tile.extents)} at {start}{ring}")
    return "\n".join([*lines, *_block(program.body)])


def _over(variables: Sequence[Variable]) -> str:
    return " over " * bool(variables) + ", ".join(f"{v.name} < {v.extent}" for v in variables)


def _block(body: Sequence[Statement]) -> Iterator[str]:
    for is_control, run in itertools.groupby(body, lambda statement: isinstance(statement, _CONTROL)):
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
        yield "barrier" if isinstance(statement, Barrier) else _whole_tile(statement)
    yield from _block(getattr(statement, "body", ()))


def _whole_tile(statement: Statement) -> str:
    match statement:
        case Distribute(layout=layout, blocks=blocks):
            return f"{blocks} tiles of {layout.describe()}:"
        case TileLoop(kind=kind, steps=steps, carried=carried, ahead=ahead):
            carrying = f", carrying {_named([e for state in carried for e in state])}" * bool(carried)
            return f"{kind} loop of {steps} steps{carrying}{f', loading {_named(ahead)} ahead' * bool(ahead)}:"
        case Privatize(store=store, copies=copies):
            return f"with {copies} copies of {store.buffer.name} in shared memory:"
        case Keep(values=values, memory=memory):
            return f"keep {_named(values)} in {'shared memory' if memory == 'shared' else memory}"
        case Prefetch(loads=loads, distance=distance):
            return f"prefetch {_named(loads)}, {distance} blocks ahead"
        case Compute(stores=stores, reductions=reductions, scope=scope):
            parts = [f"write {', '.join(store.buffer.name for store in stores)}"] * bool(stores)
            return "; ".join(parts + [f"reduce {_named(reductions)} over the {scope}"] * bool(reductions))
        case ScanRows(scans=scans, carry=carry):
            return f"scan {_named(scans)}{f', with a carry from the {carry}' * bool(carry)}"
        case Accumulate(sums=sums):
            return f"accumulate {_named(sums)}"
    assert isinstance(statement, StoreRows)
    return f"write {', '.join(store.buffer.name for store in statement.stores)}, once a row"


def _named(values: Sequence[Expr]) -> str:
    def name(value: Expr) -> str:
        if isinstance(value, Reduction | Prefix):
            return value.combiner.builtin or getattr(value.combiner, "name", "combine")
        return value.buffer.name if isinstance(value, Load) else getattr(value, "family", "a computed value")

    return ", ".join(value.label or name(value) for value in values)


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
