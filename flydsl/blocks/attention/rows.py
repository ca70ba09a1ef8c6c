"""What a thread does with its part of some own rows, whichever instructions multiply: weights, softmax and results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix, product_of_rows
from flydsl.blocks.attention.tiling import Spot, Step, Walk
from flydsl.blocks.memory.access import Live, Truth, Value, both, element, join, splat
from flydsl.blocks.reduce.rescaling import normalised, rescaling

Strip = list[Value]  # a vector for each of the thread's rows
Loaded = Callable[[int], Sequence[Value]]  # what a rule has loaded ahead, for each of the thread's vectors
_HUGE = 2.0**24


class Ahead(NamedTuple):
    """`read(at)` loads what a rule needs of `width` other rows. That must divide their number."""

    read: Callable[[Spot], Sequence[Value]]
    width: int
    dtypes: Sequence[Any] = ()  # of those values, if they go through shared memory


@dataclass(frozen=True)
class Rule:
    """How scores become weights, `width` at a time. That must divide the number of other rows.

    `fixed(at)` gives what depends only on the own row. `weigh(at, *fixed, *scores)` gives a weight for each sum, and
    by default the scores themselves. `keep(at, *fixed)` is the mask. With a `gain`, the one weight goes through a
    softmax of `gain` times it, and is then multiplied by `factor(at, *fixed)`, a float or a Boolean. Its row maximum
    may be a little low unless it `is_exact`. If the rule loads `ahead`, `weigh` and `keep` get those values last.
    `on_mfma` takes such a rule for a `width` of 1, and `Hopper` for the same width as it loads.
    """

    width: int
    gain: float | None = None
    fixed: Callable[[Spot], Sequence[Value]] = lambda at: ()
    weigh: Callable[..., Sequence[Value]] | None = None
    keep: Callable[..., Value] | None = None
    ahead: Ahead | None = None
    factor: Callable[..., Value] | None = None
    is_exact: bool = False
    keep_partly: Callable[..., Value] | None = None  # a simpler `keep`, for tiles that it hides in part


@dataclass(frozen=True)
class Results:
    """`store(at, *sums, *statistics)` takes `width` features at a time, and `store_row(at, *statistics)` each row.

    The statistics are the softmax's peak and total, if there is one. A masked softmax needs `operands`, which are
    its own, other and summed matrices, for the rare rows that a thread has to add up again by itself.
    """

    features: int
    width: int
    store: Callable[..., None] | None = None
    store_row: Callable[..., None] | None = None
    operands: tuple[Matrix, Matrix, Matrix] | None = None


class FragmentRows(NamedTuple):
    """A thread's `rows` of the tile. It is number `group` of the `groups` threads, `gap` lanes apart, that share them.

    They take runs of columns in turn.
    """

    rows: Sequence[Value]
    group: Value
    groups: int
    gap: int

    def vectors(self, count: int, run: int, width: int) -> list[Value]:
        """Where in the tile's row each vector of the thread's `count` columns lies, in vectors."""
        first = fx.Uint32(self.group) * (run // width)
        return [first + self.gap_to(vector, run, width) for vector in range(count // width)]

    def gap_to(self, vector: int, run: int, width: int) -> int:
        """From the thread's first vector, in vectors."""
        runs, within = divmod(vector * width, run)
        return (runs * run * self.groups + within) // width

    def reduce(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for level in range(self.groups.bit_length() - 1):
            value = combine(*_of_both(value, self.gap << level))
        return value


def _of_both(value: Value, distance: int) -> tuple[Value, Value]:
    """This lane's value and that of the lane `distance` away, in either order."""
    if fx.current_target().isa == "gfx950" and distance >= 16:  # it stays in the registers, where a shuffle uses LDS
        return (fx.rocdl.permlane16_swap if distance == 16 else fx.rocdl.permlane32_swap)(None, value, value)
    return value, fx.shuffle_xor(value, distance, fx.num_warp_threads())


def span(registers: Any, first: int, count: int) -> Any:
    """Some neighbouring elements of a register tensor."""
    return fx.make_view(fx.get_iter(registers) + first, fx.make_layout(count))


def _piece(row: Value, number: int, width: int) -> Value:
    return row[number] if width == 1 else row[number * width : (number + 1) * width]


def _joined(pieces: Sequence[Value], width: int) -> Value:
    return join([element(piece, k) for piece in pieces for k in range(width)])


def _times(weights: Value, factors: Value) -> Value:
    return fx.where(factors, weights, 0.0) if factors.dtype is fx.Boolean else weights * factors


def _largest(row: Value) -> Value:
    """It passes over NaN, which reaches the total by its own weight."""
    while len(row) % 2 == 0:
        row = fx.maxnumf(row[: len(row) // 2], row[len(row) // 2 :])
    row_max = row[0]
    for k in range(1, len(row)):
        row_max = fx.maxnumf(row_max, row[k])
    return row_max


def scale_and_shift(row_max: Value, exponent: float) -> tuple[Value, Value]:
    """What a score is multiplied by and what is added, to give the power of two that is its weight."""
    # The FMA leaves the rounding error of peak * scale in each power, which at a huge peak would overflow.
    # Neighbouring scores are then far apart, so a power of two, which is exact, does as well for a scale.
    scale = fx.where(abs(row_max) < _HUGE / exponent, exponent, 2.0 ** math.floor(math.log2(exponent)))
    shift = -row_max * scale
    return scale, fx.where(shift == math.inf, 0.0, shift)


class Rows:
    """For one walk. The thread's scores come in runs of `run`."""

    def __init__(self, walk: Walk, rule: Rule, fragment_rows: FragmentRows, run: int) -> None:
        self.walk, self.rule, self.fragment_rows, self.run = walk, rule, fragment_rows, run
        t = self.tiling = walk.tiling
        own = [t.index(walk.tile) * t.tile[0] + t.index(row) for row in fragment_rows.rows]
        is_ragged = t.extents[2].is_ragged(t.tile[0])
        self.exist = [row < t.rows if is_ragged else True for row in own]
        # Rows past the end repeat the last, so that nothing they load needs a test.
        self.spots = [replace(walk.at, own=fx.min(row, t.index(t.rows - 1)) if is_ragged else row) for row in own]
        self.fixed = [rule.fixed(at) for at in self.spots]
        if rule.gain:
            self.row_maxima, self.totals = (fx.make_rmem_tensor(len(own), fx.Float32) for _ in range(2))
            self.row_maxima.fill(-math.inf)
            self.totals.fill(0)

    def weights(
        self, number: Value, step: Step, scores: Sequence[Strip], loaded: Loaded = lambda vector: ()
    ) -> tuple[list[Strip], Strip | None]:
        """The weights of the walk's step with this number, and any factors by which the earlier sums must shrink."""
        strips = self.weighed(step, scores, lambda: fx.Uint32(number) < self.walk.masked, loaded=loaded)
        if not self.rule.gain:
            return strips, None
        weights, factors = self._softmax(strips[0], self.rule.gain * math.log2(math.e))
        return [[self.with_factor(step, values, (row, 0)) for row, values in enumerate(weights)]], factors

    def with_factor(self, step: Step, weights: Value, corner: tuple[int, int]) -> Value:
        """The softmax's weights in the row of `corner`, from its run on, times the rule's factor."""
        factor, width, (row, run) = self.rule.factor, self.rule.width, corner
        if factor is None:
            return weights
        at = replace(self.spots[row], repeat=self.tiling.index(step.repeat), live=Live(width))
        others, _ = self._others(step, run, len(weights), width)
        return _times(weights, _joined([factor(replace(at, other=k), *self.fixed[row]) for k in others], width))

    def _others(self, step: Step, start: int, count: int, width: int) -> tuple[list[Value], list[Truth]]:
        """The vectors that hold `count` of the thread's columns from run `start` on, and which of them exist."""
        t = self.tiling
        first = t.index(step.tile) * (t.tile[1] // width)
        if start:
            first += start * self.run * self.fragment_rows.groups // width
        others = [first + t.index(k) for k in self.fragment_rows.vectors(count, self.run, width)]
        if not t.is_ragged:
            return others, [True] * len(others)
        exist = [other < t.others // width for other in others]
        return [fx.min(other, t.index(t.others // width - 1)) for other in others], exist

    def load_ahead(self, step: Step, row: int, run: int) -> list[Sequence[Value]]:
        """What the rule loads ahead for one run of a row, vector by vector."""
        if not self.rule.ahead:
            return []
        (read, width, _), at = self.rule.ahead, replace(self.spots[row], repeat=self.tiling.index(step.repeat))
        others, _ = self._others(step, run, self.run, width)
        return [read(replace(at, other=other, live=Live(width))) for other in others]

    def weighed(
        self,
        step: Step,
        scores: Sequence[Strip],
        is_masked: Callable[[], Truth],
        corner: tuple[int, int] = (0, 0),
        loaded: Loaded = lambda vector: (),
    ) -> list[Strip]:
        """The weights before any softmax. If tiles are skipped or ragged, only a step that `is_masked` gets a mask.

        The scores may be only some of the thread's, from the row and the run of `corner` on.
        """
        t, rule, width, keep = self.tiling, self.rule, self.rule.width, self.rule.keep_partly or self.rule.keep
        spots, fixed = self.spots[corner[0] :], self.fixed[corner[0] :]
        others, exist = self._others(step, corner[1], len(scores[0][0]), width)

        def ahead(k: int) -> Sequence[Value]:
            if not rule.ahead or rule.ahead.width == width:
                return loaded(k) if rule.ahead else []
            return [element(x, k % rule.ahead.width) for x in loaded(k // rule.ahead.width)]

        def at(row: int, k: int) -> Spot:
            gap = self.fragment_rows.gap_to(k, self.run, width)
            return replace(
                spots[row], repeat=t.index(step.repeat), other=others[k], live=Live(width), near=(others[0], gap)
            )

        def weighed(weigh: Callable[..., Sequence[Value]]) -> list[list[Value]]:
            """Where the rows share what was loaded, they take it together, so that its registers are soon free."""
            places, pieces, shared = list(itertools.product(rows, columns)), {}, cache(ahead)
            for row, k in sorted(places, key=itemgetter(1)) if rule.ahead else places:
                mine = (_piece(strip[row], k, width) for strip in scores)
                pieces[row, k] = weigh(at(row, k), *fixed[row], *mine, *shared(k))
            by_sum = (zip(*(pieces[row, k] for k in columns), strict=True) for row in rows)
            return [[_joined(of_one_sum, width) for of_one_sum in of_row] for of_row in by_sum]

        def masked(row: int) -> list[Value]:
            kept = [both(exist[k], keep(at(row, k), *fixed[row], *ahead(k)) if keep else True) for k in columns]
            mask, hidden = _joined(kept, width), fx.Float32(-math.inf if rule.gain else 0)
            return [fx.where(mask, weights, hidden) for weights in plain[row]]

        rows, columns = range(len(scores[0])), range(len(others))
        plain = by_row = weighed(rule.weigh) if rule.weigh else [[strip[row] for strip in scores] for row in rows]
        if rule.keep and not t.skips:
            by_row = list(map(masked, rows))
        elif rule.keep or t.is_ragged:
            by_row = fx.branch(is_masked(), lambda: list(map(masked, rows)), lambda: plain)
        return [list(strip) for strip in zip(*by_row, strict=True)]

    def _softmax(self, scores: Strip, exponent: float) -> tuple[Strip, Strip]:
        weights, factors = [], []
        for row, values in enumerate(scores):
            before = self.row_maxima[row]
            row_max = fx.maxnumf(before, self.fragment_rows.reduce(_largest(values), fx.maxnumf))
            weights.append(fx.exp2(fx.fma(values, *scale_and_shift(row_max, exponent))))
            factors.append(rescaling(before, row_max, exponent))
            self.row_maxima[row] = row_max
            self.totals[row] = fx.fma(self.totals[row], factors[-1], weights[-1].reduce("add"))
        return weights, factors

    def finish(
        self, results: Results, sums: Sequence[Callable[[int], Value]], run: int, slices: int = 1, mine: Value = 0
    ) -> None:
        """Each of `sums` gives the vector of a row, whose features come in runs of `run`.

        They are slice number `mine`, if threads with the same rows have cut the features into `slices`.
        """
        is_void = self.walk.is_void
        for row in range(len(self.spots)):
            vectors, statistics = [read(row) for read in sums], []
            features = [self.tiling.index(k) for k in self.fragment_rows.vectors(len(vectors[0]), run, results.width)]
            each, is_first = len(vectors[0]) * self.fragment_rows.groups, slices == 1 or mine == 0
            if slices > 1:
                features = [k + self.tiling.index(mine) * (each // results.width) for k in features]
            if self.rule.gain:
                row_max, total = self.row_maxima[row], self.fragment_rows.reduce(self.totals[row], lambda a, b: a + b)
                if is_void is not False:
                    row_max, total = fx.where(is_void, -math.inf, row_max), fx.where(is_void, 0.0, total)
                if results.operands:
                    vectors = [self._mended(row, vectors[0], row_max, total, results.operands, features)]
                vectors, statistics = [normalised(vectors[0], total)], [row_max, total]
            elif is_void is not False:
                vectors = [fx.where(is_void, 0.0, vector) for vector in vectors]
            whole = (results.features - (slices - 1) * each) // (run * self.fragment_rows.groups) * run // results.width
            fx.branch(
                self.exist[row], partial(self._store, results, row, vectors, statistics, features, whole, is_first)
            )

    def _store(
        self, results: Results, row: int, sums: Strip, statistics: Strip, features: Strip, whole: int, is_first: Truth
    ) -> None:
        """The first `whole` vectors exist in every thread."""
        at, width = self.spots[row], results.width
        if results.store:
            for k, feature in enumerate(features):
                live = Live(width) if k < whole else Live.of(feature, width, results.features)
                pieces = [_piece(vector, k, width) for vector in sums]
                results.store(replace(at, feature=feature, live=live), *pieces, *statistics)
        if results.store_row:
            results.store_row(
                replace(at, live=Live().where(both(is_first, self.fragment_rows.group == 0))), *statistics
            )

    def _mended(
        self, row: int, sums: Value, row_max: Value, total: Value, operands: Sequence[Matrix], features: Strip
    ) -> Value:
        """A masked weight is 0, but 0 times a NaN or an infinity is NaN. Such sums are taken again, slowly."""
        t, rule, (own, other, summed) = self.tiling, self.rule, operands
        exponent, size = (rule.gain or 1) * math.log2(math.e), t.tile[1]

        def add(number: Value, sums: Value) -> Value:
            position = t.index(self.walk.step(number // size).tile) * size + t.index(number % size)
            at = replace(self.spots[row], other=fx.min(position, t.index(t.others - 1)))
            among, which = replace(at, other=at.other // rule.width, live=Live(rule.width)), at.other % rule.width
            ahead = []
            if rule.ahead:
                read, width, _ = rule.ahead
                vectors = read(replace(at, other=at.other // width, live=Live(width)))
                ahead = [element(vector, at.other % width) for vector in vectors]

            def with_term() -> Value:
                score = splat(product_of_rows(own, other, at), rule.width)
                (score,) = rule.weigh(among, *self.fixed[row], score, *ahead) if rule.weigh else (score,)
                terms = _joined([summed.fetch(at, feature) for feature in features], summed.width)
                weight = fx.exp2((element(score, which) - row_max) * exponent)
                if rule.factor:
                    weight = _times(weight, element(rule.factor(among, *self.fixed[row]), which))
                return fx.fma(terms.to(fx.Float32), weight, sums)

            kept = element(rule.keep(among, *self.fixed[row], *ahead), which) if rule.keep else True
            return fx.branch(both(position < t.others, kept), with_term, lambda: sums)

        def again() -> Value:
            count = fx.where(total == 0, fx.Uint32(0), self.walk.count * size)
            return fx.loop(fx.Uint32(0), count, 1, add, fx.zeros_like(sums), unroll=1)

        is_spoiled = ~fx.isfinite(sums.reduce("add")) & ~fx.isnan(total)
        return fx.branch(both(self.exist[row], is_spoiled), again, lambda: sums)
