"""How one wave multiplies own rows in registers by a tile in shared memory, on MFMA, WMMA, `mma.sync` or FMAs.

A wave's lanes are `lines` x `groups`. The lanes of a line share some own rows, and take runs of their columns in turn.
Both operands are dealt along the depth in the same way, so its order is free, and a lane takes 16 bytes at a time.
The order of a tile's lines is free too. It is chosen so that results are dealt like operands, and weights can
therefore be multiplied where they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.rows import FragmentRows, Strip, span
from flydsl.blocks.attention.tiling import Spot
from flydsl.blocks.memory.access import Value, join

Reader = Callable[
    [int, int, Value, Value], Value
]  # a tile's vector for a call, a chunk of the depth, a line and a group

# What each group's lines are XORed with in shared memory, so that neither reads nor writes meet in a bank.
# The keys are the lines that span the banks, and the groups.
_SWIZZLES = {(8, 4): 0x6420, (16, 4): 0x84C0, (8, 2): 0x40, (16, 2): 0x80}


def _operation(dtype: Any) -> Any:
    """None where only the vector units multiply exactly."""
    target = fx.current_target()
    depth = 32 if target.isa in ("gfx950", "gfx1250") else 16
    if target.matrix == "mfma":
        return fx.rocdl.MFMA(16, 16, 4 if dtype.width == 32 else depth, dtype)
    if dtype.width == 32:
        return None
    return fx.rocdl.WMMA(16, 16, depth, dtype) if target.matrix == "wmma" else fx.nvvm.MmaSync(16, 8, 16, dtype)


class Wave:
    """For `rows` own rows. One call takes `lines` lines of the tile, and gives each lane `results` columns."""

    def __init__(self, dtype: Any, rows: int) -> None:
        target, self.dtype, self.operation = fx.current_target(), dtype, _operation(dtype)
        self.size, self.width = target.wave, 128 // dtype.width
        # AMD's results run across the lanes along B, and NVIDIA's along A.
        self.own_is_b = target.vendor == "amd" and self.operation is not None
        self.lines = 16 if self.own_is_b else 8
        self.groups = self.size // self.lines
        self.results, self.chunk = self.lines // self.groups, self.groups * self.width
        self.is_doubled = self.own_is_b and target.isa == "gfx1100"  # each group needs the others' operands too
        self.together = 1 if self.own_is_b or self.operation is None else 2  # a thread's rows in one call
        self.rows = rows // self.lines
        self._swizzle = _SWIZZLES[min(target.banks // 4, self.lines), self.groups]
        self.lane = fx.Uint32(fx.lane_id())
        self.line, self.group = divmod(self.lane, self.lines)[::-1] if self.own_is_b else divmod(self.lane, self.groups)

    def fragment_rows(self, first_row: Value) -> FragmentRows:
        rows = [first_row + self.line + k * self.lines for k in range(self.rows)]
        return FragmentRows(rows, self.group, self.groups, self.lines if self.own_is_b else 1)

    def position(self, call: Value, line: Value, run: int) -> Value:
        """The tile's row that a call takes as this line, if results are to come in runs of `run`."""
        calls = run // self.results
        if self.is_doubled:  # its groups get every other line
            line = line % self.groups * self.results + line // self.groups
        return (call // calls * self.lines + line) * calls + call % calls

    def offset(self, call: Value, chunk: Value, chunks: int, line: Value, group: Value) -> Value:
        """Where a lane's vector lies in a tile, in elements."""
        slot = group * self.lines + (line ^ fx.Uint32(self._swizzle) >> group * 4 & 15)
        return (slot + (call * chunks + chunk) * self.size) * self.width

    def accumulators(self, columns: int) -> Any:
        shape = (self.results * self.together, columns // self.lines, self.rows // self.together)
        sums = fx.make_rmem_tensor(fx.make_layout(shape), fx.Float32)
        sums.fill(0)
        return sums

    def row(self, sums: Any, row: int, run: int) -> Any:
        """One row of accumulators, in the order of its columns."""
        (values, calls, _), each = sums.shape.unpack(), run // self.results
        layout = fx.make_layout((each, self.results, calls // each), (values, 1, values * each))
        first = row // self.together * values * calls + row % self.together * self.results
        return fx.make_view(fx.get_iter(sums) + first, layout)

    def call(self, sums: Any, row: int, call: int) -> Any:
        """The accumulators of one MFMA."""
        return span(sums, (row * sums.shape.unpack()[1] + call) * self.results, self.results)

    def vector(self, sums: Any, row: int, run: int) -> Value:
        return join(list(self.row(sums, row, run).load()))

    def own_rows(self, spots: Sequence[Spot], matrix: Matrix) -> Strip:
        vectors = [spots[0].feature.dtype(self.group + k) for k in range(0, matrix.padded // self.width, self.groups)]
        words = ([word for k in vectors for word in matrix.fetch(at, k).bitcast(fx.Int32)] for at in spots)
        return [join(row).bitcast(self.dtype) for row in words]

    def operand(self, row: Value) -> Value:
        """A row of own elements, as `multiply` wants it."""
        if not self.is_doubled:
            return row
        words = row.bitcast(fx.Int32)
        theirs = fx.shuffle_xor(words, self.lines, self.size)
        low, high = fx.where(self.group == 0, words, theirs), fx.where(self.group == 0, theirs, words)
        order = [k + e + half for k in range(0, len(words), 4) for half in (0, len(words)) for e in range(4)]
        return low.shuffle(high, order).bitcast(self.dtype)

    def multiply(self, sums: Any, own: Strip, read: Reader, is_raw: bool = False) -> None:
        """Adds the products of the own rows with each row of the tile. Raw rows become operands a piece at a time."""
        if self.operation is None:
            self._by_fma(sums, own, read)
            return
        atom, (values, calls, repeats) = fx.make_mma_atom(self.operation), sums.shape.unpack()
        groups = [fx.Uint32(k) for k in range(self.groups)] if self.is_doubled else [self.group]
        elements = len(own[0]) * (len(groups) if is_raw else 1)
        places = [(chunk, group) for chunk in range(elements // self.width // len(groups)) for group in groups]
        depth = self.operation.k // self.groups * len(groups)  # of one lane in one call
        length = max(depth, self.width)
        swapped = fx.make_view(fx.get_iter(sums), fx.make_layout((values, repeats, calls), (1, values * calls, values)))
        for first in range(0, elements, length):
            taken = places[first // self.width : (first + length) // self.width]
            other = fx.make_rmem_tensor(fx.make_layout((depth, calls, length // depth), (1, length, depth)), self.dtype)
            for call in range(calls):
                for k, (chunk, group) in enumerate(taken):
                    vector = read(call, chunk, self.line, group)
                    span(other, call * length + k * self.width, self.width).store(vector)
            if is_raw and self.is_doubled:
                pieces = [self.operand(row[first // len(groups) : (first + length) // len(groups)]) for row in own]
                mine = self._fragment(pieces, 0, length, depth)
            else:
                mine = self._fragment(own, first, length, depth)
            if self.own_is_b:
                fx.gemm(atom, sums, other, mine, sums, traversal_order=fx.GemmTraversalOrder.NMK)
            else:
                fx.gemm(atom, swapped, mine, other, swapped, traversal_order=fx.GemmTraversalOrder.MNK)
            if is_raw and self.is_doubled:
                fx.rocdl.sched_barrier(0)  # or LLVM would make all the pieces first

    def _fragment(self, own: Strip, first: int, length: int, depth: int) -> Any:
        """`mma.sync` takes a pair of elements from each of two rows in turn."""
        shape = (depth * self.together, self.rows // self.together, length // depth)
        packed = depth // self.together
        elements = [
            own[row + half][start + e]
            for step in range(first, first + length, depth)
            for row in range(0, self.rows, self.together)
            for start in range(step, step + depth, packed)
            for half in range(self.together)
            for e in range(packed)
        ]
        fragment = fx.make_rmem_tensor(fx.make_layout(shape), self.dtype)
        span(fragment, 0, len(elements)).store(fx.Vector.from_elements(elements))
        return fragment

    def _by_fma(self, sums: Any, own: Sequence[Value], read: Reader) -> None:
        calls, chunks = sums.shape.unpack()[1], len(own[0]) // self.width
        rows = [span(sums, k * calls * self.results, calls * self.results) for k in range(self.rows)]
        totals = [row.load() for row in rows]
        for chunk in range(chunks):
            for group in range(self.groups):
                vectors = [
                    read(call, chunk, self.group * self.results + k, fx.Uint32(group))
                    for call in range(calls)
                    for k in range(self.results)
                ]
                for e in range(self.width):
                    theirs = join([vector[e] for vector in vectors])
                    for k, row in enumerate(own):
                        mine = fx.shuffle_idx(row[chunk * self.width + e], group, self.groups)
                        totals[k] = fx.fma(theirs, mine, totals[k])
        for row, total in zip(rows, totals, strict=True):
            row.store(total)
