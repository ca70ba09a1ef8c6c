"""Kernels: `@flyc.kernel`, and the pending launch that traces one."""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from flydsl import isa
from flydsl.abi import Dim3, KernelIR
from flydsl.dsl import attributes, compile_hints, trace, values
from flydsl.dsl.function import TracedFunction, module_text, open_entry
from flydsl.dsl.numeric import Int32, Int64, Numeric, NumericMeta, as_numeric
from flydsl.dsl.pointer import Pointer, llvm_pointer_type
from flydsl.dsl.typing import Stream, is_constexpr
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TargetError, TraceError, user_location
from flydsl.isa.nvidia_tensor_map import IR_TYPE as DESCRIPTOR

if TYPE_CHECKING:
    from mlir import ir

# The kernel sees the address of its own copy among the launch's parameters.
_BY_VALUE = f"!llvm.ptr {{llvm.byval = {DESCRIPTOR}, llvm.align = 64 : i64, nvvm.grid_constant}}"


class KernelFunction(TracedFunction):
    """Device code. Calling it in a jit function gives a `PendingLaunch`."""

    def __init__(self, function: Any, name: str | None = None, known_block_size: Any = None) -> None:
        super().__init__(function)
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
            raise ArgumentError(f"name: {name!r} must be made of ASCII letters, digits and underscores")
        self.name = name
        self.known_block_size: Dim3 | None = None
        if known_block_size is not None:
            self.known_block_size = attributes.static(attributes.extents(known_block_size, "known_block_size"))

    def __call__(self, /, *args: Any, unit_attrs: Any = None, value_attrs: Any = None, **kwargs: Any) -> PendingLaunch:
        host = trace.active()
        if host is None or host.is_kernel:
            raise TraceError(f"the kernel {self.__name__} can be called only inside a @flyc.jit function")
        pending = PendingLaunch(self, self.bind(args, kwargs), unit_attrs or (), value_attrs or {})
        host.state["launcher"].unlaunched[pending] = user_location()
        return pending


def kernel(function: Any = None, *, name: str | None = None, known_block_size: Any = None) -> Any:
    """Declares device code, as `@kernel` or as `@kernel(name=..., known_block_size=...)`."""
    if function is None:
        return functools.partial(kernel, name=name, known_block_size=known_block_size)
    return KernelFunction(function, name, known_block_size)


class _Arguments:
    """A kernel's arguments, split into what is passed at run time and what the trace sees directly."""

    def __init__(self, function: KernelFunction, bound: inspect.BoundArguments) -> None:
        self.passed: list[ir.Value] = []  # on the host
        self.types: list[str] = []  # in the kernel
        self._bound = bound
        self._flat: dict[str, tuple[list[Any], values.Structure]] = {}
        for name, value in bound.arguments.items():
            annotation = function.annotations.get(name)
            _check_argument(name, value, annotation)
            if type(value) in values.NUMBERS and annotation is None:
                value = as_numeric(value)
            leaves, structure = self._flat[name] = values.flatten(value)
            for leaf, owner in zip(leaves, structure.owners(), strict=True):
                if values.is_runtime(leaf):
                    self._pass(name, leaf, owner)

    def _pass(self, name: str, leaf: Any, owner: Any) -> None:
        if isinstance(leaf, Vector):
            for lane in leaf:
                self._pass(name, lane, None)
            return
        if isinstance(leaf, Numeric):
            if leaf.width > 64 or (leaf.is_float and leaf.width < 8):
                raise ArgumentError(f"{name}: a kernel cannot take a run-time {leaf.dtype}")
            leaf = (leaf.to(Int32) if leaf.width < 8 else leaf).ir_value()
        self.passed.append(leaf)
        self.types.append(str(llvm_pointer_type(owner.address_space) if isinstance(owner, Pointer) else leaf.type))

    def receive(self, parameters: Iterable[ir.Value]) -> inspect.BoundArguments:
        remaining = iter(parameters)

        def scalar(dtype: type[Numeric]) -> Numeric:
            return Int32.wrap(next(remaining)).to(dtype) if dtype.width < 8 else dtype.wrap(next(remaining))

        def received(leaf: Any) -> Any:
            if not values.is_runtime(leaf):
                return leaf
            if isinstance(leaf, Vector):
                return leaf.with_value(Vector.from_elements([scalar(leaf.dtype) for _ in range(leaf.numel)]).value)
            return scalar(leaf.dtype) if isinstance(leaf, Numeric) else next(remaining)

        arguments = {name: structure.rebuild(map(received, leaves)) for name, (leaves, structure) in self._flat.items()}
        return inspect.BoundArguments(self._bound.signature, arguments)


def _check_argument(name: str, value: Any, annotation: Any) -> None:
    if hasattr(value, "__dlpack__"):
        raise ArgumentError(f"{name}: a kernel cannot take a {type(value).__name__}; pass it to the jit function first")
    if is_constexpr(annotation):
        matches = not any(map(values.is_runtime, values.flatten(value)[0]))
    elif isinstance(annotation, NumericMeta) or getattr(annotation, "__module__", "").startswith("flydsl.dsl."):
        matches = not isinstance(annotation, type) or isinstance(value, annotation)
    else:
        return
    if not matches:
        place = user_location()
        message = f"{name} is annotated as {getattr(annotation, '__name__', annotation)}, but is given {value!r}"
        warnings.warn_explicit(message, UserWarning, *(place or ("<unknown>", 0)))


