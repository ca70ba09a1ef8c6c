"""The checked launcher that ejected source puts around each step's own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flydsl.runtime.export.checked import solvable
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer, row_major
from flydsl.schedule.plans import records
from flydsl.sizes import Extent, is_dynamic, symbols_in

if TYPE_CHECKING:
    from flydsl.lower.steps import Step
    from flydsl.runtime.program.executable import Executable

# Their text depends neither on the width of a wave nor on a target's instructions.
_PORTABLE = (records.Generic, records.ElementwiseVector, records.ElementwisePack, records.KernelCall)


def number(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _formulas(extents: tuple[Extent, ...]) -> str:
    return repr(tuple(str(extent) if is_dynamic(extent) else extent for extent in extents)).replace("'", '"')


def _declaration(kind: str, buffer: Buffer, **options: str | None) -> str:
    if tuple(buffer.strides) != row_major(buffer.shape):
        options["strides"] = _formulas(buffer.strides)
    if buffer.alignment != ALLOCATION_ALIGNMENT:
        options["alignment"] = str(buffer.alignment)
    given = "".join(f", {name}={text}" for name, text in options.items() if text is not None)
    return f'flyc.{kind}({_formulas(buffer.shape)}, "{buffer.dtype}"{given})'


class Interface:
    """A launcher takes `passed`, `inputs` and `outputs`: each in the program's own order, and constants last."""

    def __init__(self, program: Executable, step: Step, needed: set[Buffer]) -> None:
        """`needed` are the buffers that the program returns or that later steps use."""
        plan = program.buffers
        self._step, self._program = step, program

        def rank(buffer: Buffer) -> tuple[int, int]:
            if buffer.role == "input":
                return 1, plan.slots[buffer]
            return 0 if buffer in step.updates else 3 if buffer.role == "literal" else 2, plan.first_use[buffer]

        self._starts: dict[Buffer, Any] = dict(step.fills)
        self._scratch = set(step.writes) - needed
        self.inputs = sorted(dict.fromkeys((*step.reads, *(set(step.updates) - set(self._starts)))), key=rank)
        results = {buffer: position for position, buffer in enumerate(plan.outputs)}
        self.outputs = sorted(
            dict.fromkeys(step.writes), key=lambda buffer: (buffer in self._scratch, results.get(buffer, len(results)))
        )
        arrays = (*self.inputs, *self.outputs)
        used = symbols_in([*step.sizes, *(n for buffer in arrays for n in (*buffer.shape, *buffer.strides))])
        known = program.signature.symbols if program.signature else {}
        self.symbols = {name: symbol for name, symbol in known.items() if name in used}
        extents = (extent for buffer in arrays if buffer not in self._scratch for extent in buffer.shape)
        found = {linear[0] for extent in extents if (linear := solvable(str(extent)))}
        self.passed = [name for name in self.symbols if name not in found]

    def text(
        self, inner: str, reads: Mapping[Buffer, str], writes: Mapping[Buffer, str], constants: Mapping[Buffer, str]
    ) -> tuple[str, str]:
        """The decorator, and what follows the launcher's name. `reads` and `writes` name its parameters."""
        step, parameters = self._step, [f"{name}: fx.Int64" for name in self.passed]
        parameters += [f"{reads[x]}: {_declaration('Input', x, values=constants.get(x))}" for x in self.inputs]
        for x in self.outputs:
            start = number(self._starts[x]) if x in self._starts else f'"{reads[x]}"' if x in step.updates else None
            scratch = "True" if x in self._scratch else None
            parameters.append(f"{writes[x]}: {_declaration('Output', x, start=start, scratch=scratch)}")
        parameters.append("stream: fx.Stream = fx.Stream(None)")
        if found := [f"{name}: fx.Int64" for name in self.symbols if name not in self.passed]:
            parameters += ["*", *found]
        arguments = [*map(str, step.sizes), *map(reads.__getitem__, step.reads), *map(writes.__getitem__, step.writes)]
        listed = "".join(f"    {parameter},\n" for parameter in parameters)
        return f"@flyc.checked({self._options()})", f"(\n{listed}):\n    {inner}({', '.join(arguments)}, stream)"

    def _options(self) -> str:
        program, options = self._program, []
        if type(self._step.plan) not in _PORTABLE:
            options.append(f'target="{program.target}"')
        if self.symbols and program.signature:
            options.append(f"sizes={ {name: symbol.bounds for name, symbol in self.symbols.items()} }")
            guards = [str(guard) for guard in program.signature.guards if guard.size.names <= self.symbols.keys()]
            options += [f"assumes={guards}"] * bool(guards)
        return ", ".join(options).replace("'", '"')
