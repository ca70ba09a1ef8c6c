"""What the runtime asks of a GPU. Addresses and streams are plain integers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flydsl.abi import KernelIR
from flydsl.backend.devices import replay
from flydsl.backend.devices.player import Player
from flydsl.backend.devices.tape import STREAM, Tape, Unrecordable, Value, Word
from flydsl.errors import ArgumentError, DeviceError, TargetError
from flydsl.targets import Target

Geometry = tuple[int, int, int, int, int, int, int]  # grid x, y, z; block x, y, z; bytes of dynamic shared memory
Launch = Callable[[Geometry, int, Sequence[Any]], None]  # geometry, stream, the kernel's arguments

DEFAULT_STREAM = 1  # the device's default stream by name, for where 0 stands for the caller's current one
_FORMATS = {
    "ptr": "q",
    "i1": "?",
    "i8": "b",
    "i16": "h",
    "i32": "i",
    "i64": "q",
    "f16": "e",
    "bf16": "h",  # passed as its bits
    "f32": "f",
    "f64": "d",
    "bytes128": "128s",
}
_SLOT_ALIGNMENT = 64  # what a descriptor needs
_UNTIMED = 2  # an event's flag, and
_NOT_READY = 600  # its status before its stream reaches it, in both drivers
_AMD_GRID_YZ = 65536  # most HIP releases refuse more blocks along these axes


def is_default(stream: int) -> bool:
    return stream in (0, DEFAULT_STREAM)


def stream_handle(stream: int) -> int:
    return 0 if stream == DEFAULT_STREAM else stream  # older HIP runtimes have no name for it but 0


def check_geometry(kernel: KernelIR, geometry: Geometry) -> bool:
    """Refuses a launch that the target cannot make. Returns whether the grid has any block."""
    target, grid, block = kernel.target, geometry[:3], geometry[3:6]
    if min(grid) < 0:
        hint = "; -1 also stands for an extent that is too large for 32 bits" * (-1 in grid)
        raise ArgumentError(f"grid: {kernel.name} cannot be launched with the negative grid {grid}{hint}")
    if min(block) < 1 or math.prod(block) > target.max_threads:
        raise ArgumentError(f"block: {kernel.name} asks for {block}; {target} takes 1 to {target.max_threads} threads")
    if kernel.block is not None and block != kernel.block:
        raise ArgumentError(f"block: {kernel.name} was compiled for {kernel.block}, not {block}")
    if target.vendor == "nvidia":
        largest = (2**31 - 1, 65535, 65535)
        if block[2] > 64:
            raise ArgumentError(f"block: {kernel.name} asks for {block}; {target} takes at most 64 threads along z")
    else:
        largest = ((2**32 - 1) // block[0], _AMD_GRID_YZ, _AMD_GRID_YZ)
    if any(extent > limit for extent, limit in zip(grid, largest, strict=True)):
        raise ArgumentError(f"grid: {kernel.name} asks for {grid}; {target} takes at most {largest}")
    if any(extent % size for extent, size in zip(grid, kernel.cluster, strict=True)):
        raise ArgumentError(f"grid: {grid} is not a whole number of {kernel.name}'s clusters of {kernel.cluster}")
    shared = kernel.static_shared_bytes + geometry[6]
    if geometry[6] < 0:
        raise ArgumentError(f"smem: {kernel.name} cannot have {geometry[6]} B of shared memory")
    if shared > target.shared_bytes:
        raise TargetError(
            f"smem: {kernel.name} needs {shared:,} B of shared memory; {target} has {target.shared_bytes:,} B"
        )
    return min(grid) > 0


def encoded(parameter: str, value: Any) -> bytes:
    return struct.pack("<" + _FORMATS[parameter], value)


class ArgumentBlock:
    """Room for a kernel's arguments, and the table of pointers to them that both drivers take."""

    def __init__(self, parameters: Sequence[str]) -> None:
        layout, offsets = "<", []
        for parameter in parameters:
            if parameter not in _FORMATS:
                raise ArgumentError(f"a kernel cannot take a parameter of type {parameter}")
            size = struct.calcsize("<" + _FORMATS[parameter])
            layout += "x" * (-struct.calcsize(layout) % min(size, _SLOT_ALIGNMENT))
            offsets.append(struct.calcsize(layout))
            layout += _FORMATS[parameter]
        packer = struct.Struct(layout)
        self._values = ctypes.create_string_buffer(packer.size + _SLOT_ALIGNMENT)
        start = -ctypes.addressof(self._values) % _SLOT_ALIGNMENT
        first = ctypes.addressof(self._values) + start
        self._table = (ctypes.c_void_p * max(len(offsets), 1))(*(first + offset for offset in offsets))
        self.address = ctypes.addressof(self._table)
        self.fill = functools.partial(packer.pack_into, self._values, start)


