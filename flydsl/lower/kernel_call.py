"""`KernelCall`: a launcher that passes the graph's buffers on to a hand-written one."""

from __future__ import annotations

import inspect

from flydsl.graph.ir import Operand
from flydsl.lower.module import Module
from flydsl.schedule.kernels import Called


def expand(module: Module) -> str:
    kernel = module.kernel
    if not isinstance(kernel, Called):
        raise TypeError(f"KernelCall needs a kernel_call node, not a {type(kernel).__name__}")
    function, arguments = kernel.node.attrs["function"], []
    for argument in kernel.node.attrs["arguments"]:
        if isinstance(argument, Operand):
            arguments.append(module.pointers[kernel.operands[argument.position]])
        else:
            arguments.append(module.capture(argument, "argument"))
    arguments += [module.pointers[buffer] for buffer in kernel.results]
    if "stream" in inspect.signature(function).parameters:
        arguments.append("stream=stream")
    module.name = module.capture(function, getattr(function, "__name__", "launcher"))
    if kernel.node.location:
        module.origins[module.name] = kernel.node.location
    return module.launcher_text([f"{module.name}({', '.join(arguments)})"])
