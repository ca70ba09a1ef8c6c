"""What rewritten code calls. Each statement decides while tracing whether it is Python's or a run-time one."""

from __future__ import annotations

import builtins
import functools
import numbers
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flydsl.dsl import gpu, trace
from flydsl.dsl.arithmetic import as_operand
from flydsl.dsl.control import Branch, Flat, branch, condition_of, disagreement, typed
from flydsl.dsl.loops import CountedLoop, Loop, Span, TestedLoop, unroll_attributes
from flydsl.dsl.numeric import Boolean, Numeric
from flydsl.dsl.operand import Operand
from flydsl.dsl.rewrite.state import MISSING, Slot, State, Variables
from flydsl.errors import ArgumentError, Location, TraceError

__all__ = ["Variables", "branch"]  # rewritten code reaches these through this module too

L = TypeVar("L", bound=Loop)

_MOST_GUARDED_ITERATIONS = 4096
_COLLECTIONS = (tuple, list, range, Set, Mapping, ValuesView)


def const_expr(x: Any) -> Any:
    """Marks the condition of an `if` or a `while` as one that Python decides while tracing."""
    return x


def range_constexpr(*args: Any) -> range:
    """A `range` that is unrolled while tracing, so that its variable is a Python int."""
    return range(*args)


def _unbind(slot: Slot) -> None:
    trace.current().state.setdefault(_unbind, set()).add(slot.name)
    slot.set(MISSING)


@contextmanager
def explaining_unbound_names() -> Iterator[None]:
    """Says why a name is unbound, when a run-time statement is the reason."""
    try:
        yield
    except NameError as error:
        name, innermost = re.search(r"'(\w+)'", str(error)), error.__traceback__
        if name is None or innermost is None or name[1] not in trace.current().state.get(_unbind, ()):
            raise
        while innermost.tb_next is not None:
            innermost = innermost.tb_next
        raise TraceError(
            f"`{name[1]}` has no value here, since a run-time branch or loop binds it on only some paths; "
            "give it a value of the same type before that statement",
            location=Location(innermost.tb_frame.f_code.co_filename, innermost.tb_lineno),
        ) from error


class If:
    def __init__(self, condition: Any, variables: Variables) -> None:
        self._condition = condition_of(condition)
        self._is_static = isinstance(self._condition, bool)
        if not self._is_static:
            self._state, self._region = State(variables), Branch(self._condition)
            self._outcomes: list[list[Any]] = []

    def then(self) -> bool:
        if self._is_static:
            return self._condition
        trace.current().enter(self._region.arms[0])
        return True

    def otherwise(self) -> bool:
        if self._is_static:
            return not self._condition
        self._close_arm()
        self._state.write(self._state.initial)
        trace.current().enter(self._region.arms[1])
        return True

    def _close_arm(self) -> None:
        self._state.check_sizes("branch")
        trace.current().leave(self._region.arms[len(self._outcomes)])
        self._outcomes.append(self._state.read())

    def _has_jumped(self, side: int) -> bool:
        pairs = zip(self._state.slots, self._outcomes[side], strict=True)
        return any(slot.is_flag and value is True for slot, value in pairs)

    def end(self) -> None:
        if self._is_static:
            return
        self._close_arm()
        state, (first, second) = self._state, self._outcomes
        changed = [k for k, slot in enumerate(state.slots) if first[k] is not second[k]]
        flats: list[dict[int, Flat]] = []
        for arm, outcome in zip(self._region.arms, self._outcomes, strict=True):
            state.write(outcome)  # a container is flattened with the items that this arm left in it
            with arm:
                flats.append({k: Flat.of(outcome[k]) for k in changed if state.slots[k].is_live})
        merged, pairs = [], []
        for k in changed:
            pair = self._pair(state.slots[k], flats[0][k], flats[1][k]) if k in flats[0] else None
            if pair is None:
                _unbind(state.slots[k])
            else:
                merged.append(state.slots[k])
                pairs.append(pair)
        for slot, value in zip(merged, self._region.merge(pairs), strict=True):
            slot.set(value)

    def _pair(self, slot: Slot, a: Flat, b: Flat) -> tuple[Flat | None, Flat | None] | None:
        """The two values to merge, or None if the slot ends up unbound."""
        if a.value is MISSING or b.value is MISSING:
            if not (slot.is_result or self._has_jumped(0 if a.value is MISSING else 1)):
                return None
            return (None, b) if a.value is MISSING else (a, None)
        error = disagreement(str(slot), a, b)
        if error and not slot.is_optional:
            raise error
        return None if error else (a, b)


