"""What a layout costs: its instructions, its traffic at each level of memory, and its registers.

Times are counted as in `fusion.cost`, in the bytes that device memory could move meanwhile.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.schedule.ir.funcs import Fold, Func, Read
from flydsl.schedule.ir.index import Index, Variable
from flydsl.schedule.ir.scalar import Apply, Expr, Holds, IndexValue
from flydsl.schedule.ir.tiles import SharedTile
from flydsl.schedule.plans.nest.arrays import Array
from flydsl.schedule.plans.nest.bounds import Box, counts
from flydsl.schedule.plans.nest.footprints import footprints
from flydsl.schedule.plans.nest.layout import STEP, Layout, Phase, open_name
from flydsl.schedule.plans.nest.order import BYTES_AHEAD
from flydsl.schedule.plans.nest.unroll import fused_product, sums_steps_apart
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import magnitude, upper_bound
from flydsl.targets import Target

# These were fitted to the times of 900 plans for 22 stencils, filters and poolings on an H200.
ISSUE_BYTES = 0.15  # one instruction of one thread
WAVEFRONT_BYTES = 16.0  # one pass of 32 threads through L1 or shared memory, which moves a line at the most
L2_BYTES = 0.45  # one byte between L2 and a compute unit
BYTES_IN_FLIGHT = 4 << 10  # a compute unit that has asked for this many gets half of its bandwidth
LATENT_THREADS = 96  # and one with this many threads issues at half its rate
DRAIN = 0.2  # the share of one round of blocks that is lost while the last ones end
OVERLAP = 3.4  # the units' times add up as in a norm of this order, since they never overlap perfectly
PARTIAL_SECTOR_BYTES = 120  # through L2, for a part of a sector that a thread writes far from its neighbours'

LINE, SECTOR, LANES, BANKS = 128, 32, 32, 32
ACCESS_INSTRUCTIONS = 1.5  # a load or a store, with its share of addresses
MASK_INSTRUCTIONS = 1.5  # more for one that can be outside
BARRIER_INSTRUCTIONS = 10
BASE_REGISTERS = 24


@dataclass
class Work:
    """Of one thread, or summed over many."""

    instructions: float = 0
    wavefronts: float = 0
    l2_bytes: float = 0
    code: float = 0  # the instructions that are written out
    registers: float = 0
    loaded: float = 0  # the bytes that one step asks of global memory


@dataclass(frozen=True)
class Estimate:
    """`work` is summed over all threads, but for its code, its registers and what it has loaded."""

    work: Work
    working: float  # the share of a block's threads that have work
    device_bytes: int
    shared_bytes: int
    blocks: int
    threads: int
    target: Target

    @property
    def registers(self) -> int:
        return math.ceil(self.work.registers + BASE_REGISTERS)

    @property
    def time(self) -> float:
        work, target = self.work, self.target
        room = min(target.threads_per_unit, target.register_file // min(self.registers, target.max_registers))
        fitting = max(min(room // self.threads, target.shared_bytes // max(self.shared_bytes, 1)), 1)
        working = min(fitting, self.blocks / target.units) * self.threads * self.working
        in_flight = working * max(work.loaded, 4)
        times = (
            self.device_bytes * (1 + BYTES_IN_FLIGHT / in_flight),
            work.l2_bytes * L2_BYTES,
            work.wavefronts * WAVEFRONT_BYTES,
            work.instructions * ISSUE_BYTES * (1 + LATENT_THREADS / working),
        )
        tail = 1 + DRAIN / max(self.blocks / (fitting * target.units), 1)
        return float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP) * tail)


def estimate(layout: Layout) -> Estimate:
    target, total = layout.target, Work()
    blocks, turns = upper_bound(layout.blocks), layout.turns + layout.warm_up
    busy = 0.0
    for phase in layout.phases:
        work = _Thread(layout, phase).work()
        threads, share = blocks * layout.threads, 1.0
        if layout.plan.tile:
            threads = blocks * turns * ceil_div(phase.count, target.wave) * target.wave
            share = phase.count / (ceil_div(phase.count, layout.threads) * layout.threads)
        instructions = threads * work.instructions + blocks * turns * layout.threads * BARRIER_INSTRUCTIONS * bool(
            layout.tiles
        )
        total.instructions += instructions
        total.wavefronts += threads * work.wavefronts / LANES
        total.l2_bytes += threads * work.l2_bytes
        total.code += work.code
        total.registers = max(total.registers, work.registers)
        total.loaded = max(total.loaded, min(work.loaded, BYTES_AHEAD))
        busy += instructions * share
    sizes = _device_bytes(layout), layout.shared_bytes, blocks, layout.threads
    return Estimate(total, busy / total.instructions, *sizes, target)


def _device_bytes(layout: Layout) -> int:
    pipeline = layout.pipeline
    points, boxes = upper_bound(math.prod(pipeline.root.shape)), footprints(pipeline).boxes
    read = (
        min(f.load.buffer.nbytes, points * math.prod(counts(boxes[f])) * f.dtype.itemsize)
        for f in pipeline.inputs
        if f.load
    )
    return sum(read) + sum(points * store.buffer.dtype.itemsize for store in pipeline.stores)


def _price(expr: Expr, func: Func) -> float:
    if isinstance(expr, Apply):
        is_fused = any(fused_product(fold) is expr for fold in func.folds)
        return 0 if is_fused or expr.function == "bitcast" else FUNCTIONS[expr.function].cost
    if isinstance(expr, Fold):
        return sum(FUNCTIONS[n.attrs["function"]].cost for n in expr.combiner.body.nodes if n.op == "elementwise")
    return len(expr.indices) / 2 if isinstance(expr, Holds) else float(isinstance(expr, IndexValue))


@lru_cache(maxsize=1024)
def _prices(func: Func) -> tuple[Counter[frozenset[str]], set[Func]]:
    """The func's instructions, by the variables that they depend on, and the funcs whose elements it converts."""
    prices: Counter[frozenset[str]] = Counter()
    converted = set()
    for expr in func.exprs:
        if isinstance(expr, Apply) and expr.function == "cast" and isinstance(read := expr.operands[0], Read):
            converted.add(read.func)
        elif price := _price(expr, func):
            prices[expr.free.union(v.name for v in expr.over) if isinstance(expr, Fold) else expr.free] += price  # type: ignore[assignment]
    return prices, converted