class LoadedKernel(ABC):
    """A kernel on a GPU. It is never unloaded, because a captured graph may hold it."""

    def __init__(self, gpu: Gpu, kernel: KernelIR, module: Any) -> None:
        self.gpu = gpu
        self.kernel = kernel
        self.module = module
        self._blocks = [ArgumentBlock(kernel.parameters)]  # the free ones; each launch in progress holds its own
        self._checked: Geometry | None = None

    def launch(self, geometry: Geometry, stream: int, arguments: Sequence[Any], dependent: bool = False) -> None:
        """Queues the kernel on `stream`, and does not wait for it. A `dependent` one may overlap the kernel before."""
        if geometry != self._checked:
            if not check_geometry(self.kernel, geometry):
                return
            self.gpu.require_room(self.kernel, geometry[6])
            self._checked = geometry
        try:
            block = self._blocks.pop()
        except IndexError:
            block = ArgumentBlock(self.kernel.parameters)
        block.fill(*arguments)
        self._enqueue(geometry, stream, block.address, dependent)
        self._blocks.append(block)  # the driver has copied the values

    @abstractmethod
    def _enqueue(self, geometry: Geometry, stream: int, table: int, dependent: bool) -> None: ...

    @abstractmethod
    def record(self, tape: Tape, geometry: Geometry, stream: Word, table: Word, dependent: bool) -> None:
        """Puts a launch on the tape. `table` points at the pointers to its arguments."""

    def record_descriptor(self, tape: Tape, description: Any, address: Value) -> Word:
        """Puts a TMA descriptor on the tape, for a tensor that moves to `address`."""
        raise Unrecordable

    @abstractmethod
    def variable(self, name: str) -> tuple[int, int]:
        """The address and size of a global variable of the module."""

    @abstractmethod
    def blocks_per_unit(self, threads: int, dynamic_shared_bytes: int) -> int: ...


