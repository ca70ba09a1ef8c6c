"""Puts outputs into the inputs that they are meant for: directly where that is safe, and else by a last copy."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from flydsl.graph.passes.row_chunks import chunks_of
from flydsl.schedule.fusion.builder import BufferView
from flydsl.schedule.ir.buffers import Buffer, slowest_first
from flydsl.schedule.ir.chains import Chain
from flydsl.schedule.ir.kernels import Called, Kernel
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.pipeline import Fused, Scheduled
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.targets import Target


def write_in_place(scheduled: Scheduled) -> Scheduled:
    given = dict(zip(scheduled.function.inputs, scheduled.inputs, strict=True))
    writers: dict[Buffer, list[Kernel]] = defaultdict(list)
    last_reader: dict[Buffer, int] = defaultdict(lambda: -1)
    position = {kernel: k for k, kernel in enumerate(scheduled.kernels)}
    for kernel in scheduled.kernels:
        last_reader.update(dict.fromkeys(kernel.reads, position[kernel]))
        for buffer in set(map(scheduled.memory, kernel.writes)):
            writers[buffer].append(kernel)

    outputs, storage, needless, copies = [], dict(scheduled.storage), set(), []
    for output, result in zip(scheduled.function.outputs, scheduled.outputs, strict=True):
        outputs.append(into := result if output.into is None else given[output.into])
        if into is result or not into.size:
            continue
        # A scatter into its own base starts with a copy that would change nothing.
        alike = result.strides == into.strides
        idle = [kernel for kernel in writers[result][:1] if alike and _only_copies(kernel, into)]
        first = next(iter(writers[result][len(idle) :]), None)
        if first is None or (
            alike and last_reader[into] <= position[first] and _is_safe(scheduled, first, result, into)
        ):
            storage[result] = into
            needless.update(idle)
        else:
            storage[result] = replace(result, role="temporary")
            copies.append(_last_copy(storage[result], into, scheduled.target))
    if chunks_of(scheduled.function):
        _overwrite_temporaries(scheduled, storage)
    groups = (group for group in scheduled.groups if not needless.issuperset(group.kernels))
    return replace(scheduled, outputs=tuple(outputs), groups=(*groups, *copies), storage=storage)


def _overwrite_temporaries(scheduled: Scheduled, storage: dict[Buffer, Buffer]) -> None:
    """Puts a temporary into one that its kernel is the last to read, as a gradient goes into its logits."""
    last_reader = {buffer: kernel for kernel in scheduled.kernels for buffer in kernel.reads}
    taken = {*storage, *storage.values()}
    for kernel in (kernel for kernel in scheduled.kernels if not kernel.partials):
        free = [b for b in kernel.reads if b.role == "temporary" and last_reader[b] is kernel and b not in taken]
        for result in (s.buffer for s in kernel.stores if s.buffer.role == "temporary" and s.buffer not in taken):
            alike = (b for b in free if (b.dtype, b.size) == (result.dtype, result.size))
            if into := next((b for b in alike if _is_safe(scheduled, kernel, result, b)), None):
                storage[result] = into
                free.remove(into)


def _last_copy(temporary: Buffer, into: Buffer, target: Target) -> Fused:
    space = IterationSpace(into.shape, (), slowest_first(into.strides))
    offset, source = (BufferView(buffer, buffer.strides).offset(space.coordinates) for buffer in (into, temporary))
    load = Load(dtype=into.dtype, indices=(source,), buffer=temporary)
    (copy,) = plan_kernels(Region(space, (Store(into, offset, load, "element"),)), target, Pins())
    alike = temporary.strides == into.strides
    why = "is still being read when its new value is computed" if alike else "has negative strides"
    return Fused((), (replace(copy, reason=f"{into.name} {why}"),), {})


def _only_copies(kernel: Kernel, source: Buffer) -> bool:
    if len(kernel.writes) != 1 or len(kernel.stores) != 1 or kernel.stores[0].scatters:
        return False
    value = kernel.stores[0].value
    return isinstance(value, Load) and value.buffer is source and value.indices == (kernel.stores[0].offset,)


def _is_safe(scheduled: Scheduled, writer: Kernel, result: Buffer, into: Buffer) -> bool:
    """Whether, in its writer, each old element is read only by the thread that then overwrites it."""
    if into not in writer.reads:
        return True
    stores = [store for store in writer.stores if scheduled.memory(store.buffer) is result]
    if isinstance(writer, Called) or len(stores) != 1 or stores[0].placement != "element" or stores[0].scatters:
        return False
    region, (store,) = writer.region, stores
    loads = [e for e in writer.exprs if isinstance(e, Load) and e.buffer is into]
    # A load whose guards come from data is not issued ahead, so it could follow the store.
    own = all(load.offset == store.offset and not load.inputs for load in loads)
    if isinstance(region, Chain):
        return own and region.may_overwrite(loads, store)
    return own and region.level[store.value] == len(region.passes) - 1
