"""Checks a schedule's result before any code is made. A failure here is a fault of flydsl's, not of the user's."""

from __future__ import annotations

from dataclasses import fields

from flydsl.errors import CompileError
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL, FINAL, ROW, Load
from flydsl.schedule.pipeline import Scheduled
from flydsl.schedule.plans.families import family_of
from flydsl.sizes import lower_bound, upper_bound
from flydsl.targets import Target

MAX_ARGUMENTS = 500  # addresses in the 4 KiB that a launch can pass
_VARIABLES = {"element": {ROW, COL}, "row": {ROW}, "column": {COL, FINAL}}


def validate(scheduled: Scheduled) -> None:
    written: set[Buffer] = set()
    for number, kernel in enumerate(scheduled.kernels):
        problems = _problems(kernel, scheduled.target)
        problems += [
            f"reads {b.name} before it is written" for b in kernel.reads if _is_computed(b) and b not in written
        ]
        problems += [f"writes {b.name} a second time" for b in kernel.writes if b in written or not _is_computed(b)]
        if problems:
            raise CompileError(f"invalid schedule: kernel {number} {'; '.join(problems)}")
        written.update(kernel.writes)
    if missing := [buffer.name for buffer in scheduled.outputs if buffer.size and buffer not in written]:
        raise CompileError(f"invalid schedule: no kernel computes {', '.join(missing)}")


def _is_computed(buffer: Buffer) -> bool:
    return buffer.role in ("output", "temporary")


def _problems(kernel: Kernel, target: Target) -> list[str]:
    plan, problems = kernel.plan, []
    if open_fields := [f.name for f in fields(plan) if f.name not in (*plan.pinned(), *plan.OPTIONAL)]:
        problems.append(f"leaves {', '.join(open_fields)} open")
    else:
        problems += family_of(kernel.region).check(kernel, target)
    if len(kernel.reads) + len(kernel.writes) > MAX_ARGUMENTS:
        problems.append(f"has more than {MAX_ARGUMENTS} arguments")
    for store in kernel.stores:
        variables = {*kernel.region.root.axes} if isinstance(kernel.region, Pipeline) else _VARIABLES[store.placement]
        if not store.value.free <= variables or store.value.dtype != store.buffer.dtype:
            problems.append(f"stores a value of the wrong kind in {store.buffer.name}")
        if (store.scatters or not store.valid) and not _in_range(store.offset, store.buffer):
            problems.append(f"writes outside {store.buffer.name}")
    unguarded = (e for e in kernel.exprs if isinstance(e, Load) and not e.guards)
    return problems + [
        f"reads outside {load.buffer.name}" for load in unguarded if not _in_range(load.offset, load.buffer)
    ]


def _in_range(offset: Index, buffer: Buffer) -> bool:
    """Interval bounds overshoot where variables repeat, so the corners of the space are tried instead."""
    last = sum((extent - 1) * abs(stride) for extent, stride in zip(buffer.shape, buffer.strides, strict=True))
    far = {v.name: v.extent - 1 for v in offset.variables if not v.source}
    return all(upper_bound(at) >= 0 and lower_bound(at - last) <= 0 for at in map(offset.evaluate, ({}, far)))