class PendingLaunch:
    """A kernel with its arguments. Each `launch` traces the body."""

    def __init__(
        self, kernel: KernelFunction, bound: inspect.BoundArguments, units: Iterable[str], requested: Mapping[str, Any]
    ) -> None:
        self.kernel, self._bound = kernel, bound
        self._units, self._requested = tuple(units), dict(requested)

    def launch(
        self,
        *,
        grid: Any = (1, 1, 1),
        block: Any = (1, 1, 1),
        smem: Any = None,
        stream: Any = None,
        cluster: Any = None,
        unit_attrs: Any = None,
        value_attrs: Any = None,
        dependent: bool = False,
    ) -> None:
        """A `dependent` kernel may start before the one ahead of it ends, and calls `fx.wait_for_dependencies`."""
        host = trace.active()
        if host is None or host.is_kernel:
            raise TraceError(f"the kernel {self.kernel.__name__} can be launched only inside a @flyc.jit function")
        launcher, target = host.state["launcher"], host.target
        launcher.unlaunched.pop(self, None)
        grid, block = attributes.extents(grid, "grid"), attributes.extents(block, "block")
        clusters = attributes.static(attributes.extents(1 if cluster is None else cluster, "cluster"))
        if clusters is None:
            raise ArgumentError(f"cluster: the extents must be static, got {cluster!r}")
        attributes.check_grid(grid, clusters, target)
        known = self._known_block(block)
        if known is not None:
            attributes.check_block(known, target)
        requested = compile_hints.kernel_requests()
        for given in (self._requested, value_attrs or {}):
            requested |= {key: value for key, value in given.items() if value is not None}
        text = attributes.kernel_attributes(target, known, clusters, (*self._units, *(unit_attrs or ())), requested)
        name = self.kernel.name or f"{re.sub(r'[^A-Za-z0-9_]', '_', self.kernel.__name__)}_{len(launcher.kernels)}"
        arguments = _Arguments(self.kernel, self._bound)
        traced, device = self._trace(name, text, arguments, known, clusters)
        operands = [*grid, *block, _dynamic_shared(smem, device, name), _stream_handle(stream)]
        if type(dependent) is not bool:
            raise ArgumentError(f"dependent: expected True or False, got {dependent!r}")
        if dependent and not traced.waits and isa.has("wait_for_dependencies", target):
            raise ArgumentError(f"dependent: {self.kernel.__name__} never calls fx.wait_for_dependencies()")
        launcher.launch(traced, [*values.as_ir_value(operands), *arguments.passed], dependent and traced.waits)

    def _known_block(self, block: list[Numeric]) -> Dim3 | None:
        declared = self.kernel.known_block_size
        if declared and any(given.is_static() and given.value != n for given, n in zip(block, declared, strict=True)):
            shown = tuple(extent.value if extent.is_static() else extent for extent in block)
            raise ArgumentError(f"block: {shown} contradicts the known_block_size {declared} of {self.kernel.__name__}")
        return declared or attributes.static(block)

    def _trace(
        self, name: str, attribute_text: str, arguments: _Arguments, block: Dim3 | None, cluster: Dim3
    ) -> tuple[KernelIR, trace.Trace]:
        target = trace.current_target()
        parameters = ", ".join(f"%a{number}: {text}" for number, text in enumerate(arguments.types))
        parameters = parameters.replace(DESCRIPTOR, _BY_VALUE)
        function_text = f"llvm.func @{name}({parameters}) attributes {attribute_text} {{ llvm.return }}"
        frame = f"module attributes {{gpu.container_module}} {{ gpu.module @kernels {{ {function_text} }} }}"
        with self.kernel.building(frame) as module:
            body = module.body.operations[0].regions[0].blocks[0]
            entry = open_entry(body.operations[0].operation)
            device = trace.Trace(target, module, body, entry, is_kernel=True)
            device.block_size, device.cluster = block, cluster
            with device.activate():
                result = self.kernel.run(arguments.receive(entry.arguments))
                if result is not None:
                    message = f"the kernel {self.kernel.__name__} returns {result!r}; store results in a tensor instead"
                    raise TraceError(message, location=self.kernel.location())
                trace.create("llvm.return")
        types = ["bytes128" if text == DESCRIPTOR else text for text in arguments.types]
        kinds = tuple("ptr" if text.startswith("!llvm.ptr") else text for text in types)
        shared, libraries = device.static_shared_bytes, tuple(device.libraries)
        traced = KernelIR(name, target, module_text(module), kinds, block, cluster, shared, libraries)
        return traced, device


def _dynamic_shared(smem: Any, device: trace.Trace, name: str) -> Numeric:
    least, limit = device.dynamic_shared_bytes, device.target.shared_bytes
    size = attributes.count(least if smem is None else smem, "smem")
    if size.is_static() and size.value < least:
        raise ArgumentError(f"smem: {size.value} B is less than the {least} B that {name} allocates")
    total = device.static_shared_bytes + device.reserved_shared_bytes + (size.value if size.is_static() else least)
    if total > limit:
        raise TargetError(f"{name} needs {total:,} B of shared memory; {device.target} has {limit:,} B")
    return size + device.reserved_shared_bytes


def _stream_handle(stream: Any) -> Numeric:
    while isinstance(stream, Stream):
        stream = stream.value
    handle = getattr(stream, "cuda_stream", stream)
    if handle is not None and (not hasattr(handle, "__index__") or isinstance(handle, bool)):
        raise ArgumentError(f"stream: expected None, a handle, or an object with .cuda_stream, got {stream!r}")
    return Int64(0 if handle is None else handle)