class Guard(If):
    """Runs its body unless a jump has set `flag`."""

    def __init__(self, flag: Any, variables: Variables) -> None:
        super().__init__(negation(flag), variables)

    def then(self) -> bool:
        if not self._is_static:
            self._state.clear_flags()
        return super().then()

    def _has_jumped(self, side: int) -> bool:
        return side == 1 or super()._has_jumped(side)


class _Carrying(Generic[L]):
    """Carries a statement's state through a `Loop`, after some values of the loop's own.

    A static scalar in an attribute that looks constant stays static. If the body changes it after all, `start_over`
    carries it too, and the body is traced again.
    """

    def __init__(self, variables: Variables, make: Callable[[list[Any]], L], own: Sequence[Any] = ()) -> None:
        self.state = State(variables)
        self.slots: list[Slot] = []
        self._assumed: dict[Slot, Any] = {}
        for slot, value in zip(self.state.slots, self.state.initial, strict=True):
            if not slot.is_live or value is MISSING or slot.is_result:
                continue
            if not slot.is_written and isinstance(value, Operand) and value.is_static() and slot.looks_constant:
                self._assumed[slot] = value
            elif slot.is_written or isinstance(value, Operand):
                self.slots.append(slot)
        self._own = len(own)
        self._make = lambda: make([*own, *(slot.get() for slot in self.slots)])
        self.loop = self._make()

    def start_over(self) -> bool:
        """At the end of the body, says whether it has to be traced again, into a new `loop`."""
        changed = [slot for slot, value in self._assumed.items() if slot.get() is not value]
        if changed:
            trace.current().leave(self.loop.scopes[-1])
            self.loop.discard()
            self.state.restore()
            self.slots += changed
            self._assumed = {slot: value for slot, value in self._assumed.items() if slot not in changed}
            self.loop = self._make()
        return bool(changed)

    def enter(self, scope: trace.Scope) -> list[Any]:
        """Opens the next block, and returns the loop's own values in it."""
        trace.current().enter(scope)
        inside = self.loop.inside()
        for slot, value in zip(self.slots, inside[self._own :], strict=True):
            slot.set(value)
        if scope is self.loop.scopes[-1]:
            self.state.clear_flags()
        return inside[: self._own]

    def finish(self, own: Sequence[Any] = ()) -> list[Any]:
        """Closes the body, given the next of the loop's own values. Returns their last ones."""
        state, loop, carried = self.state, self.loop, set(self.slots)
        state.check_sizes("loop")
        final: list[Flat | None] = []
        lost = []
        for position, value in enumerate([*own, *(slot.get() for slot in self.slots)]):
            slot = self.slots[position - self._own] if position >= self._own else None
            flat = Flat.of(value)
            error = loop.disagreement(position, str(slot or "the yielded state"), flat)
            if error and (slot is None or not slot.is_optional or slot.is_shared or loop.is_read(position)):
                raise error
            final.append(None if error else flat)
            lost += [slot] if error and slot else []
        late, late_values = [], []
        for slot, before, after in zip(state.slots, state.initial, state.read(), strict=True):
            if slot in carried:
                continue
            if slot.is_result and after is not MISSING:
                late.append(slot)
                late_values.append(Flat.of(after))
            elif after is not before and slot.is_written:
                lost.append(slot)
            elif after is not before and not (type(after) is type(before) and (after == before) is True):
                raise TraceError(
                    f"{slot} changes from {before!r} to {after!r} in a run-time loop, where the source does not show "
                    "it; make it a scalar such as fx.Int32(0) before the loop, or assign it in the loop itself"
                )
        trace.current().leave(loop.scopes[-1])
        results = loop.finish(final, late_values)
        for slot, value in zip([*self.slots, *late], results[self._own :], strict=True):
            slot.set(value)
        for slot in lost:
            _unbind(slot)
        return results[: self._own]


