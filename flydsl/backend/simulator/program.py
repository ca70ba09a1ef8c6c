"""A translated kernel: blocks of steps over numbered slots, laid out in source order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flydsl.backend.simulator.values import Type
from flydsl.errors import Location
from flydsl.isa.meaning import Array

# Gives the origins of a result from the result and the operands, some of which are tainted.
TaintRule = Callable[[Array, Sequence[Array]], Array]


class Allocation(NamedTuple):
    """A part of a block's shared memory or of a thread's private memory. Dynamic shared memory has no `end`."""

    space: int
    start: int
    end: int | None


# What a pointer was derived from: the number of a parameter, or an allocation. It may not stray from there.
Root = int | Allocation | None


@dataclass(slots=True)
class Step:
    """A pure step has a `rule`, and is `output = function(*inputs)`.

    Any other is `outputs = function(lanes, *inputs)`, and looks after tainted values itself.
    """

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    rule: TaintRule | None = None
    site: int = 0  # indexes Program.sites
    name: str = ""
    types: tuple[Type, ...] = ()
    roots: tuple[Root, ...] = ()
    dead: Sequence[int] = ()  # slots that nothing reads after this step


@dataclass(slots=True)
class Block:
    """With no successor, lanes exit. With two, `condition` sends them to the first or the second."""

    steps: list[Step] = field(default_factory=list)
    successors: tuple[int, ...] = ()
    condition: int = -1
    site: int = 0
    wait: Step | None = None  # gives the lanes that may enter
    ends_turn: bool = False  # of a while loop, which may be waiting for other threads
    live: Sequence[int] = ()  # slots that matter on entry


@dataclass
class Program:
    blocks: list[Block]
    slots: list[Array]  # as at the start: constants, and None elsewhere
    parameters: list[tuple[int, Type]]
    sites: list[Location | None]
    static_shared: int
    dynamic_shared_start: int
    private_bytes: int


def find_lifetimes(program: Program) -> None:
    """Fills in `live` and `dead`. Freeing arrays early keeps a batch in the cache, and makes merges cheap."""
    constants = {slot for slot, value in enumerate(program.slots) if value is not None}
    reads, writes = [], []
    for block in program.blocks:
        read = {block.condition} - {-1}
        written: set[int] = set()
        for step in reversed([block.wait, *block.steps] if block.wait else block.steps):
            read.difference_update(step.outputs)
            read.update(step.inputs)
            written.update(step.outputs)
        reads.append(read - constants)
        writes.append(written)

    live: list[set[int]] = [set() for _ in program.blocks]
    changed = True
    while changed:
        changed = False
        for number in reversed(range(len(live))):
            after = set().union(*(live[successor] for successor in program.blocks[number].successors))
            before = reads[number] | (after - writes[number])
            changed |= len(before) != len(live[number])
            live[number] = before

    for block, before in zip(program.blocks, live, strict=True):
        block.live = tuple(before)
        needed = {block.condition}.union(*(live[successor] for successor in block.successors))
        for step in reversed(block.steps):
            step.dead = [slot for slot in step.inputs + step.outputs if slot not in needed and slot not in constants]
            needed.difference_update(step.outputs)
            needed.update(step.inputs)
