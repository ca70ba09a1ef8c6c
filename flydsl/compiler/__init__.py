"""`flyc`: declares kernels and their launchers, and adapts their arguments."""

from flydsl.compiler.backends import BaseBackend, GPUTarget, compile_backend_name, get_backend, register_backend
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import jit
from flydsl.runtime.arrays.allocation import Arrays
from flydsl.runtime.export.checked import Input, Output, checked
from flydsl.runtime.launch.adapters import JitArgumentRegistry, from_c_void_p, from_dlpack, from_torch_tensor
from flydsl.runtime.launch.compiled import Compile, CompiledFunction

compile = Compile()

__all__ = [
    "Arrays",
    "BaseBackend",
    "CompiledFunction",
    "GPUTarget",
    "Input",
    "JitArgumentRegistry",
    "Output",
    "checked",
    "compile",
    "compile_backend_name",
    "from_c_void_p",
    "from_dlpack",
    "from_torch_tensor",
    "get_backend",
    "jit",
    "kernel",
    "register_backend",
]
