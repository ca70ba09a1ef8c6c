"""Shared memory: fixed allocations, and the dynamic bytes that a launch asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flydsl.dsl import trace
from flydsl.dsl.elements import check_alignment
from flydsl.dsl.numeric import Int8, Uint8, as_numeric_type
from flydsl.dsl.pointer import AddressSpace, Pointer, llvm_pointer_type
from flydsl.dsl.storage import Array, Storage, dsl_align_of, dsl_size_of, round_up
from flydsl.errors import TargetError, TraceError

if TYPE_CHECKING:
    from mlir import ir

DYNAMIC_ALIGNMENT = 1024
_NVIDIA_STATIC_LIMIT = 48 * 1024
_FIXED = "fixed shared bytes"  # a key of the trace's state
OVERLAID = "allocators share the dynamic bytes"  # and another


def _global(kernel: trace.Trace, name: str, size: int, alignment: int) -> ir.Value:
    """The address of a new shared array. One of no size stands for the launch's dynamic bytes."""
    attributes = {
        "sym_name": f'"{name}"',
        "global_type": f"!llvm.array<{size} x i8>",
        "linkage": f"#llvm.linkage<{'internal' if size else 'external'}>",
        "addr_space": "3 : i32",
        "alignment": str(alignment),
    }
    parsed = {key: trace.parse_attribute(text) for key, text in attributes.items()}
    trace.create(
        "llvm.mlir.global", (), (), parsed, regions=1, point=trace.ir.InsertionPoint.at_block_begin(kernel.module)
    )
    symbol = {"global_name": trace.parse_attribute(f"@{name}")}
    pointer_type = llvm_pointer_type(AddressSpace.Shared)
    return trace.create("llvm.mlir.addressof", [pointer_type], (), symbol, point=kernel.prologue).result


class _Window:
    """A kernel's dynamic shared memory: first any fixed allocations that NVIDIA cannot hold, then the user's `smem`."""

    def __init__(self, kernel: trace.Trace) -> None:
        self.kernel = kernel
        self.start = _global(kernel, "dynamic_shared", 0, DYNAMIC_ALIGNMENT)
        self.used = 0
        # The user's part may be asked for before the last fixed allocation, so its offset is rewritten as they come.
        attributes = {"rawConstantIndices": self._offset(), "elem_type": trace.parse_attribute("i8")}
        self.users = trace.create(
            "llvm.getelementptr", [self.start.type], [self.start], attributes, point=kernel.prologue
        )

    def _offset(self) -> ir.Attribute:
        return trace.parse_attribute(f"array<i32: {self.kernel.reserved_shared_bytes}>")

    def reserve(self, size: int, alignment: int) -> Pointer:
        offset = round_up(self.used, alignment)
        self.used = offset + size
        self.kernel.reserved_shared_bytes = round_up(self.used, DYNAMIC_ALIGNMENT)
        self.users.attributes["rawConstantIndices"] = self._offset()
        return Pointer(self.start, Int8, AddressSpace.Shared, DYNAMIC_ALIGNMENT, offset)


def _window(kernel: trace.Trace) -> _Window:
    if _Window not in kernel.state:
        kernel.state[_Window] = _Window(kernel)
    return kernel.state[_Window]


def _check_room(kernel: trace.Trace) -> None:
    """Counts the padding before the dynamic bytes too, because LLVM ends the process when a kernel does not fit."""
    padding = DYNAMIC_ALIGNMENT if _Window in kernel.state else 1
    kernel.static_shared_bytes = round_up(kernel.state.get(_FIXED, 0), padding)
    total = kernel.static_shared_bytes + kernel.reserved_shared_bytes + kernel.dynamic_shared_bytes
    if total > kernel.target.shared_bytes:
        raise TargetError(
            f"this kernel needs {total:,} B of shared memory; {kernel.target} has {kernel.target.shared_bytes:,} B"
        )


def get_dyn_shared(dtype: Any = None) -> Pointer:
    """The start of the launch's `smem` bytes."""
    kernel = trace.current_kernel("shared memory")
    start = _window(kernel).users.result
    _check_room(kernel)
    return Pointer(start, Int8 if dtype is None else as_numeric_type(dtype), AddressSpace.Shared, DYNAMIC_ALIGNMENT)


class Arena:
    """Hands out aligned pieces of the memory at `base_ptr`, which a subclass provides."""

    def __init__(self, base_alignment: int = 16) -> None:
        self.base_alignment = check_alignment(base_alignment, "base_alignment")
        self.allocated_bytes = 0

    @property
    def base_ptr(self) -> Pointer:
        raise TraceError(f"this {type(self).__name__} has no base pointer; use the storage that allocate() returns")

    def allocate(self, storable_or_int: Any, alignment: int | None = None) -> Storage:
        """Storage for one value of a type, or for that many bytes."""
        is_count = isinstance(storable_or_int, int)
        storable = Array[Uint8, storable_or_int] if is_count else storable_or_int  # type: ignore[misc]
        size, default = dsl_size_of(storable), self.base_alignment if is_count else 1
        alignment = max(dsl_align_of(storable), default if alignment is None else check_alignment(alignment))
        offset = round_up(self.allocated_bytes, alignment)
        self.allocated_bytes = offset + size
        return Storage(storable, self._place(offset, size, alignment))

    def _place(self, offset: int, size: int, alignment: int) -> Pointer:
        return self.base_ptr.recast(Int8) + offset


class SharedAllocator(Arena):
    """A kernel's one allocator. With `static=False` it carves up the launch's `smem` bytes, and sets their default."""

    def __init__(self, base_alignment: int = 16, *, static: bool = True) -> None:
        super().__init__(base_alignment)
        state = trace.current_kernel("shared memory").state
        self.is_static = static and OVERLAID not in state
        if state.setdefault(SharedAllocator, self) is not self:
            raise TraceError("a kernel can have only one SharedAllocator; pass the first one around")

    @property
    def base_ptr(self) -> Pointer:
        return super().base_ptr if self.is_static else get_dyn_shared()

    def _place(self, offset: int, size: int, alignment: int) -> Pointer:
        kernel = trace.current_kernel("shared memory")
        alignment = max(alignment, self.base_alignment)
        if alignment > DYNAMIC_ALIGNMENT:
            raise TargetError(f"alignment: shared memory can be aligned to {DYNAMIC_ALIGNMENT} B, not {alignment}")
        fixed = round_up(kernel.state.get(_FIXED, 0), alignment) + round_up(max(size, 1), alignment)
        if not self.is_static:
            kernel.dynamic_shared_bytes = max(kernel.dynamic_shared_bytes, offset + size)
            pointer = self.base_ptr + offset
        elif kernel.target.vendor == "nvidia" and fixed > _NVIDIA_STATIC_LIMIT:
            pointer = _window(kernel).reserve(size, alignment)
        else:
            # An array for each allocation lets LLVM see that they do not overlap.
            address = _global(kernel, f"shared_to_{fixed}", max(size, 1), alignment)
            kernel.state[_FIXED] = fixed
            pointer = Pointer(address, Int8, AddressSpace.Shared, alignment)
        _check_room(kernel)
        return pointer
