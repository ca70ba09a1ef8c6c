"""`flyc.compile`: a jit function compiled ahead of its calls."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flydsl.abi import ConstantSpec
from flydsl.dsl import compile_hints
from flydsl.errors import ArgumentError, DeviceError
from flydsl.files import write_atomically
from flydsl.runtime import placement
from flydsl.runtime.export import c_export
from flydsl.runtime.launch.arguments import Arguments
from flydsl.runtime.launch.jit_call import Caller, Specialisation, caller_of, watchfully, with_hints
from flydsl.runtime.launch.launcher import LaunchedKernel


class CompiledFunction:
    """Takes the jit function's arguments by position. Its constants are fixed: those that are passed are ignored."""

    def __init__(self, caller: Caller, specialisation: Specialisation, arguments: Arguments, bound: int) -> None:
        self._caller, self._specialisation = caller, specialisation
        self._specs, self._key = arguments.specs, caller.key_of(arguments)
        self._constants = {at: spec.value for at, spec in enumerate(self._specs) if isinstance(spec, ConstantSpec)}
        self._receiver = tuple(self._constants[at] for at in range(bound))
        self.target = specialisation.target
        launches = specialisation.launcher.rehearse(arguments.values)
        self.kernels = tuple(LaunchedKernel(kernel, shape) for kernel, shape in launches)

    def __call__(self, *args: Any) -> None:
        watchfully(self._launch, args)

    def _launch(self, args: tuple[Any, ...]) -> None:
        values = list(self._caller.in_order((*self._receiver, *args), {}, by_position=True))
        for position, constant in self._constants.items():
            values[position] = constant
        arguments = self._caller.bind(values)
        same = self._caller.key_of(arguments) == self._key
        (self._specialisation if same else self._caller.specialise(arguments)).run(arguments)

    def max_blocks_per_cu(self) -> int:
        """Blocks that can be resident in a compute unit, the fewest over its kernels: by the driver, if one is here."""
        gpu, counts = placement.matching_gpu(self.target), []
        for launched in self.kernels:
            shape = launched.launch
            if gpu is not None:
                counts.append(launched.kernel.on(gpu).blocks_per_unit(shape.threads, shape.dynamic_shared_bytes))
            elif (estimate := launched.resources.blocks_per_unit) is not None:
                counts.append(estimate)
            else:
                raise DeviceError(f"the registers of {launched.name} are unknown without an NVIDIA driver or ptxas")
        if not counts:
            raise ArgumentError("the function launches no kernel for the arguments that it was compiled with")
        return min(counts)

    def export_to_c(self, file_path: str | os.PathLike[str], file_name: str, function_prefix: str = "") -> None:
        """Writes `file_name`.h and `file_name`.c into the folder `file_path`. They need only the GPU's driver."""
        parameters = list(zip(self._caller.parameters(len(self._specs))[0], self._specs, strict=True))
        launcher = self._specialisation.launcher
        files = c_export.export(launcher, self.target, parameters, file_name, function_prefix or file_name)
        for name, text in files.items():
            try:
                write_atomically(Path(file_path, name), text.encode())
            except OSError as error:
                raise ArgumentError(f"file_path: cannot write {name} in {file_path}: {error}") from error


class Compile:
    """`compile(function, *args)` compiles for these arguments, runs once on them, and returns a `CompiledFunction`.

    `compile[hints](function, ...)` adds hints. Without arguments it only attaches them, and returns the function.
    """

    def __init__(self, hints: Mapping[str, Any] | None = None) -> None:
        self._hints = dict(hints or {})

    def __getitem__(self, hints: Mapping[str, Any]) -> Compile:
        compile_hints.check(hints)
        return Compile({**self._hints, **hints})

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        from flydsl.dsl.launcher import JitFunction

        jit_function = getattr(function, "__func__", function)
        receiver = () if jit_function is function else (function.__self__,)
        if not isinstance(jit_function, JitFunction):
            raise ArgumentError(f"function: {function!r} is not a @flyc.jit function")
        hinted = with_hints(jit_function, self._hints)
        if not args and not kwargs:
            jit_function.hints = hinted.hints
            return function
        caller = caller_of(with_hints(hinted, compile_hints.current()))
        arguments = caller.bind(caller.in_order((*receiver, *args), kwargs))
        specialisation = caller.specialise(arguments)
        specialisation.launcher.compile()
        specialisation.run(arguments)
        if specialisation.compile_only:
            return None
        return CompiledFunction(caller, specialisation, arguments, len(receiver))
