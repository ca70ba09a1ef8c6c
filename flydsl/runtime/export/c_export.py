"""Writes a launcher as C: its binaries as arrays, and its host program as a function over the GPU's driver."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from flydsl.abi import ArgumentSpec, ConstantSpec, Dynamic, GroupSpec, PointerSpec, StreamSpec, TensorSpec
from flydsl.errors import ArgumentError, CompileError
from flydsl.runtime.launch.host import HostProgram, Statement
from flydsl.runtime.launch.host_arithmetic import TYPES
from flydsl.runtime.launch.launcher import Launcher
from flydsl.targets import Target

_C_TYPES = {"i1": "int8_t", "f32": "float", "f64": "double"} | {f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)}
_DRIVERS = {
    "amd": ("hipModuleLoadData", "hipModuleGetFunction", "hipModuleLaunchKernel", "hipModuleUnload", "-lamdhip64"),
    "nvidia": ("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel", "cuModuleUnload", "-lcuda"),
}
_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# {0} is an operand as a signed number, and {u0} as an unsigned 64-bit one, on which C wraps around.
_EXPRESSIONS = {
    "addi": "{u0} + {u1}",
    "subi": "{u0} - {u1}",
    "muli": "{u0} * {u1}",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "divsi": "quotient({0}, {1})",
    "remsi": "{u0} - (uint64_t)quotient({0}, {1}) * {u1}",
    "floordivsi": "quotient({0}, {1}) - (inexact({0}, {1}) && ({0} < 0) != ({1} < 0))",
    "ceildivsi": "quotient({0}, {1}) + (inexact({0}, {1}) && ({0} < 0) == ({1} < 0))",
    "divui": "{u1} ? {u0} / {u1} : 0",
    "remui": "{u1} ? {u0} % {u1} : {u0}",
    "ceildivui": "{u1} ? {u0} / {u1} + ({u0} % {u1} != 0) : 0",
    "shli": "{u0} << ({1} & 63)",
    "shrsi": "(int64_t){0} >> ({1} & 63)",
    "shrui": "{u0} >> ({1} & 63)",
    "maxsi": "{0} > {1} ? {0} : {1}",
    "minsi": "{0} < {1} ? {0} : {1}",
    "maxui": "{u0} > {u1} ? {u0} : {u1}",
    "minui": "{u0} < {u1} ? {u0} : {u1}",
    "abs": "{0} < 0 ? -{u0} : {u0}",
    "select": "{0} ? {1} : {2}",
    "negf": "-{0}",
    "cmpf.une": "{0} != {1}",
    "cmpf.uno": "{0} != {0} || {1} != {1}",
    "fptosi": "(int64_t){0}",
    "fptoui": "(uint64_t){0}",
    **dict.fromkeys(("extsi", "trunci", "sitofp", "extf", "truncf"), "{0}"),
    **dict.fromkeys(("extui", "uitofp"), "{u0}"),
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in zip(("addf", "subf", "mulf", "divf"), "+-*/", strict=True)},
    **{f"cmpi.{name}": f"{{0}} {_SYMBOLS[name[-2:]]} {{1}}" for name in ("eq", "ne", "slt", "sle", "sgt", "sge")},
    **{f"cmpi.{name}": f"{{u0}} {_SYMBOLS[name[-2:]]} {{u1}}" for name in ("ult", "ule", "ugt", "uge")},
    **{f"cmpf.o{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items() if name != "ne"},
}
_HEADER = """\
/* {prefix}, compiled for {target}. Link {name}.c with {library}. Each function returns the driver's status. */
#pragma once
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif
/* Loads the kernels on the current device. Call it once, before {prefix}(). */
int {prefix}_load(void);
int {prefix}_unload(void);
/* Queues the launches. Strides count elements, and a null stream is the default one. */
int {prefix}({parameters});
#ifdef __cplusplus
}}
#endif
"""
_SOURCE = """\
#include <math.h>
#include "{name}.h"