class Gpu(ABC):
    """One GPU. Every method leaves the calling thread's current device as it found it."""

    vendor: str
    name: str
    architecture: str
    ordinal: int
    memory_bytes: int
    target: Target | None  # with this GPU's own units and shared memory; None when flydsl has no code for it

    def __repr__(self) -> str:
        return f"GPU {self.ordinal} ({self.name}, {self.architecture})"

    @abstractmethod
    def load(self, kernel: KernelIR, image: bytes) -> LoadedKernel: ...

    @abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def outside_capture(self) -> contextlib.AbstractContextManager[None]:
        """For work that is no part of any graph, and that would otherwise spoil a capture in progress."""

    @abstractmethod
    def _api(self, name: str, *arguments: Any, tolerated: int = 0) -> Any:
        """Calls a function that both drivers have, by HIP's name without the prefix. A tolerated status gives None."""

    @abstractmethod
    def software(self) -> dict[str, str]:
        """The versions and files of the driver and the runtime, for a report."""

    @abstractmethod
    def require_shared_runtime(self) -> None:
        """Raises if another library's arrays may belong to a runtime other than ours."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None:
        """Waits for the GPU."""

    @abstractmethod
    def upload(self, address: int, host_address: int, size: int) -> None:
        """Returns once the bytes are there."""

    @abstractmethod
    def download(self, host_address: int, address: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, address: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def _set(self, address: int, pattern: bytes, count: int, stream: int) -> None:
        """Fills with a pattern of 1, 2 or 4 bytes."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def owns(self, address: int) -> bool: ...

    @abstractmethod
    def time_replays(self, works: Sequence[replay.Work], before: replay.Work, rounds: int) -> list[list[float]]:
        """Milliseconds for `rounds` replays of a graph of each work. They take turns, each after `before`."""

    @abstractmethod
    def entry(self, name: str) -> int:
        """The address of a C function that both drivers have, by HIP's name without the prefix."""

    def recording(self, tape: Tape) -> contextlib.AbstractContextManager[None]:
        """Around all that is put on a tape."""
        return contextlib.nullcontext()

    @abstractmethod
    def playing(self, tape: Tape, player: Player) -> Callable[..., object]:
        """A function that plays the tape on this GPU. It takes the stream, and then the addresses."""

    def record_fill(self, tape: Tape, address: Value, pattern: bytes, count: int) -> None:
        if len(pattern) == 8 and pattern[:4] == pattern[4:]:
            pattern, count = pattern[:4], 2 * count
        if len(pattern) > 4:
            raise Unrecordable
        if count:
            name = f"MemsetD{8 * len(pattern)}Async"
            tape.call(name, self.entry(name), address, int.from_bytes(pattern, "little"), count, Word(STREAM))

    def require_room(self, kernel: KernelIR, dynamic_shared_bytes: int) -> None:
        """A kernel may have been compiled for a larger card than this."""
        needed = kernel.static_shared_bytes + dynamic_shared_bytes
        if self.target is not None and needed > self.target.shared_bytes:
            raise TargetError(
                f"{kernel.name}, which was compiled for {kernel.target}, needs {needed:,} B of shared memory, and "
                f"{self} has {self.target.shared_bytes:,} B; compile it again for {self.target}"
            )

    def time(self, work: Callable[[], object], stream: int) -> float:
        """Milliseconds on the GPU's clock for what `work` queues on `stream`."""
        with self.current():
            start, end = self._api("EventCreateWithFlags", 0), self._api("EventCreateWithFlags", 0)
            try:
                self._api("EventRecord", start, stream_handle(stream))
                work()
                self._api("EventRecord", end, stream_handle(stream))
                self._api("EventSynchronize", end)
                return self._api("EventElapsedTime", start, end)
            finally:
                self._api("EventDestroy", start)
                self._api("EventDestroy", end)

    def mark(self, stream: int) -> Any:
        """An event after all that is now queued on `stream`, for `retire`."""
        with self.current():
            event = self._api("EventCreateWithFlags", _UNTIMED)
            self._api("EventRecord", event, stream_handle(stream))
        return event

    def retire(self, event: Any) -> bool:
        """Whether its stream has reached the event, which is then destroyed. Call it `outside_capture`."""
        if self._api("EventQuery", event, tolerated=_NOT_READY) is None:
            return False
        self._api("EventDestroy", event)
        return True

    def order(self, stream: int, *, after: int) -> None:
        """Later work on `stream` waits for all that is now queued on `after`. The host does not wait."""
        if stream_handle(stream) != stream_handle(after):
            event = self.mark(after)
            with self.current():
                try:
                    self._api("StreamWaitEvent", stream_handle(stream), event, 0)
                finally:
                    self._api("EventDestroy", event)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(int(self._api("StreamIsCapturing", stream_handle(stream))))

    def fill(self, address: int, pattern: bytes, count: int, stream: int) -> None:
        """Queues `count` copies of a pattern of 1, 2, 4 or 8 bytes."""
        if count == 0:
            return
        if len(pattern) <= 4:
            self._set(address, pattern, count, stream)
        elif pattern[:4] == pattern[4:]:
            self._set(address, pattern[:4], 2 * count, stream)
        else:  # the drivers have no 64-bit fill, so the first element is doubled until it covers the rest
            self._set(address, pattern[:4], 1, stream)
            self._set(address + 4, pattern[4:], 1, stream)
            done, total = 8, 8 * count
            while done < total:
                self.copy(address + done, address, min(done, total - done), stream)
                done *= 2


_found: dict[str, tuple[Gpu, ...]] = {}
_failures: dict[str, str] = {}


def gpus(vendor: str) -> tuple[Gpu, ...]:
    """The machine's GPUs from "amd" or "nvidia": none without their driver or its Python bindings."""
    if vendor not in _found:  # a GPU is known by its object, so threads that both search must keep the same result
        try:
            found = importlib.import_module(f"flydsl.backend.{vendor}.device").discover()
        except ImportError as error:
            found, _failures[vendor] = [], f"{error}; install flydsl-graph[{vendor}]"
        except (OSError, RuntimeError) as error:
            found, _failures[vendor] = [], error.message if isinstance(error, DeviceError) else str(error)
        _found.setdefault(vendor, tuple(found))
    return _found[vendor]


def discovery_failure(vendor: str) -> str | None:
    """Why the vendor's GPUs are out of reach, if its driver is installed."""
    return None if gpus(vendor) else _failures.get(vendor)


def mapped_libraries(name: str) -> list[str]:
    """The paths of this process's shared libraries whose file names start with `name`."""
    entries = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    return list(dict.fromkeys(entry[5] for entry in entries if entry[5:] and Path(entry[5]).name.startswith(name)))