@dataclass
class _Range:
    span: Span
    attributes: dict[str, Any]
    init: list[Any] | None


def range_of(function: Any, unrolled: bool, /, *bounds: Any, **options: Any) -> Any:
    """`range(...)` as a loop's iterable. Inside a loop over a Python iterable, static bounds stay Python's."""
    if function is not builtins.range:
        return function(*bounds, **options)
    if unrolled and not options and not any(isinstance(bound, Operand) and not bound.is_static() for bound in bounds):
        return range(*bounds)
    if unknown := set(options) - {"init", "unroll", "unroll_full"}:
        raise ArgumentError(f"{unknown.pop()}: the keywords of range are init, unroll and unroll_full")
    if not 1 <= len(bounds) <= 3:
        raise ArgumentError(f"range takes one to three bounds, not {len(bounds)}")
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    attributes = unroll_attributes(options.get("unroll"), bool(options.get("unroll_full")))
    return _Range(Span(start, stop, step), attributes, _explicit(options["init"]) if "init" in options else None)


def _explicit(state: Any) -> list[Any]:
    """The state of `init=` or `yield`, in which programs mix scalars and vectors with their bare MLIR values."""
    items = state if isinstance(state, list | tuple) else [state]
    return [as_operand(item) if trace.is_ir_value(item) and "!llvm" not in str(item.type) else item for item in items]


class Unrolling:
    """Puts each iteration under a guard, once the flag that stops the loop is a run-time value."""

    def __init__(self, variables: Variables, stop: str | None) -> None:
        self._variables, self._stop = variables, stop
        self._guard: Guard | None = None
        self._guarded = 0

    def begin(self) -> bool:
        """Ends the last iteration, if any. Returns whether another may run."""
        self.end()
        flag = self._variables.slot(self._stop).get() if self._stop else False
        if isinstance(flag, bool) or flag.is_static():
            return not flag
        self._guarded += 1
        if self._guarded > _MOST_GUARDED_ITERATIONS:
            raise TraceError(
                "an unrolled loop must end by itself, not only by a run-time break; use `while` or `range`"
            )
        self._guard = Guard(flag, self._variables)
        return self._guard.then()

    def test(self, more: Any) -> bool:
        if not more:
            self.end()
        return bool(more)

    def end(self) -> None:
        guard, self._guard = self._guard, None
        if guard is not None:
            guard.otherwise()
            guard.end()


class For:
    def __init__(self, iterable: Any, variables: Variables, stop: str | None, target: str | None) -> None:
        self._iterable, self._variables, self._stop, self._target = iterable, variables, stop, target
        self._state: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._iterable, _Range):
            return self._unrolled()
        if self._target is not None:
            slot = self._variables.slot(self._target)
            if type(slot.get()) is int and self._target in self._variables.live:
                slot.set(typed(slot.get(), self._iterable.span.dtype(0)))
        return self._counted(self._iterable) if self._stop is None else self._tested(self._iterable, self._stop)

    def _unrolled(self) -> Iterator[Any]:
        items, unrolling = iter(self._iterable), Unrolling(self._variables, self._stop)
        while unrolling.begin() and unrolling.test((item := next(items, MISSING)) is not MISSING):
            yield item

    def _counted(self, source: _Range) -> Iterator[Any]:
        own = [] if source.init is None else [source.init]
        carrying = _Carrying(self._variables, lambda initial: CountedLoop(source.span, initial, source.attributes), own)
        while True:
            inside, loop = carrying.enter(carrying.loop.scopes[0]), carrying.loop
            yield (loop.index(), inside[0]) if own else loop.index()
            if not carrying.start_over():
                break
        (self._state,) = carrying.finish([self._state] if own else []) or [[]]

    def _tested(self, source: _Range, stop: str) -> Iterator[Any]:
        count = source.span.count()
        carrying = _Carrying(self._variables, lambda initial: TestedLoop(initial, source.attributes), [count.dtype(0)])
        while True:
            head, body = carrying.loop.scopes
            (iteration,) = carrying.enter(head)
            carrying.loop.test((iteration < count) & negation(self._variables.slot(stop).get()))
            trace.current().leave(head)
            (iteration,) = carrying.enter(body)
            yield source.span.at(iteration)
            if not carrying.start_over():
                break
        carrying.finish([iteration + 1])

    def give(self, state: Any) -> None:
        self._state = _explicit(state)

    def given(self) -> Any:
        return self._state[0] if len(self._state) == 1 else self._state


