"""A FLIR module as one piece of MLIR, and passes over it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mlir import ir

from flydsl.abi import KernelIR, LauncherIR
from flydsl.backend.codegen.pipeline import Observer, Pipeline, new_context, parse
from flydsl.runtime.launch.kernel import kernel_for

_TO_LLVM = Pipeline().convert_vector_to_llvm().convert_scf_to_cf().convert_to_llvm().reconcile_unrealized_casts()
# FLIR's own passes. Layouts have already been folded, in Python.
_OWN_PASSES = {"flir-to-standard": Pipeline(), "lower-to-llvm": _TO_LLVM}


def _adopt(source: Any, destination: ir.Block, main: str, name: str) -> Any:
    """Moves every symbol across, with `main` renamed to `name` and the others under it. Gives the main one."""
    taken = {symbol.attributes["sym_name"].value for symbol in destination.operations}
    while name in taken:
        name += "_"
    symbols = {symbol.attributes["sym_name"].value: symbol for symbol in source.regions[0].blocks[0].operations}
    for old, symbol in symbols.items():
        new = name if old == main else f"{name}.{old}"
        ir.SymbolTable.replace_all_symbol_uses(old, new, source)
        ir.SymbolTable.set_symbol_name(symbol, new)
    for symbol in symbols.values():
        destination.append(symbol)
    return symbols[main]


def _return_results(function: Any) -> None:
    """The trace of a jit function returns nothing, so it ends with a call that holds the results."""
    *_, holder, ending = function.regions[0].blocks[0].operations
    results = list(holder.operands)
    ir.Operation.create("func.return", operands=results, loc=ending.location, ip=ir.InsertionPoint(ending))
    signature = ir.FunctionType.get(function.type.inputs, [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    ending.erase()
    holder.erase()


def combined(name: str, targets: Sequence[str], hosts: Mapping[str, LauncherIR], kernels: Sequence[KernelIR]) -> str:
    with new_context():
        listed = f"[{', '.join(targets)}]" if targets else ""
        whole = parse(f'module attributes {{gpu.container_module}} {{ gpu.module @"{name}" {listed} {{}} }}')
        device = whole.body.operations[0].regions[0].blocks[0]
        for kernel in kernels:
            module = parse(kernel.text)  # its operations live only as long as it does
            _adopt(module.body.operations[0], device, kernel.name, kernel.name)
        for method, host in hosts.items():
            module = parse(host.host)
            _return_results(_adopt(module.operation, whole.body, "host", method))
        return str(whole)


def _as_binary(text: str, kernels: Sequence[KernelIR]) -> str:
    """MLIR here has no AMD code generator, so each object is made by ours, from the kernel as it was traced."""
    with new_context():
        whole = parse(text)
        device = next(each for each in whole.body if each.operation.name == "gpu.module")
        objects = []
        for kernel in kernels:
            dialect = "rocdl" if kernel.target.vendor == "amd" else "nvvm"
            image = "".join(f"\\{byte:02X}" for byte in kernel_for(kernel).binary.image)
            objects.append(f'#gpu.object<#{dialect}.target<chip = "{kernel.target}">, bin = "{image}">')
        if objects:
            binary = parse(f"gpu.binary @{device.attributes['sym_name']} [{', '.join(objects)}]")
            binary.body.operations[0].move_before(device)
        device.erase()
        return str(whole)


def after(pipeline: Pipeline, text: str, kernels: Sequence[KernelIR], observer: Observer | None) -> str:
    for step in pipeline.passes:
        if step.startswith("gpu-module-to-binary"):
            text = _as_binary(text, kernels)
        else:
            text = _OWN_PASSES.get(step, Pipeline((step,))).run(text, observer)
    return text
