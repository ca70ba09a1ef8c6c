"""Run-time loops over explicit values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flydsl.dsl import gpu, trace, values
from flydsl.dsl.control import Flat, agree, move_regions, typed, zero_like
from flydsl.dsl.numeric import Int32, Int64, as_numeric, integer_type
from flydsl.dsl.promotion import promote
from flydsl.errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from mlir import ir


class Span:
    """The values of a `range` whose bounds may be known only at run time."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        bounds = [as_numeric(bound, name) for name, bound in {"start": start, "stop": stop, "step": step}.items()]
        if any(bound.is_float for bound in bounds):
            raise ArgumentError(f"the bounds of a loop are integers, not {', '.join(map(repr, bounds))}")
        dtype = promote(promote(promote(Int32, bounds[0].dtype), bounds[1].dtype), bounds[2].dtype)
        if not dtype.signed and any(bound.value < 0 if bound.is_static() else bound.signed for bound in bounds):
            dtype = promote(Int64, integer_type(dtype.width))  # range(n - 1, -1, -1) must not read -1 as unsigned
        self.dtype = dtype
        self.start, self.stop, self.step = (bound.to(dtype) for bound in bounds)
        if self.step.is_static() and self.step.value == 0:
            raise ArgumentError("step: the step of a loop must not be zero")

    def is_plain(self) -> bool:
        """Whether counting up from `start` is sure to pass `stop` without overflowing."""
        if not self.step.is_static() or self.step.value < 0:
            return False
        last = self.stop.value + self.step.value - 1 if self.stop.is_static() else None
        return self.step.value == 1 or (last is not None and self.dtype.represent(last) == last)

    def count(self) -> Any:
        """The number of iterations, as an unsigned integer."""
        unsigned, rising = integer_type(self.dtype.width, False), self.step > 0
        gpu.check(self.step != 0, "the step of a loop is zero")
        low, high = rising.select(self.start, self.stop), rising.select(self.stop, self.start)
        steps = ((high - low).to(unsigned) - 1) // abs(self.step).to(unsigned) + 1
        return ((low < high) & (self.step != 0)).select(steps, 0)

    def at(self, iteration: Any) -> Any:
        return self.start + iteration.to(self.dtype) * self.step


def unroll_attributes(unroll: Any, full: bool = False) -> dict[str, ir.Attribute]:
    if unroll is None and not full:
        return {}
    if not full and (not hasattr(unroll, "__index__") or operator.index(unroll) < 1):
        raise ArgumentError(f"unroll: expected a positive integer, got {unroll!r}")
    option = "full = true" if full else "disable = true" if unroll == 1 else f"count = {int(unroll)} : i32"
    return {"loop_annotation": trace.parse_attribute(f"#llvm.loop_annotation<unroll = <{option}>>")}


class Loop:
    """A loop under construction. For each of `scopes` in turn, open it and call `inside`; then call `finish`."""

    def __init__(self, initial: Sequence[Any], blocks: int) -> None:
        self._before = [Flat.of(value) for value in initial]
        self._leaves = [[typed(leaf) for leaf in flat.leaves] for flat in self._before]
        self._initial = [values.as_ir_value(leaves) for leaves in self._leaves]
        self._holder = trace.create("scf.while", regions=blocks)
        self.scopes = [trace.Scope(trace.current(), region.blocks.append()) for region in self._holder.regions]
        self._arguments: list[list[list[ir.Value]]] = []  # by block, by carried value, by leaf

    def _add_argument(self, scope: trace.Scope, like: ir.Value) -> ir.Value:
        return scope.block.add_argument(like.type, self._holder.location)

    def inside(self) -> list[Any]:
        """The carried values as the next block sees them."""
        scope = self.scopes[len(self._arguments)]
        self._arguments.append([[self._add_argument(scope, value) for value in group] for group in self._initial])
        groups = zip(self._before, self._leaves, self._arguments[-1], strict=True)
        return [flat.structure.rebuild(map(values.like, leaves, arguments)) for flat, leaves, arguments in groups]

    def disagreement(self, position: int, what: str, after: Flat) -> TraceError | None:
        """The error for a value that cannot be the next iteration's, if there is one."""
        before, leaves = self._before[position], self._leaves[position]
        if agree(before._replace(leaves=leaves), after):
            return None
        return TraceError(
            f"{what} enters a run-time loop as {before.structure.rebuild(leaves)!r} and leaves its body as "
            f"{after.value!r}; types, lengths, keys and constants must agree. "
            "Give it its final type before the loop, or unroll with fx.range_constexpr"
        )

    def discard(self) -> None:
        """Removes the unfinished loop, with all that was traced into it."""
        self._holder.erase()

    def is_read(self, position: int) -> bool:
        return any(next(iter(value.uses), None) for block in self._arguments for value in block[position])

    def finish(self, final: Sequence[Flat | None], late: Sequence[Flat] = ()) -> list[Any]:
        """The values after the loop: one for each of `final`, where None means unchanged, then one for each of `late`.

        A late value is first made in the body, and nobody reads it unless the last iteration made it.
        """
        passed: list[tuple[list[Any], int, ir.Value, ir.Value]] = []  # where the result goes; first and next value
        unchanged: dict[ir.Value, ir.Value] = {}
        outcomes = [(flat, list(flat.leaves)) for flat in (*self._before, *late)]
        with self.scopes[-1]:
            for position, after in enumerate(final):
                leaves = outcomes[position][1]
                for index, start in enumerate(self._initial[position]):
                    leaf, arguments = self._leaves[position][index], [b[position][index] for b in self._arguments]
                    end = arguments[-1] if after is None else values.as_ir_value(typed(after.leaves[index], leaf))
                    if trace.identity(end) == trace.identity(arguments[-1]):
                        unchanged.update(dict.fromkeys(map(trace.identity, arguments), start))
                    else:
                        passed.append((leaves, index, start, end))
            made = [
                (leaves, index, values.as_ir_value(leaf))
                for _, leaves in outcomes[len(final) :]
                for index, leaf in enumerate(leaves)
                if values.is_runtime(leaf)
            ]
        for leaves, index, end in made:
            passed.append((leaves, index, values.as_ir_value(zero_like(leaves[index])), end))
            for scope in self.scopes:
                self._add_argument(scope, end)
        ends = [unchanged.get(trace.identity(end), end) for *_, end in passed]
        self._drop(unchanged)
        operation = self._emit([start for _, _, start, _ in passed], ends)
        move_regions(self._holder, self.scopes, operation)
        for (leaves, index, *_), result in zip(passed, operation.results, strict=True):
            leaves[index] = values.like(leaves[index], result)
        changed = {id(leaves) for leaves, *_ in passed}
        return [flat.structure.rebuild(leaves) if id(leaves) in changed else flat.value for flat, leaves in outcomes]

    def _drop(self, unchanged: dict[ir.Value, ir.Value]) -> None:
        """A leaf that the body leaves alone is not carried, so it keeps what is known about it."""
        for scope in self.scopes:
            for number, argument in reversed(list(enumerate(scope.block.arguments))):
                if (start := unchanged.get(trace.identity(argument))) is not None:
                    argument.replace_all_uses_with(start)
                    scope.block.erase_argument(number)

    def _emit(self, starts: list[ir.Value], ends: list[ir.Value]) -> ir.Operation:
        """Ends the blocks, and makes the operation with empty regions."""
        raise NotImplementedError


