"""Reads a launcher's host MLIR into the plain data of `host.py`."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir

from flydsl.backend.codegen.pipeline import Pipeline, parse, reused_context
from flydsl.errors import CompileError, Location
from flydsl.runtime.launch.host import HostProgram, Statement
from flydsl.runtime.launch.host_arithmetic import FLOAT_PREDICATES, INTEGER_PREDICATES, OPERATIONS, TYPES

_STRUCTURE = ("scf.if", "scf.for", "scf.while", "scf.yield", "scf.condition", "func.return")


def read_host(text: str) -> HostProgram:
    with reused_context():
        module = parse(text)
        Pipeline().cse().apply(module)  # also drops the arithmetic that no launch uses
        function = next(op for op in module.body if _symbol(op) == "host")
        formats = {
            _symbol(op): ir.StringAttr(op.attributes["format"]).value for op in module.body if "format" in op.attributes
        }
        return _Reader(formats).block(function.regions[0].blocks[0])


def _symbol(operation: Any) -> str:
    return ir.StringAttr(operation.attributes["sym_name"]).value


def _location(operation: Any) -> Location | None:
    found = re.search(r'"([^"]+)":(\d+)', str(operation.location))
    return Location(found[1], int(found[2])) if found else None


class _Reader:
    def __init__(self, formats: dict[str, str]) -> None:
        self._formats = formats  # of the functions that print or raise
        self._numbers: dict[Any, int] = {}

    def _define(self, values: Any) -> list[int]:
        return [self._numbers.setdefault(ir.Value(value), len(self._numbers)) for value in values]

    def block(self, block: Any) -> HostProgram:
        arguments = self._define(block.arguments)
        return {"arguments": arguments, "statements": [self._statement(view.operation) for view in block]}

    def _statement(self, operation: Any) -> Statement:
        name, attributes = operation.name, operation.attributes
        statement: Statement = {
            "op": name,
            "operands": self._define(operation.operands),
            "results": self._define(operation.results),
            "types": [str(value.type) for value in (*operation.operands, *operation.results)],
            "blocks": [self.block(block) for region in operation.regions for block in region],
        }
        if name == "func.call":
            callee = ir.FlatSymbolRefAttr(attributes["callee"]).value
            if callee in self._formats:
                op = "require" if callee.startswith("require_") else "print"
                return statement | {"op": op, "format": self._formats[callee]}
            if callee.startswith("tensor_map_"):
                return statement | {"op": "tensor_map"}
            how, _, number = callee.partition("launch_")
            return statement | {"op": "launch", "kernel": int(number)} | ({"dependent": True} if how else {})
        if name in _STRUCTURE:
            return statement | {"unsigned": "unsignedCmp" in attributes}
        if all(type_ in TYPES for type_ in statement["types"]):
            if name in ("arith.constant", "llvm.mlir.constant"):
                return statement | {"op": "constant", "value": _constant(attributes["value"], statement["types"][0])}
            if (key := _key(name, attributes)) in OPERATIONS:
                return statement | {"op": key}
        raise CompileError(
            f"a jit function's own code runs on the host, which cannot do {name} on {', '.join(statement['types'])}; "
            "compute it in a kernel, or from static values",
            location=_location(operation),
        )


def _key(name: str, attributes: Any) -> str:
    if name == "llvm.call_intrinsic":
        return ir.StringAttr(attributes["intrin"]).value.split(".")[1]
    if name in ("arith.cmpi", "arith.cmpf"):
        table = INTEGER_PREDICATES if name == "arith.cmpi" else FLOAT_PREDICATES
        return f"{name[6:]}.{table[ir.IntegerAttr(attributes['predicate']).value]}"
    return name.removeprefix("arith.").removeprefix("llvm.intr.")


def _constant(attribute: Any, type_: str) -> int | str:
    """A float is written in hexadecimal, since JSON has no infinity."""
    if not type_.startswith("i"):
        return float(ir.FloatAttr(attribute).value).hex()
    return -int(ir.BoolAttr(attribute).value) if type_ == "i1" else ir.IntegerAttr(attribute).value