int {load}(void **, const void *);
int {find}(void **, void *, const char *);
int {launch}(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int {unload}(void *);
{extra}
#define TRY(call) do {{ int status = (call); if (status) return status; }} while (0)
#define quotient(a, b) ((b) == 0 ? 0 : (b) == -1 ? (int64_t)-(uint64_t)(a) : (int64_t)(a) / (b))
#define inexact(a, b) ((b) != 0 && (b) != -1 && (a) % (b) != 0)

{images}
static void *modules[{count} + 1], *functions[{count} + 1];

int {prefix}_load(void) {{
{loading}
    return 0;
}}

int {prefix}_unload(void) {{
    for (int k = 0; k < {count}; k++) {{
        if (modules[k]) TRY({unload}(modules[k]));
        modules[k] = functions[k] = 0;
    }}
    return 0;
}}

int {prefix}({parameters}) {{
{body}
    return 0;
}}
"""


def export(
    launcher: Launcher, target: Target, parameters: Sequence[tuple[str, ArgumentSpec]], name: str, prefix: str
) -> dict[str, str]:
    """The text of the header and of the source, by file name."""
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ArgumentError(f"file_name: {name!r} is not a plain file name")
    if not re.fullmatch(r"[A-Za-z_]\w*", prefix, re.ASCII):
        raise ArgumentError(f"function_prefix: {prefix!r} is not a C identifier")
    if target.vendor == "amd" and any(kernel.ir.cluster != (1, 1, 1) for kernel in launcher.kernels):
        raise ArgumentError("a launch in clusters cannot be exported to C for an AMD target")
    if any(library.post_load for kernel in launcher.kernels for library in kernel.ir.libraries):
        raise CompileError("post-load processors are Python functions, which C cannot call")
    load, find, launch, unload, library = _DRIVERS[target.vendor]
    flat = [entry for parameter, spec in parameters for entry in _c_parameters(parameter, spec)]
    writer = _Writer(launch)
    for index, (number, (_, type_, _)) in enumerate(zip(launcher.host["arguments"], flat, strict=True)):
        writer.define(1, number, type_, f"p{index}")
    writer.block(1, launcher.host, ())

    images, loading = [], []
    for index, kernel in enumerate(launcher.kernels):
        data = kernel.binary.image + b"\0"
        rows = ",\n".join(",".join(map(str, data[at : at + 32])) for at in range(0, len(data), 32))
        images.append(f"static _Alignas(64) const unsigned char image{index}[] = {{\n{rows}}};")
        loading.append(f"    TRY({load}(&modules[{index}], image{index}));")
        symbol = "".join(
            chr(byte) if chr(byte).isascii() and byte > 92 else f"\\{byte:03o}" for byte in kernel.ir.name.encode()
        )
        loading.append(f'    TRY({find}(&functions[{index}], modules[{index}], "{symbol}"));')
        if target.vendor == "nvidia":  # attribute 8 is the leave to use over 48 KiB of dynamic shared memory
            room = target.shared_bytes - (kernel.usage.static_shared_bytes or kernel.ir.static_shared_bytes)
            loading.append(f"    (void)cuFuncSetAttribute(functions[{index}], 8, {room});")

    declared = ", ".join(f"{c_type} /* {label} */" for c_type, _, label in flat) or "void"
    defined = ", ".join(f"{c_type} p{index}" for index, (c_type, _, _) in enumerate(flat)) or "void"
    header = _HEADER.format(name=name, prefix=prefix, target=target, library=library, parameters=declared)
    source = _SOURCE.format(
        name=name,
        prefix=prefix,
        load=load,
        find=find,
        launch=launch,
        unload=unload,
        extra="int cuFuncSetAttribute(void *, int, int);" if target.vendor == "nvidia" else "",
        images="\n".join(images),
        count=len(images),
        loading="\n".join(loading),
        parameters=defined,
        body="\n".join(writer.lines),
    )
    return {f"{name}.h": header, f"{name}.c": source}


def _c_parameters(name: str, spec: ArgumentSpec) -> list[tuple[str, str, str]]:
    """The C type, the MLIR type and the meaning of each value that is passed for `spec`."""
    if isinstance(spec, ConstantSpec):
        return []
    if isinstance(spec, GroupSpec):
        return [entry for index, part in enumerate(spec.parts) for entry in _c_parameters(f"{name}[{index}]", part)]
    if isinstance(spec, PointerSpec | StreamSpec):
        return [("void *", "i64", name)]
    if isinstance(spec, TensorSpec):
        flat = [("void *", "i64", name)]
        for what, entries in (("shape", spec.shape), ("strides", spec.strides)):
            dynamic = [(axis, entry.bits) for axis, entry in enumerate(entries) if isinstance(entry, Dynamic)]
            flat += [(f"int{bits}_t", f"i{bits}", f"{name}.{what}[{axis}]") for axis, bits in dynamic]
        return flat
    dtype = spec.dtype
    if dtype.kind == "bool":
        return [("uint8_t", "i1", name)]
    if dtype.is_integer:
        return [(f"{dtype.name}_t", f"i{dtype.bits}", name)]
    if dtype.bits < 32:
        raise CompileError(f"{name}: C has no {dtype}; pass it as fx.Float32")
    return [(_C_TYPES[f"f{dtype.bits}"], f"f{dtype.bits}", name)]


class _Writer:
    def __init__(self, launch: str) -> None:
        self.lines: list[str] = []
        self._launch = launch
        self._types: dict[int, str] = {}

    def line(self, depth: int, text: str) -> None:
        self.lines.append("    " * depth + text)

    def define(self, depth: int, number: int, type_: str, value: str) -> None:
        if type_ not in _C_TYPES:
            raise CompileError(f"the host code computes in {type_}, which C lacks")
        self._types[number] = type_
        c_type = _C_TYPES[type_]
        self.line(
            depth, f"{c_type} v{number} = " + (f"-(({value}) & 1);" if type_ == "i1" else f"({c_type})({value});")
        )

    def unsigned(self, number: int) -> str:
        return f"((uint64_t)v{number} & {(1 << TYPES[self._types[number]]) - 1:#x}u)"

    def copy(self, depth: int, numbers: Sequence[int], sources: Sequence[int]) -> None:
        for number, source in zip(numbers, sources, strict=True):
            self.define(depth, number, self._types[source], f"v{source}")

    def block(self, depth: int, block: HostProgram, targets: Sequence[int]) -> None:
        *statements, last = block["statements"]
        for statement in statements:
            self.statement(depth, statement)
        for target, source in zip(reversed(targets), reversed(last["operands"]), strict=False):
            self.line(depth, f"v{target} = v{source};")

    def statement(self, depth: int, statement: Statement) -> None:
        op, operands, results, types = (statement[key] for key in ("op", "operands", "results", "types"))
        if op == "constant":
            self.define(depth, results[0], types[0], _literal(statement["value"]))
        elif op == "launch":
            self.launch(depth, statement)
        elif op in ("scf.if", "scf.for", "scf.while"):
            for number, type_ in zip(results, types[len(operands) :], strict=True):
                self.define(depth, number, type_, "0")
            getattr(self, f"_{op[4:]}")(depth, statement, operands, results)
        elif op in _EXPRESSIONS:
            unsigned = {f"u{index}": self.unsigned(number) for index, number in enumerate(operands)}
            text = _EXPRESSIONS[op].format(*(f"v{number}" for number in operands), **unsigned)
            self.define(depth, results[0], types[-1], text)
        else:
            raise CompileError(f"the host code uses {op}, which cannot be exported to C; compute it in a kernel")

    def _if(self, depth: int, statement: Statement, operands: list[int], results: list[int]) -> None:
        for heading, block in zip((f"if (v{operands[0]}) {{", "else {"), statement["blocks"], strict=False):
            self.line(depth, heading)
            self.block(depth + 1, block, results)
            self.line(depth, "}")

    def _for(self, depth: int, statement: Statement, operands: list[int], results: list[int]) -> None:
        (body,) = statement["blocks"]
        counter, *carried = body["arguments"]
        start, stop, step = (self.unsigned(bound) if statement["unsigned"] else f"v{bound}" for bound in operands[:3])
        for result, first in zip(results, operands[3:], strict=True):
            self.line(depth, f"v{result} = v{first};")
        self.line(
            depth, f"for (int64_t i{counter} = {start}; {step} > 0 && i{counter} < {stop}; i{counter} += {step}) {{"
        )
        self.define(depth + 1, counter, statement["types"][0], f"i{counter}")
        self.copy(depth + 1, carried, results)
        self.block(depth + 1, body, results)
        self.line(depth, "}")

    def _while(self, depth: int, statement: Statement, operands: list[int], results: list[int]) -> None:
        before, after = statement["blocks"]
        self.copy(depth, before["arguments"], operands)
        self.line(depth, "for (;;) {")
        self.block(depth + 1, before, results)
        self.line(depth + 1, f"if (!v{before['statements'][-1]['operands'][0]}) break;")
        self.copy(depth + 1, after["arguments"], results)
        self.block(depth + 1, after, before["arguments"])
        self.line(depth, "}")

    def launch(self, depth: int, statement: Statement) -> None:
        names = [f"v{number}" for number in statement["operands"]]
        pairs = zip(names[8:], statement["types"][8:], strict=True)
        pointers = [f"&(int8_t){{{name} & 1}}" if type_ == "i1" else f"&{name}" for name, type_ in pairs]
        self.line(depth, f"if ({' && '.join(names[:3])}) {{")
        self.line(depth + 1, f"void *arguments[] = {{{', '.join([*pointers, '0'])}}};")
        call = f"functions[{statement['kernel']}], {', '.join(names[:7])}, (void *){names[7]}, arguments, 0"
        self.line(depth + 1, f"TRY({self._launch}({call}));")
        self.line(depth, "}")


def _literal(value: int | str) -> str:
    if isinstance(value, int):
        return str(value) if abs(value) < 2**31 else f"{value % 2**64:#x}u"
    number = float.fromhex(value)
    return value if math.isfinite(number) else value.replace("inf", "INFINITY").replace("nan", "NAN")