class CountedLoop(Loop):
    """An `scf.for`, which can only count upward; any other span is mapped from its iteration numbers."""

    def __init__(self, span: Span, initial: Sequence[Any], attributes: dict[str, ir.Attribute]) -> None:
        self._span, self._plain = span, span.is_plain()
        bounds = [span.start, span.stop, span.step] if self._plain else [span.dtype(0), span.count(), span.dtype(1)]
        self._bounds, self._attributes = values.as_ir_value(bounds), dict(attributes)
        if not (self._plain and span.dtype.signed):
            self._attributes["unsignedCmp"] = trace.parse_attribute("unit")
        super().__init__(initial, blocks=1)
        self._counter = self._add_argument(self.scopes[0], self._bounds[0])

    def index(self) -> Any:
        counter = self._span.dtype.wrap(self._counter)
        return counter if self._plain else self._span.at(counter)

    def _emit(self, starts: list[ir.Value], ends: list[ir.Value]) -> ir.Operation:
        trace.create("scf.yield", (), ends, point=self.scopes[0].point)
        types = [value.type for value in starts]
        return trace.create("scf.for", types, [*self._bounds, *starts], self._attributes, regions=1)


class TestedLoop(Loop):
    """An `scf.while`: a block that ends in `test`, then the body."""

    def __init__(self, initial: Sequence[Any], attributes: dict[str, ir.Attribute]) -> None:
        super().__init__(initial, blocks=2)
        self._attributes = attributes

    def test(self, condition: Any) -> None:
        # Made now, so that it follows the condition if that turns out to be an argument that is dropped.
        self._test = trace.create("scf.condition", (), [values.as_ir_value(condition)])

    def _emit(self, starts: list[ir.Value], ends: list[ir.Value]) -> ir.Operation:
        head, body = self.scopes
        condition = self._test.operands[0]
        self._test.erase()
        trace.create("scf.condition", (), [condition, *head.block.arguments], point=head.point)
        trace.create("scf.yield", (), ends, point=body.point)
        return trace.create("scf.while", [value.type for value in starts], starts, self._attributes, regions=2)


def loop(
    start: Any, stop: Any, step: Any, body: Callable[[Any, Any], Any], carried: Any = (), *, unroll: int | None = None
) -> Any:
    """Runs `carried = body(i, carried)` for i in `range(start, stop, step)`, and returns the last `carried`.

    `unroll=1` forbids unrolling. With nothing carried, `body` may return None.
    """
    region = CountedLoop(Span(start, stop, step), [carried], unroll_attributes(unroll))
    with region.scopes[0]:
        (inside,) = region.inside()
        result = body(region.index(), inside)
        if type(carried) in (tuple, list) and (result is None or type(result) in (tuple, list)):
            result = type(carried)(result or ())
        after = Flat.of(result)
    if error := region.disagreement(0, "the carried value", after):
        raise error
    return region.finish([after])[0]
