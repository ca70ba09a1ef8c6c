"""A kernel's MLIR to a binary: the steps that every vendor shares."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from flydsl.abi import KernelIR
from flydsl.backend.codegen import llvm
from flydsl.backend.codegen.pipeline import Observer, Pipeline, parse, reused_context
from flydsl.backend.codegen.resources import Usage
from flydsl.errors import CompileError, TargetError
from flydsl.targets import target_of_chip

_GPU_OPERATION = re.compile(r"^\s*(%\S+ = )?gpu\.(?!module)", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    """`image` is what the driver loads: a linked code object for AMD, PTX for NVIDIA."""

    image: bytes
    assembly: str
    usage: Usage


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: str
    warp_size: int


class BaseBackend(ABC):
    """A vendor's part in code generation. A subclass of a built-in one can change its passes or its machine."""

    vendor: str
    assembly_suffix: str

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    @classmethod
    def supports_target(cls, target: GPUTarget) -> bool:
        known = target_of_chip(target.arch)
        return known is not None and known.vendor == cls.vendor

    @abstractmethod
    def machine(self) -> llvm.Machine: ...

    def machine_for(self, kernel: KernelIR) -> llvm.Machine:
        """With whatever settings this kernel's own instructions call for."""
        return self.machine()

    @abstractmethod
    def gpu_passes(self) -> Pipeline:
        """What lowers the `gpu` dialect."""

    @abstractmethod
    def finish(self, kernel: KernelIR, generated: llvm.Generated) -> Binary: ...

    def pipeline(self, kernel: KernelIR, debug_info: bool = False) -> Pipeline:
        # Lowering vectors merges blocks that are alike, and register tensors that meet in one block stay in memory.
        # So it comes while there are no blocks yet.
        passes = Pipeline().convert_vector_to_llvm().convert_scf_to_cf().convert_nvvm_to_llvm().convert_to_llvm()
        # The vendors' passes refuse plain LLVM intrinsics such as floor, so they run only where they have work.
        if _GPU_OPERATION.search(kernel.text):
            passes += self.gpu_passes()
        whole = Pipeline().nested("gpu.module", passes.reconcile_unrealized_casts())
        return whole.ensure_debug_info_scope_on_llvm_func() if debug_info else whole

    def compile(
        self, kernel: KernelIR, observer: Observer | None = None, debug_info: bool = False, *, listing: bool = True
    ) -> Binary:
        """`observer` is shown every stage, under a name that ends in a file suffix.

        Without `listing`, the assembly is empty unless it is what the driver loads.
        """
        if kernel.static_shared_bytes > kernel.target.shared_bytes:
            raise TargetError(
                f"{kernel.name} needs {kernel.static_shared_bytes:,} B of shared memory; "
                f"{kernel.target} has {kernel.target.shared_bytes:,} B"
            )
        llvm.warm_up()
        text, options = self._translate(kernel, observer, debug_info)
        if observer is not None:
            observer("translated.ll", text)
        libraries = list(dict.fromkeys(library.bitcode for library in kernel.libraries))
        machine = self.machine_for(kernel)
        generated = llvm.generate(text, kernel.name, machine, libraries, observer is not None, listing, options)
        if observer is not None:
            observer("optimized.ll", generated.optimized)
        return self.finish(kernel, generated)

    def _translate(self, kernel: KernelIR, observer: Observer | None, debug_info: bool) -> tuple[str, list[str]]:
        """The LLVM IR, and the options of LLVM that the kernel asks for."""
        from mlir import ir
        from mlir.dialects.llvm import translate_module_to_llvmir

        def show(name: str, text: str) -> None:
            if observer is not None:
                observer(f"{name}.mlir", text)

        with reused_context() as context:
            show("traced", kernel.text)
            module = parse(kernel.text)
            container = module.body.operations[0].operation
            options = _llvm_options(container)
            container.attributes["llvm.data_layout"] = ir.StringAttr.get(self.machine().data_layout)
            self.pipeline(kernel, debug_info).apply(module, show if observer else None)
            complaints: list[str] = []

            def record(diagnostic: ir.Diagnostic) -> bool:
                complaints.append(f"{diagnostic.location}: {diagnostic.message}")
                return True

            with context.attach_diagnostic_handler(record):
                try:
                    return translate_module_to_llvmir(module.body.operations[0].operation), options
                except (ir.MLIRError, ValueError, RuntimeError) as error:
                    reason = complaints[0] if complaints else str(error)
                    raise CompileError(f"{kernel.name} has no LLVM form: {reason[:600]}") from error


def _llvm_options(container: Any) -> list[str]:
    functions = [each for each in container.regions[0].blocks[0].operations if "llvm_options" in each.attributes]
    options = [option.value for function in functions for option in function.attributes["llvm_options"]]
    for option in options:  # a kernel may come from a file, and some options name a file to write or a plugin to load
        if not re.fullmatch(r"-\w[\w-]*=(true|false|-?\d+)|-(amdgpu|nvptx|misched)[\w-]*=[\w-]+", option):
            raise CompileError(f"llvm_options: {option} is refused; only a code generator's own options take a word")
    return options
