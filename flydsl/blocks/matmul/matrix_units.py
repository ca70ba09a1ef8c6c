"""A product on the matrix instructions that take both operands from registers: MFMA, WMMA and `mma.sync`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue, Sharing, Sums
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.mma.fragments import MFMA_LINES, traded
from flydsl.blocks.mma.loaders import best_loader
from flydsl.blocks.mma.operands import Along, Operand
from flydsl.blocks.mma.pipeline import Phase, Pipeline
from flydsl.blocks.mma.staggered import Staggered
from flydsl.blocks.mma.staging import CHUNK_BITS, Staged
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.mma.window_loaders import window_loader

_HALF_TF32_ULP = 1 << 12


def mma_tile(
    tiling: Tiling,
    a: Operand,
    bs: Sequence[Operand],
    epilogue: Epilogue,
    *,
    operation: Any,
    warps: tuple[int, int],
    stages: int = 2,
    swizzle: tuple[bool, bool] = (True, True),
) -> None:
    """Multiplies `a` by the transpose of each of `bs`, in a block of `warps` along m and n.

    An operand of another dtype than the matrix `operation` takes is converted on its way to shared memory. On AMD the
    operation's first operand is `b`, because a lane then holds neighbouring columns of the result. The epilogue's width
    has to divide the length of such a run. On NVIDIA it may also be 4, if each warp has a multiple of 16 columns, and
    for a 16 x 16 MFMA with runs of 4 it may be 8, if each wave has a multiple of 32.
    """
    unit, operands = MatrixUnit(fx.make_mma_atom(operation), tiling.tile, warps, epilogue.width), [a, *bs]
    products = Products(unit, unit.staged(fx.SharedAllocator(), operands, stages, swizzle))

    def one_tile(place: Place) -> None:
        epilogue.run(tiling, place, unit.finished(multiplied(tiling, place, operands, products, stages)))

    tiling.for_each(one_tile)


def loader_for(operand: Operand, to: Staged, tiling: Tiling, place: Place, side: int, threads: int, stages: int) -> Any:
    kind = (window_loader if operand.images else best_loader)(operand, to, tiling, side, threads, stages)
    return kind(operand, to, tiling, place, side, threads)


def multiplied(tiling: Tiling, place: Place, operands: Sequence[Operand], products: Products, stages: int) -> Any:
    """The main loop of one tile. It returns the accumulators of each product."""
    unit, sides = products.unit, zip(operands, products.staged, products.sides, strict=True)
    threads = math.prod(unit.warps) * fx.num_warp_threads()
    loaders = [loader_for(operand, to, tiling, place, side, threads, stages) for operand, to, side in sides]
    staggers = tiling.tile[0] % (2 * unit.warps[0] * unit.extents[0]) == 0 and Staggered.suits(loaders)
    return (Staggered if staggers else Pipeline)(tiling, place, loaders, stages).run(products)


class MatrixUnit:
    """The tiled MMA of a block. A side is 0 for m and 1 for n; `role[side]` is the atom's axis for it.

    For an epilogue whose `width` is twice a lane's run of columns, two lanes trade runs of neighbouring fragments.
    """

    def __init__(self, atom: Any, tile: tuple[int, int, int], warps: tuple[int, int], width: int) -> None:
        self.atom, self.tile, self.warps, self.target = atom, tile, warps, fx.current_target()
        self.is_amd = self.target.vendor == "amd"
        is_short = not self.is_amd or atom.op.family == "xf32"
        self.is_tf32 = is_short and atom.op.operand(fx.MmaOperand.A).dtype is fx.Float32
        self.role = (1, 0) if self.is_amd else (0, 1)
        *self.extents, depth = atom.shape_mnk.unpack()
        self.depth, self.width = depth, width
        self.trades = width == 8 and self.target.matrix == "mfma" if self.is_amd else width == 4
        permutation: list[Any] = [None, None, None]
        if self.is_amd:
            self.depth, permutation[2] = self._contiguous_terms(depth)
        elif tile[1] % (2 * warps[1] * self.extents[1]) == 0:
            # A warp's fragments of B are neighbours in pairs, and `ldmatrix` reads a pair at once.
            permutation[1] = fx.make_layout((8, warps[1], 2), (1, 16, 8))
        self.pairs_b = permutation[1] is not None
        self.mma = fx.make_tiled_mma(atom, fx.make_layout((*self.ordered(warps), 1)), permutation)
        self.thread = fx.Uint32(fx.thread_idx.x)

    def _contiguous_terms(self, depth: int) -> tuple[int, Any]:
        """The depth of a slice, and an order of its terms in which those of each lane are whole chunks of memory."""
        layout, side = self.atom.layout_A_tv, self.extents[0]
        terms = [int(fx.crd2idx((0, value), layout)) // side for value in range(int(fx.size(layout[1])))]
        values = len(terms)
        run = sum(term == value for value, term in enumerate(terms))
        calls = math.gcd(max(CHUNK_BITS // (values * self.dtype(0).width), 1), self.tile[2] // depth)
        self.read_bits = min(values * calls * self.dtype(0).width, CHUNK_BITS)
        order = fx.make_layout((run, depth // values, values // run, calls), (1, values * calls, run, values))
        return depth * calls, order

    def paired(self, tile: Any, side: int, mode: int = 0) -> Any:
        """A tile in the order that the MMA takes one `mode` of it, so that fragments which trade are neighbours.

        As a permutation of the tiled MMA, this would split each lane's reads along K.
        """
        if not (self.is_amd and self.trades and side == 1):
            return tile
        pair, waves = 2 * MFMA_LINES, self.warps[1]
        shape = (MFMA_LINES, waves, 2, self.tile[1] // (pair * waves))
        order = fx.make_layout(shape, (1, pair, MFMA_LINES, pair * waves))
        return fx.composition(tile, tuple(order if k == mode else None for k in range(2)))

    def ordered(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        """From (m, n) to the atom's order, or back."""
        return pair[self.role[0]], pair[self.role[1]]

    def dtype(self, side: int) -> Any:
        return self.atom.op.operand(fx.MmaOperand(self.role[side])).dtype

    def staging_axis(self, operand: Operand, side: int) -> Along:
        """K, unless the target can transpose this type as it reads."""
        if self.warps[side] & (self.warps[side] - 1):
            return "cols"  # such a count of warps does not divide the strips in which lines are cut
        has_read = not self.is_amd or (self.target.isa == "gfx950" and self.extents[0] == 16 and self.depth == 32)
        widths = (16,) if self.is_amd else (16, 64)
        return operand.along if has_read and self.dtype(side).width in widths else "cols"

    def staged(
        self, allocator: Any, operands: Sequence[Operand], stages: int, swizzle: tuple[bool, bool] = (True, True)
    ) -> list[Staged]:
        """The shared memory of A and of each B."""
        found = []
        for operand, side in zip(operands, [0, *[1] * len(operands)], strict=False):
            shape, along = (self.tile[side], self.tile[2]), self.staging_axis(operand, side)
            found.append(Staged.swizzled(allocator, self.dtype(side), shape, stages, operand, along, swizzle[side]))
        return found

    def reader(self, side: int, along: Along) -> Any:
        """The tiled copy from shared memory to one side's fragments."""
        if not self.is_amd and self.dtype(side).width == 64:
            operation: Any = fx.UniversalCopy(64)
        elif not self.is_amd:
            operation = fx.nvvm.LdMatrix(4 if side == 0 or self.pairs_b else 2, transposed=along == "rows")
        else:
            operation = fx.rocdl.cdna4.LDSReadTrans16_64b() if along == "rows" else fx.UniversalCopy(self.read_bits)
        make = (fx.make_tiled_copy_A, fx.make_tiled_copy_B)[self.role[side]]
        return make(fx.make_copy_atom(operation, self.dtype(side)), self.mma)

    def fragment(self, side: int) -> Any:
        make = (self.mma.make_fragment_A, self.mma.make_fragment_B)[self.role[side]]
        return make(fx.make_layout((self.tile[side], self.depth)))

    def accumulator(self) -> Any:
        return self.mma.make_fragment_C(fx.make_layout(self.ordered(self.tile)))

    def finished(self, sums: Sequence[Any]) -> Sums:
        """Reads the places of a thread's sums off the tiled MMA."""
        extents, width, trades = self.ordered(self.tile), self.width, self.trades

        def partition(side: int, thread: Value) -> Any:
            counting = fx.make_view(0, fx.make_layout(extents, self.ordered((1 - side, side))))
            return self.mma.get_slice(thread).partition_C(self.paired(counting, 1, self.role[1]))

        down, across = ([int(value) for value in partition(side, 0)] for side in (0, 1))
        number = {place: k for k, place in enumerate(zip(down, across, strict=True))}
        rows, held = sorted(set(down)), sorted(set(across))
        top, left = (fx.Uint32(partition(side, self.thread)[0]) for side in (0, 1))

        distance = MFMA_LINES if self.is_amd else 1  # between the lanes that trade
        is_odd = (self.thread // distance if self.is_amd else self.thread) % 2 == 1
        if trades:  # to the next fragment, and back to the start of the other lane's run
            left = fx.where(is_odd, left + (2 * width - width // 2), left)

        def values(i: int, j: int) -> list[Value]:
            mine = [[each[number[rows[i], col]] for col in held[j * width : (j + 1) * width]] for each in sums]
            return [join(traded(elements, distance, is_odd) if trades else elements) for elements in mine]

        wave, first = self.thread // fx.num_warp_threads(), self.ordered(self.warps)[0]
        places = self.ordered((wave % first, wave // first))
        # Neighbouring lanes hold other rows of a column on AMD, and other columns of a row on NVIDIA.
        near = self.extents[0] if self.is_amd else 4
        lanes = self.ordered(((fx.num_warp_threads() // near, near), (near, 1)))
        sharing = [Sharing(lanes[side][0], lanes[side][1], self.warps[side], places[side]) for side in (1, 0)]
        return Sums([top + row for row in rows], [left + col for col in held[::width]], values, *sharing)


class Products:
    """The sums stay in register tensors, and fragments travel as whole words."""

    def __init__(self, unit: MatrixUnit, staged: Sequence[Staged], sums: Sequence[Any] = ()) -> None:
        self.unit, self.staged, self.slices = unit, staged, unit.tile[2] // unit.depth
        self.sides = [0, *[1] * (len(staged) - 1)]
        self.readers = [unit.reader(side, tiles.along) for side, tiles in zip(self.sides, staged, strict=True)]
        self.reads_ahead = unit.target.isa != "gfx1100"  # whose two half-waves each hold all of a fragment
        self.sums = list(sums) or [unit.accumulator() for _ in staged[1:]]

    def zeros(self) -> Any:
        for sums in self.sums:
            sums.fill(0)
        return self.sums

    def _ends(self, k: int, slot: Value, number: int, fragment: Any) -> tuple[Any, Any]:
        """The source and the destination of this thread's read of one slice of operand `k`."""
        mine = self.readers[k].get_slice(self.unit.thread)
        tile = self.unit.paired(self.staged[k].tile(slot), self.sides[k])
        return mine.partition_S(tile)[None, None, number], mine.retile(fragment)

    def read(self, slot: Value, number: int) -> Any:
        fragments = []
        for k, (side, reader) in enumerate(zip(self.sides, self.readers, strict=True)):
            fragment = self.unit.fragment(side)
            fx.copy(reader, *self._ends(k, slot, number, fragment))
            fragments.append(_words(fragment).load())
        return fragments

    def blank(self) -> Any:
        return [fx.Vector.filled(int(fx.size(_words(self.unit.fragment(side)))), 0, fx.Int32) for side in self.sides]

    def multiply(self, sums: Any, fragments: Any) -> Any:
        a, *bs = tensors = [self.unit.fragment(side) for side in self.sides]
        for tensor, words in zip(tensors, fragments, strict=True):
            _words(tensor).store(_rounded(words) if self.unit.is_tf32 else words)
        # K is the slowest loop, so that no instruction waits for the one before it.
        for b, total in zip(bs, sums, strict=True):
            order = fx.GemmTraversalOrder.NMK_Serpentine
            fx.gemm(self.unit.mma, total, *self.unit.ordered((a, b)), total, traversal_order=order)
        return sums

    def read_half(self, slot: Value, half: int, earlier: Any) -> Any:
        slices = []
        for number in range(self.slices):
            fragments = earlier[number] if half else [self.unit.fragment(side) for side in self.sides]
            for k in range(1 if half else len(fragments)):
                ends = self._ends(k, slot, number, fragments[k])
                fx.copy(self.readers[k], *(ends if k else [_half(end, 1, half) for end in ends]))
            slices.append(fragments)
        return slices

    def multiply_half(self, sums: Any, fragments: Any, half: int) -> None:
        for a, *bs in fragments:
            for b, whole in zip(bs, sums, strict=True):
                total, operands = _half(whole, 1 + self.unit.role[0], half), self.unit.ordered((_half(a, 1, half), b))
                fx.gemm(self.unit.mma, total, *operands, total, traversal_order=fx.GemmTraversalOrder.NMK_Serpentine)

    def interleave(self, phases: Sequence[Phase]) -> None:
        unit = self.unit
        if unit.target.matrix != "mfma":
            return
        each = [unit.tile[side] // unit.warps[side] // unit.extents[0] for side in self.sides]
        calls = each[0] * sum(each[1:]) * unit.depth // unit.atom.op.k
        lane_bits = unit.extents[0] * unit.depth * unit.dtype(0).width // unit.target.wave
        pairs = zip(each, self.readers, strict=True)
        reads = sum(count * lane_bits // reader.copy_atom.op.bit_size for count, reader in pairs)
        for phase in phases:
            hints = [fx.rocdl.sched_dsrd] * (phase.reads * reads)
            for stores, loads in (loader.accesses for loader in phase.loads):
                # A load reuses the registers of an earlier store.
                for turn in range(loads):
                    hints += [fx.rocdl.sched_dswr] * (stores * (turn + 1) // loads - stores * turn // loads)
                    hints.append(fx.rocdl.sched_vmem)
            _spread(hints, int(phase.share * calls))


def _spread(hints: Sequence[Any], calls: int) -> None:
    """Asks for the memory instructions in this order, with `calls` matrix instructions evenly between them."""
    edges = [calls * k // max(len(hints), 1) for k in range(len(hints) + 1)]
    for hint, (start, stop) in zip(hints, itertools.pairwise(edges), strict=True):
        hint(1)
        if stop > start:
            fx.rocdl.sched_mfma(stop - start)


def _half(tensor: Any, mode: int, half: int) -> Any:
    """The first or the second half of a tensor along one mode."""
    modes = range(fx.rank(tensor))
    tiler = tuple(int(fx.size(tensor.layout[mode])) // 2 if k == mode else None for k in modes)
    return fx.logical_divide(tensor, tiler)[tuple((None, half) if k == mode else None for k in modes)]


def _words(fragment: Any) -> Any:
    count = int(fx.size(fragment)) * fragment.dtype.width // 32
    return fx.make_view(fx.recast_iter(fx.Int32, fx.get_iter(fragment)), fx.make_layout(count, 1))


def _rounded(words: Value) -> Value:
    """The instruction drops the bits that TF32 lacks, so this makes it round. A NaN could carry into the sign."""
    return fx.where(fx.isnan(words.bitcast(fx.Float32)), words | 1 << 22, words + _HALF_TF32_ULP)
