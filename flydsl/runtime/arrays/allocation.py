"""`flyc.Arrays`: checks and allocations for host code that is to serve any kind of array."""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError
from flydsl.runtime import environment, placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays import memory
from flydsl.runtime.arrays.borrowing import borrowed
from flydsl.runtime.launch.adapters import TensorArgument, dtype_of
from flydsl.runtime.program.executable import check_type, layout_problem
from flydsl.runtime.program.execution import POISON, fill_memory
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, row_major
from flydsl.targets import Target, get_target

_constants: dict[Hashable, TensorArgument] = {}  # for good, since a captured graph may read them


def _spec(shape: Sequence[int], dtype: Any, strides: Sequence[int] | None, alignment: int) -> TensorSpec:
    if not all(isinstance(extent, int) and extent >= 0 for extent in shape):
        raise ArgumentError(f"shape: {shape!r} is not a tuple of whole numbers")
    if strides is not None and len(strides) != len(shape):
        raise ArgumentError(f"strides: {strides} does not have an entry for each axis of {shape}")
    given = row_major(shape) if strides is None else tuple(map(operator.index, strides))
    return arrays.canonical_spec(dtype_of(dtype, "dtype"), shape, given, alignment)


def _marked(argument: TensorArgument, spec: TensorSpec, dynamic: bool) -> TensorArgument:
    axes = range(len(spec.shape) if dynamic else 0)
    return argument.mark_shape_dynamic(axes).mark_stride_dynamic(axes)


class Arrays:
    """Makes arrays of the kind, and on the device, of the inputs that it has been shown.

    They come as arguments for a jit function, with a static layout unless `dynamic` is set; `result` gives back the
    array. Inside its `with` block, host arrays are compiled for `target`.

        with flyc.Arrays() as arrays:
            x = arrays.input("x", x, (8, 64), "float32")
            y = arrays.empty((8,), "float32")
            row_sums(x, y)
            return arrays.result(y)
    """

    def __init__(self, target: str | Target | None = None) -> None:
        self._target = None if target is None else get_target(target)
        self._inputs: list[arrays.Array] = []
        self._example: Any = None

    def __enter__(self) -> Self:
        self._token = environment.pinned_target.set(self._target or environment.pinned_target.get())
        return self

    def __exit__(self, *exception: object) -> None:
        environment.pinned_target.reset(self._token)

    def size(self, name: str, value: Any, axis: int, least: int, most: int, *, of: str = "shape") -> int:
        """An extent, or with `of="strides"` a stride, that the kernels take at run time. Refuses one out of range."""
        spec = arrays.describe(value, name)
        if of not in ("shape", "strides") or not 0 <= axis < len(spec.shape):
            raise ArgumentError(f"{name}: has the shape {spec.shape}, so it has no {of}[{axis}]")
        number: int = getattr(spec, of)[axis]
        claim = f"{name}.{of}[{axis}] is from {least:,} to {most:,}, but it is {number:,}"
        self.require(least <= number <= most, claim)
        return number

    def require(self, condition: bool, assumption: str) -> None:
        if not condition:
            raise ArgumentError(f"the kernels assume that {assumption}")

    def input(
        self,
        name: str,
        value: Any,
        shape: Sequence[int],
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        alignment: int = ALLOCATION_ALIGNMENT,
        dynamic: bool = False,
    ) -> TensorArgument:
        """Refuses an array that is not laid out as the kernels assume."""
        array, spec = arrays.view(value, name), _spec(shape, dtype, strides, alignment)
        check_type(array, spec)
        if problem := layout_problem(array, spec):
            raise ArgumentError(problem)
        self._inputs.append(array)
        self._place()
        if array.kind == "dlpack" and self._example is None:
            self._example = value
        return _marked(TensorArgument(value, alignment if 0 not in array.shape else None), spec, dynamic)

    def _place(self) -> placement.Place:
        return placement.place(self._inputs, self._target or placement.choose_target(self._inputs))

    def _new(self, spec: Any) -> tuple[TensorArgument, int]:
        kind, home = arrays.result_kind(self._inputs), self._place().home
        array, address = memory.allocator(kind, home, spec.dtype, spec.shape, spec.strides)()
        return TensorArgument(array, ALLOCATION_ALIGNMENT if 0 not in spec.shape else None), address

    def empty(
        self, shape: Sequence[int], dtype: Any, *, strides: Sequence[int] | None = None, dynamic: bool = False
    ) -> TensorArgument:
        spec = _spec(shape, dtype, strides, ALLOCATION_ALIGNMENT)
        argument = _marked(self._new(spec)[0], spec, dynamic)
        if environment.flag("FLYDSL_SANITIZE"):
            self._set(argument, POISON)
        return argument

    def fill(self, argument: TensorArgument, value: bool | int | float) -> None:
        """Sets every element of an array without gaps, in the order of the current stream."""
        array = arrays.view(argument.tensor, "argument")
        if not array.writable or array.span[1] != array.dtype.itemsize * np.prod(array.shape, dtype=np.int64):
            raise ArgumentError(f"argument: cannot fill a read-only array, or one with gaps (strides {array.strides})")
        self._set(argument, np.array(value, array.dtype.numpy).tobytes())

    def _set(self, argument: TensorArgument, pattern: bytes) -> None:
        array = arrays.view(argument.tensor, "argument")
        (address, size), stream = array.span, self._place().current_stream()
        with borrowed(array.gpu, [stream], [array.owner], [argument.tensor]):
            fill_memory(array.gpu, address, pattern, size // len(pattern), stream)

    def constant(self, values: Sequence[Any] | bytes, shape: Sequence[int], dtype: Any) -> TensorArgument:
        """Row-major `values`, as numbers or raw bytes. Each device gets its copy once; do not write to it."""
        spec, home = _spec(shape, dtype, None, ALLOCATION_ALIGNMENT), self._place().home
        data = values if isinstance(values, bytes) else np.array(values, spec.dtype.numpy).tobytes()
        if len(data) != arrays.span(spec.dtype, shape, row_major(shape))[1]:
            raise ArgumentError(f"values: {len(data)} bytes are not a {spec.dtype} array of the shape {tuple(shape)}")
        key = (data, spec, home)
        if key not in _constants:
            array = memory.DeviceArray(memory.block_of(data, home), spec.dtype, shape, row_major(shape))
            _constants.setdefault(key, TensorArgument(array, ALLOCATION_ALIGNMENT if data else None))
        return _constants[key]

    def result(self, argument: TensorArgument) -> Any:
        """The array itself, as one of the inputs' library."""
        array = argument.tensor
        if not isinstance(array, memory.DeviceArray):
            return array
        kind = arrays.result_kind(self._inputs)
        convert = sys.modules["torch"].from_dlpack if kind == "torch" else memory.importer(self._example)
        return convert(array) if convert else array
