"""Allocation, and copies of arrays between the host and a GPU."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.backend.devices.device import Gpu, is_default
from flydsl.dtypes import DType
from flydsl.errors import DeviceError
from flydsl.runtime.arrays import dlpack
from flydsl.runtime.arrays.description import Array, span
from flydsl.runtime.arrays.pool import pool_of
from flydsl.runtime.placement import Place

ALIGNMENT = 256  # of every block; a copy of an array keeps its address modulo this
Allocate = Callable[[], tuple[Any, int]]  # gives a new array, and the address of its element 0


class Block:
    """Bytes on a GPU, or on the host when `gpu` is None. They live as long as this object.

    A `pooled` block is for work on the default stream, and comes and goes without waiting for the GPU.
    """

    def __init__(self, gpu: Gpu | None, size: int, pooled: bool = False) -> None:
        self.gpu, self.size, self.allocation = gpu, size, None
        if gpu is None:
            whole = np.empty(size + ALIGNMENT, np.uint8)
            start = -whole.ctypes.data % ALIGNMENT
            self.data = whole[start : start + size]
            self.address: int = whole.ctypes.data + start
        elif pooled:
            self.allocation = pool_of(gpu).take(size)
            self.address = self.allocation.address
            weakref.finalize(self, pool_of(gpu).give_back, self.allocation).atexit = False
        else:
            self.address = gpu.allocate(max(size, 1))
            weakref.finalize(self, _free, gpu, self.address).atexit = False


def block_of(data: bytes, gpu: Gpu | None) -> Block:
    block, source = Block(gpu, len(data)), np.frombuffer(data, np.uint8)
    if gpu is None:
        block.data[:] = source
    elif data:
        gpu.upload(block.address, source.ctypes.data, len(data))
    return block


def _free(gpu: Gpu, address: int) -> None:
    with contextlib.suppress(DeviceError):  # after a fault every call fails, and that fault has been raised
        gpu.free(address)


class DeviceArray:
    """A result that no known library can hold. Any library's `from_dlpack` takes it."""

    def __init__(
        self, block: Block, dtype: DType, shape: Sequence[int], strides: Sequence[int], written_on: int = 0
    ) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self._block, self._gpu, self._strides, self._written_on = block, block.gpu, strides, written_on
        self.address = block.address - span(dtype, shape, strides)[0]
        self._bits = dlpack.bits_at(self.address, dtype.itemsize, shape, strides, block)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self._gpu or 'the host'})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self._gpu is None else (dlpack.DEVICE_TYPES[self._gpu.vendor], self._gpu.ordinal)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device, gpu = self.__dlpack_device__(), self._gpu
        if dl_device is not None and tuple(map(int, dl_device)) != device:
            if copy is False or tuple(map(int, dl_device)) != (dlpack.CPU, 0):
                raise BufferError(f"{self} cannot be shared with the DLPack device {dl_device}")
            return self._copy(None).__dlpack__()
        if copy:
            return self._copy(gpu).__dlpack__(stream=stream)
        if gpu is not None and stream != -1:  # by which the consumer asks for no ordering
            gpu.order(stream or 0, after=self._written_on)
            if stream and not is_default(stream) and self._block.allocation is not None:
                pool_of(gpu).share(self._block.allocation, stream)
        return dlpack.export(self._bits, self.dtype, device)

    def _copy(self, gpu: Gpu | None) -> DeviceArray:
        source, block = self._block, Block(gpu, self._block.size, pooled=True)
        if self._gpu is None:
            block.data[:] = source.data
        elif gpu is None and block.size:
            self._gpu.download(block.address, source.address, block.size)
        elif block.size:
            self._gpu.copy(block.address, source.address, block.size, 0)
        return DeviceArray(block, self.dtype, self.shape, self._strides)


def allocator(kind: str, home: Gpu | None, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> Allocate:
    """Torch tensors come from torch's allocator, which knows about streams and graph capture."""
    offset, size = span(dtype, shape, strides)
    if kind == "torch":
        empty = torch_allocator(home, dtype, shape, strides)

        def tensor() -> tuple[Any, int]:
            result = empty()
            return result, result.data_ptr()

        return tensor

    def ndarray() -> tuple[Any, int]:
        block, in_bytes = Block(None, size), [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype.numpy, block.data, -offset, in_bytes), block.address - offset

    def device_array() -> tuple[Any, int]:
        result = DeviceArray(Block(home, size, pooled=True), dtype, shape, strides)
        return result, result.address

    return ndarray if kind == "numpy" else device_array


def torch_allocator(
    home: Gpu | None, element: DType, shape: Sequence[int], strides: Sequence[int]
) -> Callable[[], Any]:
    torch = sys.modules["torch"]
    dtype, layout = getattr(torch, element.name), (tuple(shape), tuple(strides))
    # What Inductor's own code allocates with takes half the time, but always uses the current device.
    quick = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None)
    if home is not None and quick is not None and torch.cuda.device_count() == 1:
        return functools.partial(quick, *layout, dtype)
    device = torch.device("cpu") if home is None else torch.device("cuda", home.ordinal)
    return functools.partial(torch.empty_strided, *layout, dtype=dtype, device=device)


def importer(example: Any) -> Callable[[Any], Any] | None:
    """The `from_dlpack` of the library that `example` belongs to."""
    if hasattr(example, "__array_namespace__"):
        return getattr(example.__array_namespace__(), "from_dlpack", None)
    return getattr(sys.modules.get(type(example).__module__.split(".")[0]), "from_dlpack", None)


@dataclass
class _Stretch:
    """Arrays whose bytes interleave or overlap. They travel as one, so that they still alias on arrival."""

    start: int
    end: int
    members: list[int]


def _stretches(arrays: Sequence[Array]) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    for (start, size), index in sorted((array.span, index) for index, array in enumerate(arrays)):
        if not size:
            continue
        if stretches and start < stretches[-1].end:
            stretches[-1].end = max(stretches[-1].end, start + size)
            stretches[-1].members.append(index)
        else:
            stretches.append(_Stretch(start, start + size, [index]))
    return stretches


@contextlib.contextmanager
def staged(place: Place, arrays: Sequence[Array], written: Container[int]) -> Iterator[list[Array]]:
    """Gives the arrays as they lie where the kernels run, and afterwards brings back those at the indices `written`."""
    if place.home is place.gpu:
        yield list(arrays)
        return
    gpu = place.gpu or place.home
    if gpu is None:
        raise DeviceError("there is no GPU to copy to")
    if place.home is not None:
        gpu.synchronize()
    moved, copies = list(arrays), []
    for stretch in _stretches(arrays):
        size, lead = stretch.end - stretch.start, stretch.start % ALIGNMENT
        block = Block(place.gpu, lead + size)
        there = block.address + lead
        (gpu.download if place.gpu is None else gpu.upload)(there, stretch.start, size)
        copies.append((stretch, there))
        for index in stretch.members:
            address = arrays[index].address - stretch.start + there
            moved[index] = arrays[index]._replace(address=address, gpu=place.gpu, owner=block)
    yield moved
    gpu.synchronize()
    for stretch, there in copies:
        changed, size = [arrays[index] for index in stretch.members if index in written], stretch.end - stretch.start
        if changed and place.gpu is None:
            gpu.upload(stretch.start, there, size)
        elif changed:  # element by element: the gaps of a strided array belong to someone else
            landing = Block(None, size)
            gpu.download(landing.address, there, size)
            for array in changed:
                np.copyto(array.bits(), array.bits(array.address - stretch.start + landing.address))
