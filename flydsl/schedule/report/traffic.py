"""The bytes that kernels move, and the fewest that any kernels for the same graph could."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from flydsl.schedule.fusion.cost import Access
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Called, Kernel
from flydsl.schedule.ir.scalar import Load
from flydsl.schedule.pipeline import Scheduled
from flydsl.sizes import upper_bound


def bytes_moved(kernel: Kernel) -> int:
    if kernel.parts:
        return sum(map(bytes_moved, kernel.parts))
    total = _read(kernel).total() + _written(kernel).total()
    if getattr(kernel.plan, "residence", None) == "streaming":
        total += (len(kernel.region.passes) - 1) * sum(load.buffer.nbytes for load in kernel.region.reread)
    return total


def least_bytes(scheduled: Scheduled) -> int:
    """The parts of the inputs that are used and of the outputs that change, once each. Temporaries do not count."""
    read: Counter[Buffer] = Counter()
    written: Counter[Buffer] = Counter()
    for kernel in (part for whole in scheduled.kernels for part in whole.parts or [whole]):
        read |= _read(kernel)  # which keeps the larger count, since two kernels may use the same part
        written |= Counter({scheduled.memory(buffer): nbytes for buffer, nbytes in _written(kernel).items()})
    inputs = sum(nbytes for buffer, nbytes in read.items() if buffer.role in ("input", "literal"))
    return inputs + sum(written[buffer] for buffer in set(map(scheduled.memory, scheduled.outputs)))


def _read(kernel: Kernel) -> Counter[Buffer]:
    if isinstance(kernel, Called):
        return Counter({buffer: buffer.nbytes for buffer in kernel.reads})
    accesses = defaultdict(list)
    for load in (e for e in kernel.exprs if isinstance(e, Load)):
        accesses[load.buffer].append(Access(load.buffer, load.offset, kernel.region.points(load.free)))
    return Counter({buffer: _distinct_bytes(buffer, each) for buffer, each in accesses.items()})


def _distinct_bytes(buffer: Buffer, accesses: Sequence[Access]) -> int:
    """Accesses that repeat or overlap cover no more than lies between their first element and their last."""
    span = max(access.offset.most for access in accesses) - min(access.offset.least for access in accesses) + 1
    return min(sum(access.nbytes for access in accesses), span * buffer.dtype.itemsize, buffer.nbytes)


def _written(kernel: Kernel) -> Counter[Buffer]:
    written = Counter({buffer: buffer.nbytes for buffer in kernel.writes})
    for store in () if isinstance(kernel, Called) else kernel.stores:
        if store.scatters:
            updates = upper_bound(kernel.region.rows * kernel.region.cols) * store.buffer.dtype.itemsize
            written[store.buffer] = min(updates, store.buffer.nbytes)
    return written
