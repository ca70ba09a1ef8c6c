"""The quickest way to repeat a call on torch tensors: a function without loops or lists, printed for their number.

Beside an eager operator, every step of Python here shows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.runtime import environment
from flydsl.runtime.arrays.recognition import address_of, layout_test
from flydsl.runtime.program.executable import Pack
from flydsl.runtime.program.execution import Execution
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT

Repeat = Callable[[Sequence[Any]], Any]

_SOURCE = """
def bind(is_alike, is_unchanged, is_watched, holds, profiler, address, stream, execution, pack, otherwise, {new}):
    def repeat(args):
        if len(args) == {count}:
            {arguments}, = args
            if is_alike({arguments}) and is_unchanged() and not is_watched() and holds():
                {find}
                if {all} and not ({any}) % {alignment} and not profiler._is_profiler_enabled:
                    {allocate}
                    execution.play(stream(), {addresses})
                    return {results}
        return otherwise(args)
    return repeat
"""


@functools.cache
def _binder(count: int, outputs: int, has_workspace: bool, is_bare: bool) -> Callable[..., Repeat]:
    given, fresh = [f"at{k}" for k in range(count)], range(outputs + has_workspace)
    text = _SOURCE.format(
        new=", ".join(f"allocate{k}" for k in fresh),
        count=count,
        arguments=", ".join(f"in{k}" for k in range(count)),
        find="; ".join(f"at{k} = address(in{k})" for k in range(count)),
        all=" and ".join(given),
        any=" | ".join(given),
        alignment=ALLOCATION_ALIGNMENT,
        allocate="; ".join(f"out{k} = allocate{k}()" for k in fresh),
        addresses=", ".join([*given, *(f"address(out{k})" for k in fresh), *["0"] * (not has_workspace)]),
        results="out0" if is_bare else f"pack([{', '.join(f'out{k}' for k in range(outputs))}])",
    )
    scope: dict[str, Any] = {}
    exec(compile(text, __file__ + ":generated", "exec"), scope)
    bind: Callable[..., Repeat] = scope["bind"]
    return bind


def shortcut(
    examples: Sequence[Any],
    execution: Execution,
    pack: Pack,
    is_watched: Callable[[], Any],
    holds: Callable[[], bool],
    otherwise: Repeat,
) -> Repeat:
    """For an execution that `needs_only_addresses`. Arguments that are not like the examples go to `otherwise`."""
    if (is_alike := layout_test(examples)) is None or (allocators := execution.torch_arrays) is None:
        return otherwise
    outputs = len(allocators) - execution.has_workspace
    is_bare = pack([...] * outputs) is ...
    tests = is_alike, environment.watch(), is_watched, holds, execution.profiler
    bind = _binder(len(examples), outputs, execution.has_workspace, is_bare)
    return bind(*tests, address_of(), execution.current_stream, execution, pack, otherwise, *allocators)
