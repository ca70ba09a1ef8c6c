"""Attention on MFMA, where the vector units make one step's weights while the matrix units work on other steps.

A turn of the loop has two phases, with a barrier before each. The first multiplies the scores of step n, and the
second adds up by the weights of step n - 1. Each phase loads the tiles that the other one reads, so one stage will do.
Steps that need a mask come first, in a loop of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.direct_tiles import DirectTiles
from flydsl.blocks.attention.interleaving import Job, Product, Runs, multiply
from flydsl.blocks.attention.lazy_softmax import LazySoftmax, narrowed
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.rows import Results, Rows, Rule
from flydsl.blocks.attention.tiles import Tiles
from flydsl.blocks.attention.tiling import Step, Tiling, Walk
from flydsl.blocks.attention.waves import Wave
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.mma.lds_loads import lds_barrier

_SHORT_WALK = 4  # steps, of which too few could do without their masks to be worth a second loop


class _Side:
    """The tiles that one phase reads. Step n lies in stage n % `stages`."""

    def __init__(self, walk: Walk, tiles: Sequence[Tiles | DirectTiles], stages: int) -> None:
        self.walk, self.tiles, self.stages = walk, tiles, stages
        self.direct = [each for each in tiles if isinstance(each, DirectTiles)]
        self.staged = [each for each in tiles if isinstance(each, Tiles)]
        self.loads = sum(len(each.offsets) for each in self.direct)

    def fetch(self, step: Step) -> list[Any]:
        return [tiles.fetch(self.walk.at, step) for tiles in self.staged]

    def fill(self, number: Value, step: Step, held: Sequence[Any], following: Step) -> list[Any]:
        """Starts filling the stage of this step, which is `held` if it passes through registers. Returns the next."""
        for tiles, registers in zip(self.staged, held, strict=True):
            tiles.stash(registers, number % self.stages)
        fx.rocdl.sched_barrier(0)  # the next step takes the same registers
        held = self.fetch(following)
        for direct in self.direct:
            direct.copy(self.walk.at, step, number % self.stages)
        return held


class _Engine:
    """One block's walk. With loads into LDS, each phase closes one group of them, even an empty one."""

    def __init__(
        self,
        tiling: Tiling,
        pairs: Sequence[tuple[Matrix, Matrix]],
        summed: Sequence[Matrix],
        rule: Rule,
        dtype: Any,
        stages: int,
        interleave: bool,
    ) -> None:
        waves = fx.known_block_size()[0] // fx.num_warp_threads()
        wave = self.wave = Wave(dtype, tiling.tile[0] // waves)
        self.tiling, self.walk, self.stages = tiling, Walk(tiling, fx.block_idx.x), stages
        self.interleave = interleave
        self.last = fx.rocdl.readfirstlane(fx.Uint32, self.walk.count - 1)  # or LLVM works it out in a vector register
        first_row = fx.Uint32(fx.thread_idx.x) // wave.size * (tiling.tile[0] // waves)
        self.rows, allocator = Rows(self.walk, rule, wave.fragment_rows(first_row), wave.width), fx.SharedAllocator()

        def side(matrices: Sequence[Matrix], transposed: bool) -> _Side:
            suit = [stages > 1 and DirectTiles.suit(tiling, wave, matrix) for matrix in matrices]
            # The two kinds leave the features of sums in different runs, so the summed matrices must agree.
            kinds = [DirectTiles if (all(suit) if transposed else suits) else Tiles for suits in suit]
            each = zip(kinds, matrices, strict=True)
            return _Side(self.walk, [kind(allocator, tiling, wave, x, stages, transposed) for kind, x in each], stages)

        self.scored, self.weighted = side([other for _, other in pairs], False), side(summed, True)
        self.own = [wave.own_rows(self.rows.spots, matrix) for matrix, _ in pairs]
        self.sums = [wave.accumulators(matrix.padded) for matrix in summed]
        self.calls, self.calls_in_run = range(tiling.tile[1] // wave.lines), wave.width // wave.results
        self.softmax = LazySoftmax(self.rows, self._shrink) if rule.gain else None

    def run(self, results: Results) -> None:
        t, walk, one, keep = self.tiling, self.walk, fx.Uint32(1), self.rows.rule.keep
        state, longest = self._first_step(), t.pieces[1].most * t.repeats
        masks_all = bool(keep) and (not t.skips or longest <= _SHORT_WALK)
        masked = walk.count if masks_all else one  # the first step always has its mask
        if longest > 1 and (keep or (t.is_ragged and t.repeats > 1)):
            masked = masked if masks_all else fx.max(fx.min(walk.masked, walk.count), one)
            state = fx.loop(one, masked, 1, partial(self._turn, True), state, unroll=1)
        if longest > 1 and not masks_all:
            state = fx.loop(masked, walk.count, 1, partial(self._turn, False), state, unroll=1)
        self._last_step(*state)
        if self.softmax:
            self.softmax.finish()
        tiles = self.weighted.tiles
        sums = [partial(each.features, total) for each, total in zip(tiles, self.sums, strict=True)]
        self.rows.finish(results, sums, tiles[0].run)

    def _step(self, number: Value) -> Step:
        """Past the end, it is the last step again."""
        return self.walk.step(fx.min(fx.Uint32(number), self.last))

    def _fill(self, side: _Side, number: Value, steps: Sequence[Step], held: Sequence[Any]) -> list[Any]:
        """`steps` begin with the one of this `number`. Buffers load nothing past the end."""
        step, following = (steps[k]._replace(needed=number + k <= self.last) for k in range(2))
        return side.fill(number, step, held, following)

    def _first_step(self) -> tuple[Any, ...]:
        """As a turn in which nothing is added up yet. Returns what the turns pass on."""
        stages, sides = self.stages, (self.scored, self.weighted)
        steps = [self._step(n) for n in range(stages + 3)]
        held = [side.fetch(steps[0]) for side in sides]

        def fill(side: int, n: int) -> None:
            if n >= 0:
                held[side] = self._fill(sides[side], fx.Uint32(n), steps[n:], held[side])
            self._commit()

        for n in range(stages):
            fill(0, n)
            if n < stages - 1:
                fill(1, n - 1)
        self._arrive(stages - 1, self.scored.loads)
        loaded = self._load_ahead(steps[0])
        scores = self._scores(fx.Uint32(0), [partial(fill, 1, stages - 2)])
        lds_barrier()
        fill(0, stages)
        weighed, jobs, finish = self._weighing(steps[0], scores, loaded, True)
        for job in (*jobs, finish):
            job()
        return steps, held, weighed

    def _turn(self, is_masked: bool, n: Value, state: tuple[Any, ...]) -> tuple[Any, ...]:
        """`steps` are those from n - 1 on."""
        (steps, before, weighed), stages, loads = state, self.stages, self.scored.loads + self.weighted.loads
        held = list(before)

        def fill(k: int, side: _Side, place: int) -> None:
            held[k] = self._fill(side, n - 1 + place, steps[place:], held[k])
            self._commit()

        self._arrive(stages - 1, loads)
        loaded = self._load_ahead(steps[1])
        newest, (weights, jobs) = self._step(n + stages + 2), self._weights(steps[0], weighed)
        scores = self._scores(n, [partial(fill, 1, self.weighted, stages - 1), *jobs])
        self._arrive(stages - 1, loads)
        weighed, jobs, finish = self._weighing(steps[1], scores, loaded, is_masked)
        self._add(n - 1, weights, [partial(fill, 0, self.scored, stages + 1), *jobs])
        finish()
        return [*steps[1:], newest], held, weighed

    def _last_step(self, steps: Sequence[Step], held: Sequence[Any], weighed: Any) -> None:
        if self.stages == 1:
            lds_barrier()
            for tiles, registers in zip(self.weighted.staged, held[1], strict=True):
                tiles.stash(registers, 0)
        weights, jobs = self._weights(steps[0], weighed)
        for job in jobs:
            job()
        self._arrive(0, 0)
        self._add(self.last, weights, [])

    def _commit(self) -> None:
        if self.scored.direct or self.weighted.direct:
            fx.rocdl.asyncmark()

    def _arrive(self, steps: int, loads: int) -> None:
        """Starts a phase, while so many `steps` of `loads` each stay on their way into LDS."""
        fx.rocdl.sched_barrier(0)
        if self.scored.direct or self.weighted.direct:
            fx.rocdl.wait_asyncmark(2 * steps, loads=steps * loads)
        lds_barrier()
        fx.rocdl.sched_barrier(0)

    def _scores(self, number: Value, jobs: Sequence[Job]) -> list[list[list[Value]]]:
        """For each pair, row and call. A call is finished before the next starts, so it can reuse the last step's."""
        wave, products, scores = self.wave, [], []
        for own, tiles in zip(self.own, self.scored.tiles, strict=True):
            sums, read = wave.accumulators(self.tiling.tile[1]), tiles.reader(number % self.stages)
            runs = [[row[k : k + wave.width] for k in range(0, len(row), wave.width)] for row in own]
            products += [Product(read, call, k, runs, sums) for call in self.calls for k in range(len(runs[0]))]
            scores.append(sums)
        multiply(wave, products, jobs, in_order=self.interleave)
        return [
            [[wave.call(sums, row, call).load() for call in self.calls] for row in range(wave.rows)] for sums in scores
        ]

    def _add(self, number: Value, weights: Sequence[Runs], jobs: Sequence[Job]) -> None:
        products = []
        for sums, runs, tiles in zip(self.sums, weights, self.weighted.tiles, strict=True):
            read, calls = tiles.reader(number % self.stages), range(tiles.matrix.padded // self.wave.lines)
            products += [Product(read, call, k, runs, sums) for k in range(len(runs[0])) for call in calls]
        multiply(self.wave, products, jobs, in_order=self.interleave)

    def _load_ahead(self, step: Step) -> dict[tuple[int, int], Any]:
        """By row and run."""
        places = itertools.product(range(self.wave.rows), range(len(self.calls) // self.calls_in_run))
        return {place: self.rows.load_ahead(step, *place) for place in places}

    def _weighing(self, step: Step, scores: Any, loaded: Any, is_masked: bool) -> tuple[Any, list[Job], Job]:
        """What crosses the loop's edge, the jobs that fill it in, and one for when the earlier sums are complete.

        That is a softmax's scores by row and call, or else the weights by sum, row and run, as whole registers.
        """
        wave, each, softmax = self.wave, self.calls_in_run, self.softmax
        rows, runs = range(wave.rows), range(len(self.calls) // each)
        weighed: Any = [[] for _ in rows] if softmax else [[[] for _ in rows] for _ in self.sums]
        tops: dict[int, Value] = {}

        def weigh(row: int, run: int) -> None:
            strips = [[_zipped(of_pair[row][run * each : (run + 1) * each])] for of_pair in scores]
            for k, (vector,) in enumerate(
                self.rows.weighed(step, strips, lambda: is_masked, (row, run), loaded[row, run].__getitem__)
            ):
                if softmax:
                    weighed[row] += [join(list(vector)[call::each]) for call in range(each)]
                else:
                    weighed[k][row].append(vector.to(wave.dtype).bitcast(fx.Int32))

        def compare(row: int, call: int) -> None:
            assert softmax
            tops[row] = reduce(fx.maxnumf, weighed[row][call], tops.get(row, softmax.highest[row]))

        jobs: list[Job] = []
        for run, row in itertools.product(runs, rows):
            jobs.append(partial(weigh, row, run))
            jobs += [partial(compare, row, run * each + k) for k in range(each if softmax else 0)]
        return weighed, jobs, lambda: softmax.follow([tops[row] for row in rows]) if softmax else None

    def _weights(self, step: Step, weighed: Any) -> tuple[list[Runs], list[Job]]:
        """The weights by sum, row and run, and the jobs that fill them in."""
        wave, each, softmax = self.wave, self.calls_in_run, self.softmax
        if not softmax:
            return [[[run.bitcast(wave.dtype) for run in row] for row in of_sum] for of_sum in weighed], []
        values, rows = [list(row) for row in weighed], range(wave.rows)
        runs: Runs = [[] for _ in rows]

        def scale(row: int, call: int) -> None:
            values[row][call] = softmax.exponents(row, values[row][call])

        def power(row: int, call: int) -> None:
            values[row][call] = fx.exp2(values[row][call])

        def count(row: int, call: int) -> None:
            softmax.count(row, values[row][call])

        def narrow(row: int, call: int) -> None:
            run = self.rows.with_factor(step, _zipped(values[row][call + 1 - each : call + 1]), (row, call // each))
            runs[row].append(run.to(wave.dtype) if self.rows.rule.factor else narrowed(run, wave.dtype))

        # A call's scores are scaled, which frees their registers, before the MFMAs make that call's next ones.
        order = [(scale, 0)]
        for call in self.calls:
            order += [(scale, call + 1)] * (call + 1 in self.calls) + [(power, call), (count, call)]
            order += [(narrow, call)] * ((call + 1) % each == 0)
        return [runs], [partial(job, row, call) for job, call in order for row in rows]

    def _shrink(self, row: int, factor: Value) -> None:
        for call in range(self.weighted.tiles[0].matrix.padded // self.wave.lines):
            view = self.wave.call(self.sums[0], row, call)
            view.store(view.load() * factor)


def _zipped(calls: Sequence[Value]) -> Value:
    """The results of some calls, in the order of their columns."""
    return join([x for column in zip(*calls, strict=True) for x in column])


def on_mfma(
    tiling: Tiling,
    pairs: Sequence[tuple[Matrix, Matrix]],
    summed: Sequence[Matrix],
    rule: Rule,
    results: Results,
    *,
    dtype: Any,
    stages: int,
    interleave: bool = True,
) -> None:
    """As `in_registers`, for CDNA. With two `stages` or more, gfx950 loads matrices that have `memory` straight to LDS.

    To `interleave` fixes where among the MFMAs everything else goes. That does not suit a rule that loads other than
    ahead, or a matrix that is computed, because each would wait for its loads at once.
    """
    _Engine(tiling, pairs, summed, rule, dtype, stages, interleave).run(results)
