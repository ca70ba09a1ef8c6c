"""The quickest way to repeat a call on torch tensors. Every step of Python here shows beside an eager operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.runtime import environment
from flydsl.runtime.arrays.recognition import address_of, layout_test
from flydsl.runtime.program.executable import Pack
from flydsl.runtime.program.execution import Execution
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT

Repeat = Callable[[Sequence[Any]], Any]


def shortcut(
    examples: Sequence[Any],
    execution: Execution,
    pack: Pack,
    is_watched: Callable[[], Any],
    still_holds: Callable[[], bool],
    otherwise: Repeat,
) -> Repeat:
    """For an execution that `needs_only_addresses`. Arguments that are not like the examples go to `otherwise`."""
    if (is_alike := layout_test(examples)) is None or execution.torch_arrays is None:
        return otherwise
    count, address, is_unchanged, gcd = len(examples), address_of(), environment.watch(), math.gcd
    (allocate, *further), stream = execution.torch_arrays, execution.current_stream
    profiler = execution.profiler
    no_workspace = [0] * (not execution.has_workspace)
    results = len(execution.torch_arrays) - execution.has_workspace

    def repeat(args: Sequence[Any]) -> Any:
        if len(args) == count and is_alike(*args) and is_unchanged() and not is_watched() and still_holds():
            addresses = [*map(address, args)]
            if (
                gcd(ALLOCATION_ALIGNMENT, *addresses) == ALLOCATION_ALIGNMENT
                and 0 not in addresses
                and not profiler._is_profiler_enabled
            ):
                first = allocate()
                if not further:
                    execution.play(stream(), *addresses, address(first), 0)
                    return pack([first])
                fresh = [first, *[each() for each in further]]
                execution.play(stream(), *addresses, *map(address, fresh), *no_workspace)
                return pack(fresh[:results])
        return otherwise(args)

    return repeat
