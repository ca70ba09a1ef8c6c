"""Puts outputs into the inputs that they are meant for: directly where that is safe, and else by a last copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from flydsl.schedule.buffers import Buffer, slowest_first
from flydsl.schedule.builder import Home
from flydsl.schedule.kernels import Called, Kernel
from flydsl.schedule.pins import Pins
from flydsl.schedule.planning import plan_kernels
from flydsl.schedule.region import Frame, Region, Store
from flydsl.schedule.scalar import Load
from flydsl.schedule.scheduled import Fused, Scheduled


def write_in_place(scheduled: Scheduled) -> Scheduled:
    function = scheduled.function
    outputs = list(scheduled.outputs)
    for position, output in enumerate(function.outputs):
        if output.into is not None:
            outputs[position] = scheduled.inputs[function.inputs.index(output.into)]
            if outputs[position].size:
                scheduled = _redirect(scheduled, scheduled.outputs[position], outputs[position])
    return replace(scheduled, outputs=tuple(outputs))


def _redirect(scheduled: Scheduled, result: Buffer, into: Buffer) -> Scheduled:
    writers = [kernel for kernel in scheduled.kernels if result in map(scheduled.memory, kernel.writes)]
    # A scatter into its own base starts with a copy that would change nothing.
    alike = result.strides == into.strides
    needless = [kernel for kernel in writers[:1] if alike and _only_copies(kernel, into)]
    kernels = [kernel for kernel in scheduled.kernels if kernel not in needless]
    first = next((kernel for kernel in writers if kernel not in needless), None)
    if first is None or (alike and _is_safe(scheduled, kernels[kernels.index(first) :], result, into)):
        groups = tuple(group for group in scheduled.groups if list(group.kernels) != needless)
        return replace(scheduled, groups=groups, storage=scheduled.storage | {result: into})

    temporary = replace(result, role="temporary")
    frame = Frame(into.shape, (), slowest_first(into.strides))
    offset, source = (Home(buffer, buffer.strides).offset(frame.coordinates) for buffer in (into, temporary))
    load = Load(dtype=into.dtype, indices=(source,), buffer=temporary)
    (copy,) = plan_kernels(Region(frame, (Store(into, offset, load, "element"),)), scheduled.target, Pins())
    why = "is still being read when its new value is computed" if alike else "has negative strides"
    copy = replace(copy, reason=f"{into.name} {why}")
    groups = (*scheduled.groups, Fused((), (copy,), {}))
    return replace(scheduled, groups=groups, storage=scheduled.storage | {result: temporary})


def _only_copies(kernel: Kernel, source: Buffer) -> bool:
    if len(kernel.writes) != 1 or len(kernel.stores) != 1 or kernel.stores[0].scatters:
        return False
    value = kernel.stores[0].value
    return isinstance(value, Load) and value.buffer is source and value.indices == (kernel.stores[0].offset,)


def _is_safe(scheduled: Scheduled, kernels: Sequence[Kernel], result: Buffer, into: Buffer) -> bool:
    """Whether, from the first writer on, each old element is read only by the thread that then overwrites it."""
    writer, *later = kernels
    if any(into in kernel.reads for kernel in later):
        return False
    if into not in writer.reads:
        return True
    stores = [store for store in writer.stores if scheduled.memory(store.buffer) is result]
    if isinstance(writer, Called) or len(stores) != 1 or stores[0].placement != "element" or stores[0].scatters:
        return False
    region, (store,) = writer.region, stores
    loads = [e for e in writer.exprs if isinstance(e, Load) and e.buffer is into]
    # A load whose guards come from data is not issued ahead, so it could follow the store.
    own = all(load.offset == store.offset and not load.inputs for load in loads)
    return own and region.level[store.value] == len(region.passes) - 1