@lru_cache(maxsize=4096)
def _passes(across: int, near: int, far: int, nbytes: int, shared: bool) -> tuple[int, int]:
    """The wavefronts and sectors of an access by `LANES` threads: `across` are `near` apart, their groups `far`."""
    starts = {k % across * near + k // across * far for k in range(LANES)}
    if shared:
        words = {(start + k) // 4 for start in starts for k in range(0, nbytes, 4)}
        return max(Counter(word % BANKS for word in words).values()), 0
    return len({start // LINE for start in starts}), len({start // SECTOR for start in starts})


@lru_cache(maxsize=4096)
def _usual_step(address: Index, v: Variable) -> int:
    """The middle one of the first three, since a step across the end of a line of a reshaped tensor is a jump."""
    places = [address.evaluate({v.name: k}) for k in range(min(upper_bound(v.extent), 4))]
    steps = sorted(magnitude(b - a) for a, b in itertools.pairwise(places))
    return steps[len(steps) // 2] if steps else 0


def _words(func: Func) -> float:
    return max(func.dtype.itemsize / 4, 1)


class _Thread:
    def __init__(self, layout: Layout, phase: Phase) -> None:
        self.layout, self.phase, self.total = layout, phase, Work()
        self.trips = {
            how.counter.name: upper_bound(how.counter.extent) for how in phase.unrollings.values() if how.counter
        }
        self.trips[open_name(STEP)] = phase.steps + phase.warm_up
        self.masks = 0.0
        self.closed = layout.closed | phase.closed
        self.terms: dict[str, tuple[int, str | None]] = {}  # how often a reduction's variable is unrolled, and its loop
        for fold, how in phase.unrollings.items():
            for v, inner, outer in zip(fold.over, how.inner, how.outer, strict=True):
                self.terms[v.name] = inner, how.counter.name if how.counter and outer.terms else None

    def work(self) -> Work:
        phase, total = self.phase, self.total
        total.instructions = total.code = 10 + 5 * (len(phase.variables) + len(self.layout.variables))
        wrapped = {func.reads[0].func for func in phase.read if func.is_source and func.reads}  # loaded as those
        for func, box in phase.read.items():
            own = phase.owned(func, box)
            if func in phase.stored and func is not phase.func:
                self._access(self.layout.array(func), own, func)
            elif func.is_source:
                if func not in wrapped:
                    self._access(Array.of_input(func if func.load else func.reads[0].func), own, func)
            else:
                self._compute(func, own)
            if func in phase.lanes:
                sizes = counts(box)
                shuffles = (
                    math.prod(sizes) * (1 - phase.lanes[func].size / sizes[phase.lanes[func].axis]) * _words(func)
                )
                self._add(max(shuffles, 0), _loops(box))
                total.wavefronts += max(shuffles, 0) * self._repeats(_loops(box))
        for func in {
            func
            for reader in phase.read
            if reader not in phase.stored or reader is phase.func
            for func in _prices(reader)[1]
        }:
            self._add(math.prod(counts(phase.read[func])), _loops(phase.read[func]))
        for array in self.layout.results(phase):
            self._access(array, phase.read[phase.func], None)
        total.registers = self._registers() + self.masks / 2
        return total

    def _repeats(self, loops: Iterable[str | None]) -> int:
        return math.prod(self.trips.get(name or "", 1) for name in set(loops))

    def _add(self, instructions: float, loops: Iterable[str | None]) -> None:
        self.total.code += instructions
        self.total.instructions += instructions * self._repeats(loops)

    def _compute(self, func: Func, box: Box) -> None:
        axes = {name: (count, _loops([spans])) for name, count, spans in zip(func.axes, counts(box), box, strict=True)}
        for free, price in _prices(func)[0].items():
            parts = [axes[name] if name in axes else (self.terms[name][0], [self.terms[name][1]]) for name in free]
            self._add(price * math.prod(count for count, _ in parts), (loop for _, loops in parts for loop in loops))

    def _access(self, array: Array | None, box: Box, func: Func | None) -> None:
        """Loads of `func`, or stores if that is None."""
        assert array
        total, size, sizes = self.total, array.memory.dtype.itemsize, counts(box)
        at = array.local([self._first(spans[0].base + spans[0].low) for spans in box])
        width, axis = array.width(at, self.layout.target.access_bytes), array.unit_axis
        if axis is not None:
            if func is None:
                width = math.gcd(width, sizes[axis])
            sizes[axis] = sum(
                min(span.high // width - span.low // width + 1, span.size) if span.is_affine else span.size
                for span in box[axis]
            )
            width = min(width, ceil_div(counts(box)[axis], sizes[axis]))
        accesses, loops, nbytes = math.prod(sizes), _loops(box), width * size
        unmasked = 1.0
        for first, (span, *_), extent in zip(at, box, array.shape, strict=True):
            outside = min(
                max(-first.least, 0) + max(upper_bound(first.bounds[1] + span.length - extent), 0), span.length
            )
            if first.terms:  # else it is known while tracing which are outside
                unmasked *= 1 - outside / span.length
                self.masks += outside / span.step
        self._add(accesses * (ACCESS_INSTRUCTIONS + (1 - unmasked) * (MASK_INSTRUCTIONS + nbytes / 8)), loops)

        address, (*_, far, near) = array.address(at), (None, None, *self.phase.variables)
        steps = [_usual_step(address, v) * size if v else 0 for v in (near, far)]
        is_shared = isinstance(array.memory, SharedTile)
        wavefronts, sectors = _passes(min(upper_bound(near.extent), LANES) if near else 1, *steps, nbytes, is_shared)
        repeats = self._repeats(loops)
        total.wavefronts += accesses * repeats * wavefronts
        if is_shared:
            return
        if func is None:
            total.l2_bytes += accesses * repeats * sectors * SECTOR / LANES
            run = 1 if axis is None else counts(box)[axis]
            if steps[0] >= LINE and run * size < SECTOR:
                total.l2_bytes += math.prod(counts(box)) / run * repeats * PARTIAL_SECTOR_BYTES
        else:
            total.l2_bytes += min(self._block_bytes(func, axis) / self.layout.threads, accesses * repeats * sectors)
            total.loaded += accesses * nbytes * self.phase.streams(func)

    def _first(self, index: Index) -> Index:
        return index.substitute(lambda v: self.closed.get(v.name))

    def _block_bytes(self, func: Func, axis: int | None) -> float:
        """What the threads of one block read of an input. Their L1 serves what they read twice."""
        room, neighbours = float(self.layout.threads), {name: float(trips) for name, trips in self.trips.items()}
        for v in reversed(self.phase.variables):
            neighbours[v.name] = neighbours[open_name(v.name)] = min(upper_bound(v.extent), max(room, 1))
            room /= upper_bound(v.extent)
        lengths = []
        for spans, extent in zip(self.phase.owned(func, self.phase.read[func]), func.shape, strict=True):
            length = 0.0
            for span in spans:
                moves = [(span.slope(v.name), neighbours.get(v.name, 1)) for v in span.base.variables]
                spread = span.length + sum(abs(1 if slope is None else slope) * (n - 1) for slope, n in moves)
                length += min(max(spread, span.size), span.size * math.prod(n for _, n in moves))
            lengths.append(min(length, upper_bound(extent)))
        if axis is not None and lengths[axis] < upper_bound(func.shape[axis]):
            lengths[axis] = max(lengths[axis], SECTOR / func.dtype.itemsize)
        return math.prod(lengths) * func.dtype.itemsize * max(room, 1)

    def _registers(self) -> float:
        """Loads stream along the outermost axis, so of each func only the lines that a window spans are live."""
        phase = self.phase
        held, passing, loaded = 0.0, 0.0, 0.0
        outermost = next((axis for axis in phase.order if phase.box[axis] > 1), None)
        lines = phase.box[outermost] if outermost is not None else 1
        for func, box in phase.read.items():
            own, sizes = counts(phase.owned(func, box)), counts(box)
            volume, in_memory = (
                math.prod(own) * _words(func),
                func.load or (func in phase.stored and func is not phase.func),
            )
            if func in phase.slides:
                axis = phase.slides[func].axis
                window = phase.slides[func]
                held += volume / own[axis] * max(window.first - box[axis][0].low, 0) + (
                    volume if func.is_source and phase.prefetch else 0
                )
                passing = max(passing, math.prod(sizes) * _words(func) / max(lines, 1))
            elif in_memory and not phase.streams(func):
                held += volume * (1 if phase.steps > 1 else min(lines / max(sizes, default=1) + 0.15, 1))
            elif in_memory:
                loaded += math.prod(own) * func.dtype.itemsize / 4
                passing = max(passing, volume / next((n for n in own if n > 1), 1))
            elif any(phase.unrollings[fold].counter for fold in func.folds):
                held += volume * (1 + any(sums_steps_apart(fold, phase.unrollings[fold]) for fold in func.folds))
            else:
                span = min(_window_lines(func), lines)
                passing = max(passing, volume / lines)
                held += volume / lines * (span - 1) + self._kept(func, volume, lines)
        return held + 2 * passing + min(loaded, BYTES_AHEAD / 4)

    def _kept(self, func: Func, volume: float, lines: int) -> float:
        """A stage that waits for a reduction over itself stays whole; it then dies, so two such share registers."""
        spanned = footprints(self.layout.pipeline).spanned
        return volume / len(self.phase.read) * 3 if spanned and func is not self.phase.func else 0


@lru_cache(maxsize=1024)
def _window_lines(func: Func) -> int:
    """Over how many lines of its input one result is under way."""
    folded = max((upper_bound(fold.over[0].extent) for fold in func.folds), default=1)
    shifts: dict[tuple[Func, int], set[Index]] = {}
    for read in func.reads:
        for axis, index in enumerate(read.indices):
            shifts.setdefault((read.func, axis), set()).add(index)
    return max(folded, *map(len, shifts.values()), 1)


def _loops(box: Sequence[Sequence]) -> list[str | None]:
    return [v.name for spans in box for span in spans for v in span.base.variables]
