"""Runs a program's steps on one kind of arguments: allocation, fills, launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from flydsl import dtypes
from flydsl.backend.devices.device import Gpu
from flydsl.backend.devices.simulated import Region
from flydsl.backend.devices.tape import Unrecordable
from flydsl.errors import KernelFault
from flydsl.graph.tracing.interception import profiler
from flydsl.runtime import environment
from flydsl.runtime.arrays import dlpack, memory
from flydsl.runtime.arrays.borrowing import borrowed
from flydsl.runtime.arrays.description import span, view
from flydsl.runtime.arrays.recognition import Recognise, never, recogniser
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.placement import Place
from flydsl.runtime.program import step_faults
from flydsl.runtime.program.recording import record
from flydsl.runtime.program.updates import Updates
from flydsl.runtime.program.workspace import place_temporaries
from flydsl.schedule.plans.records import KernelCall
from flydsl.schedule.report.lines import format_lines
from flydsl.sizes import at, is_dynamic

if TYPE_CHECKING:
    from flydsl.lower.steps import Step
    from flydsl.schedule.ir.buffers import Buffer

POISON = b"\xff"


class Fill(NamedTuple):
    slot: int
    pattern: bytes
    count_: int


def _size(buffer: Buffer) -> int:
    if is_dynamic(*buffer.shape):
        buffer = buffer.largest
    return span(buffer.dtype, buffer.shape, buffer.strides)[1]


def _is_dense(buffer: Buffer) -> bool:
    return not is_dynamic(*buffer.shape) and _size(buffer) == buffer.nbytes and not buffer.origin


class BufferPlan:
    """Numbers a program's buffers (inputs, new outputs, literals, temporaries), and lays out its workspace."""

    def __init__(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], steps: Sequence[Step], launchers: Sequence[Launcher]
    ) -> None:
        self.inputs, self.outputs, self.steps = inputs, outputs, steps
        self.launchers = launchers
        self.first_use: dict[Buffer, int] = {}
        last_use: dict[Buffer, int] = {}
        for index, step in enumerate(steps):
            for buffer in (*step.reads, *step.writes, *(buffer for buffer, _ in step.fills)):
                self.first_use.setdefault(buffer, index)
                last_use[buffer] = index
        given = set(inputs)
        self.fresh = [buffer for buffer in outputs if buffer not in given]
        outside = given.union(self.fresh)
        rest = [buffer for buffer in self.first_use if buffer not in outside]
        self.literals = [buffer for buffer in rest if buffer.role == "literal"]
        self.temporaries = [buffer for buffer in rest if buffer.role != "literal"]
        self.buffers = [*inputs, *self.fresh, *self.literals, *self.temporaries]
        self.slots = {buffer: slot for slot, buffer in enumerate(self.buffers)}
        written = {buffer for step in steps for buffer in step.writes}
        self.updated = [slot for slot, buffer in enumerate(inputs) if buffer in written]
        lives = [(self.first_use[buffer], last_use[buffer], _size(buffer)) for buffer in self.temporaries]
        hosts = [buffer for buffer in self.fresh if buffer in self.first_use and _is_dense(buffer)]
        places, self.workspace_bytes = place_temporaries(lives, [(self.first_use[x], x.nbytes) for x in hosts])
        # For each temporary, the slot of the output that it lies in, or -1 for the workspace; and its offset there.
        self.places = [(-1 if host is None else self.slots[hosts[host]], offset) for host, offset in places]
        self.needs_workspace = any(host is None for host, _ in places)
        self._literal_blocks: dict[Gpu | None, list[memory.Block]] = {}

    def at(self, sizes: Mapping[str, int]) -> BufferPlan:
        """The static plan for these values of the symbols. It shares the kernels and the constants."""
        if not sizes:
            return self
        fixed = {buffer: buffer.at(sizes) for buffer in self.buffers}

        def each(buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
            return tuple([fixed[buffer] for buffer in buffers])

        steps = [
            replace(
                step,
                reads=each(step.reads),
                writes=each(step.writes),
                fills=tuple((fixed[buffer], value) for buffer, value in step.fills),
                sizes=at(step.sizes, sizes),
            )
            for step in self.steps
        ]
        plan = BufferPlan(each(self.inputs), each(self.outputs), steps, self.launchers)
        plan._literal_blocks = self._literal_blocks
        return plan

    def fills(self, poison: bool) -> list[list[Fill]]:
        """What to set before each step."""
        fills: list[list[Fill]] = [[] for _ in self.steps]
        for buffer in (*self.fresh, *self.temporaries) if poison else ():
            if buffer in self.first_use:
                fills[self.first_use[buffer]].append(Fill(self.slots[buffer], POISON, _size(buffer)))
        for before, step in zip(fills, self.steps, strict=True):
            for buffer, value in step.fills:
                before.append(Fill(self.slots[buffer], np.array(value, buffer.dtype.numpy).tobytes(), buffer.size))
        return fills

    def dependent_steps(self, fills: Sequence[Sequence[Fill]], follows: bool) -> list[bool]:
        """Which steps may start before the kernel ahead of them has ended.

        Steps read `early` only what no step writes, so one ordinary launch, which waits for all earlier work, makes
        that safe for the rest. If the call `follows` such a launch, it needs none of its own.
        """
        dependent = []
        for step, launcher, before in zip(self.steps, self.launchers, fills, strict=True):
            is_own = not isinstance(step.plan, KernelCall)  # another launcher does not say what it reads early
            dependent.append(follows and is_own and not before)
            if not follows and is_own and launcher.kernels and launcher.kernels[0].ir.waits:
                launches = launcher.rehearse([*step.sizes, *[0] * len((*step.reads, *step.writes)), 0])
                follows = any(shape.blocks for _, shape in launches)
        return dependent

    def literal_addresses(self, gpu: Gpu | None) -> list[int]:
        if gpu not in self._literal_blocks:
            self._literal_blocks.setdefault(
                gpu, [memory.block_of(literal_bytes(buffer), gpu) for buffer in self.literals]
            )
        return [block.address for block in self._literal_blocks[gpu]]


def literal_bytes(buffer: Buffer) -> bytes:
    return np.asarray(buffer.data, buffer.dtype.numpy).tobytes()


class Execution:
    """All that can be prepared for arguments of one layout, kind and device. Calls share it.

    The first call launches from Python. Later ones on a GPU play a tape, which the second records.
    """

    def __init__(
        self, plan: BufferPlan, place: Place, kind: str, names: Sequence[str], example: Any, follows: bool = False
    ) -> None:
        self._plan, self._place, self._names = plan, place, names
        self._sanitize = environment.flag("FLYDSL_SANITIZE")
        self._compile_only = environment.flag("COMPILE_ONLY")
        self._direct = place.gpu is not None and place.gpu is place.home and not self._compile_only
        self._allocators = [
            memory.allocator(kind, place.home, buffer.dtype, buffer.shape, buffer.strides) for buffer in plan.fresh
        ]
        self._import = memory.importer(example) if kind == "dlpack" else None
        self._results = [plan.slots[buffer] for buffer in plan.outputs]
        self._all_fresh = len(plan.fresh) == len(self._results) and self._import is None
        self.needs_only_addresses = self._direct and self._all_fresh and not (plan.updated or place.borrows)
        self._updates = Updates(plan.inputs, plan.updated, names) if plan.updated and names else None
        self._workspace = None
        if self._direct and kind == "torch" and plan.workspace_bytes:
            self._workspace = memory.allocator(kind, place.home, dtypes.uint8, (plan.workspace_bytes,), (1,))
        self.current_stream, self.has_workspace = place.current_stream, self._workspace is not None
        self.torch_arrays: list[Callable[[], Any]] | None = None  # what allocates the new outputs, then the workspace
        if self.needs_only_addresses and kind == "torch" and plan.fresh:
            layouts = [(buffer.dtype, buffer.shape, buffer.strides) for buffer in plan.fresh]
            layouts += [(dtypes.uint8, (plan.workspace_bytes,), (1,))] * self.has_workspace
            self.torch_arrays = [memory.torch_allocator(place.home, *layout) for layout in layouts]
        self._steps: list[tuple[list[Fill], Callable[..., None], list[int]]] = []
        self.play: Callable[..., object] = self._first_call if self._direct else self._launch
        self._recognise: Recognise | None = None
        self.profiler, self._named_range = profiler()
        if self._compile_only:
            for launcher in plan.launchers:
                launcher.compile()
            return
        self._literals = plan.literal_addresses(place.gpu)
        self._fills = plan.fills(self._sanitize)
        # The simulator's fills take no part in the order of its kernels.
        self._dependent = plan.dependent_steps(self._fills if place.gpu else plan.fills(poison=False), follows)
        for step, launcher, fills, dependent in zip(
            plan.steps, plan.launchers, self._fills, self._dependent, strict=True
        ):
            slots = [plan.slots[buffer] for buffer in (*step.reads, *step.writes)]
            host = (
                _with_sizes(launcher.on(place.gpu, dependent), step.sizes)
                if place.gpu
                else self._simulation(launcher, slots, step, dependent)
            )
            self._steps.append((fills, host, slots))

    def __call__(self, values: Sequence[Any], addresses: list[int], owners: Sequence[Any]) -> list[Any]:
        """`addresses` and `owners` are what `scan` gave for `values`; the list is used up."""
        if self.needs_only_addresses:
            return self.run_addresses(addresses)
        if self._updates is not None:
            self._updates.prepare(values, addresses)
        fresh = []
        for allocate in self._allocators:
            array, address = allocate()
            fresh.append(array)
            addresses.append(address)
        if self._direct and self._place.borrows:
            stream = self._place.current_stream()
            with borrowed(self._place.gpu, [stream], owners, [values[slot] for slot in self._plan.updated]):
                self._run(addresses, stream)
        elif self._direct:
            self._run(addresses, self._place.current_stream())
        elif not self._compile_only:
            self._run_staged([*values, *fresh])
        if self._all_fresh:
            return fresh
        everything = [*values, *(map(self._import, fresh) if self._import else fresh)]
        return [everything[slot] for slot in self._results]

    def run_addresses(self, addresses: list[int]) -> list[Any]:
        """The call's short form, for when it `needs_only_addresses`."""
        fresh = []
        for allocate in self._allocators:
            array, address = allocate()
            fresh.append(array)
            addresses.append(address)
        self._run(addresses, self._place.current_stream())
        return fresh

    def recogniser(self, values: Sequence[Any]) -> Recognise:
        """A quick way to the addresses of arguments that are like these, which it has been prepared for."""
        if self._recognise is None:
            self._recognise = recogniser(values) if self._direct else never
        return self._recognise

    def launch_only(self, addresses: list[int], stream: int, workspace: int) -> None:
        """For a caller that has all the memory already, where the kernels run."""
        self._launch(stream, *addresses, workspace)

    def _run_staged(self, values: Sequence[Any]) -> None:
        plan = self._plan
        arrays = [view(value, buffer.name) for value, buffer in zip(values, plan.buffers, strict=False)]
        written = {*plan.updated, *range(len(self._names), len(values))}
        with memory.staged(self._place, arrays, written) as moved:
            self._run([array.address for array in moved], 0)

    def _run(self, addresses: list[int], stream: int) -> None:
        gpu, size = self._place.gpu, self._plan.workspace_bytes
        play = self._launch_in_ranges if self.profiler._is_profiler_enabled else self.play
        if not self._plan.needs_workspace:
            play(stream, *addresses, 0)
        elif self._workspace is not None:
            _tensor, base = self._workspace()  # torch gives it out again only to later work on this stream
            play(stream, *addresses, base)
        else:
            block = memory.Block(gpu, size, pooled=self._direct)
            play(stream, *addresses, block.address)
            if gpu is not None and size and not self._direct:
                gpu.synchronize()

    def _first_call(self, stream: int, *bases: int) -> None:
        self._launch(stream, *bases)
        self.play = self._second_call

    def _second_call(self, stream: int, *bases: int) -> None:
        try:
            self.play = record(self._plan, cast(Gpu, self._place.gpu), self._fills, self._dependent, bases)
        except Unrecordable:
            self.play = self._launch
        self.play(stream, *bases)

    def _launch_in_ranges(self, stream: int, *bases: int) -> None:
        """PyTorch's profiler shows each step under its name and the user's lines."""
        for step, prepared in zip(self._plan.steps, self._steps, strict=True):
            with self._named_range(f"{step.name} {format_lines(step.lines)}".rstrip()):
                self._launch(stream, *bases, steps=[prepared])

    def _launch(self, stream: int, *bases: int, steps: Sequence[Any] = ()) -> None:
        """`bases` are the addresses of the inputs, of the new outputs and of the workspace."""
        addresses = [*bases[:-1], *self._literals, *[bases[slot] + offset for slot, offset in self._plan.places]]
        for fills, host, slots in steps or self._steps:
            for slot, pattern, count in fills:
                fill_memory(self._place.gpu, addresses[slot], pattern, count, stream)
            host(stream, *[addresses[slot] for slot in slots], 0)

    def _simulation(self, launcher: Launcher, slots: Sequence[int], step: Step, dependent: bool) -> Callable[..., None]:
        """A step may touch its own buffers only, and write only those that it declares."""
        buffers, reads = [self._plan.buffers[slot] for slot in slots], len(step.reads)
        sanitize = environment.flag("FLYDSL_SANITIZE", default=bool(step.captured))  # those are written by hand

        def host(stream: int, *arguments: int) -> None:
            regions, coverages = [], step_faults.coverages(step) if sanitize else {}
            for index, (buffer, address) in enumerate(zip(buffers, arguments, strict=False)):
                offset, size = span(buffer.dtype, buffer.shape, buffer.strides)
                regions.append(Region(address + offset, size, index >= reads, buffer.name, coverages.get(buffer)))
            try:
                launcher.simulated(regions, sanitize, dependent)(stream, *step.sizes, *arguments)
            except KernelFault as fault:
                step_faults.relocate(fault, step)
                raise
            for position, coverage in enumerate(coverages.values()):
                coverage.require_whole(step, position)

        return host


def _with_sizes(host: Callable[..., None], sizes: Sequence[int]) -> Callable[..., None]:
    return (lambda stream, *arguments: host(stream, *sizes, *arguments)) if sizes else host


def fill_memory(gpu: Gpu | None, address: int, pattern: bytes, count: int, stream: int) -> None:
    if gpu is not None:
        gpu.fill(address, pattern, count, stream)
    elif count:
        dlpack.bits_at(address, len(pattern), (count,), (1,))[:] = int.from_bytes(pattern, "little")
