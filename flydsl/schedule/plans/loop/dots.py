"""A dot of two tiles, on the matrix units or by FMAs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Node, Value
from flydsl.schedule.ir.guards import in_bounds, together
from flydsl.schedule.ir.index import ZERO, Index, Variable, dot, variable
from flydsl.schedule.ir.recurrence import FetchMatrices, Instruction, MultiplyAdd
from flydsl.schedule.ir.scalar import Expr, Part, in_order
from flydsl.schedule.ir.tiles import Carried, Loop, SharedTile
from flydsl.schedule.plans.loop.block import Block
from flydsl.schedule.plans.loop.layouts import OF_DOT, Coordinates, Layout, log2, number, spread, vector_width
from flydsl.targets import Target

SIDE = 16  # the rows and the columns of a fragment
FEWEST_TERMS = 8  # a shorter sum is not padded for the matrix units

Fragment = list[tuple[Index, Index]]  # a lane's elements, each as its row and its column or term


@dataclass(frozen=True)
class Atom:
    """What a wave multiplies at once: fragments of 16 x `depth` and of 16 x `depth`, into 16 x 16 sums.

    The sums lie like the first 16 terms of `a`, so one dot's result is the next one's operand where it is. Each of
    `calls` lists the elements of a, of b and of the sums that one instruction takes.
    """

    instruction: Instruction
    depth: int
    a: Fragment
    b: Fragment
    sums: Fragment
    calls: list[tuple[range, range, range]]


def atom_for(dtype: DType, terms: int, target: Target) -> Atom | None:
    is_half = dtype in (dtypes.float16, dtypes.bfloat16)
    if terms < FEWEST_TERMS:
        return None
    if target.vendor == "nvidia" and is_half:
        row, pair = number((2, 3, 4)), number((0, 1)) * 2
        a = [(row + down, pair + across + e) for across in (0, 8) for down in (0, 8) for e in (0, 1)]
        b = [(row + down, pair + across + e) for down in (0, 8) for across in (0, 8) for e in (0, 1)]
        calls = [(range(8), range(k, k + 4), range(k, k + 4)) for k in (0, 4)]
        return Atom(Instruction("nvvm.MmaSync", (16, 8, 16), dtype), 16, a, b, a, calls)
    if target.matrix == "mfma" and (is_half or dtype == dtypes.float32):
        # Both operands are dealt along the terms in the same way, so the order of the terms is free.
        depth = 32 if is_half and target.isa == "gfx950" and terms % 32 == 0 else 16
        a = [(number(range(4)), number((4, 5)) * 4 + across + e) for across in range(0, depth, 16) for e in range(4)]
        each = len(a) if is_half else 1
        calls = [(range(k, k + each), range(k, k + each), range(4)) for k in range(0, len(a), each)]
        return Atom(Instruction("rocdl.MFMA", (16, 16, 4 * each), dtype), depth, a, a, a[:4], calls)
    return None


def wave_bits(shape: Sequence[int], waves: int) -> tuple[int, int, int]:
    """The bits of a wave's number that go to the batch, the rows and the columns. Whole rows can stay in registers."""
    left, taken = log2(waves), {}
    for axis, unit in ((0, 1), (1, SIDE), (2, SIDE)):
        count = -(-shape[axis] // unit)
        taken[axis] = min(left, log2(count & -count) if axis < 2 and shape[2] > SIDE else log2(count))
        left -= taken[axis]
    return taken[0], taken[1], taken[2]


class MatrixDot:
    def __init__(self, block: Block, node: Node, atom: Atom) -> None:
        self.block, self.node, self.atom = block, node, atom
        self.shape, first = block.shape(node.results[0]), log2(block.target.wave)
        self.starts: list[list[Index]] = []  # of a wave's fragments, along each axis
        shares = wave_bits(self.shape, block.threads // block.target.wave)
        for extent, unit, bits in zip(self.shape, (1, SIDE, SIDE), shares, strict=True):
            each = -(-extent // (unit << bits))
            self.starts.append([(number(range(first, first + bits)) * each + k) * unit for k in range(each)])
            first += bits
        fragments = itertools.product(*self.starts)
        self.points = [(batch, m + row, n + col) for batch, m, n in fragments for row, col in atom.sums]
        pairs = sorted(self.points, key=lambda at: [c.constant for c in at])
        self.layout = Layout.of(pairs, self.shape, OF_DOT)

    def build(self) -> dict[Coordinates, Expr]:
        (a, b), (batches, rows, columns), atom = self.node.operands, self.starts, self.atom
        sums: dict[Coordinates, Expr] = dict.fromkeys(self.points, self.block.number(0.0, dtypes.float32))
        read_a, read_b = self._reader(a, atom.a), self._reader(b, atom.b)
        self.order: list[Expr] = []
        for batch, k in itertools.product(batches, range(0, self.block.shape(a)[2], atom.depth)):
            lefts = [read_a(batch, m, k) for m in rows]
            for n in columns:
                right = read_b(batch, n, k)
                for m, left in zip(rows, lefts, strict=True):
                    places = [(batch, m + row, n + col) for row, col in atom.sums]
                    for of_a, of_b, of_sums in atom.calls:
                        mine = [places[e] for e in of_sums]
                        call = self._call([left[e] for e in of_a], [right[e] for e in of_b], [sums[at] for at in mine])
                        sums |= {at: Part(dtype=call.dtype, operands=(call,), position=e) for e, at in enumerate(mine)}
        return sums

    def _call(self, a: list[Expr], b: list[Expr], sums: list[Expr]) -> Expr:
        """An MFMA's results run along its first operand, so that is our second."""
        a, b = (b, a) if self.block.target.vendor == "amd" else (a, b)
        fields = {"instruction": self.atom.instruction, "counts": (len(a), len(b))}
        self.order.append(MultiplyAdd(dtype=dtypes.float32, operands=(*a, *b, *sums), **fields))  # type: ignore[arg-type]
        return self.order[-1]

    def _reader(self, operand: Value, fragment: Fragment) -> Callable[[Index, Index, int], list[Expr]]:
        block, shape, zero = self.block, self.block.shape(operand), self.block.number(0.0, operand.dtype)
        base, locate = block.behind_views(operand)

        def from_registers(points: Sequence[Coordinates]) -> list[Expr] | None:
            masks = [None if (g := in_bounds(at, shape)) is None else together(g, ()) for at in points]
            pairs, layout = list(zip(points, masks, strict=True)), block.layouts.get(base)
            is_held = layout and all(g is None or layout.find(locate(at), g) for at, g in pairs)
            if not is_held and base.node.op != "constant":
                return None
            return [zero if g is None else block.select(g, block.evaluate(operand, at, g), zero) for at, g in pairs]

        def read(batch: Index, first: Index, k: int) -> list[Expr]:
            points = [(batch, first + row, term + k) for row, term in fragment]
            if held := from_registers(points):
                return held
            tile = block.tile_of(base)

            def offset(at: Coordinates) -> Index:
                return dot(locate(at), tile.strides)

            if loads := self._matrices(tile, shape, offset, (batch, first, ZERO + k), fragment):
                return [Part(dtype=x.dtype, operands=(x,), position=e) for x in loads for e in range(x.width)]
            pairs = ((at, in_bounds(at, shape)) for at in points)
            return [zero if g is None else block.accesses.load(tile, offset(at), g, self) for at, g in pairs]

        return read

    def _matrices(
        self,
        tile: SharedTile,
        shape: Sequence[int],
        offset: Callable[[Coordinates], Index],
        corner: Coordinates,
        fragment: Fragment,
    ) -> list[FetchMatrices]:
        """The loads that a wave makes together for a fragment, if the target has any that fit.

        Rows past the end repeat earlier ones, since their results are not used.
        """
        (batch, first, k), target = corner, self.block.target

        def load(row: Index, term: Index, width: int, transposed: bool) -> FetchMatrices | None:
            along = variable("along", width)
            row, term = (row + along, term) if transposed else (row, term + along)
            start = offset((batch % shape[0], (first + row) % shape[1], k + term)) - along
            if any(v.name == "along" for v in start.variables) or start.multiple_of % width:
                return None
            return FetchMatrices(dtype=tile.dtype, indices=(start,), memory=tile, width=width, transposed=transposed)

        loads: list[FetchMatrices | None] = []
        if target.vendor == "nvidia":
            # Lanes 8j to 8j + 7 name the lines of matrix j, whose elements a fragment has at 2j and 2j + 1.
            down, across = (
                number((3,)) * (fragment[2][side] - fragment[0][side]).constant
                + number((4,)) * (fragment[4][side] - fragment[0][side]).constant
                for side in (0, 1)
            )
            line = number((0, 1, 2))
            loads = [load(down + line, across, 8, False) or load(down, across + line, 8, True)]
        elif target.isa == "gfx950" and tile.dtype.bits == 16:
            # Sixteen lanes name four terms of sixteen rows, in runs of four rows, and each gets the terms of one row.
            terms = (number((2, 3, 4, 5)) + start for start in range(0, self.atom.depth, SIDE))
            loads = [load(number((0, 1)) * 4, term, 4, True) for term in terms]
        return list(filter(None, loads)) if all(loads) and k.constant + self.atom.depth <= shape[2] else []


class VectorDot:
    """Both operands lie in shared memory, and a thread adds to a small rectangle of sums in a loop over the terms."""

    def __init__(self, block: Block, node: Node) -> None:
        self.block, self.node = block, node
        shape, bits = block.shape(node.results[0]), log2(block.threads)
        fastest = next((extent for extent in reversed(shape) if extent > 1), 1)
        width = vector_width(fastest, math.prod(shape) // block.threads, longest=4)
        self.layout = Layout.of(spread(shape, range(3), range(bits), width, first_most=4), shape, OF_DOT)

    def build(self) -> dict[Coordinates, Expr]:
        block, points, dtype = self.block, self.layout.points, self.node.results[0].dtype
        terms = block.shape(self.node.operands[0])[2]
        unrolled = terms if terms * len(points) <= 64 else math.gcd(terms, 4)
        counter = Variable(f"term_of_{self.node.results[0].name}", terms // unrolled)
        zero = block.number(0, dtype)
        carried = [Carried(dtype=dtype, counter=counter.name) for _ in points]
        sums: list[Expr] = [*carried] if unrolled < terms else [zero] * len(points)
        read_a, read_b = map(self._reader, self.node.operands)
        for k in (variable(counter.name, counter.extent) * unrolled + e for e in range(unrolled)):
            for j, ((batch, m, n), _) in enumerate(points):
                a, b = read_a((batch, m, k)), read_b((batch, n, k))
                product = (block.apply("fma", a, b, sums[j]),) if dtype.is_float else ()
                (sums[j],) = product or (block.apply("add", block.apply("mul", a, b), sums[j]),)
        if unrolled < terms:
            initial = [zero] * len(points)
            loop = Loop(
                dtype=dtype, operands=(zero,), counter=counter, carried=carried, initial=initial, following=sums
            )
            sums = [Part(dtype=dtype, operands=(loop,), position=j) for j in range(len(points))]
        self.order = [loop, *sums] if unrolled < terms else sums
        return {at: total for (at, _), total in zip(points, sums, strict=True)}

    def _reader(self, operand: Value) -> Callable[[Coordinates], Expr]:
        block, dtype, shape = self.block, self.node.results[0].dtype, self.block.shape(operand)
        base, locate = block.behind_views(operand)
        tile = block.tile_of(base)

        def read(at: Coordinates) -> Expr:
            inside = tuple(c % extent for c, extent in zip(at, shape, strict=True))
            element = block.accesses.load(tile, dot(locate(inside), tile.strides), (), self)
            return element if element.dtype == dtype else block.apply("cast", element, dtype=dtype)

        return read


def dot_of(block: Block, node: Node) -> MatrixDot | VectorDot:
    a, b = node.operands
    atom = atom_for(a.dtype, block.shape(a)[2], block.target) if a.dtype == b.dtype else None
    return MatrixDot(block, node, atom) if atom else VectorDot(block, node)


def loop_order(loop: Loop) -> list[Expr]:
    """What a loop over terms computes, whether or not it changes from term to term."""
    return [expr for expr in in_order(loop.following) if expr not in loop.carried]
