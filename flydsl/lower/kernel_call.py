"""`KernelCall`: a launcher that passes the graph's buffers on to a hand-written one."""

from __future__ import annotations

import inspect

from flydsl.graph.ir.core import Operand
from flydsl.lower.module import Module
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Called
from flydsl.sizes import Extent, Size, is_dynamic, upper_bound


def _signed(extent: Extent, reach: Extent = 0) -> str:
    """As a launcher would get it from Python: 32 bits wide if that is enough."""
    bits = 32 if max(upper_bound(extent), upper_bound(reach)) < 1 << 31 else 64
    return f"fx.Int{bits}({extent})" if is_dynamic(extent) else str(extent)


def _tensor(module: Module, buffer: Buffer) -> str:
    name = module.pointers[buffer]
    if not is_dynamic(*buffer.shape):
        return name
    shape, strides = (
        tuple_of([_signed(n, buffer.size) for n in numbers]) for numbers in (buffer.shape, buffer.strides)
    )
    return f"fx.make_view(fx.get_iter({name}), fx.make_layout({shape}, {strides}))"


def _is_literal(value: object) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else value is None or type(value) in (bool, int, str)


def expand(module: Module) -> str:
    kernel = module.kernel
    if not isinstance(kernel, Called):
        raise TypeError(f"KernelCall needs a kernel_call node, not a {type(kernel).__name__}")
    function, arguments = kernel.node.attrs["function"], []
    for argument in kernel.node.attrs["arguments"]:
        if isinstance(argument, Operand):
            arguments.append(_tensor(module, kernel.operands[argument.position]))
        elif isinstance(argument, Size):
            arguments.append(_signed(argument))
        else:
            arguments.append(repr(argument) if _is_literal(argument) else module.capture(argument, "argument"))
    arguments += [_tensor(module, buffer) for buffer in kernel.results]
    if "stream" in inspect.signature(function).parameters:
        arguments.append("stream=stream")
    module.name = module.capture(function, getattr(function, "__name__", "launcher"))
    if kernel.node.location:
        module.origins[module.name] = kernel.node.location
    return module.launcher_text([f"{module.name}({', '.join(arguments)})"])
