"""The launcher of a loop whose steps are kernels."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any, cast

import flydsl.expr as fx
from flydsl.dsl.launcher import jit

# How a kernel's tensor moves through its buffer: not at all, with the step's position, or between two copies.
FIXED, POSITION, CURRENT, NEXT = "fixed", "position", "current", "next"


def _launcher(source: str, captured: Mapping[str, Any]) -> Any:
    file = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"__name__": "generated", **captured}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return scope["launch"]


@jit
def run_steps(launches: fx.Constexpr, length: Any, *arguments: Any, stream: Any = None) -> None:
    _run(*cast(Any, launches), length=length, arguments=arguments, stream=stream)


def _run(
    sources: Sequence[str],
    before: Sequence[Any],
    each: Sequence[Any],
    reverse: bool,
    counts: tuple[int, int],
    *,
    length: Any,
    arguments: Sequence[Any],
    stream: Any,
) -> None:
    """Makes the launches `before` once, and those of `each` for `length` steps. The last state is in the first copy.

    The `arguments` are plain values, operands and results, and `counts` says how many there are of the first two.
    A launch has the places of its source, of the functions which that calls and of its sizes, and then its tensors.
    """
    tensors, length = arguments[counts[0] :], fx.Int64(length)

    def launch(launches: Sequence[Any], step: Any) -> None:
        left = length - step
        moved = {FIXED: 0, POSITION: left - 1 if reverse else step, CURRENT: left % 2, NEXT: (left + 1) % 2}
        for source, captured, sizes, places in launches:
            views = []
            for is_result, position, moves, far, shape, strides in places:
                pointer = (
                    fx.get_iter(tensors[position + counts[1] * is_result]) + fx.Int64(arguments[far]) * moved[moves]
                )
                views.append(fx.make_view(pointer, fx.make_layout(shape, strides)))
            launcher = _launcher(sources[source], {name: arguments[k] for name, k in captured})
            launcher(*(fx.Int64(arguments[k]) for k in sizes), *views, stream)

    def one_step(step: Any, state: tuple[()]) -> tuple[()]:
        launch(each, step)
        return state

    launch(before, fx.Int64(0))
    fx.loop(fx.Int64(0), length, fx.Int64(1), one_step, ())
