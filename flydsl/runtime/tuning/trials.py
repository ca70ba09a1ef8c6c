"""Runs steps apart from their program, to check and to time them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from flydsl import dtypes
from flydsl.backend.devices.device import Gpu
from flydsl.runtime.arrays import dlpack, memory
from flydsl.runtime.arrays.description import span
from flydsl.runtime.placement import Place
from flydsl.runtime.program import steps
from flydsl.runtime.program.execution import POISON, BufferPlan, Execution, fill_memory
from flydsl.targets import Target

if TYPE_CHECKING:
    from flydsl.lower.steps import Step
    from flydsl.schedule.ir.buffers import Buffer

FLUSH_BYTES = {"nvidia": 256 << 20, "amd": 512 << 20}  # at least twice the largest cache
SAMPLED = 1 << 16  # elements, from which a result's magnitude is taken
CHUNK = 1 << 22


class Trial:
    """Some steps on `given` memory. Their other buffers lie in a workspace of its own.

    Before each launch, every storage of `restored` is copied from its address.
    """

    def __init__(
        self,
        found: Sequence[Step],
        target: Target,
        gpu: Gpu | None,
        given: Mapping[Buffer, int],
        sizes: Mapping[str, int] | None = None,
        restored: Sequence[tuple[Storage, int]] = (),
    ) -> None:
        self.steps, self._gpu, self._restored = found, gpu, restored
        used = {buffer for step in found for buffer in (*step.reads, *step.writes)}
        self._given = {buffer: address for buffer, address in given.items() if buffer in used}
        launchers = [steps.launcher_for(step, target) for step in found]
        self._plan = BufferPlan(list(self._given), (), found, launchers).at(sizes or {})

    def build(self) -> Trial:
        """Generates and loads the binaries, which other threads can do meanwhile for other trials."""
        for launcher in self._plan.launchers if self._gpu else ():
            launcher.on(self._gpu)  # type: ignore[arg-type]
        return self

    @functools.cached_property
    def _prepared(self) -> tuple[Execution, memory.Block]:
        execution = Execution(self._plan, Place(self._gpu, self._gpu, int), "numpy", (), None)
        return execution, memory.Block(self._gpu, self._plan.workspace_bytes)

    def launch(self, stream: int) -> None:
        execution, workspace = self._prepared
        for storage, address in self._restored:
            storage.copy_from(address, stream)
        execution.launch_only(list(self._given.values()), stream, workspace.address)

    def run(self) -> None:
        self.launch(0)
        if self._gpu:
            self._gpu.synchronize()


Timer = Callable[[Sequence[Trial], int], Sequence[Sequence[float]]]  # so many samples of each, in microseconds


def timer_for(gpu: Gpu | None, target: Target) -> Timer | None:
    """Each sample is one graph replay, after a read that leaves nothing of the trial's in the cache."""
    if gpu is None:
        return None

    @functools.cache
    def flush() -> tuple[Trial, Storage]:
        import flydsl.graph as fg
        from flydsl.lower import lower

        lowered = lower(
            fg.jit(lambda x: fg.max(x)).trace(fg.spec((FLUSH_BYTES[target.vendor] // 4,), fg.int32)), target
        )
        data = Storage(lowered.inputs[0], gpu)
        data.reset()
        trial = Trial(lowered.steps, target, gpu, {lowered.inputs[0]: data.address})
        trial.run()
        return trial, data

    def timer(trials: Sequence[Trial], rounds: int) -> list[list[float]]:
        for trial in trials:
            trial.run()  # whatever it has to load or allocate must not happen in a capture
        times = gpu.time_replays([trial.launch for trial in trials], flush()[0].launch, rounds)
        return [[1e3 * milliseconds for milliseconds in samples] for samples in times]

    return timer


class Storage:
    """Memory of its own for a buffer."""

    def __init__(self, buffer: Buffer, gpu: Gpu | None) -> None:
        self.buffer, self._gpu = buffer, gpu
        offset, self._size = span(buffer.dtype, buffer.shape, buffer.strides)
        self._block = memory.Block(gpu, self._size + memory.ALIGNMENT)
        self._start = self._block.address + offset % memory.ALIGNMENT
        self.address = self._start - offset

    def read(self) -> np.ndarray:
        """Its bits, with any gaps."""
        size = self.buffer.dtype.itemsize
        if self._gpu is None:
            return dlpack.bits_at(self._start, size, (self._size // size,), (1,)).copy()
        bits = np.empty(self._size // size, f"u{size}")
        if self._size:
            self._gpu.download(bits.ctypes.data, self._start, self._size)
        return bits

    def reset(self, bits: np.ndarray | None = None) -> None:
        """To what `read` gave, or else to poison."""
        if bits is None:
            fill_memory(self._gpu, self._start, POISON, self._size, 0)
        elif self._gpu is None:
            dlpack.bits_at(self._start, bits.itemsize, bits.shape, (1,))[:] = bits
        elif self._size:
            self._gpu.upload(self._start, bits.ctypes.data, self._size)

    def copy_from(self, address: int, stream: int = 0) -> None:
        """`address` is that of element 0 of an array that is laid out like the buffer."""
        source, size = address + self._start - self.address, self.buffer.dtype.itemsize
        if self._gpu is None:
            self.reset(dlpack.bits_at(source, size, (self._size // size,), (1,)))
        elif self._size:
            self._gpu.copy(self._start, source, self._size, stream)


def tolerance(computed: Sequence[dtypes.DType]) -> float:
    """The relative change that another order of summation can cause, in a kernel that rounds to these dtypes."""
    eps = max((float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in computed if dtype.is_float), default=0)
    return max(2 * eps, min(1000 * eps, 1e-4))


def agree(actual: np.ndarray, expected: np.ndarray, dtype: dtypes.DType, relative: float) -> bool:
    """Compares bits. Floats may differ by `relative` times their own magnitude plus the typical one."""

    def numbers(bits: np.ndarray) -> np.ndarray:
        return bits.view(dtype.numpy).astype(np.float64)

    if not dtype.is_float:
        return np.array_equal(actual, expected)
    with np.errstate(all="ignore"):
        sample = np.abs(numbers(np.ascontiguousarray(expected[:: expected.size // SAMPLED | 1])))
        finite = sample[np.isfinite(sample) & (sample > 0)]
        typical = float(np.median(finite)) if finite.size else 0.0
        floor = relative * 2 * typical + float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
        for ours, theirs in zip(
            *(np.array_split(x, math.ceil(x.size / CHUNK) or 1) for x in (actual, expected)), strict=True
        ):
            differs = ours != theirs
            if not np.allclose(numbers(ours[differs]), numbers(theirs[differs]), relative, floor, equal_nan=True):
                return False
    return True
