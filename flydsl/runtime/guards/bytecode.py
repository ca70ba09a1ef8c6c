"""What a function's code can read, found in its bytecode."""

from __future__ import annotations

import dis
import functools
import types
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Item(NamedTuple):
    """A subscript by a constant."""

    key: int | str


# The steps that follow a variable at once, as in `optimizer.param_groups[0]["lr"]`. A string is an attribute.
# What a path ends in may be used in any way.
Path = tuple[str | Item, ...]


class Import(NamedTuple):
    """`variable` is bound to the module, or to what `path` finds in it."""

    module: str
    level: int
    path: Path
    variable: str


@dataclass
class Reads:
    """Of a function and those inside it."""

    globals: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    variables: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))  # local or captured
    imports: list[Import] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # every name that it may look up in an object


_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def _path(steps: Sequence[dis.Instruction], at: int) -> tuple[Path, int]:
    """The path that starts at this instruction, and the position after it."""
    path: list[str | Item] = []
    while True:
        step, after = steps[at], steps[min(at + 1, len(steps) - 1)]
        is_subscript = after.opname == "BINARY_SUBSCR" or (after.opname, after.argrepr) == ("BINARY_OP", "[]")
        if step.opname in _ATTRIBUTES:
            path.append(step.argval)
            at += 1
        elif step.opname in _CONSTANTS and type(step.argval) in (int, str) and is_subscript:
            path.append(Item(step.argval))
            at += 2
        else:
            return tuple(path), at


def _names_its_attribute(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the arguments that start here are one variable or path, and a constant."""
    if not any(steps[at].opname.startswith(f"LOAD_{kind}") for kind in ("FAST", "DEREF", "GLOBAL")):
        return False
    end = _path(steps, at + 1)[1]
    is_whole = steps[end].opname in _CONSTANTS and not steps[end + 1].opname.startswith("FORMAT")
    rest = (step.opname for step in steps[end + 1 :] if step.opname not in _CONSTANTS)
    return is_whole and not isinstance(steps[at].argval, tuple) and next(rest) in ("PRECALL", "CALL")


def _imports(steps: Sequence[dis.Instruction], at: int) -> list[Import]:
    level, names, module = steps[at - 2].argval, steps[at - 1].argval, steps[at].argval
    found = []
    path: Path = ()
    for step in steps[at + 1 :]:
        if step.opname == "IMPORT_FROM":
            path = (*path, step.argval)
        elif step.opname.startswith("STORE_"):
            variable = step.argval[0] if isinstance(step.argval, tuple) else step.argval
            found.append(Import(module if names else module.partition(".")[0], level, path, variable))
            if len(found) == len(names or [module]):
                break
            path = ()
    return found


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    reads = Reads()
    _gather(code, reads)
    for name in code.co_varnames[:1] * ("super" in reads.globals):  # these two take variables without naming them
        reads.variables[name].add(())
    for name in (*code.co_varnames, *code.co_freevars) * ("locals" in reads.globals):
        reads.variables[name].add(())
    return reads


def _gather(code: types.CodeType, reads: Reads) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    reads.attributes.update(code.co_names)
    for at, step in enumerate(steps):
        name: Any = step.argval
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            plain = name in ("getattr", "hasattr") and _names_its_attribute(steps, at + 1)
            reads.globals[name].update([] if plain else [_path(steps, at + 1)[0]])
        elif "LOAD_FAST" in step.opname or (step.opname.startswith("LOAD_") and step.opname.endswith("DEREF")):
            *others, last = name if isinstance(name, tuple) else (name,)
            reads.variables[last].add(_path(steps, at + 1)[0])
            for other in others:
                reads.variables[other].add(())
        elif step.opname == "IMPORT_NAME":
            reads.imports += _imports(steps, at)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _gather(constant, reads)
        for each in constant if isinstance(constant, tuple | frozenset) else (constant,):
            if isinstance(each, str) and each.isidentifier():
                reads.attributes.add(each)