class While:
    """Python evaluates the test and the body once each."""

    def __init__(self, variables: Variables) -> None:
        self._carrying = _Carrying(variables, lambda initial: TestedLoop(initial, {}))
        self._has_begun = False

    def begin(self) -> bool:
        if self._has_begun and not self._carrying.start_over():
            self._carrying.finish()
            return False
        self._has_begun = True
        self._carrying.enter(self._carrying.loop.scopes[0])
        self._at_head = self._carrying.state.read()
        return True

    def test(self, condition: Any) -> bool:
        carrying = self._carrying
        head, body = carrying.loop.scopes
        carrying.state.check_sizes("loop")
        for slot, before in zip(carrying.state.slots, self._at_head, strict=True):
            if slot.get() is not before:
                raise TraceError(f"the test of a run-time `while` changes {slot}; change it in the body instead")
        carrying.loop.test(condition_of(condition))
        trace.current().leave(head)
        carrying.enter(body)
        return True


def negation(value: Any) -> Any:
    condition = condition_of(value)
    return not condition if isinstance(condition, bool) else ~condition


def _short_circuit(decisive: bool, first: Any, rest: Sequence[Callable[[], Any]]) -> Any:
    """A static operand acts as in Python. From the first run-time one on, the result is a Boolean."""
    if not rest:
        return first
    condition = condition_of(first)

    def remainder() -> Any:
        return _short_circuit(decisive, rest[0](), rest[1:])

    if isinstance(condition, bool):
        return first if condition == decisive else remainder()
    arms = (lambda: condition_of(remainder()), lambda: decisive)
    return branch(condition, *(arms[::-1] if decisive else arms))


def both(first: Any, *rest: Callable[[], Any]) -> Any:
    return _short_circuit(False, first, rest)


def either(first: Any, *rest: Callable[[], Any]) -> Any:
    return _short_circuit(True, first, rest)


def chain(comparisons: Sequence[Callable[[Any, Any], Any]], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    """`a < b <= c`, which evaluates each operand at most once."""
    first = comparisons[0](left, right)
    return both(first, lambda: chain(comparisons[1:], right, later[0](), *later[1:])) if later else first


def membership(item: Any, container: Any) -> Any:
    """`item in container`. Python's own would look a run-time scalar up in a set by identity, and never find it."""
    if not _is_number(item) or not isinstance(container, _COLLECTIONS):
        return item in container
    if isinstance(container, range):
        if not _is_run_time(item):
            return (item.value if isinstance(item, Numeric) else item) in container
        if not container:
            return False
        low, high = sorted((container[0], container[-1]))
        return (item >= low) & (item <= high) & ((item - low) % abs(container.step) == 0)
    if not any(map(_is_run_time, (item, *container))):
        return item in container
    if isinstance(container, Mapping) and any(map(_is_run_time, container)):  # a cache, keyed by identity
        return item in container
    matches = [item == member for member in container if _is_number(member)]
    return functools.reduce(operator.or_, matches) if matches else False


def is_truth_value(value: Any, truth: bool) -> Any:
    """`value is True` or `value is False`, which must not change once a run-time statement has carried the bool."""
    return value == truth if isinstance(value, Boolean) else value is truth


def _is_number(value: Any) -> bool:
    return isinstance(value, Numeric | numbers.Real)


def _is_run_time(value: Any) -> bool:
    return isinstance(value, Numeric) and not value.is_static()


def assertion(value: Any, text: str) -> bool:
    """A run-time `assert` is checked by the simulator."""
    condition = condition_of(value)
    if isinstance(condition, bool):
        return condition
    gpu.check(condition, text)
    return True
