"""The ways to the first elements of rows, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from flydsl import dtypes
from flydsl.graph.ir.ranges import Range
from flydsl.graph.ir.rounding import integer_range
from flydsl.graph.ir.sort_nodes import MAX_SMALLEST
from flydsl.graph.ops import reductions
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import maximum, minimum, where
from flydsl.graph.ops.indexing import take_along_axis
from flydsl.graph.ops.manipulation import pad_axis, reshape, sliced
from flydsl.graph.ops.promotion import astype
from flydsl.graph.tracing.tensor import Tensor
from flydsl.lower.sort.calls import call_selection, call_sort
from flydsl.lower.sort.words import Packing
from flydsl.schedule.plans.rows.choose_sort import longest_sorted
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

MIN_GROUP = 4
LONG_ROW, SHORT_ROW, MANY_ELEMENTS = 4096, 1024, 1 << 20  # groups take two more launches, which have to pay
SELECTING_ROWS, SELECTED_ROW = 24, 1 << 14  # with fewer and longer rows, a block for each is slower than a sort

Results = tuple[Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Request:
    """Which results are read. `span` is the range of the elements, if they are integers."""

    target: Target
    span: Range
    descending: bool
    has_values: bool = True
    has_indices: bool = True

    def first(self, x: Tensor, count: Extent) -> Results:
        """Of each row. A dynamic count is found at its largest."""
        if is_dynamic(count):
            most = min(upper_bound(count), upper_bound(x.shape[1]))
            if count == x.shape[1] and self._fuses(packing := self._packing(x, count), count, most):
                return self._results(packing, self._sorted(x, packing))
            return _each(self._first(x, most, count), lambda y: _head(y, count))
        return self._first(x, int(count), count)

    def at(self, x: Tensor, place: Extent) -> Results:
        """The element of each row that sorts to a place."""
        packing, count = self._packing(x, 1), upper_bound(place) + 1
        is_near = not is_dynamic(place) and (count <= MAX_SMALLEST or self._group(x, count, packing))
        if not is_near and self._fuses(packing, x.shape[1], MAX_SMALLEST + 1):
            is_there = positions(x.graph, x.shape, 1) == place
            return self._results(
                packing, reductions.max(where(is_there, self._sorted(x, packing), 0), 1, keepdims=True)
            )
        if not is_near and self._selects(x):
            return self._taken(x, self._selected(x, place, 1))
        return _each(self.first(x, place + 1), lambda y: sliced(y, {1: slice(place, place + 1)}))

    def _sorted(self, x: Tensor, packing: Packing) -> Tensor:
        words = packing.pack(x, positions(x.graph, x.shape, 1))
        return x.graph.emit("sorted", (words,), x.shape, words.dtype)

    def _selects(self, x: Tensor) -> bool:
        return upper_bound(x.shape[0]) >= SELECTING_ROWS or upper_bound(x.shape[1]) <= SELECTED_ROW

    def _selected(self, x: Tensor, place: Extent, kept: int) -> Tensor:
        found = call_selection(self._padded(x, upper_bound(x.shape[1])), place, kept, self.descending, self.target)
        return maximum(minimum(found, x.shape[1] - 1), 0)

    def _taken(self, x: Tensor, index: Tensor) -> Results:
        return take_along_axis(x, index, 1) if self.has_values else None, astype(
            index, dtypes.int64
        ) if self.has_indices else None

    def _among(self, candidates: Tensor, index: Tensor, count: int) -> Results:
        """For candidates that lie in the order of their indices."""
        values, places = self.first(candidates, count)
        return values, places if places is None else astype(take_along_axis(index, places, 1), dtypes.int64)

    def _packing(self, x: Tensor, count: Extent) -> Packing:
        """The two zeros are equal but not the same, so a whole sort of floats has to be stable for its values too."""
        is_stable = self.has_indices or (x.dtype.is_float and count == x.shape[1])
        return Packing(x.dtype, self.span, x.shape[1], self.descending, is_stable)

    def _first(self, x: Tensor, count: int, asked: Extent) -> Results:
        packing = self._packing(x, asked)
        if group := self._group(x, count, packing):
            return self._in_best_groups(x, count, group, packing)
        if self._fuses(packing, x.shape[1], count):
            return self._unpacked(packing, packing.pack(x, positions(x.graph, x.shape, 1)), count)
        if not is_dynamic(asked) and MAX_SMALLEST < count <= upper_bound(x.shape[1]) // 2 and self._selects(x):
            index = self._selected(x, count - 1, count)
            return self._among(take_along_axis(x, index, 1), index, count)
        if x.dtype.is_float or packing.key_bits > x.dtype.bits // 2:
            wanted = self.has_values, self.has_indices
            return call_sort(self._padded(x, upper_bound(x.shape[1])), count, self.descending, wanted, self.target)
        keys = packing.key(x)
        found, indices = replace(self, span=Range(*integer_range(keys.dtype)), descending=False).first(keys, count)
        return None if found is None else packing.element(found), indices

    def _fuses(self, packing: Packing, length: Extent, count: int) -> bool:
        word = packing.word
        return word is not None and (count <= MAX_SMALLEST or upper_bound(length) <= longest_sorted(word, self.target))

    def _unpacked(self, packing: Packing, words: Tensor, count: int) -> Results:
        (rows, length), graph, last = words.shape, words.graph, integer_range(words.dtype)[1]
        if count <= MAX_SMALLEST and count < upper_bound(length):
            words = graph.emit("smallest", (words,), (rows, count), words.dtype)
        else:
            words = graph.emit("sorted", (words,), words.shape, words.dtype)
            words = _head(pad_axis(words, 1, 0, upper_bound(length) - length, last), count)
        return self._results(packing, words)

    def _results(self, packing: Packing, words: Tensor) -> Results:
        return packing.values(words) if self.has_values else None, packing.indices(words) if self.has_indices else None

    def _padded(self, x: Tensor, length: Extent) -> Tensor:
        """With elements that sort after all the others."""
        ends = (math.nan, -math.inf) if x.dtype.is_float else (upper_bound(self.span.high), self.span.low)
        return pad_axis(x, 1, 0, length - x.shape[1], ends[self.descending])

    def _group(self, x: Tensor, count: int, packing: Packing) -> int | None:
        length, is_many = upper_bound(x.shape[1]), upper_bound(x.size) >= MANY_ELEMENTS
        group = 1 << (length // count).bit_length() // 2
        if count <= MAX_SMALLEST and packing.word:
            pays = is_many and length > SHORT_ROW and packing.word.bits > 32 and count > 2
        else:
            pays = (
                length > LONG_ROW or (is_many and length > SHORT_ROW) or (length >= LONG_ROW // 2 and group > MIN_GROUP)
            )
        if count * group > longest_sorted(dtypes.uint64, self.target) and self._selects(x):
            return None
        return group if pays and group >= MIN_GROUP else None

    def _in_best_groups(self, x: Tensor, count: int, group: int, packing: Packing) -> Results:
        """The first `count` lie in the `count` runs of `group` with the best elements, so no others compete."""
        rows, length = x.shape
        runs = -(-upper_bound(length) // group)
        grouped = reshape(self._padded(x, runs * group), (rows, runs, group))
        if self.descending or not x.dtype.is_float:
            bests, ranking = (reductions.max if self.descending else reductions.min)(grouped, 2), self
        else:  # a minimum has to pass over NaN
            bests = reductions.min(replace(packing, has_index=True).key(grouped), 2)
            ranking = replace(self, span=Range(*integer_range(bests.dtype)))
        chosen = ranking._indices(bests, count)
        if not (fuses := self._fuses(packing, count * group, count)):  # equal elements then keep their order by place
            chosen = take_along_axis(chosen, Request(self.target, Range(0, runs - 1), False)._indices(chosen, count), 1)
        chosen = maximum(minimum(chosen, runs - 1), 0)[..., None]
        candidates = reshape(take_along_axis(grouped, chosen, 1), (rows, count * group))
        index = astype(chosen, dtypes.int32) * group + astype(positions(x.graph, (1, 1, group), 2), dtypes.int32)
        index = reshape(index, candidates.shape)
        if not fuses:
            return self._among(candidates, index, count)
        words = packing.pack(candidates, index)
        if runs * group != length:
            words = where(index < length, words, integer_range(words.dtype)[1])
        return self._unpacked(packing, words, count)

    def _indices(self, x: Tensor, count: int) -> Tensor:
        _, indices = replace(self, has_values=False, has_indices=True).first(x, count)
        if indices is None:
            raise TypeError("a sort gave no indices")
        return indices


def _each(results: Results, function: Callable[[Tensor], Tensor]) -> Results:
    values, indices = (y if y is None else function(y) for y in results)
    return values, indices


def _head(x: Tensor, count: Extent) -> Tensor:
    return sliced(x, {1: slice(count)})
